"""Convert columns of text to numbers and categories, and infer which of these a column holds.

Arrow's cast parses every number. The patterns here first remove what it does not accept: thousands separators,
currency signs and accounting negatives. Types are inferred from all rows, where Arrow's streaming reader uses only
its first block, and reads the ID 007 as 7.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Floats, Ints
from treelr_export.model.categories import MISSING, KnownCategories

Cells: TypeAlias = pa.StringArray
DecimalMark: TypeAlias = Literal[".", ","]

_MISSING_NUMBER = (*MISSING, "na", "Null", "none", "-", "\u2013", "\u2014", ".")  # missing in a column of numbers
_DIGIT_SEPARATORS = " '\u00a0\u202f\u2019"  # between groups of three digits
_CURRENCY = "$€£¥"
_BOOLEAN = r"(?i)^(true|false)$"
_INTEGER = r"^[+-]?\d+$"


def _number_pattern(decimal: str, group: str) -> str:
    """A number, also in accounting style: with a currency sign, and negative by brackets or a trailing minus."""
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}{_DIGIT_SEPARATORS}]\d{{3}})+)"
    digits = rf"(({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d+)?|inf|infinity)"
    amount = rf"([{_CURRENCY}] ?-?{digits}|{digits}([ \x{{a0}}]?[{_CURRENCY}])?)"
    return rf"(?i)^([+\-\x{{2212}}]?{amount}|\({amount}\)|{amount}-)$"


_NUMBER: dict[DecimalMark, str] = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


@dataclass(frozen=True)
class CellLocation:
    """The column name and row numbers of some cells, for messages."""

    column: str
    rows: Ints  # (n_cells,); counted from 1, below the header

    def describe_first(self, cells: Cells, mask: pa.BooleanArray) -> str:
        """The start of a message that names the first cell for which `mask` is true."""
        index = pc.index(mask, True).as_py()
        return f"Column {self.column!r} holds {cells[index].as_py()[:60]!r} in row {self.rows[index]}"


@dataclass(frozen=True)
class Decimals:
    """The decimal mark that the first rows of a file show, if any."""

    mark: DecimalMark | None = None
    doubt_points: bool = False  # in a file separated by semicolons, 1.234 may mean 1234


def _to_null(cells: Cells, markers: Collection[str]) -> Cells:
    return pc.if_else(pc.is_in(cells, pa.array(markers, cells.type)), None, cells)


def matches(cells: Cells, pattern: str) -> pa.BooleanArray:
    return pc.match_substring_regex(cells, pattern)


def any_true(mask: pa.BooleanArray) -> bool:
    return bool(pc.any(mask).as_py())


def trimmed(cells: Cells) -> Cells:
    """Strip whitespace in a column of numbers or times, and turn missing values into null."""
    return _to_null(pc.utf8_trim_whitespace(cells), _MISSING_NUMBER)


def is_number(cells: Cells) -> pa.BooleanArray:
    return pc.or_(matches(cells, _NUMBER["."]), matches(cells, _NUMBER[","]))


def decimal_marks(cells: Cells) -> list[DecimalMark]:
    """Each decimal mark that is the only valid reading of at least one cell."""
    point, comma = matches(cells, _NUMBER["."]), matches(cells, _NUMBER[","])
    requires: dict[DecimalMark, pa.BooleanArray] = {".": pc.and_not(point, comma), ",": pc.and_not(comma, point)}
    return [mark for mark, mask in requires.items() if any_true(mask)]


def to_numbers(cells: Cells, location: CellLocation, decimals: Decimals, dtype: pa.DataType) -> pa.Array:
    """Parse as int64 or correctly rounded float64. Null where a cell is missing."""
    if decimals.mark == "." or (decimals.mark is None and not decimals.doubt_points):
        for trim in (False, True):
            try:
                plain = trimmed(cells) if trim else cells
                plain.slice(0, 64).cast(dtype)  # a failing cast is slow, so try a few cells first
                numbers = plain.cast(dtype)
                is_nan = pc.is_nan(numbers)
                return pc.if_else(is_nan, None, numbers) if any_true(is_nan) else numbers
            except pa.ArrowInvalid:
                continue
    cells = trimmed(cells)
    is_boolean = matches(cells, _BOOLEAN)
    if any_true(is_boolean):
        cells = pc.if_else(is_boolean, pc.if_else(matches(cells, "^[tT]"), "1", "0"), cells)
    mark = _decimal_mark(cells, location, decimals)
    invalid = pc.invert(matches(cells, _NUMBER[mark]))
    if any_true(invalid):
        raise TreeLRError(
            f"{location.describe_first(cells, invalid)}, but a number is expected. "
            "Fix the cell, or leave it empty if it is missing."
        )
    thousands = "," if mark == "." else "."
    cells = pc.replace_substring_regex(cells, rf"^\+|[{_DIGIT_SEPARATORS}{_CURRENCY}{thousands}]", "")
    cells = pc.replace_substring_regex(cells, r"^\((.*)\)$|^(.*)-$", r"-\1\2")
    return pc.replace_substring(pc.replace_substring(cells, ",", "."), "\u2212", "-").cast(dtype)


def parse_numbers(texts: list[str], column: str, rows: Ints) -> Floats:
    """`to_numbers` for text in memory. NaN where it is missing."""
    numbers = to_numbers(pa.array(texts, pa.string()), CellLocation(column, rows), Decimals(), pa.float64())
    floats: Floats = numbers.to_numpy(zero_copy_only=False)
    return floats


def _decimal_mark(cells: Cells, location: CellLocation, decimals: Decimals) -> DecimalMark:
    shown = decimal_marks(cells)
    if len(shown) == 1:
        return shown[0]
    if shown or decimals.mark:
        return decimals.mark or "."
    ambiguous = pc.and_(is_number(cells), matches(cells, "[.,]" if decimals.doubt_points else ","))
    if any_true(ambiguous):
        raise TreeLRError(
            f"{location.describe_first(cells, ambiguous)}, and nothing else shows whether that mark is for "
            "decimals or thousands. Write numbers with decimal points and no thousands separators, and a file with "
            "commas between cells."
        )
    return "."


def as_typed(cells: Cells) -> Cells:
    """Unchanged text, in which only an empty cell is missing."""
    return _to_null(cells, [""])


def to_categories(cells: Cells, location: CellLocation, known: frozenset[str] = frozenset()) -> Cells:
    """The category that each cell spells, given those that a model knows. Null where it is missing."""
    if not known and pc.all(pc.string_is_ascii(cells)).as_py():
        return _to_null(pc.utf8_trim_whitespace(cells), MISSING)
    encoded = cells.dictionary_encode()
    categories = map(_known_categories(known).of_text, encoded.dictionary.to_pylist())
    return as_typed(pa.array(categories, pa.string())).take(encoded.indices)


_known_categories = lru_cache(maxsize=256)(KnownCategories)  # so that a file's blocks share the indexes


class TypeInference:
    """Infers a column's type. Call `update` with every block, and then `dtype`."""

    def __init__(self) -> None:
        self._n_numbers = self._n_words = 0  # distinct cells, summed over the blocks
        self._n_cells = self._n_word_cells = 0
        self._first_word = ""
        self._all_integers = True
        self._all_percentages = True
        self._is_id = False

    def update(self, cells: Cells, location: CellLocation) -> None:
        cells = trimmed(cells)
        distinct = pc.unique(cells).drop_null()
        words = distinct.filter(pc.invert(is_number(distinct)))
        self._n_numbers += len(distinct) - len(words)
        self._n_words += len(words)
        self._n_cells += len(cells) - cells.null_count
        if len(words):
            is_word = pc.is_in(cells, words)
            self._n_word_cells += pc.sum(is_word).as_py()
            self._first_word = self._first_word or location.describe_first(cells, is_word)
        self._all_percentages &= not any_true(pc.invert(matches(words, r"^-?[\d.,]+\pZ?%$")))
        self._all_integers &= not any_true(pc.invert(matches(distinct, _INTEGER)))
        self._is_id |= any_true(matches(distinct, r"^0\d"))
        long = distinct.filter(matches(distinct, r"^[+-]?\d{19,}$")).to_pylist()
        self._is_id |= any(len(cell) > 20 or abs(int(cell)) >= 2**63 for cell in long)

    def dtype(self) -> pa.DataType:
        """int64, float64 or string. Integers with leading zeros, or too long for int64, are IDs and stay text."""
        if not self._n_words:
            if self._all_integers and self._n_numbers:
                return pa.string() if self._is_id else pa.int64()
            return pa.float64()
        if self._all_percentages and self._n_words >= 10:
            raise TreeLRError(
                f"{self._first_word}, a percentage. Save the column as plain numbers, in the scale that the model will "
                "receive, or declare it an ID column."
            )
        few_words = self._n_word_cells == 1 or self._n_numbers >= 10 * self._n_words
        if few_words and self._n_cells >= 20 * self._n_word_cells and not self._is_id:
            raise TreeLRError(
                f"{self._first_word}, but nearly all its other cells are numbers. Fix the cell, leave it empty if "
                "it is missing, or declare the column an ID column."
            )
        return pa.string()
