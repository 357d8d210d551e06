"""What a caller hands over, in memory or on disk, in the form that the readers take."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from treelr_export.data.frames import is_sparse, to_rows
from treelr_export.data.model_rows import read_rows
from treelr_export.data.scores import read_scores
from treelr_export.data.tables import open_table
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array
from treelr_export.model.columns import Column, Rows
from treelr_export.readers.evidence import Sample
from treelr_export.readers.files.models import load_models
from treelr_export.readers.read import read_model
from treelr_export.readers.source import Source


@dataclass(frozen=True, eq=False)
class Given:
    """A model and what the user knows about it. `model`, `X` and `expect` may each be a path."""

    model: Any
    X: Any = None
    expect: Any = None
    layout: str | None = None
    missing: float | None = None
    trust: bool | None = None  # None: objects in memory are trusted, since their code already runs; files are not
    header: bool | None = None

    def read(self) -> tuple[Source, Rows | None]:
        """The model, and the user's rows for its columns."""
        expect = self.expected_scores()
        model, trust = load(self.model, self.trust)
        sample = None if self.X is None else sample_of(self.X, self.header)
        source = read_model(model, sample=sample, expect=expect, layout=self.layout, missing=self.missing, trust=trust)
        return source, None if sample is None else sample.rows(source.scorer.columns, source.named)

    def expected_scores(self) -> Array | None:
        if self.expect is None:
            return None
        if self.X is None:
            raise TreeLRError("--expect holds scores, but not the rows that they belong to. Pass those with --data.")
        if _is_path(self.expect):
            return read_scores(self.expect, n_rows=self._count_rows())
        try:
            scores = np.asarray(self.expect)
            return scores if scores.dtype == np.float32 else scores.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise TreeLRError(f"The expected scores are not an array of numbers ({error}).") from error

    def _count_rows(self) -> int:
        if not _is_path(self.X):
            return int(self.X.shape[0]) if hasattr(self.X, "shape") else len(self.X)
        table = open_table(self.X, header=self.header)
        return sum(len(batch) for batch in table.batches(table.names[:1], text=table.names[:1]))


def load(model: Any, trust: bool | None) -> tuple[Any, bool]:
    """The model's objects, and whether their own code may run."""
    paths = [model] if _is_path(model) else model
    if isinstance(paths, list | tuple) and paths and all(map(_is_path, paths)):
        return load_models(paths, trust=bool(trust)), bool(trust)
    return model, trust is not False


def sample_of(X: Any, header: bool | None = None) -> Sample:
    @cache
    def read(columns: tuple[Column, ...], named: bool) -> Rows:
        if _is_path(X):
            rows = read_rows(X, columns, named, header=header)
        else:
            text = [column.name for column in columns if column.is_text]
            rows = to_rows(X, names=[column.name for column in columns], text=text, named=named)
        if not len(rows):
            raise TreeLRError(f"{X if _is_path(X) else 'The data'} holds no rows. Give some rows, or none at all.")
        return rows

    def rows(columns: Sequence[Column], named: bool) -> Rows:
        return read(tuple(columns), named)

    if _is_path(X):
        table = open_table(X, header=header)
        return Sample(rows, names=tuple(table.names) if table.has_header else None)
    names = getattr(X, "column_names", None) if hasattr(X, "num_rows") else getattr(X, "columns", None)
    return Sample(rows, is_sparse(X), None if names is None else tuple(map(str, names)), _is_float32(X))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_float32(X: Any) -> bool:
    """Of an array, a sparse matrix, or a pandas or polars frame."""
    dtypes = [X.dtype] if hasattr(X, "dtype") else list(getattr(X, "dtypes", ()))
    return bool(dtypes) and all(str(dtype).lower() == "float32" for dtype in dtypes)
