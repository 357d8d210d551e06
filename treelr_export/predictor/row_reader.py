"""A caller's rows, by the rules of one exported file: its columns, its categories and what a sparse matrix means."""

from functools import cached_property
from typing import Any

import numpy as np

from treelr_export.data.column_names import whole_names
from treelr_export.data.frames import canonical_csr, column_indices, is_sparse, table_of, to_rows
from treelr_export.data.records import has_records, keys_of, read_records
from treelr_export.errors import TreeLRError
from treelr_export.graph.metadata import Signature, columns_of
from treelr_export.graph.protos import ModelProto
from treelr_export.model.columns import Rows


class RowReader:
    def __init__(self, proto: ModelProto, signature: Signature) -> None:
        self.signature, self.columns = signature, columns_of(proto, signature)
        self._positions = signature.positions

    def rows(self, X: object, first_row: int = 0) -> Rows:
        """Any input, by Python's rules. `first_row` is the number that messages give to the first row."""
        signature = self.signature
        return to_rows(
            self.kept_columns(X, first_row),
            names=signature.names,
            text=signature.text,
            named=signature.named,
            absent=self.absent_value_in(X) if is_sparse(X) else 0.0,
            first_row=first_row,
            columns=self.columns,
        )

    def kept_columns(self, X: Any, first_row: int) -> object:
        """For a compact file, the part of input that has all of the model's columns and is read by position."""
        signature, positions = self.signature, self._positions
        if positions is None or isinstance(X, Rows):
            return X
        n_columns = signature.n_model_columns
        is_numbered_frame = hasattr(X, "iloc") and X.ndim == 2 and X.columns.dtype.kind == "i"
        if (is_numbered_frame or not signature.named) and (table := table_of(X)) and len(table.names) >= n_columns:
            indices = column_indices(self._model_names, table.names, False)
            return {name: table.column(indices[at]) for name, at in zip(signature.names, positions, strict=True)}
        if (isinstance(X, np.ndarray) or is_sparse(X)) and X.shape[1:] == (n_columns,):
            return (X.tocsr() if is_sparse(X) else X)[:, positions]
        if has_records(X):
            if not signature.named and len(keys_of(X)) >= n_columns:
                return read_records(X, self._model_names, False, first_row)[:, positions]
        elif isinstance(X, list | tuple) and all(np.ndim(row) == 1 and len(row) == n_columns for row in X):
            return [[row[position] for position in positions] for row in X]
        return X

    @cached_property
    def _model_names(self) -> tuple[str, ...]:
        return whole_names(self.signature.names, self.signature.source["compact"])

    def absent_value(self) -> float:
        """What the source model reads for an entry that a sparse matrix does not store."""
        meaning = self.signature.source.get("absent", "zero")
        if meaning not in ("zero", "missing"):
            raise TreeLRError(
                "This model's XGBoost trees were fitted on dense rows. They would read the absent entries of a sparse "
                "matrix as missing values, while its other parts read them as 0. Pass a dense array."
            )
        return np.nan if meaning == "missing" else 0.0

    def absent_value_in(self, X: Any) -> float:
        """`absent_value`, for a sparse matrix that the file can read."""
        if self.signature.source.get("stored_zero") == "unclear" and not canonical_csr(X).data.all():
            raise TreeLRError(
                "The sparse matrix stores a zero. XGBoost reads that as a value, but this file reads every 0 as "
                "missing, since the model was fitted on sparse rows. If those stored no zeros, call "
                "X.eliminate_zeros() first. Otherwise export the model again with missing=nan (--missing nan)."
            )
        return self.absent_value()
