"""Keep score of an update as it streams past, and refuse one that would harm the model.

The limits are wide: on the flights data the weekly rate of delays runs from a fifth to three times what the model
expects, and that is drift to learn from. A broken feed is further out still.
"""

import math
from dataclasses import dataclass

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Floats, Ints
from treelr_export.training.metrics import defined, entropy, ratio, row_losses
from treelr_export.training.online.head import Scored

_COLLAPSE = 6  # times fewer positives than expected, over all the rows
_SURGE = 8  # times the expected odds
_LEAST_COUNT = 15  # positives, expected or seen, below which neither is judged
_STALL = 25  # times fewer positives than expected, in a stretch of the rows
_STALL_MISSING = 100  # how many more than that it must lack; half as many if the update ends in it
_STALL_MOST = 0.25  # what one row is expected to add at most, since a stale model can be sure and wrong
_STALL_SHARE = 0.02  # of all expected positives; a smaller gap does no harm, unless the update ends in it
_WORSE = 0.05  # of the log loss
_WORSE_HELD = 0.1
_STANDARD_ERRORS = 3


class UpdateRefused(TreeLRError):
    """The rows look broken, or learning from them made the model worse."""


@dataclass(frozen=True)
class Quality:
    ne: float
    log_loss: float
    calibration: float

    def to_dict(self) -> dict[str, float | None]:
        return {name: defined(value) for name, value in vars(self).items()}


class _Stall:
    """The stretch of rows that most lacks positives: a maximum subarray, found as the rows go by."""

    def __init__(self) -> None:
        self.worst, self.worst_rows = 0.0, (0, 0)
        self.last, self.last_start = 0.0, 0  # the worst stretch that reaches the latest row

    def add(self, lack: Floats, n_rows_before: int) -> None:
        total = np.cumsum(np.concatenate([[self.last], lack]))
        floor = np.minimum.accumulate(np.minimum(total, 0))

        def start_of(end: int) -> int:
            return n_rows_before + int(total[: end + 1].argmin()) if floor[end] < 0 else self.last_start

        end = int((total - floor).argmax())
        if total[end] - floor[end] > self.worst:
            self.worst, self.worst_rows = float(total[end] - floor[end]), (start_of(end), n_rows_before + end)
        self.last, self.last_start = float(total[-1] - floor[-1]), start_of(len(lack))


class Tally:
    """Sums over the rows of an update, in constant memory. Pairs are the old model's, then the new one's."""

    def __init__(self, n_classes: int) -> None:
        self.n_rows = 0
        self.observed, self.expected = np.zeros(n_classes), np.zeros((2, n_classes))
        self._loss, self._change_squared = np.zeros(3), np.zeros(2)  # the third loss is of held weights
        self._moments = np.zeros((2, 2, n_classes))  # for each model, p * y and p * p
        self._stall = _Stall()

    def add(self, y: Ints, weights: Floats, scored: Scored) -> None:
        old, new, held = scored.old, scored.new, scored.held
        assert old is not None and held is not None
        losses = np.stack([row_losses(y, p) for p in (old, new, held)]) * weights
        self._loss += losses.sum(axis=1)
        self._change_squared += np.square(losses[1:] - losses[0]).sum(axis=1)
        self.observed += np.bincount(y, weights, len(self.observed))
        self.expected += weights @ np.stack([old, new])
        for moments, p in zip(self._moments, (old, new), strict=True):
            moments[0] += np.bincount(y, weights * p[np.arange(len(y)), y], len(self.observed))
            moments[1] += weights @ p**2
        self._stall.add(weights * (np.minimum(old[:, 1], _STALL_MOST) - _STALL * (y == 1)), self.n_rows)
        self.n_rows += len(y)

    def qualities(self) -> tuple[Quality, Quality]:
        """As `training.metrics` would give for all the rows at once."""
        judged = [k for k in np.flatnonzero(self.observed) if k == 1 or len(self.observed) > 2]

        def quality(loss: float, expected: Floats) -> Quality:
            mean, ratios = ratio(loss, float(self.observed.sum())), expected[judged] / self.observed[judged]
            calibration = max(ratios.tolist(), key=lambda value: abs(value - 1), default=math.nan)
            return Quality(ratio(mean, entropy(self.observed)), mean, calibration)

        return quality(float(self._loss[0]), self.expected[0]), quality(float(self._loss[1]), self.expected[1])

    def fault(self) -> str | None:
        """Why the update should be refused, if it should."""
        rates = (self._collapse() or self._surge() or self._stalled()) if len(self.observed) == 2 else None
        return rates or self._unrelated() or self._worse()

    def _rates(self) -> str:
        seen, expected = np.array([self.observed[1], self.expected[0, 1]]) / self.observed.sum()
        return f"{100 * seen:.3g}% of the rows are positive, where the model expects {100 * expected:.3g}%"

    def _collapse(self) -> str | None:
        seen, expected = self.observed[1], self.expected[0, 1]
        if expected < _LEAST_COUNT or seen * _COLLAPSE >= expected:
            return None
        return f"The click rate has collapsed: {self._rates()}. Check whether the click feed has stalled."

    def _surge(self) -> str | None:
        (misses, hits), (expected_misses, expected_hits) = self.observed, self.expected[0]
        if min(hits, expected_misses) < _LEAST_COUNT or hits * expected_misses <= _SURGE * misses * expected_hits:
            return None
        return (
            f"The click rate has jumped: {self._rates()}. If negatives were down-sampled, give the share that was "
            "kept as --negative-rate. Otherwise check whether impressions are missing."
        )

    def _stalled(self) -> str | None:
        stall = self._stall
        if stall.worst > max(_STALL_MISSING, _STALL_SHARE * self.expected[0, 1]):
            start, end = stall.worst_rows
        elif stall.last > _STALL_MISSING / 2:
            start, end = stall.last_start, self.n_rows
        else:
            return None
        return (
            f"The click rate has collapsed in rows {start + 1:,} to {end:,}: they hold under {1 / _STALL:.0%} of the "
            "positives that the model expects. Check whether the click feed stalled there, and that the rows are in "
            "order of time and not of label."
        )

    def _unrelated(self) -> str | None:
        """Regress the labels on each model's probabilities: the slope is about 1, and 0 if the labels were shuffled.

        Drift can also take the old model's slope to 0, but then the new one finds something to learn.
        """
        total, rates = self.observed.sum(), self.observed / self.observed.sum()
        spread = self._moments[:, 1] - self.expected**2 / total
        if not spread.sum(axis=1).min() > 1e-9 * total or total - self.observed.max() < 2 * _LEAST_COUNT:
            return None
        old, new = (self._moments[:, 0] - self.expected * rates).sum(axis=1) / spread.sum(axis=1)
        old_doubt, new_doubt = _STANDARD_ERRORS * np.sqrt(2 * spread @ (rates * (1 - rates))) / spread.sum(axis=1)
        backwards = old < -0.4 and old + old_doubt < 0
        if not backwards and not (old < 0.1 and old + old_doubt < 0.6 and new < new_doubt):
            return None
        return (
            f"The model ranks these rows {'backwards' if backwards else 'no better than chance'}, so learning from "
            "them would make it worse on any others. Check that the labels belong to their rows and are not inverted."
        )

    def _worse(self) -> str | None:
        """Too high a rate can predict the very next row well, so its weights are also judged standing still."""
        scale = float(self.observed.sum()) * entropy(self.observed)
        ways = (_WORSE, "scored before they were learned"), (_WORSE_HELD, "scored by weights from a little earlier")
        for loss, squares, (most, how) in zip(self._loss[1:], self._change_squared, ways, strict=True):
            if loss - self._loss[0] > max(most * self._loss[0], _STANDARD_ERRORS * math.sqrt(squares)):
                return (
                    f"The update makes the model worse: NE {ratio(loss, scale):.4f} against "
                    f"{ratio(self._loss[0], scale):.4f} for the old model, on rows {how}. If you set --rate, lower it."
                )
        return None
