"""Compare the output `label` with the model's `predict`, ties included."""

import warnings

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.export.parity.bounds import ABSOLUTE
from treelr_export.model.arrays import Array, Bools, Floats, Ints
from treelr_export.model.columns import Rows
from treelr_export.model.evaluate import best_class
from treelr_export.model.scorer import MOST_PROBABLE, Decision
from treelr_export.readers.source import ReferenceOutput, Source

TIE = 1e-15  # float64 probabilities this close are equal but for their last bits


class LabelCheck:
    """The labels that a file with this `decision` must give. It also counts how the model breaks ties."""

    def __init__(self, source: Source, decision: Decision | None) -> None:
        self.source, self.decision = source, decision
        self._origins_seen: set[bool] = set()
        self._n_ties = self._n_ties_broken_otherwise = 0

    def expected(self, rows: Rows, output: ReferenceOutput, scores: Floats, *, generated: bool) -> tuple[Ints, Bools]:
        """The index of each row's class, or -1 where rounding decides it, and which rows are ties.

        `predict` runs on the first block of the user's rows, on the first generated one, and on every tie.
        """
        lead = _lead(scores, self.decision)
        is_clear = lead > 2 * ABSOLUTE
        is_tie = (lead <= TIE) & output.scored & (output.scores.dtype == np.float64)
        by_file = best_class(scores.astype(np.float32), self.decision)
        by_model = best_class(scores, self.source.scorer.decision)
        asked = is_tie | (is_clear & output.scored & (generated not in self._origins_seen))
        self._origins_seen.add(generated)
        if asked.any() and (predicted := self._predict(rows[np.flatnonzero(asked)], generated)) is not None:
            by_model[asked] = predicted
            self._n_ties += int(is_tie.sum())
            self._n_ties_broken_otherwise += int((by_model != by_file)[is_tie].sum())
        is_tie &= by_model == by_file  # the model's last bits decide the others, or else `better_decision` finds why
        return np.where(is_clear | is_tie, by_model, -1), is_tie

    def better_decision(self) -> Decision | None:
        """The decision with ties going to the other class, if that is where the model sends most of them.

        Gradient boosting gives a margin of 0 to the second class, and a tuned threshold may be 0.29000000000000004.
        """
        if len(self.source.scorer.classes or ()) != 2 or 2 * self._n_ties_broken_otherwise <= self._n_ties:
            return None
        threshold, inclusive = self.decision or MOST_PROBABLE
        return Decision(threshold, not inclusive)

    def advice(self) -> str:
        """For a model whose `predict` does not follow from its probabilities as the file's label does."""
        if len(self.source.scorer.classes or ()) == 2:
            return "Pass --threshold with the probability from which the label should be the second class."
        return (
            "The graph's label is the most probable class. Export the fitted estimator or parts inside this model "
            "alone, and apply your rule to the output `probabilities` in your service."
        )

    def _predict(self, rows: Rows, generated: bool) -> Ints | None:
        if self.source.predict_labels is None:
            return None
        try:
            with warnings.catch_warnings(action="ignore"):
                labels = self.source.labels(rows)
        except Exception as error:
            if generated:  # the user's code may refuse them
                return None
            raise TreeLRError(
                f"The model's predict fails on your rows ({type(error).__name__}: {error}). {self.advice()}"
            ) from error
        indices = self._indices(labels)
        if len(indices) != len(rows) or (indices < 0).any():
            raise TreeLRError(f"The model's predict does not give one of its classes for each row. {self.advice()}")
        return indices

    def _indices(self, labels: Array) -> Ints:
        """CatBoost gives boolean classes as text."""
        classes = self.source.scorer.classes or ()
        index_of = {key: index for index, label in enumerate(classes) for key in (str(label), label)}
        return np.array([index_of.get(label, -1) for label in labels.tolist()], np.int64)


def _lead(scores: Floats, decision: Decision | None) -> Floats:
    """How far each row is from having another label."""
    if decision is not None:
        return np.abs(scores[:, 1] - decision.threshold)
    ranked = np.sort(scores, axis=1)
    return ranked[:, -1] - ranked[:, -min(2, scores.shape[1])]
