"""What the cells of a text table mean: missing values, numbers however they are spelled, and labels."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from treelr_export.errors import TreeLRError

Cells: TypeAlias = Any  # an Arrow array of strings
Mark: TypeAlias = Literal[".", ","]

MISSING = ("", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "-nan", "NULL", "null", "None", "\\N")
_NO_NUMBER = (*MISSING, "na", "Null", "none", "-", "\u2013", "\u2014", ".")  # these may be labels, but never numbers
_GAPS = " '\u00a0\u202f\u2019"  # between groups of three digits
_CURRENCY = "$€£¥"
_MOST_CATEGORIES = 1000
_BOOLEAN = r"(?i)^(true|false)$"
_WHOLE_FLOAT = re.compile(r"^(-?\d{1,15})[.,]0+$")  # pandas writes 7 as 7.0 in a column with gaps


def _number_pattern(decimal: str, group: str) -> str:
    """Also as a ledger writes it: with a currency sign, and a negative in brackets or with the minus last."""
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}{_GAPS}]\d{{3}})+)"
    digits = rf"(({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d+)?|inf|infinity)"
    amount = rf"([{_CURRENCY}] ?-?{digits}|{digits}([ \x{{a0}}]?[{_CURRENCY}])?)"
    return rf"(?i)^([+\-\x{{2212}}]?{amount}|\({amount}\)|{amount}-)$"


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
        for tidied in (False, True):
            try:
                plain = present(cells) if tidied else cells
                plain.slice(0, 64).cast(kind)  # a failing cast is slow, so try a few cells first
                numbers = plain.cast(kind)
                return pc.if_else(nan, None, numbers) if anywhere(nan := pc.is_nan(numbers)) else numbers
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
    cells = pc.replace_substring_regex(cells, rf"^\+|[{_GAPS}{_CURRENCY}{',' if mark == '.' else '.'}]", "")
    cells = pc.replace_substring_regex(cells, r"^\((.*)\)$|^(.*)-$", r"-\1\2")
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


def _loosely(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


@lru_cache(maxsize=256)
def _by_loose_spelling(known: frozenset[str]) -> dict[str, str]:
    """Nothing for many labels that use both cases: those are IDs, and two may well differ in case alone."""
    if len(known) > _MOST_CATEGORIES and (text := "".join(known)) not in (text.lower(), text.upper()):
        return {}
    return {_loosely(label): label for label in sorted(known)}


def to_labels(cells: Cells, place: Place, known: frozenset[str] = frozenset()) -> Cells:
    """Trimmed text with composed accents, or null. A cell among the `known` labels stays as it is, even `NA`."""

    def label(cell: str) -> str | None:
        if cell in known:
            return cell
        tidy = unicodedata.normalize("NFC", cell.strip()).replace("\u00a0", " ")
        flags = (tidy.title(), tidy.lower(), tidy.upper()) if tidy.lower() in ("true", "false") else ()
        spellings = (cell.strip(), tidy, _WHOLE_FLOAT.sub(r"\1", tidy), *flags) if known else ()
        found = next((spelling for spelling in spellings if spelling in known), None if tidy in MISSING else tidy)
        if known and found and found not in known and (like := _by_loose_spelling(known).get(_loosely(found))):
            raise TreeLRError(
                f"{place.holds(cells, pc.equal(cells, cell))}, which the model does not know, though it knows "
                f"{like!r}. Spell it that way. If it is another label, pass Parquet, whose text is taken as it is."
            )
        return found

    if not known and pc.all(pc.string_is_ascii(cells)).as_py():
        return _without(pc.utf8_trim_whitespace(cells), MISSING)
    encoded = cells.dictionary_encode()
    return pa.array(map(label, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)
