"""Train on a prepared table, and report how the model does on rows that it did not see."""

import math
import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from treelr_export._format import size, table, titled
from treelr_export.data.atomic import replacing
from treelr_export.errors import TreeLRError
from treelr_export.export.pipeline import Export, export_model
from treelr_export.model.arrays import Array, Floats
from treelr_export.training import estimators
from treelr_export.training.dataset import Prepared, Reading
from treelr_export.training.metrics import defined, measure, ratio
from treelr_export.training.plan import Progress
from treelr_export.training.search import LINEAR, MODEL, TREES

_TITLES = {"ne": "NE", "log_loss": "Log loss", "auc": "AUC", "calibration": "Calibration"}
_TITLES |= {"rmse": "RMSE", "mae": "MAE", "r2": "R2"}


@dataclass(frozen=True, eq=False)
class Training:
    estimator: Any  # fitted on every row
    task: str
    readings: tuple[Reading, ...]
    n_rows: int
    n_test_rows: int
    time: str | None
    held_out: dict[str, dict[str, float | None]]  # each model's figures on the test rows

    def __str__(self) -> str:
        columns = table(["Column", "Read as", ""], [(r.column, r.role, r.detail) for r in self.readings], n_left=3)
        which = f"the latest {self.n_test_rows:,} rows" if self.time else f"{self.n_test_rows:,} random rows"
        keys = list(next(iter(self.held_out.values())))
        rows = [[name, *(self._shown(figures[key]) for key in keys)] for name, figures in self.held_out.items()]
        return (
            f"{columns}\n\nTested on {which}, held out from tuning and fitting:\n"
            f"{table(['', *(_TITLES[key] for key in keys)], rows)}\n"
            f"The saved model was then fitted on all {self.n_rows:,} rows."
        )

    def to_dict(self) -> dict[str, Any]:
        classes = getattr(self.estimator, "classes_", None)
        return {
            "task": self.task,
            "classes": None if classes is None else classes.tolist(),
            "columns": [reading.to_dict() for reading in self.readings],
            "n_rows": self.n_rows,
            "n_test_rows": self.n_test_rows,
            "time": self.time,
            "held_out": self.held_out,
        }

    def _shown(self, value: float | None) -> str:
        return "-" if value is None else f"{value:.5g}" if self.task == "regression" else f"{value:.4f}"


def train(prepared: Prepared, *, seed: int = 0, progress: Progress | None = None, **parameters: Any) -> Training:
    """The parameters are the estimator's."""
    estimator, test = prepared.estimator(random_state=seed, **parameters), prepared.split(seed)[1]
    scores = estimator.fit_and_test(prepared.X, prepared.y, test, progress=progress)
    estimator.target_name_ = prepared.target
    if prepared.classes is not None:
        estimator.classes_ = prepared.classes
    if MODEL in scores and len(scores) < 3:  # the model is one of its parts alone
        scores[LINEAR if len(scores) == 1 else TREES] = scores.pop(MODEL)
    y = prepared.y[test]
    figures = {
        name: _errors(y, scores[name][:, 0]) if prepared.classes is None else measure(y, scores[name]).to_dict()
        for name in (MODEL, TREES, LINEAR)
        if name in scores
    }
    return Training(estimator, prepared.task, prepared.readings, len(prepared.y), len(test), prepared.time, figures)


def _errors(y: Array, predictions: Floats) -> dict[str, float | None]:
    squared = float(np.mean((predictions - y) ** 2))
    absolute = float(np.mean(np.abs(predictions - y)))
    return {"rmse": math.sqrt(squared), "mae": absolute, "r2": defined(1 - ratio(squared, float(y.var())))}


PARITY_ROWS = 5000  # of the table's own, beside the generated ones


@dataclass(frozen=True, eq=False)
class Saved:
    training: Training
    export: Export
    path: Path
    size_bytes: int

    def __str__(self) -> str:
        return f"{self.training}\n\n{self.export}\n{titled([('', [f'{self.path}, {size(self.size_bytes)}'])])}"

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
