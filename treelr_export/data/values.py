"""The rules for one value: whether it is missing, and which category it is.

Values in memory (`frames`) and cells of a file (`cells`) both follow these, so this module imports no table library.
"""

import re
import unicodedata
from decimal import Decimal
from functools import lru_cache

import numpy as np

from treelr_export.errors import TreeLRError

MISSING = ("", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "-nan", "NULL", "null", "None", "\\N")
_FLOATS = (float, np.floating)
_INTEGERS = (int, np.integer, np.bool_)
_WHOLE_FLOAT = re.compile(r"^(-?\d{1,15})[.,]0+$")  # with more digits, the float may have been rounded
_EXACT_INTEGER_LIMIT = {2: 2.0**11, 4: 2.0**24}  # by a float's size in bytes; 2**53 for the rest
_MAX_CATEGORIES_OF_MIXED_CASE = 1000


def integer_spelling(value: object) -> str:
    """A value as text, with a whole number spelled as an integer.

    pandas turns 7 into 7.0 in a column with missing values, and the two must compare equal as categories or labels.

    Examples
    --------
    >>> [integer_spelling(value) for value in (7, 7.0, "7.0", "7,00", 7.5, "007", "v1.0")]
    ['7', '7', '7', '7', '7.5', '007', 'v1.0']
    """
    if isinstance(value, _FLOATS):
        return str(int(value)) if float(value).is_integer() else str(value)
    return _WHOLE_FLOAT.sub(r"\1", str(value))


def is_null(value: object) -> bool:
    """Whether a value is None, `pandas.NA` or `pandas.NaT`."""
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def category_of_value(value: object, column: str, row: int) -> str:
    """The category for a value in memory, or "" if it is missing. `column` and `row` are for messages."""
    if isinstance(value, _FLOATS):
        number = float(value)
        if abs(number) >= _EXACT_INTEGER_LIMIT.get(getattr(value, "itemsize", 8), 2.0**53) and number.is_integer():
            raise TreeLRError(
                f"Column {column!r} holds the float {value} in row {row}, which is too large to be an exact ID: its "
                "last digits are already lost. Read the column as text or as integers (in pandas, dtype='Int64')."
            )
        return "" if number != number else integer_spelling(value)
    if is_null(value):
        return ""
    if isinstance(value, str):
        return str.__str__(value)  # a subclass, such as an enum, may print as something else
    if isinstance(value, _INTEGERS) and not isinstance(value, np.timedelta64):
        return str(value)
    if isinstance(value, Decimal) and value.is_finite():
        return str(int(value)) if value == int(value) else str(float(value))
    raise TreeLRError(
        f"Column {column!r} holds {describe_value(value)} in row {row}, but the model expects a category. "
        "Pass text or integers, spelled as they were in training."
    )


def category_of_cell(cell: str, known: frozenset[str]) -> str | None:
    """The category for a cell of a text file, or None if it is missing.

    A cell that is a `known` category stays as it is, even `NA`. Any other is trimmed and its accents are composed.
    """
    if cell in known:
        return cell
    normalized = unicodedata.normalize("NFC", cell.strip()).replace("\u00a0", " ")
    if known:
        spellings = [cell.strip(), normalized, integer_spelling(normalized)]
        if normalized.lower() in ("true", "false"):
            spellings += [normalized.title(), normalized.lower(), normalized.upper()]
        for spelling in spellings:
            if spelling in known:
                return spelling
    return None if normalized in MISSING else normalized


def similar_category(category: str, known: frozenset[str]) -> str | None:
    """A known category that differs from this one only in letter case, Unicode form or a final full stop."""
    return _by_folded_spelling(known).get(_fold(category))


def describe_value(value: object) -> str:
    """A value and its type, for a message."""
    text = str(value)[:60]
    return f"text ({text!r})" if isinstance(value, str) else f"a {type(value).__name__} ({text})"


def _fold(category: str) -> str:
    return unicodedata.normalize("NFKC", category).casefold().removesuffix(".")


@lru_cache(maxsize=256)
def _by_folded_spelling(known: frozenset[str]) -> dict[str, str]:
    if len(known) > _MAX_CATEGORIES_OF_MIXED_CASE:
        text = "".join(known)
        if text not in (text.lower(), text.upper()):
            return {}  # these are IDs, and two of them may differ in case alone
    return {_fold(category): category for category in sorted(known)}
