"""One of our estimators as a step of something larger, such as a Pipeline or a calibration."""

from typing import Any

import numpy as np
import pandas as pd

from treelr_export.data.frames import to_frame
from treelr_export.model.arrays import Ints
from treelr_export.model.columns import Rows, positions
from treelr_export.readers.source import Ensemble, Source


def read(model: Any) -> Ensemble:
    """The estimator seen as trees, whose scorer may also hold terms."""
    source: Source = model._to_source()
    columns = source.scorer.columns
    numeric, text = positions(columns)

    def native(rows: Rows) -> Any:
        return to_frame(columns, rows, named=source.named) if text or source.named else rows.numbers

    def rows_of(X: Any) -> Rows:
        frame = pd.DataFrame(X.toarray() if hasattr(X, "toarray") else X)
        strings = frame.iloc[:, text].astype(object).fillna("").map(str)
        return Rows(frame.iloc[:, numeric].to_numpy(np.float64), strings.to_numpy(object))

    def apply(X: Any) -> Ints:
        leaves = source.reference(rows_of(X)).leaves
        return np.zeros((X.shape[0], 0), np.int64) if leaves is None else leaves

    return Ensemble(
        scorer=source.scorer,
        native=native,
        apply=apply,
        predict=lambda X: source.reference(rows_of(X)).scores,
        can_apply=lambda rows: source.reference(rows).routed,
        can_predict=lambda rows: source.reference(rows).scored,
        description=source.description,
        libraries=source.libraries,
        missing=source.missing,
        named=source.named,
        absent=source.absent,
    )
