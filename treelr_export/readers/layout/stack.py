"""Put loose parts together in one layout."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.ensemble import RandomTreesEmbedding
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from treelr_export._format import counted
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array
from treelr_export.readers.layout.parts import Parts
from treelr_export.readers.layout.spec import Layout, Offsets, Piece
from treelr_export.readers.pipeline.assembly import Assembly, assemble, inputs_of
from treelr_export.readers.pipeline.heads import Reading, read_predictor
from treelr_export.readers.pipeline.input_columns import InputColumns
from treelr_export.readers.pipeline.introspect import end_of, is_trees, name_of, steps_of, unwrap
from treelr_export.readers.pipeline.steps.encoders import encode, lenient, one_hot
from treelr_export.readers.pipeline.steps.leaves import as_fitted, holds_leaves, trees_read_by
from treelr_export.readers.pipeline.steps.transform import through, transform
from treelr_export.readers.pipeline.symbolic import BoundEnsemble, LeafStates, Lookup, ReferenceRows, SymbolicTable
from treelr_export.readers.pipeline.trace import Doubt, Misfit, Stated, Trace, require_fitted
from treelr_export.readers.reference import leaves_of

_RANGE = re.compile(r"(\d{1,6})(?::(\d{1,6}))?")


@dataclass(frozen=True, eq=False)
class Stack:
    """The parts, with each encoder's job settled."""

    parts: Parts
    before: Sequence[Any]  # the steps of a Pipeline that ends in the trees
    ensemble: Any | None  # None where the part that holds the trees does more than end in them
    leaf_encoder: Any | None
    id_encoder: Any | None


def sort_out(parts: Parts, given: Stated) -> Stack:
    steps = [unwrap(parts.trees)]
    while isinstance(steps[-1], Pipeline):
        steps += map(unwrap, steps_of(steps.pop()))
    ensemble = steps[-1] if is_trees(steps[-1]) else None
    encoders, leaf_encoder = list(parts.encoders), None
    for encoder in encoders:
        require_fitted(encoder)
    if ensemble is not None and parts.head is not None:
        forest = given.ensemble(ensemble).scorer.forest
        every = np.arange(forest.n_trees)
        fitting = [e for e in encoders if holds_leaves(e, forest, every)]
        fitting += [e for e in encoders if len(e.categories_) == forest.n_trees and not isinstance(e.categories, str)]
        fitting += [e for e in encoders if trees_read_by(e, forest) is not None]
        leaf_encoder = fitting[0] if fitting else encoders[0] if len(encoders) == 2 else None
    others = [encoder for encoder in encoders if encoder is not leaf_encoder]
    return Stack(parts, steps[:-1], ensemble, leaf_encoder, others[0] if others else None)


def assemble_layout(stack: Stack, layout: Layout, given: Stated) -> Assembly:
    parts = stack.parts
    leaves = next(piece for piece in layout if piece.kind == "leaves")
    if parts.head is None and (len(layout) > 1 or leaves.offsets):
        raise TreeLRError(
            "A layout describes the columns of a head saved beside its trees, but this model has no such head. "
            "Leave out --layout, or save the head with it."
        )
    last = parts.trees if parts.head is None else parts.head

    def read(trace: Trace, float32: bool) -> tuple[Reading, SymbolicTable]:
        n_inputs = len(trace.inputs.names)
        table = piece_input(stack, leaves, range(n_inputs), trace, float32)
        if parts.head is not None:
            encoded = _leaf_columns(stack, leaves.offsets, table, trace)
            numeric = [column for column in range(n_inputs) if column not in trace.inputs.codes]
            tables = [encoded if p is leaves else beside_columns(stack, p, numeric, trace, float32) for p in layout]
            table = side_by_side(tables, parts.head)
        return read_predictor(last, table, trace), table

    return assemble(
        last, lambda: stack_inputs(stack, leaves, given), read, given, "its parts, each run by its own library"
    )


def stack_inputs(stack: Stack, leaves: Piece, given: Stated) -> InputColumns:
    """The inputs that the trees read. Other pieces of the layout may add more."""
    inputs = inputs_of(_preparer(stack) if leaves.prepared else stack.parts.trees, given)
    if leaves.columns is None or inputs.named:
        return inputs
    return InputColumns([], named=not all(map(_RANGE.fullmatch, leaves.columns)))


def piece_input(stack: Stack, piece: Piece, default: Sequence[int], trace: Trace, float32: bool) -> SymbolicTable:
    """What a piece reads: the columns that it lists, or that its first step was fitted on, or else `default`."""
    first = _preparer(stack) if piece.prepared else stack.id_encoder if piece.kind == "ids" else None
    recorded, inputs = getattr(first, "feature_names_in_", None), trace.inputs
    if piece.columns is not None:
        columns = [place for token in piece.columns for place in _places(token, inputs)]
    elif recorded is not None and piece.kind != "leaves":
        columns = [named_place(name, inputs) for name in recorded]
    else:
        columns = list(default)
    is_sparse = trace.given.sparse and piece.kind != "ids"
    table = inputs.table(columns, sparse=is_sparse, float32=float32, for_trees=piece.kind == "leaves")
    return transform(first, table, trace) if piece.prepared else table


def leaf_table(stack: Stack, table: SymbolicTable, trace: Trace, trees: Sequence[int] | None = None) -> SymbolicTable:
    """The leaf ids of some trees, or of all."""
    if stack.ensemble is None:
        raise TreeLRError(
            f"The {name_of(stack.parts.trees)} does not end in trees, so it has no leaves of its own to lay out. "
            "Save the trees themselves, or join the parts in a Pipeline."
        )
    blocks = trace.leaves(stack.ensemble, through(stack.before, table, trace))
    bound, chosen = trace.inputs.bound[-1], list(range(len(blocks)) if trees is None else trees)
    ids = tuple(blocks[tree] for tree in chosen)
    return SymbolicTable(ids, lambda batch: leaves_of(bound, batch)[:, chosen], bound.table.guards, sparse=False)


def encoded_leaves(encoder: Any, ids: SymbolicTable, trace: Trace, *, noted: bool = True) -> SymbolicTable:
    runnable = lenient(encoder)
    encoded = encode(encoder, ids, trace, noted=noted)
    return replace(encoded, run=lambda batch: runnable.transform(as_fitted(encoder, ids.run(batch))))


def side_by_side(tables: Sequence[SymbolicTable], head: Any) -> SymbolicTable:
    """The head's input, sparse if it takes that."""
    as_sparse = bool(get_tags(end_of(head, 0)).input_tags.sparse)

    def run(batch: ReferenceRows) -> Any:
        matrices = [table.run(batch) for table in tables]
        joined = sparse.hstack([sparse.csr_array(_numbers(matrix)) for matrix in matrices], format="csr")
        return joined if as_sparse else joined.toarray()

    blocks = tuple(block for table in tables for block in table.blocks)
    return SymbolicTable(blocks, run, tuple(guard for table in tables for guard in table.guards), sparse=as_sparse)


def named_place(name: str, inputs: InputColumns) -> int:
    if not inputs.named:
        raise Misfit(
            f"The head reads a column named {name!r}, but the trees recorded no names, so their columns are unknown. "
            "Name them in --layout, as in 'leaves(age, income), ids(site)', or give positions, as in ids(13:39)."
        )
    return inputs.place_of(name)


def _places(token: str, inputs: InputColumns) -> list[int]:
    match = _RANGE.fullmatch(token)
    if match is None or (inputs.named and token in inputs.names):
        if not token:
            raise TreeLRError("The layout lists a column with no name. Write such as raw(age, income) or raw(0:13).")
        return [named_place(token, inputs)]
    places = range(int(match[1]), int(match[2]) if match[2] else int(match[1]) + 1)
    if inputs.named and places.stop > len(inputs.names):
        raise TreeLRError(
            f"The layout lists position {token}, but the trees read {len(inputs.names)} columns. Use names."
        )
    for place in range(len(inputs.names), places.stop):
        inputs.place_of(f"x{place}")
    return list(places)


def _numbers(matrix: Any) -> Any:
    return matrix.astype(np.float64) if sparse.issparse(matrix) else np.asarray(matrix, np.float64)


def _preparer(stack: Stack) -> Any:
    if stack.parts.preparer is None:
        raise TreeLRError("The layout says 'prepared', but the model does not hold exactly one scaler or other step.")
    return stack.parts.preparer


def beside_columns(stack: Stack, piece: Piece, numeric: list[int], trace: Trace, float32: bool) -> SymbolicTable:
    if piece.kind == "raw":
        return piece_input(stack, piece, numeric, trace, float32)
    if stack.id_encoder is None:
        raise TreeLRError("The layout says 'ids', but the model holds no OneHotEncoder other than that of the leaves.")
    return transform(stack.id_encoder, piece_input(stack, piece, numeric, trace, float32), trace)


def _leaf_columns(stack: Stack, offsets: Offsets | None, table: SymbolicTable, trace: Trace) -> SymbolicTable:
    if offsets is not None:
        ids = leaf_table(stack, table, trace)
        return _by_offsets(offsets, ids, trace.inputs.bound[-1], end_of(stack.parts.head, 0))
    ids_or_columns = stack.ensemble is None or isinstance(stack.ensemble, RandomTreesEmbedding)
    if stack.leaf_encoder is None and ids_or_columns and hasattr(stack.parts.trees, "transform"):
        return transform(stack.parts.trees, table, trace)
    encoder = stack.leaf_encoder or stack.id_encoder  # the latter fits no leaves, and reading it says why
    if encoder is None:
        raise Misfit("The layout says 'leaves', but the model holds no encoder of them. Write such as tree*31+leaf.")
    trees = (
        None if stack.ensemble is None else trees_read_by(encoder, trace.given.ensemble(stack.ensemble).scorer.forest)
    )
    ids = leaf_table(stack, table, trace, None if trees is None else trees.tolist())
    if len(encoder.categories_) != ids.width:
        raise Misfit(
            f"The OneHotEncoder was fitted on {counted(len(encoder.categories_), 'column')}, but the "
            f"{name_of(stack.ensemble)} has {counted(ids.width, 'tree')}. Check that they come from one training run."
        )
    if trees is not None:
        doubt = f"the OneHotEncoder reads only {counted(len(trees), 'tree')}, and does not record which"
        trace.doubts.append(Doubt(doubt))
    trace.visit(encoder, ids)
    return encoded_leaves(encoder, ids, trace)


def _by_offsets(offsets: Offsets, ids: SymbolicTable, bound: BoundEnsemble, head: Any) -> SymbolicTable:
    forest = bound.forest
    width = int(offsets.starts(forest)[-1])
    if width > head.n_features_in_:
        raise Misfit(
            f"The layout {offsets} gives {width:,} columns, but the {name_of(head)} was fitted on "
            f"{head.n_features_in_:,}. Check the number of columns for each tree."
        )
    columns = offsets.columns(forest, forest.tree_of_leaf, forest.leaf_id)
    if not width or columns.min() < -1 or columns.max() >= width or len(np.unique(columns % width)) < len(columns):
        raise Misfit(
            f"The layout {offsets} does not give each leaf a column of its own: the leaf ids run from "
            f"{forest.leaf_id.min()} to {forest.leaf_id.max()}. Check the number of columns for each tree."
        )

    def run(batch: ReferenceRows) -> Any:
        reached: Array = offsets.columns(forest, np.arange(forest.n_trees), ids.run(batch)) % width
        rows = np.repeat(np.arange(len(batch)), forest.n_trees)
        return sparse.csr_array((np.ones(reached.size), (rows, reached.ravel())), shape=(len(batch), width))

    return SymbolicTable(
        (Lookup.of(LeafStates(bound, None), one_hot(columns % width, width)),), run, ids.guards, sparse=True
    )
