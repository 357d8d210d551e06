"""Which of a model's categories a value is. Files and every container in memory follow this one rule.

Readers change spellings: ours trims ` Private`, and pandas reads `02` as 2, `TRUE` as True and `NA` as NaN. A model may
have been trained through one reader and be scored through another, so a value that is not a known category is compared
with the categories again, by ever looser spellings. Each index for that is built when a value first needs it, in one
pass, and holds only the categories that it spells differently.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from itertools import filterfalse
from typing import TypeAlias

# Text that stands for a missing value, unless the model knows it as a category. pandas' list is the first.
_PANDAS_MISSING = (
    *("NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "NULL", "null", "None"),
    *("NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
MISSING = ("", "?", "NAN", "\\N", *_PANDAS_MISSING)
_MISSING = frozenset(MISSING)
_MAX_CATEGORIES_OF_MIXED_CASE = 1000  # more are IDs, of which two may differ in case alone
_WHOLE_NUMBER = re.compile(r"([+-]?)(\d+)(?:\.0*|,(?!000$)0+)?", re.ASCII)
_NUMBER = re.compile(r"[+-]?((\d+(\.\d*|,(?!\d{3}$)\d+)?|\.\d+)(e[+-]?\d+)?|inf|infinity)", re.ASCII | re.IGNORECASE)
_Index: TypeAlias = dict[str, list[str]]  # from a spelling to the categories that have it


class KnownCategories:
    """The categories that a model knows in one text column. "" stands for a missing value throughout.

    Examples
    --------
    >>> known = KnownCategories({"Private", "NA", "02"})
    >>> [known.of_text(text) for text in (" Private", "PRIVATE", "NA", "?", " new")]
    ['Private', 'Private', 'NA', '', 'new']
    >>> known.by_value["2"]
    ['02']
    """

    def __init__(self, categories: Collection[str]) -> None:
        self._categories = categories  # a set or a dict, which is shared and not copied

    def of_text(self, text: str) -> str:
        """The known category that `text` spells, "" if it is missing, or else the text as a new category.

        Text is never refused. If it fits two categories, the model tells such spellings apart, so it is a third one.
        Training does the same with a spelling that is too rare to keep.
        """
        if text in self._categories:
            return text
        trimmed = _trimmed(text)
        if not trimmed:
            return ""
        if trimmed in self._categories:
            return trimmed
        fits: Sequence[str] = self._by_trimmed.get(trimmed, ())
        if not fits:
            if trimmed in _MISSING:
                return ""
            number = _number(trimmed) if self.all_numbers else _whole_number(trimmed)
            if number and not _overflows(trimmed, number):
                fits = self._fits(number, self._by_number)
                if fits and not self.all_numbers:
                    fits = [category for category in fits if _whole_number(category.strip())]
            elif self._by_folded is not None:
                fits = self._fits(_folded(trimmed), self._by_folded)
        return fits[0] if len(fits) == 1 else trimmed

    def respellings(self, texts: Iterable[str]) -> dict[str, str]:
        """`of_text` for each distinct text that it changes."""
        unknown = set(texts).difference(self._categories)
        return {text: category for text in unknown if (category := self.of_text(text)) != text}

    @cached_property
    def by_value(self) -> _Index:
        """For a number or boolean, as Python prints it, the categories that a reader could have turned into it.

        A value that is absent here is the category that it prints as, or is unseen.
        """
        index = {number: list(self._fits(number, self._by_number)) for number in self._by_number}
        booleans = self._index(lambda category: _trimmed(category).title() if _is_boolean(category) else None)
        for word, digit in (("False", "0"), ("True", "1")):
            words, digits = self._fits(word, booleans), self._fits(digit, self._by_number)
            index[word], index[digit] = [*words, *digits], list(digits or words)  # Arrow reads 1 beside TRUE as True
        return {value: fits for value, fits in index.items() if fits and fits != [value]}

    def is_ambiguous(self, value: str) -> bool:
        """Whether a key of `by_value` fits several categories, or an ID such as `12e45678` whose digits it has lost."""
        first, *others = self.by_value[value]
        has_exponent = "e" in first.lower() and not _is_boolean(first)
        return bool(others) or (has_exponent and (not self.all_numbers or _overflows(first, value)))

    @cached_property
    def read_as_nan(self) -> list[str]:
        """The categories that `pandas.read_csv` turns into NaN."""
        return [text for text in _PANDAS_MISSING if text in self._categories]

    def spellings(self) -> list[str]:
        """The texts that the kernel compares an unseen value with, to tell whether `of_text` might still match it.

        These are the categories, the markers of a missing value, and the normalized forms of both numbers and
        categories that are not ASCII. `kernel.rows.spellings` says which differences the comparison ignores.
        """
        not_ascii = [_trimmed(category) for category in self._categories if not category.isascii()]
        numbers = filterfalse(str.isdigit, self._categories) if self.all_numbers else ()
        others = [*not_ascii, *map(_folded, not_ascii), *filter(None, map(_number, map(str.strip, numbers)))]
        return [*self._categories, *MISSING, *others]

    def _fits(self, spelling: str, index: _Index) -> Sequence[str]:
        others = index.get(spelling, ())
        return [spelling, *others] if spelling and spelling in self._categories else others

    def _index(self, respell: Callable[[str], str | None]) -> _Index:
        index: _Index = {}
        for category in self._categories:
            if (spelling := respell(category)) and spelling != category:
                index.setdefault(spelling, []).append(category)
        return index

    @cached_property
    def _by_trimmed(self) -> _Index:
        return self._index(_trimmed)

    @cached_property
    def _by_number(self) -> _Index:
        return self._index(lambda category: _number(category.strip()))

    @cached_property
    def _by_folded(self) -> _Index | None:
        if len(self._categories) - ("" in self._categories) > _MAX_CATEGORIES_OF_MIXED_CASE:
            text = "".join(self._categories)
            if text not in (text.lower(), text.upper()):
                return None
        return self._index(lambda category: _folded(_trimmed(category)))

    @cached_property
    def all_numbers(self) -> bool:
        """In any other column, such as versions or hexadecimal IDs, `1.10` is not `1.1` and `1e2` is not `100`."""
        return all(text in _MISSING or _number(text) for text in map(str.strip, self._categories))


def _trimmed(text: str) -> str:
    """Without surrounding whitespace, and with accents composed."""
    return text.strip() if text.isascii() else unicodedata.normalize("NFC", text.strip()).replace("\u00a0", " ")


def _folded(text: str) -> str:
    """Without letter case, compatibility forms such as full-width letters, or a final full stop."""
    return (text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()).removesuffix(".")


def _is_boolean(text: str) -> bool:
    return text.strip().lower() in ("true", "false")


def _whole_number(text: str) -> str | None:
    """Without leading zeros, a plus sign or a fraction of zeros. None for other text."""
    if text.isalnum():
        return (text.lstrip("0") or "0") if text.isdigit() and text.isascii() else None
    if whole := _WHOLE_NUMBER.fullmatch(text):
        digits = whole[2].lstrip("0")
        return whole[1].strip("+") + digits if digits else "0"
    return None


def _number(text: str) -> str | None:
    """The number that the text spells, as Python prints it, and a whole one as an integer. None for other text."""
    if whole := _whole_number(text):
        return whole
    if not _NUMBER.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return str(int(number)) if number.is_integer() and abs(number) < 2**53 else str(number)


def _overflows(text: str, number: str) -> bool:
    """Whether the text has an exponent and comes to 0 or infinity, as many hexadecimal IDs do."""
    return number in ("0", "inf", "-inf") and "e" in text.lower()
