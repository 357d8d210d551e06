"""Run the guards on an update, alone and pooled with the small updates before it.

A learner adapts to a dead feed within a few hundred rows, and then expects no clicks. So small updates are compared
with the model from before the first of them, until they add up to a sample that the guards can judge.
"""

import numpy as np

from treelr_export.model.arrays import Floats, Ints
from treelr_export.model.columns import Rows
from treelr_export.model.scorer import Scorer
from treelr_export.training.online.guards import Tally
from treelr_export.training.online.head import OnlineHead, OnlineScores

_POOL_MIN_POSITIVES = 50  # expected or observed, for the pool to be tested; twice as many for a new one to start
_POOL_MIN_ROWS = 2000  # for a new one to start


class GuardedUpdate:
    """One update: `learn` each block of rows, then `finish`."""

    def __init__(self, head: OnlineHead) -> None:
        self._head, state = head, head.state
        if state.guard_weights is None:
            state.guard_weights = np.ascontiguousarray(state.mixed_weights(head.mixing_weights()).T)
        self.tally = Tally(max(state.n_margins, 2))
        self.tally.stall.last, self.tally.stall.last_start = state.guard_sums.get("stall", (0.0, 0))

    def learn(self, rows: Rows, y: Ints, weights: Floats, served: Scorer | None = None) -> OnlineScores:
        scores = self._head.learn(rows, y, weights, served=served)
        self.tally.add(y, weights, scores)
        return scores

    def finish(self) -> str | None:
        """Why the update should be refused, if it should. If it is kept all the same, the guards start afresh."""
        state, tally = self._head.state, self.tally
        pool = tally.plus(state.guard_sums.get("pool", {}))
        refusal = tally.fault()
        if not refusal and pool.n_positives >= _POOL_MIN_POSITIVES and (fault := pool.fault()):
            refusal = f"This counts the {pool.n_rows - tally.n_rows:,} rows of the latest updates too. {fault}"
        state.guard_sums = {} if refusal else {"stall": (tally.stall.last, tally.stall.last_start - tally.n_rows)}
        if refusal or (pool.n_positives >= 2 * _POOL_MIN_POSITIVES and pool.n_rows >= _POOL_MIN_ROWS):
            state.guard_weights = None
        else:
            state.guard_sums["pool"] = pool.sums()
        return refusal
