"""What comes before the trees: category look-ups, and the terms of the head that read columns directly."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from itertools import pairwise

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.graph.metadata import CATEGORIES_OF, CATEGORY_IDS
from treelr_export.graph.nodes import ML, Graph, ints
from treelr_export.model.arrays import Array, Dtype, Floats, Ints, offsets
from treelr_export.model.columns import UNSEEN, positions
from treelr_export.model.evaluate import term_margins
from treelr_export.model.forest import NO_INTERVAL, Forest
from treelr_export.model.scorer import CategoryTerm, NumberTerm, Scorer

_SURROGATE = re.compile("[\ud800-\udfff]")


def _check_text(scorer: Scorer) -> None:
    """ONNX strings are UTF-8, which has no encoding for the surrogates that a Python string may hold."""
    groups = [("The column name", [column.name for column in scorer.columns]), ("The class", scorer.classes or ())]
    groups += [(f"In column {column.name!r}, the category", column.categories or ()) for column in scorer.columns]
    for kind, values in groups:
        for value in values:
            if isinstance(value, str) and _SURROGATE.search(value):
                raise TreeLRError(
                    f"{kind} {value!r} holds a lone surrogate, which an ONNX file cannot store. It usually comes from "
                    "text read in the wrong encoding. Correct the text, and train again."
                )


class Front:
    """Builds the matrix that the trees read, and the sum of the terms, from the inputs X and X_text."""

    def __init__(self, g: Graph, scorer: Scorer, dtype: Dtype) -> None:
        _check_text(scorer)
        self.g, self.scorer, self.dtype = g, scorer, dtype
        self.numeric, self.text = positions(scorer.columns)
        forest = scorer.forest
        self._used = np.unique(forest.feature[~forest.is_leaf]).tolist()
        split_on = {forest.features[index].column for index in self._used}
        with_terms = {term.column for term in scorer.terms}
        self._text_in_trees = [column for column in self.text if column in split_on]
        self._text_read = [column for column in self.text if column in split_on | with_terms]

    def tree_input(self) -> tuple[str, int, Forest]:
        """The matrix that the trees read, its width, and the forest with its features pointing into it."""
        g, forest = self.g, self.scorer.forest
        parts = ["X"] if self.numeric else []
        position = {column: index for index, column in enumerate(self.numeric + self._text_in_trees)}
        if self._text_in_trees:
            indices = [self._text_read.index(column) for column in self._text_in_trees]
            codes = np.concatenate([self._codes(column) for column in self._text_read]).astype(self.dtype)
            parts.append(g.Gather(codes, g.columns(self._category_ids, indices, len(self._text_read))))
        if not parts:
            parts.append(g.Pad("X", ints(0, 0, 0, 1)))
        features = tuple(replace(forest.features[i], column=position[forest.features[i].column]) for i in self._used)
        renumbered = replace(forest, features=features, feature=np.searchsorted(self._used, forest.feature))
        return g.join(parts), max(len(position), 1), renumbered

    def term_sum(self) -> str:
        """float64, (n_rows, n_margins): the bias and all terms."""
        terms, is_text = self.scorer.terms, set(self.text)
        parts = []
        if any(term.column in is_text for term in terms):
            tables = {column: np.zeros((len(self._codes(column)), self.scorer.n_margins)) for column in self._text_read}
            for term in terms:
                if term.column in is_text:
                    tables[term.column] += term_margins(term, self._codes(term.column))
            parts.append(self._sum_of_rows(np.concatenate(list(tables.values())), self._category_ids))
        on_numeric = [term for term in terms if term.column not in is_text]
        category_terms = [term for term in on_numeric if isinstance(term, CategoryTerm)]
        if category_terms:
            parts.append(self._category_terms(category_terms))
        number_terms = [term for term in on_numeric if isinstance(term, NumberTerm)]
        if number_terms:
            parts.append(self._number_terms(number_terms))
        return self.g.Add(reduce(self.g.Add, parts), self.scorer.bias.astype(np.float64))

    def _codes(self, column: int) -> Floats:
        """What the model reads for each category of a text column, for a missing value, and for an unseen category."""
        return np.append(np.arange(len(self.scorer.columns[column].categories or ())), [np.nan, UNSEEN])

    @cached_property
    def _category_ids(self) -> str:
        """int64, (n_rows, n_text_read): each value's index in the concatenated `_codes` of these columns."""
        text = self.g.columns("X_text", [self.text.index(column) for column in self._text_read], len(self.text))
        ids, start = [], 0
        for values, column in zip(self.g.split(text, [1] * len(self._text_read)), self._text_read, strict=True):
            categories = (*(self.scorer.columns[column].categories or ()), "")
            keys = np.array([category.encode() for category in categories], object)
            indices = start + np.arange(len(categories))
            ids.append(self._encode(values, {"keys_strings": keys}, indices, start + len(categories)))
            self.g.nodes[-1].name = CATEGORIES_OF + self.scorer.columns[column].name
            start += len(categories) + 1
        self.g.rename(self.g.join(ids), CATEGORY_IDS)
        return CATEGORY_IDS

    def _encode(self, x: str, keys: dict[str, Array], values: Ints, default: int) -> str:
        attributes = {**keys, "values_int64s": values, "default_int64": default}
        return self.g.add("LabelEncoder", [x], attributes, domain=ML)[0]

    def _sum_of_rows(self, table: Floats, ids: str) -> str:
        return self.g.ReduceSum(self.g.Gather(table, ids), ints(1), keepdims=0)

    def _values(self, terms: Sequence[CategoryTerm]) -> str:
        x = self.g.columns("X", [self.numeric.index(term.column) for term in terms], len(self.numeric))
        return x if self.dtype == "float64" else self.g.cast(x, np.float64)

    def _category_terms(self, terms: Sequence[CategoryTerm]) -> str:
        """LabelEncoder has no float64 keys, so it finds the one category that a value could be, and Equal decides."""
        g, x = self.g, self._values(terms)
        # Each term's categories, then infinity to stand for an unseen value, and NaN.
        tables = [np.append(term.categories if len(term.categories) else 0.0, [np.inf, np.nan]) for term in terms]
        starts = offsets(np.array([len(table) for table in tables]))
        scales = np.array([self._key_scale(term) for term in terms])
        keys = g.split(g.cast(g.Mul(x, scales), np.int64), [1] * len(terms))
        lookups = []
        for key, table, scale, (start, end) in zip(keys, tables, scales, pairwise(starts.tolist()), strict=True):
            known_keys = (table[:-2] * scale).astype(np.int64)
            lookups.append(self._encode(key, {"keys_int64s": known_keys}, np.arange(start, end - 2), start))
        candidate = g.join(lookups)
        unseen_or_missing = g.Sub(starts[1:] - 1, g.cast(g.Equal(x, x), np.int64))
        ids = g.Where(g.Equal(g.Gather(np.concatenate(tables), candidate), x), candidate, unseen_or_missing)
        weights = [term_margins(term, table) for term, table in zip(terms, tables, strict=True)]
        return self._sum_of_rows(np.concatenate(weights), ids)

    def _key_scale(self, term: CategoryTerm) -> float:
        """A power of two that keeps the categories distinct when they are truncated to 64-bit integers."""
        max_exponent = 62 - int(np.frexp(np.abs(term.categories).max(initial=1))[1])
        for scale in (2.0 ** min(0, max_exponent), 2.0**max_exponent):
            if np.all(np.diff(np.trunc(term.categories * scale)) > 0):
                return scale
        raise TreeLRError(
            f"The categories of column {self.scorer.columns[term.column].name!r} are numbers that span more than "
            "18 orders of magnitude, which the graph cannot look up exactly. Train with them as text."
        )

    def _number_terms(self, terms: Sequence[NumberTerm]) -> str:
        """Where and a Gather of columns are slow, so X is transposed, and Where runs once for each distinct column."""
        g = self.g
        weights, if_missing, bounds, intervals = (
            np.array([getattr(term, name) for term in terms], float)
            for name in ("weights", "if_missing", "bounds", "missing")
        )
        used, column_of_term = np.unique([self.numeric.index(term.column) for term in terms], return_inverse=True)
        columns = g.Gather(g.Transpose("X"), used)
        columns = columns if self.dtype == "float64" else g.cast(columns, np.float64)
        unscored = np.isnan(if_missing).any(axis=1)
        if unscored.all() and np.isinf(bounds).all() and all(term.missing == NO_INTERVAL for term in terms):
            return g.Gemm(g.Gather(columns, column_of_term), weights, transA=1)
        present = g.cast(g.is_present(g.Gather(columns, column_of_term), intervals[..., None]), np.float64)
        x = g.Gather(g.Where(g.Equal(columns, columns), columns, np.float64(0)), column_of_term)
        x = g.Mul(g.Min(g.Max(x, bounds[:, :1]), bounds[:, 1:]), present)
        if unscored.any():  # 0 / 0, where a missing value has no score
            x = g.Div(x, g.Max(present, 1.0 * ~unscored[:, None]))
        absent = g.Gemm(g.Sub(np.float64(1), present), np.nan_to_num(if_missing), transA=1)
        return g.Gemm(x, weights, absent, transA=1)
