"""Named groups of columns, as `--group` spells them."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from treelr_export.data.column_names import listed, search
from treelr_export.errors import TreeLRError


def parse_groups(specs: Sequence[str], features: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """`NAME=COLUMN,COLUMN,PATTERN*` to each name's columns, in the table's order. A name given twice gathers both."""
    groups: dict[str, set[str]] = {}
    for spec in specs:
        name, _, members = spec.partition("=")
        wanted = [members] if members in features else [word.strip() for word in members.split(",") if word.strip()]
        if not name.strip() or not wanted:
            raise TreeLRError(f"--group {spec!r} needs a name and columns, as in --group history=clicks_7d,views_*.")
        for word in wanted:
            groups.setdefault(name.strip(), set()).update(_matches(word, name.strip(), features))
    for name, columns in groups.items():
        if len(columns) == len(features):
            raise TreeLRError(f"The group {name!r} holds every column, so nothing is left without it. Make it smaller.")
    return {name: tuple(column for column in features if column in columns) for name, columns in groups.items()}


def _matches(word: str, group: str, features: Sequence[str]) -> list[str]:
    (place,) = search([word], features)
    if place is not None:
        return [features[place]]
    if found := [column for column in features if fnmatchcase(column.casefold(), word.casefold())]:
        return found
    raise TreeLRError(f"The group {group!r} names {word!r}, which is not a feature. Choose from {listed(features)}.")
