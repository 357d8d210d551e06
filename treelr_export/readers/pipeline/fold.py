"""Fold a reading into one Scorer on the input columns: weights of leaves into the leaves, and the rest into terms."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Dtype, Floats
from treelr_export.model.columns import UNSEEN
from treelr_export.model.forest import Forest, concat
from treelr_export.model.link import Link
from treelr_export.model.scorer import CategoryTerm, Scorer, Term
from treelr_export.readers.pipeline.derived import CategoryMap, Derived, Number
from treelr_export.readers.pipeline.heads import Reading, Voting, Weighted
from treelr_export.readers.pipeline.input_columns import InputColumns
from treelr_export.readers.pipeline.pullback import pull_back
from treelr_export.readers.pipeline.symbolic import Block, BoundEnsemble, CategoryStates, width_of
from treelr_export.readers.pipeline.terms import category_term, moved_terms, number_term
from treelr_export.readers.pipeline.trace import Trace


def fold(reading: Reading, link: Link, trace: Trace, *, float32: bool) -> tuple[Scorer, list[int]]:
    """The scorer, and the position of each of its columns among the inputs. `float32` if the steps compute in it."""
    inputs, n_margins = trace.inputs, len(reading.bias)
    if not inputs.bound:
        raise TreeLRError("The model holds no trees. Save the trees with it, as a Pipeline or as a tuple of the parts.")
    bias, terms = reading.bias.copy(), list[Term]()
    values = {bound: np.zeros((0, 0)) for bound in inputs.bound}
    for block, weights in _weights_by_block(reading, n_margins):
        if isinstance(block, Number):
            number, constant = number_term(block, weights[0], inputs)
            terms.append(number)
            bias += constant
            continue
        by_state, constant = block.times(weights)
        bias += constant
        if isinstance(block.states, CategoryStates):
            terms.append(category_term(block.states, by_state, inputs))
        else:
            bound = block.states.bound
            if not values[bound].size:
                values[bound] = np.zeros((bound.forest.n_leaves, n_margins))
            values[bound][block.states.span] += by_state
    first = {part.bound: part.first for part in reading.sums if isinstance(part, Voting)}
    forests = [_valued(_on_inputs(bound, inputs), values[bound], first.get(bound)) for bound in inputs.bound]
    for bound, start in first.items():
        for term in bound.ensemble.scorer.terms:
            moved, offset = moved_terms(_widened(term, start, n_margins), _read(bound, term.column, inputs), inputs)
            terms += moved
            bias += offset
    scorer = Scorer(
        columns=tuple(inputs.column(place) for place in range(len(inputs.names))),
        forest=concat(forests, n_margins),
        bias=bias,
        link=link,
        classes=reading.classes,
        dtype="float32" if float32 else _dtype(trace, terms),
        terms=tuple(terms),
    )
    return _without_dropped_columns(scorer, inputs)


def _weights_by_block(reading: Reading, n_margins: int) -> Iterator[tuple[Block, Floats]]:
    """Each block that a head reads, with its weights for every margin. Heads that share a block are summed."""
    weights: dict[Block, Floats] = {}
    for part in reading.sums:
        if isinstance(part, Weighted):
            for start, block in part.table.blocks_with_offsets():
                some = part.weights[start : start + width_of(block)]
                whole = weights.setdefault(block, np.zeros((len(some), n_margins)))
                whole[:, part.first : part.first + some.shape[1]] += some
    yield from weights.items()


def _on_inputs(bound: BoundEnsemble, inputs: InputColumns) -> Forest:
    return pull_back(bound.forest, lambda column: _read(bound, column, inputs), inputs.codes)


def _read(bound: BoundEnsemble, column: int, inputs: InputColumns) -> Derived:
    """One of an ensemble's columns. A text column's codes there are not always the graph's."""
    derived, labels = bound.table.derived(column), bound.ensemble.scorer.columns[column].categories
    if labels is None:
        return derived
    assert isinstance(derived, Number)
    codes = inputs.read_as_text(derived.column, labels)
    if derived.is_raw and np.array_equal(codes, np.arange(len(codes))):
        more = len(inputs.codes[derived.column]) > len(codes)
        return derived.replacing(len(codes), np.inf, UNSEEN) if more else derived
    order = np.argsort(codes)
    return CategoryMap(derived, codes[order], np.concatenate([order, [UNSEEN, np.nan]]))


def _valued(forest: Forest, values: Floats, first: int | None) -> Forest:
    """The trees with their own values from margin `first` on, or else with the margins of `values` that are used."""
    if first is not None:
        assert not values.size
        return forest.with_values(forest.values, forest.first_output + first)
    used = np.flatnonzero(values.any(axis=0))
    if not len(used):
        return forest.with_values(np.zeros((forest.n_leaves, 1)))
    if not np.isfinite(values).all():
        raise TreeLRError("A step gives NaN or an infinity for some leaves. Encode the leaves with a OneHotEncoder.")
    return forest.with_values(values[:, used[0] : used[-1] + 1], np.full(forest.n_trees, used[0]))


def _widened(term: Term, first: int, n_margins: int) -> Term:
    def wide(weights: Floats) -> Floats:
        return np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(first, n_margins - first - weights.shape[-1])])

    term = replace(term, weights=wide(term.weights), if_missing=wide(term.if_missing))
    return replace(term, if_unseen=wide(term.if_unseen)) if isinstance(term, CategoryTerm) else term


def _dtype(trace: Trace, terms: Sequence[Term]) -> Dtype:
    reads_numbers = any(term.column not in trace.inputs.codes for term in terms)
    compares_float64 = any(bound.ensemble.scorer.dtype == "float64" for bound in trace.inputs.bound)
    return "float64" if trace.arithmetic or reads_numbers or compares_float64 else "float32"


def _without_dropped_columns(scorer: Scorer, inputs: InputColumns) -> tuple[Scorer, list[int]]:
    """A named column that reaches neither trees nor head is no input of the graph: nothing records even its type."""
    blocks = (block for bound in inputs.bound for block in bound.table.blocks)
    read = {term.column for term in scorer.terms} | {_column_of(block) for block in blocks} | inputs.typed
    if not inputs.named or len(read) == len(scorer.columns):
        return scorer, list(range(len(scorer.columns)))
    place = {column: place for place, column in enumerate(sorted(read))}
    features = tuple(replace(feature, column=place[feature.column]) for feature in scorer.forest.features)
    return replace(
        scorer,
        columns=tuple(scorer.columns[column] for column in place),
        forest=replace(scorer.forest, features=features),
        terms=tuple(replace(term, column=place[term.column]) for term in scorer.terms),
    ), list(place)


def _column_of(block: Block) -> int:
    if isinstance(block, Number):
        return block.column
    assert isinstance(block.states, CategoryStates)
    return block.states.source.column
