"""The layouts that loose parts could have. Scores choose among them; their order means nothing."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, permutations, product
from typing import Any

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.model.columns import Column
from treelr_export.model.forest import Forest
from treelr_export.readers.evidence import Sample
from treelr_export.readers.layout.spec import Layout, Offsets, Piece
from treelr_export.readers.layout.stack import Stack, beside_columns, stack_inputs
from treelr_export.readers.pipeline.input_columns import InputColumns, is_blank
from treelr_export.readers.pipeline.introspect import end_of
from treelr_export.readers.pipeline.trace import Stated, Trace

_MOST_ID_CHOICES = 24
_SEEN_SHARE = 0.2  # of a column's sample cells, for an encoder's labels to count as that column's


def candidate_layouts(stack: Stack, given: Stated) -> list[Layout]:
    """Those that might give the head its number of columns, simplest first."""
    parts = stack.parts
    starts = [Piece("leaves", prepared=prepared) for prepared in {False, parts.preparer is not None}]
    if parts.head is None:
        return [(piece,) for piece in starts]
    layouts: list[Layout] = []
    for leaves in (named for piece in starts for named in _with_names(piece, stack, given)):
        for beside in _besides(stack, leaves, given):
            for bound in _with_offsets(stack, leaves, beside, given):
                layouts += permutations((bound, *beside))
    return list(dict.fromkeys(layouts))


def _with_names(leaves: Piece, stack: Stack, given: Stated) -> list[Piece]:
    """Trees with no names, beside an encoder with names, may read the sample's other columns, or all of them."""
    ids = getattr(stack.id_encoder, "feature_names_in_", None)
    inputs, header = stack_inputs(stack, leaves, given), given.sample.names if given.sample else None
    if inputs.named or ids is None or header is None:
        return [leaves]
    choices = (tuple(name for name in header if name not in set(ids)), header)
    return [replace(leaves, columns=names) for names in choices if len(names) == len(inputs.names)] or [leaves]


def _besides(stack: Stack, leaves: Piece, given: Stated) -> Iterator[tuple[Piece, ...]]:
    """What may stand beside the leaves."""
    inputs = stack_inputs(stack, leaves, given)
    raws = [Piece("raw", prepared=prepared) for prepared in {False, stack.parts.preparer is not None}]
    yield ()
    yield from ((raw,) for raw in raws)
    for ids in _id_pieces(stack.id_encoder, inputs, given):
        yield (ids,)
        taken = set(getattr(stack.id_encoder, "feature_names_in_", ids.columns or ()))
        rest = tuple(token for token in _tokens(inputs) if token not in taken)
        yield from ((raw, ids) for raw in raws)
        yield from ((replace(raw, columns=rest), ids) for raw in raws if 0 < len(rest) < len(inputs.names))


def _with_offsets(stack: Stack, leaves: Piece, beside: tuple[Piece, ...], given: Stated) -> list[Piece]:
    encoder_unused = stack.id_encoder is not None and not any(piece.kind == "ids" for piece in beside)
    if stack.leaf_encoder is not None or encoder_unused or stack.ensemble is None:
        return [leaves]
    forest, trace = given.ensemble(stack.ensemble).scorer.forest, Trace(given, stack_inputs(stack, leaves, given))
    text = {column.name for column in given.ensemble(stack.ensemble).scorer.columns if column.is_text}
    numeric = [place for place, name in enumerate(trace.inputs.names) if name not in text]
    try:
        taken = sum(beside_columns(stack, piece, numeric, trace, False).width for piece in beside)
    except TreeLRError:
        return [leaves]
    width = getattr(end_of(stack.parts.head, 0), "n_features_in_", 0) - taken
    return [leaves, *(replace(leaves, offsets=offsets) for offsets in _offsets(forest, width))]


def _offsets(forest: Forest, width: int) -> list[Offsets]:
    stride = max(width // forest.n_trees, 1)
    choices = Offsets(stride), Offsets(stride, shift=-1), Offsets(), Offsets(shift=-1), Offsets(by_rank=True)
    distinct = {
        offsets.columns(forest, forest.tree_of_leaf, forest.leaf_id).tobytes(): offsets
        for offsets in reversed(choices)
        if offsets.starts(forest)[-1] == width
    }
    return [offsets for offsets in choices if offsets in distinct.values()]


def _tokens(inputs: InputColumns) -> list[str]:
    return inputs.names if inputs.named else [str(place) for place in range(len(inputs.names))]


def _id_pieces(encoder: Any, inputs: InputColumns, given: Stated) -> list[Piece]:
    """An encoder with no names may read any columns that hold its labels in the sample."""
    if encoder is None:
        return []
    if hasattr(encoder, "feature_names_in_") or given.sample is None:
        return [Piece("ids")]
    cells = _sample_cells(given.sample, inputs)
    holders = [[token for token, column in cells.items() if _holds(column, labels)] for labels in encoder.categories_]
    choices = (tokens for tokens in islice(product(*holders), 100_000) if len(set(tokens)) == len(tokens))
    in_order = [tuple(tokens[0] for tokens in holders)] if all(holders) else []
    return [Piece("ids", columns=tokens) for tokens in (*in_order, *islice(choices, _MOST_ID_CHOICES))]


def _sample_cells(sample: Sample, inputs: InputColumns) -> dict[str, list[str]]:
    """The first cells of every column that could be an input, as text."""
    names = list(sample.names) if inputs.named and sample.names else inputs.names
    try:
        rows = sample.rows([Column(name, ()) for name in names], inputs.named)[:1000]
    except TreeLRError:
        return {}
    tokens = names if inputs.named else _tokens(inputs)
    return {token: [cell for cell in cells if cell] for token, cells in zip(tokens, rows.text.T, strict=True)}


def _holds(cells: list[str], labels: Any) -> bool:
    known = {str(label).removesuffix(".0") for label in labels if not is_blank(label)}
    return bool(cells) and float(np.mean([cell.removesuffix(".0") in known for cell in cells])) >= _SEEN_SHARE
