"""A caller's rows, by the rules of one exported file: its columns, its categories and what a sparse matrix means."""

from typing import Any

import numpy as np

from treelr_export.data.frames import is_sparse, to_rows
from treelr_export.errors import TreeLRError
from treelr_export.graph.metadata import Signature, columns_of
from treelr_export.graph.protos import ModelProto
from treelr_export.model.columns import Rows


class RowReader:
    def __init__(self, proto: ModelProto, signature: Signature) -> None:
        self.signature, self.columns = signature, columns_of(proto, signature)

    def rows(self, X: object, first_row: int = 0) -> Rows:
        """Any input, by Python's rules. `first_row` is the number that messages give to the first row."""
        signature = self.signature
        return to_rows(
            X,
            names=signature.names,
            text=signature.text,
            named=signature.named,
            absent=self.absent_value_in(X) if is_sparse(X) else 0.0,
            first_row=first_row,
            columns=self.columns,
        )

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


def canonical_csr(X: Any) -> Any:
    """With repeated entries added up."""
    stored = X.tocsr()
    if not stored.has_canonical_format:
        stored = stored.copy()
        stored.sum_duplicates()
    return stored
