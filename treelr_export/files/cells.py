"""What the cells of a text table mean: missing values, numbers however they are spelled, and labels."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from treelr_export.errors import TreeLRError

Cells: TypeAlias = Any  # an Arrow array of strings
Mark: TypeAlias = Literal[".", ","]

MISSING = ("", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "-nan", "NULL", "null", "None", "\\N")
_NO_NUMBER = (*MISSING, "na", "Null", "none", "-", "\u2013", "\u2014", ".")  # these may be labels, but never numbers
_GAPS = " '\u00a0\u202f\u2019"  # between groups of three digits
_INTEGER = r"^[+-]?\d+$"
_BOOLEAN = r"(?i)^(true|false)$"
_FLAGS = {"true": "True", "false": "False"}  # as Python spells a label
_WHOLE_FLOAT = re.compile(r"^(-?\d{1,15})[.,]0+$")  # pandas writes 7 as 7.0 in a column with gaps


def _number_pattern(decimal: str, group: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}{_GAPS}]\d{{3}})+)"
    return rf"(?i)^[+\-\x{{2212}}]?(({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d+)?|inf|infinity)$"


_NUMBER: dict[Mark, str] = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


@dataclass(frozen=True)
class Place:
    """Where some cells came from, for messages."""

    column: str
    rows: Any  # int, (n_cells,); counted from 1, below the header

    def holds(self, cells: Cells, where: Any) -> str:
        """Names the first cell for which `where` is true."""
        index = pc.index(where, True).as_py()
        return f"Column {self.column!r} holds {cells[index].as_py()[:60]!r} in row {self.rows[index]}"


@dataclass(frozen=True)
class Decimals:
    """What the rest of a file says of its decimal mark."""

    mark: Mark | None = None
    doubt_points: bool = False  # where semicolons separate the cells, 1.234 may well be a whole number


def _without(cells: Cells, markers: Collection[str]) -> Cells:
    return pc.if_else(pc.is_in(cells, pa.array(markers, cells.type)), None, cells)


def matches(cells: Cells, pattern: str) -> Any:
    return pc.match_substring_regex(cells, pattern)


def anywhere(where: Any) -> bool:
    return bool(pc.any(where).as_py())


def present(cells: Cells) -> Cells:
    """Trimmed cells of a column of numbers or times, null where they are missing."""
    return _without(pc.utf8_trim_whitespace(cells), _NO_NUMBER)


def is_number(cells: Cells) -> Any:
    return pc.or_(matches(cells, _NUMBER["."]), matches(cells, _NUMBER[","]))


def marks_shown(cells: Cells) -> list[Mark]:
    """The decimal marks that some cell cannot be read without."""
    point, comma = matches(cells, _NUMBER["."]), matches(cells, _NUMBER[","])
    only: dict[Mark, Any] = {".": pc.and_not(point, comma), ",": pc.and_not(comma, point)}
    return [mark for mark, where in only.items() if anywhere(where)]


def to_numbers(cells: Cells, place: Place, decimals: Decimals, kind: Any = None) -> Any:
    """Correctly rounded float64, or the integer type `kind`. Null where a cell is missing."""
    kind = kind or pa.float64()
    if decimals.mark == "." or (decimals.mark is None and not decimals.doubt_points):
        for prepare in (lambda same: same, present):
            try:
                plain = prepare(cells)
                plain.slice(0, 64).cast(kind)  # a failing cast is slow, so try a few cells first
                return plain.cast(kind)
            except pa.ArrowInvalid:
                continue
    cells = present(cells)
    if anywhere(flags := matches(cells, _BOOLEAN)):
        cells = pc.if_else(flags, pc.if_else(matches(cells, "^[tT]"), "1", "0"), cells)
    mark = _mark(cells, place, decimals)
    if anywhere(wrong := pc.invert(matches(cells, _NUMBER[mark]))):
        raise TreeLRError(
            f"{place.holds(cells, wrong)}, but a number is expected. Fix the cell, or leave it empty if it is missing."
        )
    cells = pc.replace_substring_regex(cells, rf"^\+|[{_GAPS}{',' if mark == '.' else '.'}]", "")
    return pc.replace_substring(pc.replace_substring(cells, ",", "."), "\u2212", "-").cast(kind)


def _mark(cells: Cells, place: Place, decimals: Decimals) -> Mark:
    shown = marks_shown(cells)
    if len(shown) == 1:
        return shown[0]
    if shown or decimals.mark:
        return decimals.mark or "."
    doubtful = pc.and_(is_number(cells), matches(cells, "[.,]" if decimals.doubt_points else ","))
    if anywhere(doubtful):
        raise TreeLRError(
            f"{place.holds(cells, doubtful)}, and nothing in the file shows whether that mark is for decimals or "
            "thousands. Save the file with commas between cells, decimal points and no thousands separators."
        )
    return "."


def is_formula(cells: Cells) -> Any:
    """Whether a spreadsheet would run a cell, or would but for apostrophes before it."""
    signed_number = r"^'*\s*[+-](\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*$"
    return pc.and_not(matches(cells, r"(?s)^'*(\s*[=+\-@].|[\t\r])"), matches(cells, signed_number))


def guard_formulas(cells: Cells) -> Cells:
    """Put an apostrophe before what a spreadsheet would run, so that it stays text."""
    if not anywhere(matches(cells, r"^['\s=+\-@]")):
        return cells
    return pc.if_else(is_formula(cells), pc.binary_join_element_wise("'", cells, ""), cells)


def unguard_formulas(cells: Cells) -> Cells:
    """The inverse of `guard_formulas`."""
    if not anywhere(guarded := pc.starts_with(cells, "'")):
        return cells
    return pc.if_else(pc.and_(guarded, is_formula(cells)), pc.utf8_slice_codeunits(cells, 1), cells)


def as_typed(cells: Cells) -> Cells:
    return _without(cells, [""])


def to_labels(cells: Cells, known: frozenset[str] = frozenset()) -> Cells:
    """Trimmed text, null where it is missing. A cell among the `known` labels stays as it is, even `NA`."""
    if not known:
        return _without(pc.utf8_trim_whitespace(cells), MISSING)

    def label(cell: str) -> str | None:
        trimmed = cell.strip()
        for spelling in (cell, trimmed, _WHOLE_FLOAT.sub(r"\1", trimmed), _FLAGS.get(trimmed.lower())):
            if spelling in known:
                return spelling
        return None if trimmed in MISSING else trimmed

    encoded = cells.dictionary_encode()
    return pa.array(map(label, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


class Survey:
    """The type of a column, from all its cells, seen a block at a time."""

    def __init__(self) -> None:
        self._n_numbers = self._n_words = 0  # distinct cells, summed over the blocks
        self._n_cells = self._n_word_cells = 0
        self._first_word = ""
        self._integers, self._is_id = True, False

    def see(self, cells: Cells, place: Place) -> None:
        cells = present(cells)
        distinct = pc.unique(cells).drop_null()
        words = distinct.filter(pc.invert(is_number(distinct)))
        self._n_numbers += len(distinct) - len(words)
        self._n_words += len(words)
        self._n_cells += len(cells) - cells.null_count
        if len(words):
            where = pc.is_in(cells, words)
            self._n_word_cells += pc.sum(where).as_py()
            self._first_word = self._first_word or place.holds(cells, where)
        self._integers &= not anywhere(pc.invert(matches(distinct, _INTEGER)))
        self._is_id |= anywhere(matches(distinct, r"^0\d"))
        long = distinct.filter(matches(distinct, r"^[+-]?\d{19,}$")).to_pylist()
        self._is_id |= any(len(cell) > 20 or abs(int(cell)) >= 2**63 for cell in long)

    def kind(self) -> Any:
        """int64, float64 or string. Integers with leading zeros, or too long for int64, are IDs and stay text."""
        if not self._n_words:
            if self._integers and self._n_numbers:
                return pa.string() if self._is_id else pa.int64()
            return pa.float64()
        if self._n_numbers >= 10 * self._n_words and self._n_cells >= 20 * self._n_word_cells and not self._is_id:
            raise TreeLRError(
                f"{self._first_word}, but nearly all its other cells are numbers. Fix the cell, leave it empty if "
                "it is missing, or name the column as one of IDs."
            )
        return pa.string()
