"""What the user passes beside a model, to settle what the model does not record."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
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
from treelr_export.readers.ensembles import read_ensemble
from treelr_export.readers.source import Ensemble, Source


@dataclass(frozen=True, eq=False)
class Sample:
    """The user's rows. They are read on demand, since a model's columns are known only once it has been read."""

    rows: Callable[[Sequence[Column], bool], Rows]  # every row, with these columns; by name if the flag is set
    sparse: bool = False
    names: tuple[str, ...] | None = None  # the table's header
    float32: bool = False  # every column is float32, so scikit-learn's steps compute in float32


@dataclass(frozen=True, eq=False)
class ReadOptions:
    """The arguments of `to_onnx` that decide how a model is read. Make one with `read_options`."""

    sample: Sample | None = None
    expect: Array | None = None  # scores from the user's code, for every row of the sample
    layout: str | None = None
    missing: float | None = None
    trust: bool | None = None  # None: objects in memory are trusted, since their code already runs; files are not
    float32: bool = False  # the steps compute in float32
    _ensembles: dict[tuple[int, bool, str], tuple[object, Ensemble]] = field(default_factory=dict)

    @property
    def sparse(self) -> bool:
        """Whether the model's input is a sparse matrix."""
        if self.missing is not None:
            return self.missing == 0
        return self.sample is not None and self.sample.sparse

    def rows_for(self, source: Source) -> Rows | None:
        """The sample's rows, with a model's columns."""
        return self.sample.rows(source.scorer.columns, source.named) if self.sample else None

    def ensemble(self, trees: object, sparse: bool | None = None) -> Ensemble:
        """The trees as these options read them. It is cached, so that trying several layouts parses them once.

        `sparse` says whether the trees' input is sparse, where a step before them decides that.
        """
        sparse = self.sparse if sparse is None else sparse
        key = id(trees), sparse, repr(self.missing)
        if key not in self._ensembles:
            self._ensembles[key] = trees, read_ensemble(trees, missing=self.missing, sparse=sparse)
        return self._ensembles[key][1]


def read_options(
    X: Any = None,
    *,
    expect: Any = None,
    layout: str | None = None,
    missing: float | None = None,
    trust: bool | None = None,
    header: bool | None = None,
) -> ReadOptions:
    """`X` and `expect` may each be in memory or a path."""
    expected = None if expect is None else _expected_scores(expect, X, header)
    return ReadOptions(None if X is None else sample_of(X, header), expected, layout, missing, trust)


def sample_of(X: Any, header: bool | None = None) -> Sample:
    @cache
    def read(columns: tuple[Column, ...], named: bool) -> Rows:
        if is_path(X):
            rows = read_rows(X, columns, named, header=header)
        else:
            text = [column.name for column in columns if column.is_text]
            rows = to_rows(X, names=[column.name for column in columns], text=text, named=named)
        if not len(rows):
            raise TreeLRError(f"{X if is_path(X) else 'The data'} holds no rows. Give some rows, or none at all.")
        return rows

    def rows(columns: Sequence[Column], named: bool) -> Rows:
        return read(tuple(columns), named)

    if is_path(X):
        table = open_table(X, header=header)
        return Sample(rows, names=tuple(table.names) if table.has_header else None)
    names = getattr(X, "column_names", None) if hasattr(X, "num_rows") else getattr(X, "columns", None)
    return Sample(rows, is_sparse(X), None if names is None else tuple(map(str, names)), _is_float32(X))


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _expected_scores(expect: Any, X: Any, header: bool | None) -> Array:
    if X is None:
        raise TreeLRError("--expect holds scores, but not the rows that they belong to. Pass those with --data.")
    if is_path(expect):
        return read_scores(expect, n_rows=_count_rows(X, header))
    try:
        scores = np.asarray(expect)
        return scores if scores.dtype == np.float32 else scores.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TreeLRError(f"The expected scores are not an array of numbers ({error}).") from error


def _count_rows(X: Any, header: bool | None) -> int:
    if not is_path(X):
        return int(X.shape[0]) if hasattr(X, "shape") else len(X)
    table = open_table(X, header=header)
    return sum(len(batch) for batch in table.batches(table.names[:1], text=table.names[:1]))


def _is_float32(X: Any) -> bool:
    """Of an array, a sparse matrix, or a pandas or polars frame."""
    dtypes = [X.dtype] if hasattr(X, "dtype") else list(getattr(X, "dtypes", ()))
    return bool(dtypes) and all(str(dtype).lower() == "float32" for dtype in dtypes)
