"""Rewrite splits on derived columns as splits on the input columns, so that the graph needs no preprocessing.

A split's side is constant between the places where its derived column crosses a cut or jumps. So list those places,
ask the plain evaluator for the side of each piece, and keep the places where the side changes.
"""

from collections.abc import Callable, Container
from dataclasses import replace

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Bools, Floats, Ints, offsets, ranges
from treelr_export.model.evaluate import goes_right, is_missing
from treelr_export.model.forest import NO_INTERVAL, Feature, Forest
from treelr_export.readers.pipeline.derived import CategoryMap, Derived, Number, find_keys

MAX_CUTS = 50_000_000
_PIECES_AT_ONCE = 1 << 21


def pull_back(forest: Forest, derived: Callable[[int], Derived], text: Container[int]) -> Forest:
    """The same nodes and leaves, reading the input columns.

    `derived(j)` is the forest's column j as a function of an input column; `text` holds the inputs that are text.
    """
    features: dict[Feature, int] = {}
    feature, missing_right = forest.feature.copy(), forest.missing_right.copy()
    owners, thresholds, n_thresholds = [np.zeros(0, np.int64)], [np.zeros(0)], 0
    one_feature = np.zeros(forest.n_nodes, np.int64)
    for splits in _splits_by_feature(forest):
        old = forest.features[forest.feature[splits[0]]]
        column = derived(old.column)
        if isinstance(column, Number) and column.is_raw:
            new, runs = Feature(column.column, old.missing), [_own_cuts(forest, splits)]
        else:
            column, interval, old = _fold_missing(column, old)
            view = replace(forest, features=(old,), feature=one_feature)
            missing_right[splits] = goes_right(view, splits, column(np.full(len(splits), np.nan)))
            new, whole = Feature(column.column, interval), column.column in text
            edges = _shared_edges(column, old, _own_cuts(forest, splits)[1], whole)
            runs = []
            for some in np.array_split(splits, min(len(splits), 1 + len(splits) * len(edges) // _PIECES_AT_ONCE)):
                runs.append(_new_cuts(view, some, column, edges, whole))
                _check_size(n_thresholds := n_thresholds + len(runs[-1][0]))
        feature[splits] = features.setdefault(new, len(features))
        owners += [run[0] for run in runs]
        thresholds += [run[1] for run in runs]
    owner = np.concatenate(owners)
    return replace(
        forest,
        features=tuple(features) or (Feature(derived(0).column),),
        feature=feature,
        missing_right=missing_right,
        threshold_start=offsets(np.bincount(owner, minlength=forest.n_nodes)),
        thresholds=np.concatenate(thresholds)[np.argsort(owner, kind="stable")] + 0.0,
    )


def _splits_by_feature(forest: Forest) -> list[Ints]:
    splits = np.flatnonzero(~forest.is_leaf)
    splits = splits[np.argsort(forest.feature[splits], kind="stable")]
    return np.split(splits, np.flatnonzero(np.diff(forest.feature[splits])) + 1) if len(splits) else []


def _own_cuts(forest: Forest, splits: Ints) -> tuple[Ints, Floats]:
    """Each cut of these splits, and beside it the split that holds it."""
    counts = forest.threshold_start[splits + 1] - forest.threshold_start[splits]
    return np.repeat(splits, counts), forest.thresholds[ranges(forest.threshold_start[splits], counts)]


def _fold_missing(column: Derived, old: Feature) -> tuple[Derived, tuple[float, float], Feature]:
    """Turn the values that the trees take for missing into a hole, and a first hole that acts as NaN into an interval.

    Splits on a feature with an interval keep their one cut, which every engine runs faster than a set.
    """
    if isinstance(column, CategoryMap):
        source, interval, _ = _fold_missing(column.source, Feature(old.column))
        assert isinstance(source, Number)
        return replace(column, source=source), interval, old
    if old.missing != NO_INTERVAL:
        column = column.replacing(*old.missing, np.nan)
    if column.holes and np.array_equal(column.holes[0].value, column.if_nan, equal_nan=True):
        (low, high, _), *others = column.holes
        return replace(column, holes=tuple(others)), (float(low), float(high)), Feature(old.column)
    return column, NO_INTERVAL, Feature(old.column)


def _shared_edges(column: Derived, old: Feature, thresholds: Floats, whole: bool) -> Floats:
    """Where the column jumps, whatever the split. Neighbouring labels that no cut tells apart count as one."""
    if isinstance(column, Number):
        return np.concatenate([column.hole_edges, [-np.inf, np.inf]])
    edges = np.union1d(column.keys - 1 if whole else np.nextafter(column.keys, -np.inf), column.keys)
    values = column.values[find_keys(column.keys, np.append(edges, np.inf))]
    bins = np.where(is_missing(values, *old.missing), -1, np.searchsorted(np.unique(thresholds), values))
    edges = edges[bins[:-1] != bins[1:]]
    return np.concatenate([column.source.pull(edges), column.source.hole_edges, [-np.inf, np.inf]])


def _new_cuts(view: Forest, splits: Ints, column: Derived, edges: Floats, whole: bool) -> tuple[Ints, Floats]:
    owner, x = np.repeat(splits, len(edges)), np.tile(edges, len(splits))
    if isinstance(column, Number):
        holders, thresholds = _own_cuts(view, splits)
        owner, x = np.concatenate([owner, holders]), np.concatenate([x, column.pull(thresholds)])
    x = np.floor(x) if whole else x
    order = np.lexsort((x, owner))
    owner, x = owner[order], x[order]
    # A piece runs from one place up to and including the next, so that place stands for it. No cut lies below -inf.
    right = goes_right(view, owner, column(x)) & (x > -np.inf)
    keep = _differs_from_next(right) & ~_differs_from_next(owner)
    uncut = np.setdiff1d(splits, owner[keep])
    return np.concatenate([owner[keep], uncut]), np.concatenate([x[keep], np.full(len(uncut), np.inf)])


def _differs_from_next(values: Array) -> Bools:
    return np.append(values[:-1] != values[1:], True)


def _check_size(n_thresholds: int) -> None:
    if n_thresholds > MAX_CUTS:
        raise TreeLRError(
            f"The trees split encoded labels into more than {MAX_CUTS:,} runs, which no ONNX file can hold. "
            "Group rare labels with the encoder's min_frequency, or give the labels as text rather than numbers."
        )
