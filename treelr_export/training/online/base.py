"""The frozen model under the learner: which models qualify, and their margins on new rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd

from treelr_export.errors import TreeLRError
from treelr_export.model import evaluate
from treelr_export.model.arrays import Array, Floats, Ints
from treelr_export.model.columns import UNSEEN, Rows, positions
from treelr_export.model.link import LOGISTIC, SOFTMAX, Affine
from treelr_export.model.scorer import CategoryTerm, NumberTerm, Scorer, Term
from treelr_export.training.online.learners import BOPR
from treelr_export.training.online.loop import leaf_sums

MAX_LEAF_VALUES = 20_000_000  # the state holds 192 bytes for each


def unscaled(scorer: Scorer) -> Scorer:
    """Preserves the scores. Where the link starts by scaling every margin alike, the scale moves into the weights."""
    if not scorer.link or not isinstance(step := scorer.link[0], Affine):
        return scorer
    scale = step.matrix[0, 0]
    if not np.array_equal(step.matrix, scale * np.eye(scorer.n_margins)):
        return scorer

    def scaled(term: Term) -> Term:
        term = replace(term, weights=term.weights * scale, if_missing=term.if_missing * scale)
        return replace(term, if_unseen=term.if_unseen * scale) if isinstance(term, CategoryTerm) else term

    forest = replace(scorer.forest, values=scorer.forest.values * scale)
    terms, bias = tuple(map(scaled, scorer.terms)), scorer.bias * scale + step.bias
    return unscaled(replace(scorer, forest=forest, bias=bias, terms=terms, link=scorer.link[1:]))


def check_base(scorer: Scorer, learner: str | None) -> None:
    if scorer.classes is None:
        raise TreeLRError("The model is a regressor, but only classifiers are updated online. Train it again instead.")
    if scorer.link not in (LOGISTIC, SOFTMAX):
        raise TreeLRError(
            "Only a model whose probabilities are the sigmoid or softmax of a sum can be updated online. This one "
            "averages, calibrates or normalises its scores. Put a LogisticRegression on its leaves, or train it again."
        )
    if learner == BOPR and scorer.n_margins > 1:
        raise TreeLRError(f"BOPR learns two classes, but the model has {len(scorer.classes)}. Choose another learner.")
    if scorer.forest.values.size > MAX_LEAF_VALUES:
        raise TreeLRError(
            f"The model has {scorer.forest.values.size:,} leaf weights, but at most {MAX_LEAF_VALUES:,} can be "
            "updated online. Train fewer or shallower trees."
        )


def check_scorable(scorer: Scorer, rows: Rows, row_numbers: Array | None = None) -> None:
    """Refuse a row whose margin is not finite: one step on it would ruin every weight that it reaches."""
    for term in scorer.terms:
        if not isinstance(term, NumberTerm):
            continue
        values = column_values(scorer, rows, term.column)
        if len(bad := np.flatnonzero(~np.isfinite(evaluate.term_margins(term, values)).all(axis=1))):
            found = "is empty" if np.isnan(values[bad[0]]) else f"holds {values[bad[0]]}"
            row = bad[0] + 1 if row_numbers is None else row_numbers[bad[0]]
            raise TreeLRError(
                f"Column {scorer.columns[term.column].name!r} {found} in row {row}, but the model's head needs a "
                "finite number there. Fill the cell in, or remove the row."
            )


def column_values(scorer: Scorer, rows: Rows, column: int) -> Array:
    """One column of the rows as the graph reads it: text, or numbers rounded to the input type."""
    numeric, text = positions(scorer.columns)
    if column in text:
        return rows.text[:, text.index(column)]
    with np.errstate(over="ignore"):
        return rows.numbers[:, numeric.index(column)].astype(scorer.dtype).astype(np.float64) + 0.0


@dataclass(frozen=True, eq=False)
class Distinct:
    """A column as its distinct values, so that each is looked up once."""

    values: list[Any]  # in order of arrival
    places: Ints  # (n_rows,); -1 for NaN

    @classmethod
    def of(cls, scorer: Scorer, rows: Rows, column: int) -> "Distinct":
        places, values = pd.factorize(column_values(scorer, rows, column))
        return cls(values.tolist(), places)


class Reading:
    """Some rows as one model reads them. It gives what `encode` and `evaluate.margins` would, sooner."""

    def __init__(self, scorer: Scorer, rows: Rows, ids: Mapping[int, Distinct]) -> None:
        """`ids` holds at least every text column, and every column that has a `CategoryTerm`."""
        self._scorer, self._numbers = scorer, rows.numbers
        self._numeric, self._text = positions(scorer.columns)
        codes = {}
        for column, distinct in ids.items():
            known = scorer.columns[column]
            values = map(known.codes.get, distinct.values, repeat(UNSEEN)) if known.is_text else distinct.values
            codes[column] = np.array([*values, np.nan])
        self._codes = [codes[column][ids[column].places] for column in self._text]
        self._rest = np.tile(scorer.bias, (len(rows), 1))
        for term in scorer.terms:
            if term.column in ids:
                self._rest += evaluate.term_margins(term, codes[term.column])[ids[term.column].places]
            else:
                self._rest += evaluate.term_margins(term, column_values(scorer, rows, term.column))
        self._values = np.ascontiguousarray(scorer.forest.values.T)

    def matrix(self, block: slice) -> Floats:
        with np.errstate(over="ignore"):
            numbers = self._numbers[block].astype(self._scorer.dtype, copy=False)
        if not self._text:
            return np.ascontiguousarray(numbers, np.float64)
        matrix = np.empty((len(numbers), len(self._scorer.columns)))
        matrix[:, self._numeric] = numbers
        for column, codes in zip(self._text, self._codes, strict=True):
            matrix[:, column] = codes[block]
        return matrix

    def margins(self, block: slice, reached: Ints) -> Floats:
        forest, total = self._scorer.forest, self._rest[block].copy()
        for first in sorted(set(forest.first_output.tolist())):
            own = reached if forest.width == total.shape[1] else reached.compress(forest.first_output == first, axis=1)
            for margin, values in enumerate(self._values, first):
                total[:, margin] += leaf_sums(values, own)
        return total
