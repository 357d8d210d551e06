"""Learn from new rows, one at a time, on top of a frozen logistic model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.kernel.leaf_finder import leaf_finder
from treelr_export.model import evaluate
from treelr_export.model.arrays import Array, Floats, Ints, offsets
from treelr_export.model.columns import Rows
from treelr_export.model.forest import Forest
from treelr_export.model.scorer import CategoryTerm, Scorer
from treelr_export.readers.source import Source
from treelr_export.training.online import loop
from treelr_export.training.online import rate_selection as blend
from treelr_export.training.online.base import Distinct, Reading, check_base, check_scorable, unscaled
from treelr_export.training.online.correction import Correction, on_probit_scale
from treelr_export.training.online.learners import (
    BOPR,
    DEFAULT_LEARNER,
    DEFAULT_MAX_LABELS,
    N_LANES,
    candidate_rates,
    check_settings,
)
from treelr_export.training.online.state import INTERCEPT, LearnerState

# Whatever is not done row by row is done at fixed row counts, so the result does not depend on how rows are batched.
_BLOCK_ROWS = 1024
_EVIDENCE_ROWS = 4 * _BLOCK_ROWS
_STRETCH_ROWS = 16 * _BLOCK_ROWS  # labels are looked up for this many rows at once, and forgotten only in between
_FAR_MARGIN = 1e4

_finders: WeakKeyDictionary[Forest, Callable[[Array], Ints]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Scored:
    """Probabilities, (n_rows, n_classes)."""

    new: Floats  # from the learner, just before it learned from each row
    old: Floats | None  # from the model that was passed as `old`
    held: Floats | None  # at a fixed rate, from the weights held at this head's last checkpoint; otherwise `old`


class OnlineHead:
    """A frozen base and a learner. `learn` changes `state` in place.

    A setting that is None keeps what `state` has, or at first takes the default. With no `rate`, it is chosen from the
    data. `max_labels` bounds the labels that are learned for each ID column.
    """

    def __init__(
        self,
        base: Source,
        state: LearnerState | None = None,
        *,
        learner: str | None = None,
        rate: float | None = None,
        max_labels: int | None = None,
    ) -> None:
        check_settings(learner, rate, max_labels)
        self._trees, scorer = base.scorer.forest, unscaled(base.scorer)
        self.base = replace(base, scorer=scorer)
        check_base(scorer, learner)
        ids = {term.column for term in scorer.terms if isinstance(term, CategoryTerm)}
        ids |= {index for index, column in enumerate(scorer.columns) if column.is_text}
        shape = scorer.n_margins, scorer.forest.values.size, sorted(ids)
        if state is None:
            state = LearnerState.start(learner or DEFAULT_LEARNER, rate, DEFAULT_MAX_LABELS, *shape)
        state.check()
        if (state.n_margins, state.n_leaf_values, [own.column for own in state.vocabularies]) != shape:
            raise TreeLRError("The learner's saved state belongs to other trees. Update an earlier copy of the model.")
        self.state, self._probit = state, state.learner == BOPR
        self._has_held = False
        self._apply_settings(learner, rate, max_labels)

        # The slots as `_coordinates` lays them out: each tree's values, then the intercept's and each ID's margins.
        forest, n_cells = scorer.forest, 1 + len(ids)
        of_trees = (forest.first_output[:, None] + np.arange(forest.width)).ravel()
        margin = np.concatenate([of_trees, np.tile(np.arange(scorer.n_margins), n_cells)])
        self._order, self._slot_start = np.argsort(margin, kind="stable"), offsets(np.bincount(margin))
        is_id = (np.arange(len(margin)) >= len(of_trees) + scorer.n_margins)[self._order]
        self.candidates = candidate_rates(state.learner, state.rate, len(of_trees) // scorer.n_margins)
        rates = self.candidates.T[is_id.astype(int)]
        self._rates = loop.aligned(rates / (1 + rates.sum(axis=0)) if self._probit else rates)

    def learn(self, rows: Rows, y: Ints, weights: Array | None = None, *, old: Scorer | None = None) -> Scored:
        """Score each row, then learn from it. `y` holds indices into the classes; `old` is an earlier `scorer()`."""
        scorer, state = self.base.scorer, self.state
        y, weights = np.asarray(y), np.ones(len(rows)) if weights is None else np.asarray(weights, np.float64)
        assert len(rows) == len(y) == len(weights)
        if not ((weights >= 0) & (weights <= 1e12)).all():
            raise TreeLRError("A row's weight is missing, negative or above 1e12. Give weights from 0 up.")
        check_scorable(scorer, rows)
        new, before, held = np.empty((3, len(rows), max(scorer.n_margins, 2)))
        for stretch in _slices(len(rows), lambda: _STRETCH_ROWS - state.n_rows % _STRETCH_ROWS):
            if state.n_rows % _STRETCH_ROWS == 0:
                state.forget_stale_labels()
            ids = self._ids(rows[stretch])
            cells = [state.cells_of(own, ids[own.column]) for own in state.vocabularies]
            of_cells = state.coordinates(np.column_stack([np.full(len(y[stretch]), INTERCEPT), *cells]))
            state.weights, state.history, state.held_weights = map(loop.aligned, state.tables)
            base, earlier = Reading(scorer, rows[stretch], ids), old and Reading(old, rows[stretch], ids)
            for block in _slices(len(of_cells), self._start_block):
                reached = self._leaves(base.matrix(block))
                coordinates, margins = self._coordinates(reached, of_cells[block]), base.margins(block, reached)
                work = self._learn_block(coordinates, margins, y[stretch][block], weights[stretch][block])
                new[stretch][block] = self._blended(work.live)
                if old and earlier:
                    before[stretch][block] = evaluate.apply_link(old.link, earlier.margins(block, reached))
                    watched = self._has_held and state.rate is not None  # a chosen rate is already judged this way
                    held[stretch][block] = self._blended(work.held) if watched else before[stretch][block]
        return Scored(new, before, held) if old else Scored(new, None, None)

    def probabilities(self, rows: Rows) -> Floats:
        """(n_rows, n_classes), from the model as it stands, without learning."""
        scorer, ids = self.scorer(), self._ids(rows)
        base, own = Reading(self.base.scorer, rows, ids), Reading(scorer, rows, ids)
        margins = np.empty((len(rows), scorer.n_margins))
        for block in _slices(len(rows), lambda: _BLOCK_ROWS):
            margins[block] = own.margins(block, self._leaves(base.matrix(block)))
        return evaluate.apply_link(scorer.link, margins)

    def shares(self) -> Floats:
        """(N_LANES,): each candidate rate's part in the model as it stands."""
        return self.state.shares if self.state.rate is not None else blend.best_shares(self._evidence())

    def scorer(self) -> Scorer:
        """The model as it stands."""
        return self.to_source().scorer

    def to_source(self) -> Source:
        if not self.state.n_rows:
            return self.base
        correction = Correction(self.base.scorer, self.state, self.shares())
        return replace(
            self.base,
            scorer=correction.scorer(),
            reference=partial(correction.reference, self.base),
            description=(*self.base.description, f"Online updates: {self.state.n_rows:,} rows, {self.state.learner}"),
            checked_against=f"{self.base.checked_against}, plus the weights learned online",
        )

    def _ids(self, rows: Rows) -> dict[int, Distinct]:
        return {own.column: Distinct.of(self.base.scorer, rows, own.column) for own in self.state.vocabularies}

    def _leaves(self, matrix: Floats) -> Ints:
        if self._trees not in _finders:  # kept between heads, as `partial_fit` makes one for each call
            _finders[self._trees] = leaf_finder(self._trees, len(self.base.scorer.columns))
        return _finders[self._trees](matrix)

    def _apply_settings(self, learner: str | None, rate: float | None, max_labels: int | None) -> None:
        state = self.state
        if learner not in (None, state.learner) or (self._probit and rate not in (None, state.rate)):
            raise TreeLRError(
                f"This model has been updated with the learner {state.learner!r}, and its state suits no other "
                f"learner{' or prior variance' * self._probit}. Keep it, or start again from the model as trained."
            )
        if rate not in (None, state.rate):  # every lane goes on from the model as it stands
            shares = self.shares()
            for table in (state.weights, state.history):
                table[:] = blend.blended(table, shares)[:, None]
            state.rate, state.shares, state.pending = rate, np.eye(N_LANES)[0], []
        if max_labels is not None:
            state.max_labels = max_labels

    def _evidence(self) -> Floats:
        state = self.state
        if not state.pending:
            return state.evidence
        return state.evidence + blend.evidence_of(state.pending, state.shares, probit=self._probit)

    def _start_block(self) -> int:
        """Do what falls due before the next row, and say how many rows may pass before more does."""
        state = self.state
        at_checkpoint = state.n_rows >= state.next_checkpoint
        if at_checkpoint or state.n_rows % _EVIDENCE_ROWS == 0:
            state.evidence, state.pending = self._evidence(), []
            state.shares = self.shares()
        if at_checkpoint:
            state.evidence = blend.faded(state.evidence)
            state.held_weights[:], self._has_held = state.weights, True
            state.next_checkpoint = state.n_rows + blend.rows_to_next_checkpoint(state.n_rows)
        return min(state.next_checkpoint - state.n_rows, _BLOCK_ROWS - state.n_rows % _BLOCK_ROWS)

    def _coordinates(self, reached: Ints, of_cells: Ints) -> Ints:
        """(n_rows, n_slots)."""
        width, of_cells = self._trees.width, of_cells.reshape(len(reached), -1)
        if self.state.n_margins == 1:
            return np.ascontiguousarray(np.hstack([reached, of_cells]))
        of_leaves = (reached[:, :, None] * width + np.arange(width)).reshape(len(reached), -1)
        return np.hstack([of_leaves, of_cells]).take(self._order, axis=1)

    def _learn_block(self, coordinates: Ints, margins: Floats, y: Ints, weights: Floats) -> loop.Work:
        state = self.state
        margins = on_probit_scale(margins) if self._probit else np.clip(margins, -_FAR_MARGIN, _FAR_MARGIN)
        classes = np.arange(state.n_margins) if state.n_margins > 1 else np.array([1])
        work = loop.Work(
            coordinates=coordinates,
            slot_start=self._slot_start,
            rates=self._rates,
            offsets=np.ascontiguousarray(margins, np.float32),
            targets=(y[:, None] == classes).astype(np.float32),
            row_weights=weights.astype(np.float32),
            weights=state.weights,
            history=state.history,
            held_weights=state.held_weights,
            live=np.empty((*margins.shape, N_LANES), np.float32),
            held=np.empty((*margins.shape, N_LANES), np.float32),
        )
        loop.run(state.learner, work, n_rows_before=state.n_rows)
        state.n_rows += len(y)
        if state.rate is None:
            more = [work.held, work.offsets, work.targets, work.row_weights]
            state.pending = [np.concatenate(pair) for pair in zip(state.pending, more, strict=False)] or more
        return work

    def _blended(self, margins: Array) -> Floats:
        return blend.probabilities(blend.blended(margins, self.state.shares), probit=self._probit)


def _slices(n_rows: int, next_size: Callable[[], int]) -> Iterator[slice]:
    start = 0
    while start < n_rows:
        yield slice(start, start := start + next_size())
