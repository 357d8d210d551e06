"""Turn columns into the numbers that trees split on.

A text column becomes the smoothed mean target of each label. Labels are stored in the order of that mean, so a split
on it is one threshold on the label's code, however many labels there are. Where labels are many, a training row gets
the mean of the *other* folds: its own target in its own feature would teach the trees to trust rare labels.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from treelr_export.model.arrays import Array, Floats, Ints
from treelr_export.model.columns import Column
from treelr_export.training.fitted import Encoding, tree_slots
from treelr_export.training.problem import N_PARTS, Problem, Target

FEW_LABELS = 128  # up to this many, a column is a category; beyond, it is an ID
PRIOR_ROWS = 20.0  # a label's mean is shrunk toward the overall mean as if by this many rows
N_DIRECTIONS = 3  # features for a category when there are several classes
ID_LEVELS = 16  # an ID's mean is rounded to this many levels, since finer splits on it fit noise


@dataclass(frozen=True, eq=False)
class Features:
    encodings: tuple[Encoding, ...]
    values: Array  # float32, (n_rows, n_features); the training rows, encoded out of fold


def is_id(problem: Problem, column: int) -> bool:
    return len(problem.columns[column].categories or ()) > FEW_LABELS


def learn_features(problem: Problem, *, ids: bool = True, fill: bool = False) -> Features:
    """With `fill`, a missing number becomes the column's median, for trees that take none."""
    used = [column for column in problem.features if ids or not is_id(problem, column)] or problem.features
    encodings, values = [], []
    for column in used:
        cells, labels = problem.cells(column), problem.columns[column].categories
        if labels is None:
            present = cells[~np.isnan(cells)]
            median = float(np.float32(np.median(present))) if fill and len(present) else 0.0
            encodings.append(Encoding(column, fill=median if fill else np.nan))
            values.append(encodings[-1].apply(cells).astype(np.float32))
            continue
        slot = tree_slots(cells, len(labels))
        tables, sums, counts = _label_means(slot, len(labels) + 1, problem.target)
        if is_id(problem, column):
            table, own = _levels(tables[0], _out_of_fold(slot, sums[0], counts, problem))
            encodings.append(Encoding(column, table))
            values.append(own.astype(np.float32))
        else:
            for table in tables:
                encodings.append(Encoding(column, np.unique(table, return_inverse=True)[1].astype(np.float64)))
                values.append(encodings[-1].apply(cells).astype(np.float32))
    return Features(tuple(encodings), np.ascontiguousarray(np.array(values).T))


def with_sorted_labels(problem: Problem, basis: Problem) -> Problem:
    """Order each column's labels by their mean over `basis`, the trees' rows. Recodes the matrix in place."""
    columns = list(problem.columns)
    for place, column in enumerate(columns):
        if labels := column.categories:
            means = _label_means(tree_slots(basis.cells(place), len(labels)), len(labels) + 1, basis.target)[0]
            order, cells = np.argsort(means[0, :-1], kind="stable"), problem.matrix[:, place]
            cells[cells >= 0] = np.argsort(order)[cells[cells >= 0].astype(np.int64)]
            columns[place] = Column(column.name, tuple(labels[code] for code in order))
    return replace(problem, columns=tuple(columns))


def _label_means(slot: Ints, n_slots: int, target: Target) -> tuple[Floats, Floats, Floats]:
    """Each slot's shrunk mean (n_directions, n_slots), each row's weighted value, and each slot's weight.

    With several classes, the directions are those in which the labels' class shares differ most.
    """
    counts = np.bincount(slot, target.weights, n_slots).astype(np.float64)
    values = target.y[None].astype(np.float64)
    if target.task == "multiclass":
        shares = sparse.coo_array((target.weights, (slot, target.y)), (n_slots, target.n_margins)).toarray()
        surplus = (shares - counts[:, None] * shares.sum(0) / counts.sum()) / np.sqrt(counts + PRIOR_ROWS)[:, None]
        directions = np.linalg.eigh(surplus.T @ surplus)[1][:, ::-1].T
        directions *= np.sign(directions[:, :1] + 1e-9)
        values = directions[: min(N_DIRECTIONS, target.n_margins - 1, max(n_slots - 2, 1))][:, target.y]
    values = (values - np.average(values, axis=1, weights=target.weights)[:, None]) * target.weights
    return np.array([np.bincount(slot, row, n_slots) for row in values]) / (counts + PRIOR_ROWS), values, counts


def _out_of_fold(slot: Ints, values: Floats, counts: Floats, problem: Problem) -> Floats:
    group = slot * N_PARTS + np.random.default_rng(problem.seed).integers(N_PARTS, size=len(slot))
    other_sums = np.bincount(slot, values)[slot] - np.bincount(group, values)[group]
    other_counts = counts[slot] - np.bincount(group, problem.target.weights)[group]
    return np.asarray(other_sums / (other_counts + PRIOR_ROWS))


def _levels(table: Floats, own: Floats) -> tuple[Floats, Floats]:
    """Both on a grid of equal steps, which hides the small differences between folds."""
    low, high = np.quantile(own, [0.002, 0.998])
    edges = np.linspace(low, high, ID_LEVELS - 1)
    return np.searchsorted(edges, table).astype(np.float64), np.searchsorted(edges, own).astype(np.float64)
