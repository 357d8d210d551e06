"""A LightGBM model's columns.

LightGBM saves the labels of each pandas category column, in order, but not which columns those were. It does save
which columns it split as sets, and the range of each, and as a rule only one placing of the labels agrees with that.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treelr_export.errors import TreeLRError
from treelr_export.readers.ensembles.categories import Categories, Inputs, column_names
from treelr_export.readers.ensembles.checks import check_columns, require


def read_inputs(header: Mapping[str, str], trailer: str, label_lists: Sequence[Sequence[Any]]) -> Inputs:
    n_columns = check_columns(int(header["max_feature_idx"]) + 1)
    recorded = header["feature_names"].split(" ")
    named = recorded != [f"Column_{column}" for column in range(n_columns)]
    names = column_names(recorded if named else None, n_columns)
    if not label_lists:
        return Inputs(names, named)
    infos = header["feature_infos"].split(" ")
    require(len(infos) == n_columns, "its column ranges do not fit its columns")
    stated = re.search(r"^\[categorical_feature: ([\d,]+)\]$", trailer, re.MULTILINE)
    as_sets = {int(column) for column in stated[1].split(",")} if stated else set()
    as_sets |= {column for column, info in enumerate(infos) if info != "none" and not info.startswith("[")}
    columns = _place(label_lists, [_code_range(info) for info in infos], as_sets, names)
    pairs = zip(columns, label_lists, strict=True)
    return Inputs(names, named, {column: Categories(names[column], labels, "float64") for column, labels in pairs})


def _code_range(info: str) -> tuple[float, float] | None:
    """The least and greatest value seen in training, or None for a column that could not be split."""
    if info == "none":
        return None
    values = [float(value) for value in info.strip("[]").split(":")]
    return (min(values) if info.startswith("[") else 0, max(*values, 0))


def _place(
    label_lists: Sequence[Sequence[Any]],
    ranges: Sequence[tuple[float, float] | None],
    as_sets: set[int],
    names: Sequence[str],
) -> tuple[int, ...]:
    """The column of each list of labels."""
    all_sets_labelled = len(label_lists) >= len(as_sets)

    def fits(column: int, labels: Sequence[Any]) -> bool:
        low, high = ranges[column] or (0, -1)
        return (all_sets_labelled or column in as_sets) and low % 1 == high % 1 == 0 <= low and high < len(labels)

    def fills(column: int, labels: Sequence[Any]) -> bool:
        """Narrower, and only for text, which a column wrongly taken for numbers would refuse aloud."""
        if not all(isinstance(label, str) for label in labels):
            return fits(column, labels)
        if (seen := ranges[column]) is None:
            return fits(column, labels) and (column in as_sets or len(labels) < 2)
        # LightGBM pools rare categories, so the greatest code of a set may be lost
        return fits(column, labels) and (seen == (0, len(labels) - 1) or (column in as_sets and all_sets_labelled))

    required = as_sets if all_sets_labelled else set()
    possible = _placings(label_lists, len(ranges), required, fits)
    for found in (possible, _placings(label_lists, len(ranges), required, fills)):
        if len(found) == 1:
            return found[0]
    rivals = [(names[a], names[b]) for a, b in zip(*possible, strict=True) if a != b] if possible else []
    doubt = ", such as {!r} or {!r}".format(*rivals[0]) if rivals else ""
    raise TreeLRError(
        f"LightGBM did not record which columns were pandas categories{doubt}. Make every category column unordered "
        "and leave categorical_feature at 'auto', or replace ordered ones with their codes, and refit."
    )


def _placings(
    label_lists: Sequence[Sequence[Any]], n_columns: int, required: set[int], fits: Callable[[int, Sequence[Any]], bool]
) -> list[tuple[int, ...]]:
    """Up to two ways to give the lists to rising columns that they fit, leaving out none of the `required`."""
    ways: dict[int, list[tuple[int, ...]]] = {0: [()]}  # by the number of lists placed
    for column in range(n_columns):
        after = {} if column in required else dict(ways)
        for count, placings in ways.items():
            if count < len(label_lists) and fits(column, label_lists[count]):
                after[count + 1] = [*after.get(count + 1, []), *((*placing, column) for placing in placings)][:2]
        ways = after
    return ways.get(len(label_lists), [])
