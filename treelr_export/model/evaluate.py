"""The plain evaluator. It is the specification of every engine, so it stays obvious rather than fast."""

import math

import numpy as np

from treelr_export.model.arrays import Array, Bools, Floats, Ints, offsets
from treelr_export.model.float32_links import float32_sigmoid, float32_softmax
from treelr_export.model.forest import Forest
from treelr_export.model.link import Affine, Branches, Interpolate, Link, Log, Step
from treelr_export.model.scorer import Decision, NumberTerm, Scorer, Term


def is_missing(x: Floats, low: Floats | float, high: Floats | float) -> Bools:
    return np.isnan(x) | ((low <= x) & (x <= high))


def goes_right(forest: Forest, splits: Ints, x: Floats) -> Bools:
    """Whether each split sends its value in `x` to the right."""
    first = forest.threshold_start[splits]
    low, high = first, forest.threshold_start[splits + 1]
    while (searching := low < high).any():  # a binary search for the first threshold that x does not exceed
        middle = np.where(searching, (low + high) // 2, first)
        exceeds = x > forest.thresholds[middle]
        low = np.where(searching & exceeds, middle + 1, low)
        high = np.where(searching & ~exceeds, middle, high)
    interval = np.array([feature.missing for feature in forest.features]).reshape(-1, 2)[forest.feature[splits]]
    missing = is_missing(x, interval[:, 0], interval[:, 1])
    return np.where(missing, forest.missing_right[splits], (low - first) % 2 == 1)


def leaves(forest: Forest, matrix: Floats) -> Ints:
    """(n_rows, n_trees): the leaf that each row reaches, as an index into `forest.values` and `forest.leaf_id`."""
    column = np.array([feature.column for feature in forest.features], np.int64)
    node = np.tile(forest.tree_start[:-1], len(matrix))
    walking = np.arange(len(node))
    while len(walking := walking[~forest.is_leaf[node[walking]]]):
        splits = node[walking]
        x = matrix[walking // forest.n_trees, column[forest.feature[splits]]]
        node[walking] = np.where(goes_right(forest, splits, x), forest.right[splits], splits + 1)
    return forest.first_leaf[node].reshape(len(matrix), forest.n_trees)


def term_margins(term: Term, x: Floats) -> Floats:
    """(n_rows, n_margins): what a term adds for each value of its column."""
    if isinstance(term, NumberTerm):
        with np.errstate(invalid="ignore", over="ignore"):
            present = np.clip(x, *term.bounds)[:, None] * term.weights
        return np.where(is_missing(x, *term.missing)[:, None], term.if_missing, present)
    index = np.searchsorted(term.categories, x)
    known = index < len(term.categories)
    known[known] = term.categories[index[known]] == x[known]
    added = np.where(np.isnan(x)[:, None], term.if_missing, term.if_unseen)
    added[known] = term.weights[index[known]]
    return added


def margins(scorer: Scorer, matrix: Floats, reached: Ints | None = None) -> Floats:
    """(n_rows, n_margins). Pass `reached` where the rows' `leaves` are already known."""
    forest = scorer.forest
    reached = leaves(forest, matrix) if reached is None else reached
    total = np.tile(scorer.bias.astype(np.float32 if scorer.float32_sums else np.float64), (len(matrix), 1))
    for leaf, first in zip(reached.T, forest.first_output, strict=True):
        total[:, first : first + forest.width] += forest.values[leaf]
    for term in scorer.terms:
        total += term_margins(term, matrix[:, term.column])
    return total.astype(np.float64, copy=False)


def scores(scorer: Scorer, matrix: Floats, reached: Ints | None = None) -> Floats:
    """(n_rows, n_classes) probabilities, or (n_rows, n_targets) predictions."""
    return apply_link(scorer.link, margins(scorer, matrix, reached))


def best_class(probabilities: Array, decision: Decision | None) -> Ints:
    """The index of each row's class. The threshold is rounded to the type of the probabilities."""
    if decision is None:
        return np.asarray(probabilities.argmax(axis=1), np.int64)
    passes = np.greater_equal if decision.inclusive else np.greater
    return np.asarray(passes(probabilities[:, 1], probabilities.dtype.type(decision.threshold)), np.int64)


def apply_link(link: Link, x: Floats) -> Floats:
    with np.errstate(over="ignore", invalid="ignore"):
        for step in link:
            x = _apply_step(step, x)
    return x


def n_outputs_of(link: Link, n_margins: int) -> int:
    return int(apply_link(link, np.ones((1, n_margins))).shape[1])


def _apply_step(step: Step, x: Floats) -> Floats:
    match step:
        case "sigmoid":
            x = 1 / (1 + np.exp(-x))
        case "probit":
            x = np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2
        case "exp":
            x = np.exp(x)
        case "softplus":
            x = np.logaddexp(0, x)
        case "signed_square":
            x = x * np.abs(x)
        case "softmax":
            x = apply_link(("exp", "normalize"), x - x.max(axis=1, keepdims=True))
        case "float32_sigmoid":
            x = float32_sigmoid(x)
        case "float32_softmax":
            x = float32_softmax(x)
        case "normalize":
            total = x.sum(axis=1, keepdims=True)
            x = np.where(total == 0, 1 / x.shape[1], x / total)
        case "standardize":
            x = x[:, :1] / np.sqrt(x[:, 1:])
        case "complement":
            x = np.hstack([1 - x, x])
        case Affine():
            x = x @ step.matrix + step.bias
        case Interpolate():
            x = np.column_stack([np.interp(*points) for points in zip(x.T, step.xs, step.ys, strict=True)])
        case Log():
            x = np.log(np.clip(x, step.low, step.high))
        case Branches():
            parts = np.split(x, offsets(np.array(step.widths))[1:-1], axis=1)
            x = np.hstack([apply_link(link, part) for link, part in zip(step.links, parts, strict=True)])
    return x
