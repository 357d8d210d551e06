"""One of our own estimators as a step of something larger, such as a Pipeline or a calibration."""

from typing import Any

import numpy as np
import pandas as pd

from treelr_export.model.arrays import Array, Ints
from treelr_export.model.columns import Rows, positions
from treelr_export.readers.source import Ensemble, Source


def as_ensemble(source: Source) -> Ensemble:
    """The source seen as trees, whose scorer may also hold terms."""
    columns = source.scorer.columns
    numeric, text = positions(columns)

    def native(rows: Rows) -> Any:
        if not text and not source.named:
            return rows.numbers
        cells = dict(zip(numeric, rows.numbers.T, strict=True))
        for place, labels in zip(text, rows.text.T, strict=True):
            cells[place] = pd.Series(np.where(labels == "", None, labels), dtype=object)
        frame = pd.DataFrame({place: cells[place] for place in range(len(columns))})
        return frame.set_axis([column.name for column in columns], axis=1) if source.named else frame

    def rows_of(X: Any) -> Rows:
        frame = pd.DataFrame(X.toarray() if hasattr(X, "toarray") else X)
        labels = frame.iloc[:, text].astype(object).fillna("").map(str)
        return Rows(frame.iloc[:, numeric].to_numpy(np.float64), labels.to_numpy(object))

    def apply(X: Any) -> Ints:
        leaves = source.reference(rows_of(X)).leaves
        return np.zeros((X.shape[0], 0), np.int64) if leaves is None else leaves

    def predict(X: Any) -> Array:
        return source.reference(rows_of(X)).scores

    return Ensemble(
        scorer=source.scorer,
        native=native,
        apply=apply,
        predict=predict,
        can_apply=lambda rows: source.reference(rows).routed,
        can_predict=lambda rows: source.reference(rows).scored,
        description="\n".join(source.description),
        libraries=source.libraries,
        missing=source.missing,
        named=source.named,
    )
