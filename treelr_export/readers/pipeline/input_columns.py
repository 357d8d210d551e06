"""The model's input columns. Which are text, and with what labels, is learnt from the steps that read them."""

from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Floats
from treelr_export.model.columns import Column, Rows, positions
from treelr_export.readers.pipeline.derived import Number
from treelr_export.readers.pipeline.symbolic import BoundEnsemble, ReferenceRows, SymbolicTable

_EXACT_INTEGERS = 2**53


def is_blank(label: object) -> bool:
    """Whether a label is one of the ways to spell a missing cell."""
    return label is None or label is pd.NA or label == "" or label != label


class InputColumns:
    def __init__(self, names: Sequence[str], *, named: bool) -> None:
        self.names, self.named = list(names), named
        self.codes: dict[int, dict[str, int]] = {}  # each text column's labels; a code never changes
        self.bound: list[BoundEnsemble] = []
        self.objects: set[int] = set()  # an encoder of Python objects raises when it is given floats
        self._numeric: set[int] = set()
        self._integers: set[int] = set()  # text columns whose labels are integers in Python
        self._blank: dict[int, Any] = {}  # how a missing cell was spelled in training
        self._one_blank: set[int] = set()  # columns whose blanks an imputer turns into one spelling
        self._places = {name: place for place, name in enumerate(self.names)}

    @property
    def typed(self) -> set[int]:
        """The columns that some part reads as numbers or as text."""
        return self._numeric | set(self.codes)

    def place_of(self, name: str) -> int:
        """A column's position. A new name becomes a further input."""
        if name not in self._places:
            self._places[name] = len(self.names)
            self.names.append(name)
        return self._places[name]

    def column(self, place: int) -> Column:
        return Column(self.names[place], tuple(self.codes[place]) if place in self.codes else None)

    def read_as_number(self, column: int) -> None:
        self._numeric.add(column)
        self._check_kind(column)

    def read_as_text(self, column: int, labels: Iterable[str]) -> Floats:
        """The labels' codes."""
        codes = self.codes.setdefault(column, {})
        self._check_kind(column)
        return np.array([codes.setdefault(label, len(codes)) for label in labels], np.float64)

    def keys(self, source: Number, labels: Array) -> Floats:
        """What `source` holds for each of a step's labels: the number itself, a text's code, or NaN for a blank."""
        column = source.column
        if labels.dtype.kind not in "biufOU":
            raise self._unsupported(column, str(labels.dtype))
        blank = np.array([is_blank(label) for label in labels.tolist()], np.bool_)
        for label in labels[blank]:
            self.spell_blank(column, label)
        keys, named = np.full(len(labels), np.nan), labels[~blank].tolist()
        kinds = set(map(type, named))
        integers = all(issubclass(kind, Integral) for kind in kinds)
        if named and all(issubclass(kind, str) for kind in kinds):
            keys[~blank] = self.read_as_text(column, map(str, named))
        elif named and integers and source.is_raw and self._needs_text(column, named):
            self._integers.add(column)
            keys[~blank] = self.read_as_text(column, map(str, named))
        elif all(issubclass(kind, Real | np.bool_) for kind in kinds):
            keys[~blank] = named
            if named:
                self.read_as_number(column)
        else:
            raise self._unsupported(column, " and ".join(sorted(kind.__name__ for kind in kinds)))
        return keys

    def spell_blank(self, column: int, spelling: Any) -> None:
        """Note how a step knows a missing cell of this column."""
        known = self._blank.setdefault(column, spelling)
        alike = str(known) == str(spelling) or "<NA>" in (str(known), str(spelling))
        if not alike and column not in self._one_blank:
            raise TreeLRError(
                f"The model tells {known!r} from {spelling!r} in column {self.names[column]!r}, but the graph takes "
                "both as a missing cell. Replace both with NaN, or one with a name such as 'none', and refit."
            )

    def fill_key(self, source: Number, fill: Array) -> float:
        """The key of an imputer's one fill value."""
        if is_blank(fill[0]):
            self._one_blank.add(source.column)
        return float(self.keys(source, fill)[0])

    def table(self, columns: Sequence[int], *, sparse: bool, float32: bool, for_trees: bool = True) -> SymbolicTable:
        """Some of the inputs, untouched. `for_trees` gives pandas categories where an ensemble was fitted on them."""

        def run(batch: ReferenceRows) -> Any:
            with np.errstate(over="ignore"):
                numbers = batch.matrix[:, list(columns)].astype(np.float32 if float32 else np.float64)
            others = {column: self._labels(column, batch.text[column]) for column in columns if column in batch.text}
            for column in self.objects.intersection(columns) - others.keys():
                others[column] = pd.Series(batch.matrix[:, column], dtype=object)
            for bound in self.bound if for_trees else ():
                others |= _categories(bound, batch)
            return self._native(numbers, columns, others, sparse)

        blocks = tuple(Number(column) for column in columns)
        return SymbolicTable(blocks, run, sparse=(sparse and not self.named) or None, float32=float32, is_input=True)

    def _native(self, numbers: Array, columns: Sequence[int], others: dict[int, Any], as_sparse: bool) -> Any:
        """The columns as the user's own code would pass them: a frame, an array or a sparse matrix."""
        if not self.named and others.keys().isdisjoint(columns):
            return sparse.csr_matrix(numbers) if as_sparse else numbers
        frame = pd.DataFrame(numbers, columns=[self.names[column] for column in columns] if self.named else None)
        for place, column in enumerate(columns):
            if column in others:
                frame.isetitem(place, others[column])
        return frame

    def _labels(self, column: int, cells: Array) -> Any:
        labels = cells.astype(object)
        if column in self._integers:
            labels[:] = [int(cell) if cell.removeprefix("-").isdecimal() else cell for cell in cells]
        labels[cells == ""] = self._blank.get(column, np.nan)
        return pd.Series(labels, dtype=object)

    def _needs_text(self, column: int, integers: list[int]) -> bool:
        return column in self.codes or max(map(abs, integers)) >= _EXACT_INTEGERS

    def _check_kind(self, column: int) -> None:
        if column in self.codes and column in self._numeric:
            raise TreeLRError(
                f"One part of the model reads column {self.names[column]!r} as numbers and another as text, but an "
                "input of the graph is one or the other. Check that the parts belong together, or give each a column."
            )

    def _unsupported(self, column: int, kind: str) -> TreeLRError:
        return TreeLRError(
            f"Column {self.names[column]!r} has labels of type {kind}, but the graph takes only numbers and text. "
            "Convert the column to one of those and refit."
        )


def rows_for(columns: Sequence[Column], table: SymbolicTable, batch: ReferenceRows) -> Rows:
    """What an ensemble would be given, apart from one-hot and other safe columns, which are left at zero."""
    numeric, text = positions(columns)
    matrix = np.zeros((len(batch), len(columns)))
    for place, values in table.unsafe_columns(batch):
        matrix[:, place] = values
    cells = np.empty((len(batch), len(text)), object)
    for index, place in enumerate(text):
        source = table.derived(place)
        cells[:, index] = batch.text[source.column]
    return Rows(matrix[:, numeric] if text else matrix, cells)


def _categories(bound: BoundEnsemble, batch: ReferenceRows) -> dict[int, Any]:
    """The input columns that reach an ensemble as pandas categories or labels, in the form that it was fitted on."""
    ensemble = bound.ensemble
    table, columns = bound.table, ensemble.scorer.columns
    first = ensemble.native(rows_for(columns, table, batch[:1]))
    if not hasattr(first, "iloc") or all(dtype.kind != "O" for dtype in first.dtypes):
        return {}
    frame = ensemble.native(rows_for(columns, table, batch))
    dtypes = frame.dtypes.tolist()
    return {
        block.column: frame.iloc[:, place]
        for place, block in table.blocks_with_offsets()
        if isinstance(block, Number) and block.is_raw and dtypes[place].kind == "O"
    }
