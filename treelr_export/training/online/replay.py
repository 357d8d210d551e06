"""Replay a table in time order, to show what freshness is worth: a frozen model, each learner, and retraining."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from treelr_export._format import table
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Floats, Ints
from treelr_export.training.metrics import defined, entropy, ratio, row_losses
from treelr_export.training.online.head import OnlineHead
from treelr_export.training.online.learners import BOPR, LEARNERS

FROZEN, RETRAINED = "frozen", "retrained"
_LEAST_ROWS = 30  # in a period, on average


@dataclass(frozen=True)
class Replay:
    """Each model scores a whole period as it stood at the period's start, as a served model would."""

    n_train_rows: int
    periods: tuple[str, ...]  # the first time of each
    n_rows: tuple[int, ...]
    ne: dict[str, tuple[float, ...]]  # for FROZEN, each learner and RETRAINED, in each period
    overall: dict[str, float]
    ne_by_age: tuple[float, ...]  # by periods since training, relative to a newly trained model on the same rows

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "ne": {name: list(map(defined, values)) for name, values in self.ne.items()},
            "overall": {name: defined(value) for name, value in self.overall.items()},
            "ne_by_age": list(map(defined, self.ne_by_age)),
        }

    def __str__(self) -> str:
        figures = [*zip(*self.ne.values(), strict=True), self.overall.values()]
        lines = zip([*self.periods, "all"], [*self.n_rows, sum(self.n_rows)], figures, strict=True)
        over_time = [[period, f"{n:,}", *(f"{ne:.4f}" for ne in own)] for period, n, own in lines]
        by_age = [[age, f"{ne - 1:+.2%}"] for age, ne in enumerate(self.ne_by_age)]
        return (
            f"{table(['NE from', 'rows', *self.ne], over_time)}\n\n"
            f"{table(['Age in periods', 'NE against a new model'], by_age)}"
        )


def replay(
    estimator: Any, X: Any, y: Any, times: Any, *, n_periods: int = 8, progress: Callable[[str], None] | None = None
) -> Replay:
    """Fit a copy of a `TreeLRClassifier` on the earliest third of the rows, and replay the rest in periods."""
    times = pd.Series(times).reset_index(drop=True)
    if times.isna().any():
        raise TreeLRError(f"Row {times.isna().argmax() + 1} has no time, so it has no place in a replay. Fill it in.")
    order = np.asarray(times.argsort(kind="stable"))
    times, y = times.iloc[order], np.asarray(y)[order]
    X = X.iloc[order] if hasattr(X, "iloc") else X[order]
    edges = _edges(pd.factorize(times)[0], n_periods)
    periods = [slice(*pair) for pair in pairwise(edges)]
    report = progress or (lambda stage: None)

    def losses(model: Any, first: int) -> list[float]:
        """The total loss of each period from `first` on. A class that the model never saw was given no chance."""
        totals = []
        for period in periods[first:]:
            p = np.pad(model.predict_proba(X[period]), ((0, 0), (0, 1)))
            totals.append(float(row_losses(_indices(y[period], model), p).sum()))
        return totals

    by_start = []
    for first, period in enumerate(periods):
        report(f"Replay: training on the rows before period {first + 1} of {len(periods)}")
        model = clone(estimator).fit(X[: period.start], y[: period.start])
        by_start.append(losses(model, first))
        if first == 0:
            frozen = model
    totals = {FROZEN: by_start[0]}
    for learner in LEARNERS:
        if learner != BOPR or len(frozen.classes_) == 2:
            report(f"Replay: updating with {learner}")
            totals[learner] = _updated_losses(frozen, learner, X, y, periods)
    totals[RETRAINED] = fresh = [own[0] for own in by_start]

    def ne(total: float, labels: Array) -> float:
        return ratio(total / len(labels), entropy(np.bincount(pd.factorize(labels)[0])))

    return Replay(
        n_train_rows=edges[0],
        periods=tuple(str(times.iloc[start]).removesuffix(" 00:00:00") for start in edges[:-1]),
        n_rows=tuple(np.diff(edges).tolist()),
        ne={
            name: tuple(ne(t, y[period]) for t, period in zip(own, periods, strict=True))
            for name, own in totals.items()
        },
        overall={name: ne(sum(own), y[edges[0] :]) for name, own in totals.items()},
        ne_by_age=tuple(
            ratio(sum(own[age] for own in by_start if age < len(own)), sum(fresh[age:])) for age in range(len(periods))
        ),
    )


def _edges(ranks: Ints, n_periods: int) -> list[int]:
    """Where each period starts, then the number of rows. Periods are near equal in rows, and never split one time."""
    n_rows = len(ranks)
    n_periods = min(n_periods, n_rows * 2 // 3 // _LEAST_ROWS)
    wanted = np.linspace(n_rows // 3, n_rows, max(n_periods, 0), endpoint=False).astype(np.int64)
    starts = np.unique(np.searchsorted(ranks, ranks[wanted - 1], side="right"))
    if len(starts := starts[starts < n_rows]) < 2:
        raise TreeLRError(
            f"A replay needs at least {3 * _LEAST_ROWS} rows, and two periods after the earliest third of them. The "
            f"table has {n_rows:,} rows at {len(np.unique(ranks)):,} distinct times. Give more rows, or a finer time."
        )
    return [*starts.tolist(), n_rows]


def _indices(labels: Array, model: Any) -> Ints:
    """-1, which picks the column of zeros, for a class that the model does not have."""
    return np.asarray(pd.Index(model.classes_).get_indexer(labels), np.int64)


def _updated_losses(frozen: Any, learner: str, X: Any, y: Array, periods: list[slice]) -> list[float]:
    head, totals = OnlineHead(frozen.base_source(), learner=learner), []
    for period in periods:
        rows, classes = frozen.to_rows(X[period]), _indices(y[period], frozen)
        p: Floats = head.probabilities(rows)
        totals.append(float(row_losses(classes, np.pad(p, ((0, 0), (0, 1)))).sum()))
        head.learn(rows[classes >= 0], classes[classes >= 0])
    return totals
