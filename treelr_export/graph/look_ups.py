"""Category look-ups as ONNX nodes: two LabelEncoders for all columns of an input, whatever their number.

The first numbers each distinct value. Adding the column's position gives a key for the pair, and the second finds that.
"""

from collections.abc import Sequence

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.graph.nodes import ML, Graph
from treelr_export.model.arrays import Array, Ints, offsets
from treelr_export.model.row_plan import MISSING_ID, ReadColumn, integer_ids


def starts_of(columns: Sequence[ReadColumn]) -> Ints:
    """Where each column starts in a table with a row for each category, then for missing, and then for unseen."""
    return offsets(np.array([column.n_categories + 2 for column in columns]))


def look_up(g: Graph, values: str, columns: Sequence[ReadColumn]) -> str:
    """int64, like `values`: each one's row of such a table. The columns are of one input, and for X are float64."""
    unseen = starts_of(columns)[1:] - 1
    if columns[0].input == "X":
        return _look_up_numbers(g, values, columns, unseen)
    keys = [_keys(column) for column in columns]
    return g.Add(_encode(g, values, keys, [np.arange(-len(part), 0) for part in keys]), unseen)


def _keys(column: ReadColumn) -> Array:
    """Its categories, and then the missing value."""
    if column.input == "X_text":
        return np.array([*(category.encode() for category in column.column.categories or ()), b""], object)
    ids = integer_ids(column.column)
    assert ids is not None
    return np.append(ids, MISSING_ID)


def _encode(g: Graph, x: str, keys: Sequence[Array], values: Sequence[Ints]) -> str:
    """For each column of x, the value of its key, or 0."""
    if len(keys) == 1:
        return _label_encoder(g, x, keys[0], values[0])
    numbers: dict[object, int] = {}
    pairs = [
        np.fromiter((numbers.setdefault(key, len(numbers) + 1) for key in part.tolist()), np.int64) * len(keys) + index
        for index, part in enumerate(keys)
    ]
    numbered = _label_encoder(g, x, np.array(list(numbers), keys[0].dtype), np.arange(1, len(numbers) + 1) * len(keys))
    return _label_encoder(g, g.Add(numbered, np.arange(len(keys))), np.concatenate(pairs), np.concatenate(values))


def _label_encoder(g: Graph, x: str, keys: Array, values: Ints) -> str:
    attributes = {"keys_strings" if keys.dtype == object else "keys_int64s": keys, "values_int64s": values}
    return g.add("LabelEncoder", [x], {**attributes, "default_int64": 0}, domain=ML)[0]


def _look_up_numbers(g: Graph, x: str, columns: Sequence[ReadColumn], unseen: Ints) -> str:
    """LabelEncoder has no float64 keys, so it finds the one category that a value could be, and Equal decides."""
    scales = np.array([_key_scale(column) for column in columns])
    keys, rows = [], []
    for column, scale in zip(columns, scales, strict=True):
        keys.append(np.append(column.numeric_categories * scale, 2.0**62).astype(np.int64))  # the last matches nothing
        rows.append(np.arange(-len(keys[-1]), 0))
    candidate = g.Add(_encode(g, g.cast(g.Mul(x, scales), np.int64), keys, rows), unseen)
    categories = np.concatenate([np.append(column.numeric_categories, [np.nan, np.nan]) for column in columns])
    unseen_or_missing = g.Add(unseen - 1, g.cast(g.Equal(x, x), np.int64))
    return g.Where(g.Equal(g.Gather(categories, candidate), x), candidate, unseen_or_missing)


def _key_scale(column: ReadColumn) -> float:
    """A power of two that keeps the categories distinct when they are truncated to integers below 2 ** 62."""
    max_exponent = 62 - int(np.frexp(np.abs(column.numeric_categories).max(initial=1))[1])
    for scale in (2.0 ** min(0, max_exponent), 2.0**max_exponent):
        if np.all(np.diff(np.trunc(column.numeric_categories * scale)) > 0):
            return scale
    raise TreeLRError(
        f"The categories of column {column.column.name!r} are numbers that span more than "
        "18 orders of magnitude, which the graph cannot look up exactly. Train with them as text."
    )
