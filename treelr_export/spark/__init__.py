"""Score a Spark DataFrame with an exported file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from treelr_export.batch import score_columns
from treelr_export.data.column_names import find_columns, model_columns
from treelr_export.data.frames import to_rows
from treelr_export.errors import TreeLRError
from treelr_export.graph.metadata import ModelLike, Signature, load_model
from treelr_export.model.columns import Rows
from treelr_export.predictor import Predictor

_INPUT_TYPES = ("boolean", "byte", "short", "integer", "long", "float", "double", "decimal", "string", "void")


def score(
    frame: Any,
    model: ModelLike,
    *,
    keep: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    threads: int = 1,
) -> Any:
    """A DataFrame of the columns in `keep` (by default all of them), followed by the scores.

    The model is read on the driver, now, and travels with the job. Its columns are found by name, unless `columns`
    lists the frame's own in the model's order. `threads` is for each task.
    """
    from pyspark.sql import DataFrame
    from pyspark.sql.pandas.types import from_arrow_type
    from pyspark.sql.types import StructField, StructType

    if not isinstance(frame, DataFrame):
        raise TreeLRError(f"score() takes a Spark DataFrame first, not {type(frame).__name__}. See Predictor.")
    data = load_model(model).SerializeToString()
    predictor, fields = _predictor(data, threads), frame.schema.fields
    own = predictor.signature
    keep = [keep] if isinstance(keep, str) else keep
    kept = list(range(len(fields))) if keep is None else find_columns(keep, frame.columns)
    read = _model_places(own, frame.columns, columns)
    for field in (fields[place] for place in read):
        if field.dataType.typeName() not in _INPUT_TYPES:
            raise TreeLRError(
                f"Column {field.name!r} is of type {field.dataType.simpleString()}, but the model reads numbers and "
                "text. Convert it as it was converted for training."
            )

    sent = sorted({*kept, *read})  # only these cross from the JVM to Python
    kept_names = tuple(fields[place].name for place in kept)
    task = _Task(data, threads, tuple(map(sent.index, read)), tuple(map(sent.index, kept)), kept_names)
    blank = Rows(np.zeros((1, len(own.numeric))), np.full((1, len(own.text)), "", object))
    added = score_columns(predictor, blank, beside=kept_names)
    schema = [fields[place] for place in kept] + [StructField(n, from_arrow_type(c.type)) for n, c in added.items()]
    plain = frame.toDF(*(f"c{place}" for place in range(len(fields))))  # names with dots need no quoting
    return plain.select(*(f"c{place}" for place in sent)).mapInArrow(task.run, StructType(schema))


def _model_places(signature: Signature, found: Sequence[str], columns: Sequence[str] | None) -> list[int]:
    if columns is None:
        try:
            return model_columns(signature.names, found, named=signature.named)
        except TreeLRError as error:
            raise TreeLRError(f"{error} Or list the model's columns, in its order, as columns=[...].") from error
    if len(columns) != len(signature.names):
        raise TreeLRError(f"The model reads {len(signature.names)} columns, but columns= lists {len(columns)}.")
    return find_columns(columns, found)


@lru_cache(maxsize=2)
def _predictor(model: bytes, threads: int) -> Predictor:
    """Spark keeps its Python workers between tasks, so each loads a model once."""
    return Predictor(model, threads)


@dataclass(frozen=True)
class _Task:
    """What a worker needs. Places are among the columns that were sent."""

    model: bytes
    threads: int
    read: tuple[int, ...]
    kept: tuple[int, ...]
    kept_names: tuple[str, ...]

    def run(self, batches: Iterator[Any]) -> Iterator[Any]:
        predictor = _predictor(self.model, self.threads)
        own = predictor.signature
        for batch in batches:
            features = pa.RecordBatch.from_arrays([batch.column(place) for place in self.read], own.names)
            added = score_columns(
                predictor,
                to_rows(features, names=own.names, text=own.text, ids=predictor.category_ids),
                beside=self.kept_names,
            )
            kept = [batch.column(place) for place in self.kept]
            yield pa.RecordBatch.from_arrays([*kept, *added.values()], [*self.kept_names, *added])
