"""Find a model's columns among a table's."""

import difflib
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence

from treelr_export.errors import TreeLRError


def loosely(name: str) -> str:
    """A name without the differences that saving and typing bring. LightGBM stores `a b` as `a_b`."""
    return "_".join(unicodedata.normalize("NFC", name).replace("_", " ").split()).casefold()


_SPELLINGS: tuple[Callable[[str], str], ...] = (str, lambda name: name.replace(" ", "_"), loosely)


def numbered(n_columns: int) -> tuple[str, ...]:
    """The names of columns that have none, as pandas gives them."""
    return tuple(map(str, range(n_columns)))


def search(wanted: Sequence[str], found: Sequence[str]) -> list[int | None]:
    """The place of each wanted name, or None. The closest spelling wins, and no column serves two names."""
    places: dict[str, int] = {}
    for spell in _SPELLINGS:
        if not (pending := [name for name in dict.fromkeys(wanted) if name not in places]):
            break
        free, taken = defaultdict(list), set(places.values())
        for place, name in enumerate(found):
            if place not in taken:
                free[spell(name)].append(place)
        for name in pending:
            matches = free.pop(spell(name), [])
            if len(matches) > 1:
                raise TreeLRError(
                    f"Column {name!r} could be any of {listed([found[place] for place in matches])}. "
                    "Rename or remove all but one."
                )
            if matches:
                places[name] = matches[0]
    return [places.get(name) for name in wanted]


def find_columns(wanted: Sequence[str], found: Sequence[str]) -> list[int]:
    """The place of each wanted name. Refuses if one is missing."""
    places = search(wanted, found)
    if missing := [name for name, place in zip(wanted, places, strict=True) if place is None]:
        close = difflib.get_close_matches(missing[0], [name for name in found if name not in wanted], 1, 0.75)
        raise TreeLRError(
            f"{'Columns' if missing[1:] else 'Column'} {listed(missing)} {'are' if missing[1:] else 'is'} missing. "
            f"The table has {listed(found)}. "
            + (f"Is {close[0]!r} meant to be {missing[0]!r}?" if close else "Add or rename what is missing.")
        )
    return [place for place in places if place is not None]


def model_columns(wanted: Sequence[str], found: Sequence[str], *, named: bool) -> list[int]:
    """Where a model's columns are: by name, or by position if one side has no names and the counts are equal."""
    if named and tuple(found) != numbered(len(found)):
        return find_columns(wanted, found)
    places = [place for place in search(wanted, found) if place is not None]
    if len(places) == len(wanted):
        return places
    if len(found) != len(wanted):
        raise TreeLRError(
            f"The model reads {len(wanted)} columns, but the table has {len(found)}, and the "
            f"{'table' if named else 'model'} has no column names to match. "
            f"Give only the model's columns, in its order{': ' + listed(wanted) if named else ''}."
        )
    return list(range(len(wanted)))


def listed(names: Sequence[str], limit: int = 12) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(repr(name[:60]) for name in names[:limit]) + more if names else "no columns"
