"""Score rows with an exported file."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from treelr_export.data.frames import is_sparse, to_rows
from treelr_export.errors import TreeLRError
from treelr_export.graph.metadata import ModelLike, Signature, load_model
from treelr_export.graph.partition import split_at_operator
from treelr_export.model.arrays import Array
from treelr_export.model.columns import Rows
from treelr_export.predictor.engines import KernelEngine, Outputs, StockEngine, best_class


class Predictor:
    """An exported model, ready to score. It can be pickled, and shared between threads.

    `X` is an array, a sparse matrix, or a pandas, polars or Arrow table, whose columns are matched by name.
    A NumPy array of `signature.dtype` is the quickest.
    """

    def __init__(self, model: ModelLike, threads: int = 1) -> None:
        if not isinstance(threads, int | np.integer) or threads < 1:
            raise TreeLRError(f"threads must be a whole number from 1 up, not {threads!r}.")
        proto = load_model(model)
        self.signature, self.threads = Signature.of(proto), int(threads)
        self._bytes = proto.SerializeToString()
        parts = split_at_operator(proto, self.signature)
        self.engine: Literal["kernel", "onnxruntime"] = "kernel" if parts else "onnxruntime"
        self._engine = (
            KernelEngine(parts, self.signature, self.threads)
            if parts
            else StockEngine(proto, self.signature, self.threads)
        )
        self.category_ids = self._engine.category_ids  # for `to_rows`, where a caller makes its own Rows
        self._quick: Callable[[object], Array | None] = _decline
        if isinstance(self._engine, KernelEngine) and self._engine.is_whole_model and not self.signature.text:
            self._quick = self._engine.kernel.try_scores if threads == 1 else self._engine.try_scores
        self._quick_proba = _decline if self.signature.classes is None else self._quick
        self._classes = np.array(
            self.signature.classes or (), object if self.signature.labels.dtype == object else None
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self._bytes, self.threads)

    def predict_proba(self, X: Any) -> Array:
        """float32, (n_rows, n_classes), in the order of `signature.classes`."""
        scores = self._quick_proba(X)
        if scores is not None:
            return scores
        if self.signature.classes is None:
            raise TreeLRError("This model is a regressor, so it has no probabilities. Call predict.")
        return self._scores(X)

    def predict(self, X: Any) -> Array:
        """Each row's class of highest probability; or its prediction, (n_rows,) unless there are several targets."""
        scores = self._quick(X)
        if scores is None:
            scores = self._scores(X)
        if self.signature.classes is not None:
            labels: Array = self._classes[best_class(scores)]
            return labels
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def run(self, X: Any) -> Outputs:
        """Every output of the file, by name."""
        return self._engine(self._rows(X))

    def _scores(self, X: Any) -> Array:
        return self._engine.scores(self._rows(X))

    def _rows(self, X: Any) -> Rows:
        own, absent = self.signature, 0.0
        if is_sparse(X) and (stated := own.source.get("absent", "zero")) != "zero":
            if stated != "missing":
                raise TreeLRError(
                    "This model's XGBoost trees were fitted on dense rows, and would take the absent cells of a sparse "
                    "matrix for missing where its other parts take them for 0. Pass a dense array."
                )
            absent = np.nan
        return to_rows(X, names=own.names, text=own.text, named=own.named, absent=absent, ids=self.category_ids)


def _decline(_: object) -> None:
    return None
