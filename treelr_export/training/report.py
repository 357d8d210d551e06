"""Train on a prepared table, and report how the model does on rows that it did not see."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from treelr_export.model.arrays import Array, Floats
from treelr_export.training.metrics import defined, measure, ratio
from treelr_export.training.plan import Progress
from treelr_export.training.search import LINEAR, MODEL, TREES
from treelr_export.training.table import Prepared, Reading
from treelr_export.wording import table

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
