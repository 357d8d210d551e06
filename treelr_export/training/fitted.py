"""A trained model as it is pickled, and how Python scores it: with the margins and leaves of the trees' library."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from treelr_export.kernel.denormals import keeping_denormals
from treelr_export.model.arrays import Array, Floats, Ints
from treelr_export.model.columns import Column, Rows, encode
from treelr_export.model.evaluate import apply_link, term_margins
from treelr_export.model.link import IDENTITY, LOGISTIC, SOFTMAX, Link
from treelr_export.model.scorer import ClassLabel, Term
from treelr_export.readers.source import Ensemble, Source
from treelr_export.training.problem import Task

FORMAT_VERSION = 2
LINKS: dict[Task, Link] = {"binary": LOGISTIC, "multiclass": SOFTMAX, "regression": IDENTITY}
BLOCK_ROWS = 8192
_LARGEST = float(np.finfo(np.float32).max)


def slots(codes: Array, n_categories: int) -> Ints:
    """A text column's codes as indices: one slot for each category, then one for missing, then one for unseen."""
    return np.where(np.isnan(codes), n_categories, np.where(codes < 0, n_categories + 1, codes)).astype(np.int64)


def tree_slots(codes: Array, n_categories: int) -> Ints:
    """`slots` with unseen counted as missing, which keeps a split on ordered categories to one threshold."""
    return np.minimum(slots(codes, n_categories), n_categories)


@dataclass(frozen=True, eq=False)
class _Stored:
    def __getstate__(self) -> dict[str, Any]:
        """Only the fields, and nothing that was cached from them."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, eq=False)
class Encoding:
    """How one feature of the trees comes from one column."""

    column: int
    table: Floats | None = None  # for text, the feature's value for each of the `tree_slots`
    fill: float = np.nan  # for numbers, what replaces a missing value

    def apply(self, values: Array) -> Array:
        if self.table is not None:
            return self.table[tree_slots(values, len(self.table) - 1)]
        return np.where(np.isnan(values), self.fill, np.clip(values, -_LARGEST, _LARGEST))


@dataclass(frozen=True, eq=False)
class Member(_Stored):
    """One fitted ensemble. It adds `scale` times its library's margins, and the weight of each leaf reached."""

    trees: Any  # an XGBoost Booster from the default search, or a fitted clone of the user's estimator
    encodings: tuple[Encoding, ...]
    scale: float = 0.0  # only a Booster has one; the margins of other trees are in their leaf weights
    leaf_weights: Floats | None = None  # (n_leaves, n_margins), in the order of `leaf_indices`

    @cached_property
    def ensemble(self) -> Ensemble:
        from treelr_export.readers.ensembles import read_ensemble

        return read_ensemble(self.trees, missing=np.nan, sparse=False)

    def features(self, matrix: Array) -> Array:
        return np.column_stack([encoding.apply(matrix[:, encoding.column]) for encoding in self.encodings])

    def leaf_ids(self, features: Array) -> Ints:
        """(n_rows, n_trees), as the library numbers them."""
        return self.ensemble.apply(self._native(features))

    def leaf_indices(self, features: Array) -> Ints:
        """(n_rows, n_trees): the leaves reached, as indices into `leaf_weights`."""
        return self.ensemble.scorer.forest.leaf_index(self.leaf_ids(features))

    def own_scores(self, features: Array) -> Floats:
        """What the library's `predict_proba` or `predict` returns."""
        return np.asarray(self.ensemble.predict(self._native(features)), np.float64)

    def margins(self, features: Array) -> Floats:
        """(n_rows, n_margins), or a column of zeros if the member adds nothing."""
        total = np.zeros((len(features), 1))
        if self.scale:
            booster_margins = self.trees.inplace_predict(features, predict_type="margin")
            total = self.scale * np.asarray(booster_margins, np.float64).reshape(len(features), -1)
        if self.leaf_weights is not None:
            blocks = (features[start : start + BLOCK_ROWS] for start in range(0, len(features), BLOCK_ROWS))
            added = [sum(self.leaf_weights[leaf] for leaf in self.leaf_indices(block).T) for block in blocks]
            total = total + np.vstack(added)
        return total

    def _native(self, features: Array) -> object:
        return self.ensemble.native(Rows(features, np.empty((len(features), 0), object)))


@dataclass(frozen=True, eq=False)
class Fitted(_Stored):
    """`link(bias + members + terms)`; or, with `own_scores`, whatever the one member's library predicts."""

    task: Task
    columns: tuple[Column, ...]
    members: tuple[Member, ...]
    terms: tuple[Term, ...]
    bias: Floats  # (n_margins,)
    own_scores: bool = False  # True for head="none" on the user's trees, or where nothing improved on them

    @cached_property
    def sources(self) -> dict[tuple[ClassLabel, ...] | None, Source]:
        """This model as the exporter reads it, by its classes; cached because reading the trees is slow."""
        return {}

    def matrix(self, rows: Rows) -> Floats:
        """Numbers are rounded to float32 before anything reads them, as they are in the graph's input."""
        with np.errstate(over="ignore"):
            return encode(self.columns, Rows(rows.numbers.astype(np.float32), rows.text))

    @keeping_denormals()
    def scores(self, rows: Rows) -> Floats:
        """(n_rows, n_classes) probabilities, or (n_rows, 1) predictions."""
        step = 8 * BLOCK_ROWS
        return np.vstack([self._scores(self.matrix(rows[start : start + step])) for start in range(0, len(rows), step)])

    def leaf_ids(self, rows: Rows) -> Ints:
        """(n_rows, n_trees). A model with no trees exports as one tree of one leaf."""
        matrix = self.matrix(rows)
        ids = [member.leaf_ids(member.features(matrix)) for member in self.members]
        return np.hstack(ids) if ids else np.zeros((len(rows), 1), np.int64)

    def _scores(self, matrix: Floats) -> Floats:
        if self.own_scores:
            return self.members[0].own_scores(self.members[0].features(matrix))
        margins = np.tile(self.bias, (len(matrix), 1))
        for member in self.members:
            margins += member.margins(member.features(matrix))
        for term in self.terms:
            margins += term_margins(term, matrix[:, term.column])
        return apply_link(LINKS[self.task], margins)
