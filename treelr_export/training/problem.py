"""What is to be learned: rows, their target, the loss, and the folds that validate a choice."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
from scipy.special import expit, log_softmax

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Floats, Ints
from treelr_export.model.columns import Column

Task: TypeAlias = Literal["binary", "multiclass", "regression"]

N_PARTS = 5  # each fold validates on one part of this many
ENOUGH_VALIDATION_ROWS = 18_000  # folds are added until they validate this many rows, or all
TINY_ROWS = 400  # too few for a search to tell one model from another


class TrainingError(TreeLRError, ValueError):
    """Rows or settings that cannot be trained on. It is a ValueError too, as scikit-learn expects."""


@dataclass(frozen=True, eq=False)
class Target:
    task: Task
    y: Array  # (n_rows,); int class indices, or float64 values less `centre` and over `spread`
    weights: Floats  # (n_rows,), positive
    n_margins: int
    given: Array  # (n_rows,); y before it was scaled
    centre: float = 0.0
    spread: float = 1.0

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Ints) -> "Target":
        return replace(self, y=self.y[rows], weights=self.weights[rows], given=self.given[rows])

    def prior(self) -> Floats:
        """(n_margins,): the best constant margins, kept finite where a class is absent."""
        if self.task == "regression":
            return np.array([np.average(self.y, weights=self.weights)])
        logs = np.log(np.bincount(self.y, self.weights, max(self.n_margins, 2)) + 0.1)
        return np.asarray(logs[1:] - logs[0] if self.task == "binary" else logs - logs.mean())

    def loss_and_gradient(self, margins: Floats) -> tuple[float, Floats]:
        """Log loss or half the squared error, summed over the rows, and its gradient in the margins."""
        if self.task == "multiclass":
            logs = log_softmax(margins, axis=1)
            own = np.arange(len(self)), self.y
            losses, gradient = -logs[own], np.exp(logs)
            gradient[own] -= 1
        elif self.task == "binary":
            x = margins[:, 0]
            losses = np.log1p(np.exp(-np.abs(x))) + np.maximum(x, 0) - x * self.y
            gradient = expit(margins) - self.y[:, None]
        else:
            gradient = margins - self.y[:, None]
            losses = gradient[:, 0] ** 2 / 2
        return float(losses @ self.weights), gradient * self.weights[:, None]

    def loss(self, margins: Floats) -> float:
        """The mean over the rows."""
        return self.loss_and_gradient(margins)[0] / float(self.weights.sum())

    def curvature(self) -> float:
        """About the second derivative of one row's loss, which sets the scale of steps and penalties."""
        if self.task == "regression":
            return 1.0
        rate = float(expit(self.prior()[0])) if self.task == "binary" else 1 / self.n_margins
        return rate * (1 - rate)


@dataclass(frozen=True, eq=False)
class Fold:
    train: Ints
    valid: Ints


@dataclass(frozen=True, eq=False)
class Problem:
    """Rows to learn from. Take some of them with `problem[rows]`, which shares the matrix."""

    columns: tuple[Column, ...]
    matrix: Array  # (n_all_rows, n_columns), as `model.columns.encode` gives it; column-major
    rows: Ints  # (n_rows,); which rows of the matrix, in time order if `timed`
    target: Target
    features: tuple[int, ...]  # the columns to learn from
    timed: bool
    seed: int
    n_threads: int

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Ints) -> "Problem":
        return replace(self, rows=self.rows[rows], target=self.target[rows])

    def cells(self, column: int) -> Array:
        return self.matrix[:, column][self.rows]

    def folds(self) -> list[Fold]:
        """The latest rows if there is a time column; otherwise as many stratified folds as the size calls for."""
        if self.timed:
            return [Fold(*self.divide(1 / N_PARTS))]
        n_parts = min(N_PARTS if len(self) >= TINY_ROWS else 3, len(self))
        part = ranks(self.target.y, self.seed) % n_parts
        n_folds = min(n_parts, -(-ENOUGH_VALIDATION_ROWS * n_parts // len(self)))
        return [
            Fold(self._with_each_class(np.flatnonzero(part != k)), np.flatnonzero(part == k)) for k in range(n_folds)
        ]

    def divide(self, share: float) -> tuple[Ints, Ints]:
        rest, taken = divide(self.target.y, share, None if self.timed else self.seed)
        return self._with_each_class(rest), taken

    def _with_each_class(self, rows: Ints) -> Ints:
        """Libraries refuse a gap in the classes, so one that the rows lack lends them its first row."""
        if self.target.task == "regression":
            return rows
        classes, first = np.unique(self.target.y, return_index=True)
        return np.union1d(rows, first[~np.isin(classes, self.target.y[rows])])


def ranks(y: Array, seed: int) -> Ints:
    """Each row's rank by target, with ties in random order. Every k-th rank makes a stratified sample."""
    shuffled = np.random.default_rng(seed).permutation(len(y))
    rank = np.empty(len(y), np.int64)
    rank[shuffled[np.argsort(y[shuffled], kind="stable")]] = np.arange(len(y))
    return rank


def divide(y: Array, share: float, seed: int | None) -> tuple[Ints, Ints]:
    """The other rows, then about `share` of them: a stratified sample, or the last rows if there is no seed."""
    n_taken = min(max(round(len(y) * share), 1), max(len(y) - 1, 1))
    if seed is None:
        taken = np.arange(len(y)) >= len(y) - n_taken
    else:
        taken = np.isin(ranks(y, seed), ((np.arange(n_taken) + 0.5) * len(y) / n_taken).astype(np.int64))
    return np.flatnonzero(~taken), np.flatnonzero(taken)
