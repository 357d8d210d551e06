"""Penalised linear models over numbers, labels and leaves, with a fixed offset, which scikit-learn's do not take."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, minimize

from treelr_export.model.arrays import Array, Floats, offsets
from treelr_export.model.scorer import CategoryTerm, NumberTerm, Term
from treelr_export.training.fitted import slots
from treelr_export.training.problem import Problem, Target

N_PIECES = 3
_QUANTILE_ROWS = 50_000
_BIAS_PENALTY = 1e-3  # keeps the intercept of an absent class finite


@dataclass(frozen=True)
class Ramp:
    """A feature that rises from 0 to 1 as a number goes from `low` to `high`, less its mean."""

    column: int
    low: float
    high: float
    mean: float

    def of(self, cells: Array) -> Array:
        risen = (np.clip(cells.astype(np.float64), self.low, self.high) - self.low) / (self.high - self.low)
        return np.nan_to_num(risen - self.mean)


@dataclass(frozen=True, eq=False)
class Design:
    """Rows as features: a dense block, then a sparse one of zeros and ones."""

    dense: Array  # float32, (n_rows, n_dense)
    ones: Any  # float32 CSR, (n_rows, n_sparse)

    @property
    def n_features(self) -> int:
        return int(self.dense.shape[1] + self.ones.shape[1])

    def times(self, weights: Floats) -> Floats:
        single, n_dense = weights.astype(np.float32), self.dense.shape[1]
        return np.asarray(self.dense @ single[:n_dense] + self.ones @ single[n_dense:], np.float64)

    def transposed_times(self, values: Floats) -> Floats:
        single = values.astype(np.float32)
        return np.vstack([self.dense.T @ single, self.ones.T @ single], dtype=np.float64)

    def squares(self, weights: Floats) -> Floats:
        """(n_features,): each feature's weighted sum of squares."""
        single = weights.astype(np.float32)
        return np.concatenate([np.einsum("ij,ij,i->j", self.dense, self.dense, single), self.ones.T @ single])


@dataclass(frozen=True, eq=False)
class Layout:
    """The features of a linear model, in order: ramps, missing numbers, the slots of text columns, leaves."""

    ramps: tuple[Ramp, ...]
    gaps: tuple[int, ...]  # columns of numbers that have a feature for being missing
    text: tuple[tuple[int, int], ...]  # each text column and its number of labels

    def design(self, problem: Problem, leaves: Array | None = None, n_leaves: int = 0) -> Design:
        """`leaves` is int32, (n_rows, n_trees), and numbers them from 0 to `n_leaves`."""
        dense = np.empty((len(problem), len(self.ramps) + len(self.gaps)), np.float32, order="F")
        for place, ramp in enumerate(self.ramps):
            dense[:, place] = ramp.of(problem.cells(ramp.column))
        for place, column in enumerate(self.gaps, len(self.ramps)):
            dense[:, place] = np.isnan(problem.cells(column))
        starts = offsets(np.array([n_labels + 2 for _, n_labels in self.text]))
        active = np.empty((len(problem), len(self.text) + (0 if leaves is None else leaves.shape[1])), np.int32)
        for place, (column, n_labels) in enumerate(self.text):
            active[:, place] = starts[place] + slots(problem.cells(column), n_labels)
        if leaves is not None:
            np.add(leaves, int(starts[-1]), out=active[:, len(self.text) :])
        rows = np.arange(len(problem) + 1, dtype=np.int32) * active.shape[1]
        parts = np.ones(active.size, np.float32), active.ravel(), rows
        return Design(dense, sparse.csr_array(parts, shape=(len(problem), starts[-1] + n_leaves)))

    def terms(self, weights: Floats) -> tuple[list[Term], Floats, Floats]:
        """The weights as terms, what that moves into the bias, and the weights of the leaves."""
        sizes = [len(self.ramps), len(self.gaps), *(n_labels + 2 for _, n_labels in self.text)]
        on_ramps, on_gaps, *on_text, on_leaves = np.split(weights, np.cumsum(sizes))
        terms: list[Term] = []
        bias, if_missing = np.zeros(weights.shape[1]), dict(zip(self.gaps, on_gaps, strict=True))
        for ramp, weight in zip(self.ramps, on_ramps, strict=True):
            slope = weight / (ramp.high - ramp.low)
            at_mean = slope * ramp.low + weight * ramp.mean
            missing = at_mean + if_missing.pop(ramp.column, 0.0)
            terms.append(NumberTerm(ramp.column, slope, missing, bounds=(ramp.low, ramp.high)))
            bias -= at_mean
        terms += [NumberTerm(column, 0 * weight, weight, bounds=(0.0, 0.0)) for column, weight in if_missing.items()]
        for (column, n_labels), block in zip(self.text, on_text, strict=True):
            codes = np.arange(n_labels, dtype=np.float64)
            terms.append(CategoryTerm(column, codes, block[:-2], if_missing=block[-2], if_unseen=block[-1]))
        return terms, bias, on_leaves


def learn_layout(problem: Problem, *, numbers: bool, text: Sequence[int]) -> Layout:
    """Each number gets a broken line between its quantiles, level beyond them, so skew and outliers do no harm."""
    ramps, gaps = [], []
    for column in (column for column in problem.features if numbers and not problem.columns[column].is_text):
        cells = problem.cells(column)
        present = cells[~np.isnan(cells)]
        if len(present) < len(cells):
            gaps.append(column)
        if len(sample := present[:: 1 + len(present) // _QUANTILE_ROWS]):
            knots = np.quantile(sample, np.linspace(0.005, 0.995, N_PIECES + 1), method="nearest").astype(np.float32)
            for low, high in pairwise(np.unique(knots).tolist()):
                ramps.append(Ramp(column, low, high, float(Ramp(column, low, high, 0.0).of(sample).mean())))
    return Layout(tuple(ramps), tuple(gaps), tuple((c, len(problem.columns[c].categories or ())) for c in text))


@dataclass(frozen=True, eq=False)
class Solution:
    weights: Floats  # (n_features, n_margins)
    bias: Floats  # (n_margins,)

    def margins(self, design: Design) -> Floats:
        return design.times(self.weights) + self.bias


def solve(
    design: Design,
    target: Target,
    offset: Floats,
    penalty: float,
    *,
    l1: bool = False,
    start: Solution | None = None,
    n_steps: int = 60,
) -> Solution:
    """Minimise the summed loss of `offset + margins`, plus `penalty` times half the squares or the absolute weights.

    L-BFGS runs on weights divided by their likely spread, so that rare and common features converge together. For L1
    each weight is the difference of two that are bounded at zero, which gives exact zeros.
    """
    shape = design.n_features + 1, target.n_margins
    ridge = np.append(np.full(design.n_features, 0.0 if l1 else penalty), _BIAS_PENALTY)[:, None]
    lasso = np.append(np.full(design.n_features, penalty), 0.0)[:, None]
    squares = np.append(design.squares(target.weights), target.weights.sum())[:, None]
    unit = 1 / np.sqrt(squares * target.curvature() + ridge + 1e-3)

    def unpack(x: Floats) -> Floats:
        parts = x.reshape(-1, *shape)
        return np.asarray((parts[0] - parts[1] if l1 else parts[0]) * unit)

    def objective(x: Floats) -> tuple[float, Floats]:
        w = unpack(x)
        loss, residuals = target.loss_and_gradient(offset + Solution(w[:-1], w[-1]).margins(design))
        gradient = (np.vstack([design.transposed_times(residuals), residuals.sum(axis=0)]) + ridge * w) * unit
        loss += float((ridge * w * w).sum()) / 2
        if not l1:
            return loss, gradient.ravel()
        pull = lasso * unit
        return loss + float((x.reshape(2, *shape) * pull).sum()), np.ravel([pull + gradient, pull - gradient])

    x = np.zeros(shape) if start is None else np.vstack([start.weights, start.bias]) / unit
    x = np.ravel([np.maximum(x, 0), np.maximum(-x, 0)] if l1 else x)
    options = {"maxiter": n_steps * (4 if l1 else 1), "ftol": 2e-6}
    found = minimize(objective, x, jac=True, method="L-BFGS-B", bounds=Bounds(0) if l1 else None, options=options)
    w = unpack(found.x)
    return Solution(w[:-1], w[-1])
