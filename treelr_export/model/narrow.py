"""A wide model as a narrow one plus a dot product, so that evaluating it costs what its trees use.

A column is *linear* if no split reads it and its terms, if it has any, only multiply it by a weight. Where a model has
many of those, the narrow scorer leaves all but a few out. It equals the model on rows that hold 0 in the rest.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from treelr_export.model import evaluate
from treelr_export.model.arrays import Floats, Ints
from treelr_export.model.columns import Rows, encode
from treelr_export.model.compact import on_columns, split_columns
from treelr_export.model.csr import SparseRows, numbers_in
from treelr_export.model.forest import NO_INTERVAL
from treelr_export.model.scorer import NumberTerm, Scorer

MAX_LINEAR_COLUMNS = 256  # a model with no more of them is its own narrow scorer
_N_LINEAR_KEPT = 16  # their weights let generated rows keep the sigmoid from saturating


@dataclass(frozen=True, eq=False)
class Narrowed:
    scorer: Scorer  # the narrow one
    kept: Ints  # its numeric columns. These three index the model's `Rows.numbers`
    weighted: Ints  # the columns left out that have a term
    unread: Ints  # the columns left out that have none
    weights: Floats  # (n_weighted, n_margins)
    if_missing: Floats  # (n_weighted, n_margins)

    @classmethod
    def of(cls, scorer: Scorer) -> "Narrowed":
        is_numeric = np.array([column.categories is None for column in scorer.columns])
        is_linear, has_term = is_numeric.copy(), np.zeros_like(is_numeric)
        is_linear[split_columns(scorer.forest)] = False
        linear = []
        for term in scorer.terms:
            if isinstance(term, NumberTerm) and term.missing == NO_INTERVAL and term.bounds == (-np.inf, np.inf):
                linear.append(term)
            else:
                is_linear[term.column] = False
        columns = np.array([term.column for term in linear], np.int64)
        has_term[columns] = True
        weights, if_missing = np.zeros((2, len(scorer.columns), scorer.n_margins))
        if linear:
            np.add.at(weights, columns, np.array([term.weights for term in linear]))
            np.add.at(if_missing, columns, np.array([term.if_missing for term in linear]))
        candidates = np.flatnonzero(is_linear)
        if len(candidates) > MAX_LINEAR_COLUMNS:
            candidates = candidates[np.argsort(~weights[candidates].any(axis=1), kind="stable")[:_N_LINEAR_KEPT]]
        is_linear[candidates] = False
        weighted = is_linear & has_term
        return cls(
            scorer=on_columns(scorer, np.flatnonzero(~is_linear)),
            kept=np.flatnonzero(~is_linear[is_numeric]),
            weighted=np.flatnonzero(weighted[is_numeric]),
            unread=np.flatnonzero((is_linear & ~has_term)[is_numeric]),
            weights=weights[weighted],
            if_missing=if_missing[weighted],
        )

    @property
    def n_numeric(self) -> int:
        """Of the model."""
        return len(self.kept) + len(self.weighted) + len(self.unread)

    @property
    def is_wide(self) -> bool:
        return len(self.kept) < self.n_numeric

    def widen(self, rows: Rows) -> Rows:
        """Rows of the narrow scorer as rows of the model, with 0 in the columns left out."""
        if not self.is_wide:
            return rows
        arrays = rows.numbers.ravel(), np.tile(self.kept, len(rows)), np.arange(len(rows) + 1) * len(self.kept)
        return SparseRows(sparse.csr_matrix(arrays, (len(rows), self.n_numeric)), rows.text)

    def matrix(self, rows: Rows) -> Floats:
        """The model's rows, encoded for the narrow scorer."""
        return encode(self.scorer.columns, Rows(numbers_in(rows, self.kept), rows.text))

    def margins(self, rows: Rows, leaves: Ints | None = None) -> Floats:
        """As `evaluate.margins` of the model."""
        margins = evaluate.margins(self.scorer, self.matrix(rows), leaves)
        if not len(self.weighted):
            return margins
        present = sparse.csr_matrix(rows.numbers[:, self.weighted], dtype=np.float64)
        missing = present.copy()
        missing.data = np.isnan(present.data).astype(np.float64)
        missing.eliminate_zeros()
        present.data[np.isnan(present.data)] = 0
        total: Floats = margins + present @ self.weights + missing @ self.if_missing
        return total

    def scores(self, rows: Rows, leaves: Ints | None = None) -> Floats:
        return evaluate.apply_link(self.scorer.link, self.margins(rows, leaves))
