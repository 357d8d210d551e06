"""Run the user's own objects on rows. Our reading only picks the rows to leave out, where Python would raise."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Bools
from treelr_export.model.columns import Rows, encode, positions
from treelr_export.model.evaluate import apply_link
from treelr_export.model.scorer import Scorer
from treelr_export.readers.pipeline.input_columns import rows_for
from treelr_export.readers.pipeline.symbolic import BoundEnsemble, Guard, ReferenceRows
from treelr_export.readers.source import Ensemble, ReferenceOutput

_CELLS_AT_ONCE = 1 << 24
_MOST_RETRIES = 200

AnyRows = TypeVar("AnyRows", Rows, ReferenceRows)


def ensemble_judge(ensemble: Ensemble) -> Callable[[Rows], ReferenceOutput]:
    scorer = ensemble.scorer

    def reference(rows: Rows) -> ReferenceOutput:
        scores, scored = _run(lambda some: ensemble.predict(ensemble.native(some)), rows, ensemble.can_predict(rows))
        leaves, routed = _run(lambda some: ensemble.apply(ensemble.native(some)), rows, ensemble.can_apply(rows))
        leaves = leaves if routed.any() else np.zeros((len(rows), scorer.forest.n_trees), np.int64)
        return ReferenceOutput(_shaped(scores, scorer), leaves, scored, routed)

    return reference


@dataclass(frozen=True, eq=False)
class StackJudge:
    scorer: Scorer
    kept: list[int]  # the position of each of the scorer's columns among the model's inputs
    n_inputs: int
    bound: Sequence[BoundEnsemble]
    voting: Sequence[BoundEnsemble]  # those that predict, rather than only give leaves
    guards: Sequence[Guard]
    predict: Callable[[ReferenceRows], Any]
    widest: int  # the most columns that a dense step is given

    def __call__(self, rows: Rows) -> ReferenceOutput:
        step = max(_CELLS_AT_ONCE // max(self.widest, 1), 16)
        parts = [self._judge(self._batch(rows[start : start + step])) for start in range(0, max(len(rows), 1), step)]
        leaves = [part.leaves for part in parts if part.leaves is not None]
        return ReferenceOutput(
            scores=np.concatenate([part.scores for part in parts]),
            leaves=np.concatenate(leaves) if len(leaves) == len(parts) else None,
            scored=np.concatenate([part.scored for part in parts]),
            routed=np.concatenate([part.routed for part in parts]),
        )

    def _batch(self, rows: Rows) -> ReferenceRows:
        matrix = np.zeros((len(rows), self.n_inputs))
        matrix[:, self.kept] = encode(self.scorer.columns, rows)
        text = [self.kept[place] for place in positions(self.scorer.columns)[1]]
        return ReferenceRows(matrix, dict(zip(text, rows.text.T, strict=True)))

    def _judge(self, batch: ReferenceRows) -> ReferenceOutput:
        scorable, routed = _passing(self.guards, batch), np.ones(len(batch), np.bool_)
        for bound in self.bound:
            ensemble, passed = bound.ensemble, _passing(bound.table.guards, batch)
            rows = rows_for(ensemble.scorer.columns, bound.table, batch)
            routable = passed & ensemble.can_apply(rows)
            batch.leaves[bound], reached = _run(partial(leaves_of, bound), batch, routable)
            routed &= reached
            scorable &= ensemble.can_predict(rows) if bound in self.voting else reached
        scores, scored = _run(self.predict, batch, scorable)
        n_trees = self.scorer.forest.n_trees
        ids = np.hstack(list(batch.leaves.values())) if routed.any() else np.zeros((len(batch), n_trees), np.int64)
        return ReferenceOutput(_shaped(scores, self.scorer), ids if ids.shape[1] == n_trees else None, scored, routed)


def given_to(bound: BoundEnsemble, batch: ReferenceRows) -> Any:
    """An ensemble's input, from the user's own steps."""
    ensemble, table = bound.ensemble, bound.table
    return ensemble.native(rows_for(ensemble.scorer.columns, table, batch)) if table.is_input else table.run(batch)


def leaves_of(bound: BoundEnsemble, batch: ReferenceRows) -> Array:
    return batch.leaves[bound] if bound in batch.leaves else bound.ensemble.apply(given_to(bound, batch))


def _passing(guards: Sequence[Guard], batch: ReferenceRows) -> Bools:
    passed = np.ones(len(batch), np.bool_)
    for guard in guards:
        passed &= guard(batch)
    return passed


def _run(function: Callable[[AnyRows], Any], rows: AnyRows, wanted: Bools) -> tuple[Array, Bools]:
    """A row of results for each row, and which rows have one.

    Code may raise on rows that no rule here foresaw. So a failing run is split, a limited number of times: into the
    rows with and without NaN or infinities, and then in halves.
    """
    finite = np.asarray(np.isfinite(rows.numbers if isinstance(rows, Rows) else rows.matrix).all(axis=1))
    waiting, results, failure = [np.flatnonzero(wanted)] if wanted.any() else [], [], None
    for _ in range(_MOST_RETRIES):
        if not waiting:
            break
        which = waiting.pop(0)
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                results.append((which, np.asarray(function(rows[which])).reshape(len(which), -1)))
        except (MemoryError, TreeLRError):
            raise
        except Exception as error:
            plain = finite[which]
            failure = error  # raised below only if no row at all can be run
            if plain.any() and not plain.all():
                waiting += [which[plain], which[~plain]]
            elif len(which) > 1:
                waiting += np.array_split(which, 2)
    if failure is not None and not results and (finite & wanted).any():
        cause = str(failure).strip().partition("\n")[0][:300]
        raise TreeLRError(
            f"The Python model cannot be run to check the graph ({type(failure).__name__}: {cause}). Check that it "
            "predicts in this environment, on a table of its input columns."
        ) from failure
    first = results[0][1] if results else np.zeros((0, 0), np.float32)
    whole, done = np.zeros((len(rows), first.shape[1]), first.dtype), np.zeros(len(rows), np.bool_)
    for which, result in results:
        whole[which], done[which] = result, True
    return whole, done


def _shaped(scores: Array, scorer: Scorer) -> Array:
    """A column for each class or target. Code of the user's own may give only the positive class."""
    n_columns = apply_link(scorer.link, np.ones((1, scorer.n_margins))).shape[1]
    if not scores.shape[1]:
        return np.zeros((len(scores), n_columns), scores.dtype)
    if scores.dtype.kind not in "fiub" or (scores.shape[1] != n_columns and (scores.shape[1], n_columns) != (1, 2)):
        raise TreeLRError(
            f"The Python model gives {scores.shape[1]} column(s) of {scores.dtype}, but its parts give {n_columns} of "
            "numbers. Pass --data and --expect with the scores that the graph should give."
        )
    scores = scores if scores.dtype.kind == "f" else scores.astype(np.float64)
    return scores if scores.shape[1] == n_columns else np.hstack([1 - scores, scores])
