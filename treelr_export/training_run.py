"""Train on a table, export with parity, and write the pickle and the graph."""

import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from treelr_export.errors import TreeLRError
from treelr_export.export import Export, export_model
from treelr_export.files.atomic import replacing
from treelr_export.training import estimators
from treelr_export.training.plan import Progress
from treelr_export.training.report import Training, train
from treelr_export.training.table import Prepared
from treelr_export.wording import labelled, size

PARITY_ROWS = 5000  # of the table's own, beside the generated ones


@dataclass(frozen=True, eq=False)
class Saved:
    training: Training
    export: Export
    path: Path
    size_bytes: int

    def __str__(self) -> str:
        return f"{self.training}\n\n{self.export}\n{labelled([('', [f'{self.path}, {size(self.size_bytes)}'])])}"

    def to_dict(self) -> dict[str, Any]:
        return {**self.training.to_dict(), "path": str(self.path), "export": self.export.to_dict()}


def train_and_save(prepared: Prepared, path: Path, graph: Path, *, progress: Progress, **parameters: Any) -> Saved:
    """A place that cannot be written is found before training, and a failure changes neither file."""
    with replacing(path) as pickle_draft, replacing(graph) as graph_draft:
        training = train(prepared, progress=progress, **parameters)
        rows = prepared.X.iloc[:: 1 + len(prepared.X) // PARITY_ROWS]
        export = export_model(training.estimator, rows, progress=progress).timed()
        size_bytes = pickle_draft.write_bytes(pickle.dumps(training.estimator, protocol=5))
        graph_draft.write_bytes(export.proto.SerializeToString())
    return Saved(training, replace(export, path=graph), path, size_bytes)


def check_replaceable(path: Path, graph: Path) -> None:
    """A default name may replace what an earlier training wrote, but not a model that came from elsewhere."""
    try:
        with path.open("rb") as file:
            other = None if estimators.__name__.encode() in file.read(100) else path
    except OSError:
        other = next((file for file in (path, graph) if file.exists()), None)
    if other:
        raise TreeLRError(f"{other} exists, and `train` did not write it. Name the output with -o.")
