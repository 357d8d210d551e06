"""Leave out the input columns that no score depends on."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from treelr_export.model.arrays import Ints
from treelr_export.model.forest import Feature, Forest
from treelr_export.model.scorer import NumberTerm, Scorer, Term


def compact(scorer: Scorer) -> tuple[Scorer, Ints]:
    """The scorer on the columns that it uses, and their positions. Preserves every leaf, and every margin but NaN."""
    kept = used_columns(scorer)
    return on_columns(scorer, kept), kept


def used_columns(scorer: Scorer) -> Ints:
    """The columns of the splits and of the terms that add something, in order; or else the first, as an input."""
    in_terms = np.array([term.column for term in scorer.terms if not is_idle(term)], np.int64)
    used = np.union1d(split_columns(scorer.forest), in_terms)
    return used if len(used) else np.zeros(1, np.int64)


def split_columns(forest: Forest) -> Ints:
    return np.unique(np.array([forest.features[index].column for index in _split_features(forest)], np.int64))


def is_idle(term: Term) -> bool:
    """Whether it adds 0 to every row that the model scores, as for a column that never occurred in training."""
    if any(term.weights.ravel().tolist()) or not all(
        value == 0 or value != value for value in term.if_missing.tolist()
    ):
        return False
    return isinstance(term, NumberTerm) or not term.if_unseen.any()


def without_idle_terms(scorer: Scorer, *, outside: Collection[int]) -> Scorer:
    return replace(scorer, terms=tuple(term for term in scorer.terms if term.column in outside or not is_idle(term)))


def on_columns(scorer: Scorer, kept: Ints) -> Scorer:
    """The scorer without its other columns and their terms. `kept` is increasing, and has every column of a split."""
    if len(kept) == len(scorer.columns):
        return scorer
    position = {column: index for index, column in enumerate(kept.tolist())}
    forest = with_columns_at(scorer.forest, position)
    return replace(
        scorer,
        columns=tuple(scorer.columns[column] for column in position),
        forest=replace(forest, features=forest.features or (Feature(0),)),
        terms=tuple(replace(term, column=position[term.column]) for term in scorer.terms if term.column in position),
    )


def with_columns_at(forest: Forest, position: Mapping[int, int]) -> Forest:
    """The forest with only the features that it splits on, each reading its column's new position."""
    used = _split_features(forest)
    features = tuple(replace(forest.features[i], column=position[forest.features[i].column]) for i in used)
    return replace(forest, features=features, feature=np.searchsorted(used, forest.feature))


def _split_features(forest: Forest) -> list[int]:
    features: list[int] = np.unique(forest.feature[~forest.is_leaf]).tolist()
    return features
