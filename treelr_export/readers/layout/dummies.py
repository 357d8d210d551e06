"""A head fitted on `pandas.get_dummies` columns, whose names record the layout: `<prefix><tree>_<leaf>`."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
from sklearn.preprocessing import OneHotEncoder

from treelr_export._format import counted
from treelr_export.model.forest import Forest
from treelr_export.readers.layout.stack import Stack, encoded_leaves, leaf_table, named_place, side_by_side
from treelr_export.readers.pipeline.assembly import Assembly, assemble, inputs_of
from treelr_export.readers.pipeline.heads import Reading, read_predictor
from treelr_export.readers.pipeline.input_columns import InputColumns
from treelr_export.readers.pipeline.introspect import end_of
from treelr_export.readers.pipeline.steps.encoders import encode
from treelr_export.readers.pipeline.symbolic import SymbolicTable
from treelr_export.readers.pipeline.trace import Stated, Trace

_LEAF = re.compile(r"(?P<stem>.*?)(?P<tree>\d{1,9})(?P<tail>\D*)_(?P<leaf>\d{1,9})(?:\.0)?", re.DOTALL)

LeafColumns = dict[int, tuple[int, int]]  # a position among the head's columns to its tree and leaf id


def leaf_dummies(stack: Stack, given: Stated) -> LeafColumns | None:
    """The head's leaf columns, if exactly one family of its names fits the trees."""
    names = getattr(end_of(stack.parts.head, 0), "feature_names_in_", None)
    if names is None or stack.ensemble is None or stack.parts.encoders:
        return None
    scorer = given.ensemble(stack.ensemble).scorer
    inputs = {column.name for column in scorer.columns}
    families: dict[tuple[str, str], LeafColumns] = defaultdict(dict)
    for place, name in enumerate(names):
        if (match := _LEAF.fullmatch(name)) and name not in inputs and name.rpartition("_")[0] not in inputs:
            families[match["stem"], match["tail"]][place] = int(match["tree"]), int(match["leaf"])
    counted_from = (
        {place: (tree - first, leaf) for place, (tree, leaf) in family.items()}
        for family in families.values()
        for first in (0, 1)
    )
    fitting = [columns for columns in counted_from if _fits(columns, scorer.forest)]
    return fitting[0] if len(fitting) == 1 else None


def assemble_dummies(stack: Stack, leaves: LeafColumns, given: Stated) -> Assembly:
    head = stack.parts.head
    names = end_of(head, 0).feature_names_in_.tolist()

    def read(trace: Trace, float32: bool) -> tuple[Reading, SymbolicTable]:
        inputs = trace.inputs
        whole = inputs.table(range(len(inputs.names)), sparse=given.sparse, float32=float32)
        order = sorted(leaves, key=leaves.__getitem__)
        ids: dict[int, list[int]] = defaultdict(list)
        for place in order:
            ids[leaves[place][0]].append(leaves[place][1])
        encoder = _encoder([np.array(labels) for labels in ids.values()])
        tables = [encoded_leaves(encoder, leaf_table(stack, whole, trace, list(ids)), trace, noted=False)]
        others = {place: name for place, name in enumerate(names) if place not in leaves}
        for column, labels in _other_columns(others, inputs, given).items():
            if None in labels:
                order.append(labels.pop(None))
                tables.append(inputs.table([column], sparse=False, float32=False, for_trees=False))
            if labels:
                table, places = _label_dummies(column, labels, trace)
                order += places
                tables.append(table)
        trace.description[f"get_dummies: {counted(len(leaves), 'leaf column')}, known by name"] = None
        table = side_by_side(tables, head).select(np.argsort(order).tolist())
        return read_predictor(head, table, trace), table

    return assemble(
        head, lambda: inputs_of(stack.parts.trees, given), read, given, "its parts, each run by its own library"
    )


def _fits(columns: LeafColumns, forest: Forest) -> bool:
    """Every name is a leaf, and only trees of one leaf have no name."""
    pairs = set(columns.values())
    with_splits = set(np.flatnonzero(np.diff(forest.leaf_start) > 1).tolist())
    every_leaf = set(zip(forest.tree_of_leaf.tolist(), forest.leaf_id.tolist(), strict=True))
    return len(pairs) == len(columns) and pairs <= every_leaf and with_splits <= {tree for tree, _ in pairs}


def _other_columns(names: dict[int, str], inputs: InputColumns, given: Stated) -> dict[int, dict[str | None, int]]:
    """For each input that the head reads, the position of each of its labels; of the number itself under None.

    A name such as `site_a` is the label `a` if a column `site` is known, and otherwise an input of that name.
    """
    known = {*inputs.names, *((given.sample and given.sample.names) or ())}
    columns: dict[int, dict[str | None, int]] = defaultdict(dict)
    for place, name in names.items():
        ends = (
            [] if name in known else [end for end, letter in enumerate(name) if letter == "_" and name[:end] in known]
        )
        column, label = (name[: ends[-1]], name[ends[-1] + 1 :]) if ends else (name, None)
        columns[named_place(column, inputs)][label] = place
    return columns


def _label_dummies(column: int, places: dict[Any, int], trace: Trace) -> tuple[SymbolicTable, list[int]]:
    """The dummies of one input, and the position of each among the head's columns."""
    texts = sorted(text for text in places if text != "nan")
    labels: list[Any] = list(texts)
    if column not in trace.inputs.codes and all(map(_is_number, texts)):
        texts.sort(key=float)
        labels = [float(text) if "." in text or "e" in text else int(text) for text in texts]
    blank = ["nan"] if "nan" in places else []
    encoder = _encoder([np.array([*labels, *(np.nan for _ in blank)], object)])
    table = trace.inputs.table([column], sparse=False, float32=False, for_trees=False)
    return encode(encoder, table, trace, noted=False), [places[text] for text in texts + blank]


def _is_number(text: str) -> bool:
    """Whether Python would print a number so. `007` stays text."""
    return re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e[+-]\d+)?", text) is not None


def _encoder(labels: list[Any]) -> OneHotEncoder:
    """What `get_dummies` and then `reindex` do, as an encoder."""
    row = np.array([[column[0] for column in labels]], labels[0].dtype)
    return OneHotEncoder(categories=labels, handle_unknown="ignore").fit(row)
