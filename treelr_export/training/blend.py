"""Weigh several models by their margins on validation rows. A weighted sum of margins is still one forest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from treelr_export.model.arrays import Floats
from treelr_export.training.problem import Target

MAX_MEMBERS = 3
SMALL_SHARE = 0.12  # trees with less of the weight than this are not worth their latency
_TOWARD_EQUAL = 10.0  # in units of log likelihood: with few rows, equal weights beat fitted ones
_TOWARD_ONE = 0.5  # keeps the weights finite when the rows can be separated


@dataclass(frozen=True, eq=False)
class Blend:
    weights: Floats  # (n_models,), none negative
    bias: Floats  # (n_margins,)

    def margins(self, parts: Sequence[Floats]) -> Floats:
        return np.asarray(sum(weight * part for weight, part in zip(self.weights, parts, strict=True)) + self.bias)


def blend(parts: Sequence[Floats], n_forests: int, target: Target) -> Blend:
    """The first `n_forests` parts are trees. The least of them are dropped, but one always stays."""
    kept = list(range(len(parts)))
    while True:
        forests = [index for index in kept if index < n_forests]
        found = _fit([parts[index] for index in kept], len(forests), target)
        shares = found.weights[: len(forests)]
        if len(forests) <= 1 or (len(forests) <= MAX_MEMBERS and shares.min() > SMALL_SHARE * found.weights.sum()):
            weights = np.zeros(len(parts))
            weights[kept] = found.weights
            return Blend(weights, found.bias)
        kept.remove(forests[int(shares.argmin())])


def _fit(parts: Sequence[Floats], n_forests: int, target: Target) -> Blend:
    n, n_rows = len(parts), float(target.weights.sum())
    means = np.array([part.mean(axis=0) for part in parts])
    centred = np.array(parts) - means[:, None]
    noise = 2 * min(map(target.loss, parts)) if target.task == "regression" else 1.0
    start = np.concatenate([np.full(n, 1 / n), target.prior()])
    size = target.loss(np.tensordot(start[:n], centred, 1) + start[n:]) * n_rows + 1e-12

    def objective(x: Floats) -> tuple[float, Floats]:
        loss, residuals = target.loss_and_gradient(np.tensordot(x[:n], centred, 1) + x[n:])
        gradient = np.concatenate([np.tensordot(centred, residuals, 2), residuals.sum(axis=0)])
        uneven, excess = x[:n_forests] - x[:n_forests].sum() / max(n_forests, 1), x[:n].sum() - 1
        loss += noise * (_TOWARD_EQUAL * uneven @ uneven + _TOWARD_ONE * excess**2) / 2
        gradient[:n_forests] += noise * _TOWARD_EQUAL * uneven
        gradient[:n] += noise * _TOWARD_ONE * excess
        moved = x[n:] - start[n:]  # a class with no validation row must not lose all its probability
        gradient[n:] += noise * 0.05 * moved
        return (loss + noise * 0.05 * moved @ moved / 2) / size, gradient / size

    bounds = [(1e-3, None)] * n_forests + [(0, None)] * (n - n_forests) + [(None, None)] * target.n_margins
    x = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 60, "ftol": 1e-8}).x
    return Blend(x[:n], x[n:] - x[:n] @ means)
