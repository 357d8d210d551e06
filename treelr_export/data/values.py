"""Convert a column of values in memory to numbers or categories, by the rules that cells of a file follow.

It imports no table library, except to parse text that is not a plain number.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from decimal import Decimal

import numpy as np

from treelr_export.data.column_names import listed
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array
from treelr_export.model.categories import KnownCategories

NUMERIC_KINDS = "fiub"
_PLAIN_NUMBERS = {float, int, bool, type(None), np.float32, np.float64, np.int32, np.int64}
_FLOATS = (float, np.floating)
_INTEGERS = (int, np.integer, np.bool_)
_WHOLE_FLOAT = re.compile(r"^(-?\d{1,15})[.,]0+$")  # with more digits, the float may have been rounded
_EXACT_INTEGER_LIMIT = {2: 2.0**11, 4: 2.0**24}  # by a float's size in bytes; 2**53 for the rest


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
                "last digits are already lost. Read the column as text or as integers (in pandas, dtype=str)."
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


def to_strings(values: Array, name: str, first_row: int, known: KnownCategories | None) -> Array | list[str]:
    """Each value as text, or "" if it is missing. A number or boolean is spelled as its `known` category is."""
    if values.dtype.kind in "iub":
        strings = list(map(str, np.asarray(values).tolist()))
        if isinstance(values, np.ma.MaskedArray):
            strings = np.where(np.ma.getmaskarray(values), "", np.array(strings, object)).tolist()
    elif (types := set(map(type, values)) if values.dtype == object else {values.dtype.type}) <= {str}:
        return values
    else:
        strings = [
            value if type(value) is str else category_of_value(value, name, row)
            for row, value in enumerate(values, first_row)
        ]
        if known and known.read_as_nan:
            is_nan = [not text and _is_nan(value) for text, value in zip(strings, values, strict=True)]
            refuse_lost_category(np.array(is_nan), strings, name, first_row, known)
        if types <= {str, np.str_, type(None)}:
            return strings
    if known is None or not known.by_value or known.by_value.keys().isdisjoint(strings):
        return strings
    return _as_known(values, strings, name, first_row, known)


def _as_known(values: Array, strings: list[str], name: str, first_row: int, known: KnownCategories) -> list[str]:
    """`strings`, with each that came from a number or boolean replaced by the one category that it fits."""
    is_text = [isinstance(value, str) for value in values] if values.dtype == object else [False] * len(values)
    respellings = {text: known.by_value[text][0] for text in known.by_value.keys() & set(strings)}
    ambiguous = set(filter(known.is_ambiguous, respellings))
    for row, text in enumerate(strings if ambiguous else ()):
        if text in ambiguous and not is_text[row]:
            raise TreeLRError(
                f"Column {name!r} holds {values[row]} in row {first_row + row}, which has lost the "
                f"spelling that tells categories such as {listed(known.by_value[text], 4)} apart. Pass the column as "
                f"text, as in pandas.read_csv(..., dtype={{{name!r}: str}})."
            )
    return [text if keep else respellings.get(text, text) for text, keep in zip(strings, is_text, strict=True)]


def _is_nan(value: object) -> bool:
    """Whether a value that is missing is pandas' way of saying so."""
    return value is not None and not isinstance(value, str)


def refuse_lost_category(
    is_nan: Array, texts: Collection[str], name: str, first_row: int, known: KnownCategories
) -> None:
    """Refuse NaN where the model knows a category such as `NA`, unless `texts` show that their reader kept those."""
    if is_nan.any() and set(known.read_as_nan).isdisjoint(texts):
        raise TreeLRError(
            f"Column {name!r} holds NaN in row {first_row + is_nan.argmax()}, which could be a missing value or the "
            f"model's category {known.read_as_nan[0]!r}, since pandas reads both as NaN. Read the file with "
            "keep_default_na=False, or, if the value is missing, pass '' for it, as with fillna('')."
        )


def to_floats(values: Array, name: str, first_row: int) -> Array:
    """Integers past 2**53 are rounded, as every training library rounds them. Longer IDs belong in text columns."""
    if values.dtype.kind in NUMERIC_KINDS:
        return np.where(values.mask, np.nan, values.data) if isinstance(values, np.ma.MaskedArray) else values
    if set(map(type, values)) <= _PLAIN_NUMBERS:
        with suppress(OverflowError):
            return values.astype(np.float64)
    numbers, needs_parsing = np.empty(len(values)), False
    for row, value in enumerate(values):
        try:
            if isinstance(value, np.datetime64 | np.timedelta64 | np.complexfloating):
                raise TypeError
            numbers[row] = np.nan if is_null(value) or (isinstance(value, str) and not value) else float(value)
        except (TypeError, ValueError, OverflowError):
            if not isinstance(value, str):
                raise TreeLRError(
                    f"Column {name!r} holds {describe_value(value)} in row {first_row + row}, but the model expects a "
                    "number. Fix the value, or leave it empty if it is missing."
                ) from None
            needs_parsing = True
    if needs_parsing:
        from treelr_export.data.cells import parse_numbers

        rows = np.flatnonzero([isinstance(value, str) for value in values])
        numbers[rows] = parse_numbers(values[rows].tolist(), name, first_row + rows)
    return numbers


def describe_value(value: object) -> str:
    """A value and its type, for a message."""
    text = str(value)[:60]
    return f"text ({text!r})" if isinstance(value, str) else f"a {type(value).__name__} ({text})"
