"""Score a table, a dict or a list of dicts on the kernel, which reads each column where the caller keeps it.

The kernel reads a value only where `frames.to_rows` would surely read the same. Any other column comes back
*undecided*: one of an unusual type, or with text such as ` Private` or `NA` that may be another spelling of a category
or of a missing value. Python then converts that column alone, or raises, and the kernel runs again.
"""

import sys
from functools import cached_property
from typing import Any

import numpy as np

from treelr_export.data.frames import Table, categories_of, column_indices, numbers_of, table_of
from treelr_export.data.in_place import arrow_batches, arrow_columns, source_of
from treelr_export.kernel.rows.reading import ABSENT_KEY, INPUT, KINDS
from treelr_export.kernel.runtime import Kernel
from treelr_export.model.arrays import Array
from treelr_export.model.columns import Column, Rows
from treelr_export.model.row_plan import INPUTS
from treelr_export.predictor.row_reader import RowReader
from treelr_export.predictor.tasks import Tasks

_MATRICES = (np.ndarray, Rows)
_FLOAT32 = np.dtype(np.float32)
_INPUT_WORDS = np.dtype([(name, np.uint64) for name in INPUT.names or ()])  # with addresses as integers


class ColumnScorer:
    """`kernel` reads columns. `positions` has, for each of them, its position in its input."""

    def __init__(self, kernel: Kernel, positions: list[int], reader: RowReader, tasks: Tasks) -> None:
        self._kernel, self._reader, self._tasks = kernel, reader, tasks
        signature = reader.signature
        self._in_feed = list(zip((INPUTS[index] for index in kernel.columns["input"]), positions, strict=True))
        index_of = {name: index for index, name in enumerate(signature.names)}
        self._keys: list[Any] = [sys.intern(signature.inputs[name][position]) for name, position in self._in_feed]
        self._indices = [index_of[key] for key in self._keys]  # among the model's columns
        self._columns = [reader.columns[index] for index in self._indices]
        self._one_row = (1, kernel.n_outputs)
        self._names = frozenset(signature.names)
        self._spellings: list[Array] = []  # keeps alive what `template` points at

    @cached_property
    def template(self) -> Array:
        """What the kernel is told of each column of the caller's."""
        template = np.zeros(len(self._columns), _INPUT_WORDS)
        for entry, column in zip(template, self._columns, strict=True):
            if column.is_text:
                slots, entry["n_spelling_slots"] = self._kernel.spelling_slots(column.known.spellings())
                self._spellings.append(slots)
                entry["is_text"], entry["spellings"] = True, slots.ctypes.data
                entry["all_numbers"] = column.known.all_numbers
                entry["nan_is_undecided"] = any(column.known.read_as_nan)
        return template

    def exact_scores(self, rows: Rows) -> Array:
        """As the graph scores its inputs: text that is not exactly a category is unseen."""
        feed, template = self._reader.signature.feed(rows), np.zeros(len(self._columns), _INPUT_WORDS)
        template["kind"][self._kernel.columns["input"] == INPUTS.index("X_int")] = KINDS.index("ids")
        scores = self._empty(len(rows))
        undecided = self._run(template, [feed[name][:, at] for name, at in self._in_feed], None, scores)
        assert not undecided
        return scores

    def try_row(self, X: object) -> Array | None:
        """The scores of a dict that is one row, if the kernel can read it."""
        if type(X) is not dict or not self._keys:  # with no value read, it could be a dict of columns
            return None
        scores = np.empty(self._one_row, _FLOAT32)
        undecided = self._kernel.score_columns(self.template, self._keys, X, scores, 0)
        return scores if undecided is None or (_only_absent(undecided) and X.keys() <= self._names) else None

    def try_scores(self, X: Any, first_row: int) -> Array | None:
        """None for input that has no columns or keys to read in place."""
        signature, scores = self._reader.signature, None
        if (names := arrow_columns(X)) is not None:
            scores = self._try_arrow(X, column_indices(signature.names, names, signature.named))
        elif type(X) is list and X and type(X[0]) is dict:
            return self._try_rows(X) if signature.named else None
        elif type(X) is np.ndarray and X.ndim == 2 and X.shape[1] == len(signature.names):
            return self._table_scores(Table(signature.names, len(X), lambda index: X[:, index]), first_row)
        table = table_of(X) if scores is None else None
        return scores if table is None else self._table_scores(table, first_row)

    def _try_rows(self, X: list[Any]) -> Array | None:
        scores = self._empty(len(X))
        undecided = self._kernel.score_columns(self.template, self._keys, X, scores, 0)
        if undecided is None or (_only_absent(undecided) and self._names.issuperset(set().union(*X))):
            return scores
        return None

    def _try_arrow(self, X: Any, indices: list[int]) -> Array | None:
        sources, scores, done = [indices[index] for index in self._indices], self._empty(len(X)), 0
        for batch, n_rows in arrow_batches(X):
            if self._run(self.template, sources, batch, scores[done : done + n_rows]):
                return None
            done += n_rows
        return scores if done == len(scores) else None

    def _table_scores(self, table: Table, first_row: int) -> Array:
        signature, template = self._reader.signature, self.template
        indices = column_indices(signature.names, table.names, signature.named)
        columns = [table.column(indices[index]) for index in self._indices]
        sources, scores = list(map(source_of, columns)), self._empty(table.n_rows)
        for index in template["nan_is_undecided"].nonzero()[0].tolist():  # pandas may have read a category as missing
            if hasattr(columns[index], "isna") and columns[index].isna().any():
                sources[index] = None
        while undecided := self._run(template, sources, None, scores):
            template = template.copy()
            for index in sorted(undecided, key=self._indices.__getitem__):
                template[index], sources[index] = 0, _converted(columns[index], self._columns[index], first_row)
        return scores

    def _run(self, template: Array, sources: list[Any], rows: object, scores: Array) -> set[int]:
        """Fill `scores`, or return the columns that are undecided."""
        score = self._kernel.score_columns
        results = self._tasks.map(lambda part: score(template, sources, rows, scores[part], part.start), len(scores))
        return {index for flags in results if flags for index, flag in enumerate(flags) if flag}

    def _empty(self, n_rows: int) -> Array:
        return np.empty((n_rows, self._kernel.n_outputs), _FLOAT32)


def may_have_columns(X: object) -> bool:
    """False for the input that is plainly a matrix."""
    return type(X[0]) is dict if type(X) is list and X else not isinstance(X, _MATRICES)


def _only_absent(undecided: bytes) -> bool:
    """Whether some values were read, and the others' keys were absent."""
    return 0 in undecided and not undecided.strip(bytes([0, ABSENT_KEY]))


def _converted(values: Any, column: Column, first_row: int) -> Array:
    """In a form that the kernel always reads."""
    if column.is_text:
        return categories_of(values, column.name, first_row, column.known)
    return np.asarray(numbers_of(values, column.name, first_row), np.float64)
