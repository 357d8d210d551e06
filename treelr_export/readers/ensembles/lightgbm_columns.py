"""A LightGBM model's input columns.

LightGBM saves the category list of each pandas category column, in order, but not which columns those were. It does
save which columns have categorical (set) splits, and each column's range. Usually only one assignment of lists to
columns agrees with both.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence

from treelr_export.data.column_names import search
from treelr_export.errors import TreeLRError
from treelr_export.readers.ensembles.common import check_columns, require
from treelr_export.readers.ensembles.inputs import Categories, EnsembleInputs, column_names


def read_inputs(
    header: Mapping[str, str],
    trailer: str,
    category_lists: Sequence[Sequence[object]],
    category_columns: Collection[str] | None,
) -> EnsembleInputs:
    """`category_columns` names the pandas categories in the user's frame, if there is one."""
    n_columns = check_columns(int(header["max_feature_idx"]) + 1)
    recorded = header["feature_names"].split(" ")
    named = recorded != [f"Column_{column}" for column in range(n_columns)]
    names = column_names(recorded if named else None, n_columns)
    if not category_lists:
        return EnsembleInputs(names, named)
    infos = header["feature_infos"].split(" ")
    require(len(infos) == n_columns, "its column ranges do not fit its columns")
    stated = re.search(r"^\[categorical_feature: ([\d,]+)\]$", trailer, re.MULTILINE)
    set_columns = {int(column) for column in stated[1].split(",")} if stated else set()
    set_columns |= {column for column, info in enumerate(infos) if info != "none" and not info.startswith("[")}
    ranges = [_code_range(info) for info in infos]
    in_sample = {index for index in search(list(category_columns or ()), names) if index is not None}
    columns = _assign_columns(category_lists, ranges, set_columns, names, in_sample)
    pairs = zip(columns, category_lists, strict=True)
    categories = {column: Categories(names[column], values, "float64") for column, values in pairs}
    return EnsembleInputs(names, named, categories)


def _code_range(info: str) -> tuple[float, float] | None:
    """The least and greatest value seen in training, or None for a column that could not be split."""
    if info == "none":
        return None
    values = [float(value) for value in info.strip("[]").split(":")]
    return (min(values) if info.startswith("[") else 0, max(*values, 0))


def _assign_columns(
    category_lists: Sequence[Sequence[object]],
    ranges: Sequence[tuple[float, float] | None],
    set_columns: set[int],
    names: Sequence[str],
    in_sample: set[int],
) -> tuple[int, ...]:
    """The index of the column that each category list belongs to."""
    sets_have_lists = len(category_lists) >= len(set_columns)

    def fits(column: int, categories: Sequence[object]) -> bool:
        low, high = ranges[column] or (0, -1)
        holds_codes = low % 1 == 0 and high % 1 == 0 and low >= 0 and high < len(categories)
        return holds_codes and (sets_have_lists or column in set_columns)

    def fits_strictly(column: int, categories: Sequence[object]) -> bool:
        """A stricter match, for string categories only, where a wrong match raises an error."""
        if not all(isinstance(category, str) for category in categories):
            return fits(column, categories)
        code_range = ranges[column]
        if code_range is None:
            return fits(column, categories) and (column in set_columns or len(categories) < 2)
        # LightGBM pools rare categories, so the greatest code of a set may be lost
        may_be_pooled = column in set_columns and sets_have_lists
        return fits(column, categories) and (may_be_pooled or code_range == (0, len(categories) - 1))

    required = set_columns if sets_have_lists else set()
    possible = _assignments(category_lists, len(ranges), required, fits)

    def fits_sample(column: int, categories: Sequence[object]) -> bool:
        return column in in_sample and fits(column, categories)

    for test in (fits, fits_sample, fits_strictly):
        assignments = _assignments(category_lists, len(ranges), required, test)
        if len(assignments) == 1:
            return assignments[0]
    ambiguous = [(names[a], names[b]) for a, b in zip(*possible, strict=True) if a != b] if possible else []
    example = ", such as {!r} or {!r}".format(*ambiguous[0]) if ambiguous else ""
    raise TreeLRError(
        f"LightGBM did not record which columns were pandas categories{example}. Call to_onnx(model, X) with a data "
        "frame such as it was fitted on. Or replace ordered categories with their codes, and refit."
    )


def _assignments(
    category_lists: Sequence[Sequence[object]],
    n_columns: int,
    required: set[int],
    fits: Callable[[int, Sequence[object]], bool],
) -> list[tuple[int, ...]]:
    """Up to two assignments of the lists, in order, to columns that they fit. Every `required` column gets a list."""
    by_count: dict[int, list[tuple[int, ...]]] = {0: [()]}  # by the number of lists assigned
    for column in range(n_columns):
        extended = {} if column in required else dict(by_count)
        for count, assignments in by_count.items():
            if count < len(category_lists) and fits(column, category_lists[count]):
                longer = [(*assignment, column) for assignment in assignments]
                extended[count + 1] = (extended.get(count + 1, []) + longer)[:2]
        by_count = extended
    return by_count.get(len(category_lists), [])
