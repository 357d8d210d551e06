"""Rows a second of an online update for 100 trees on one core, beside scikit-learn's and River's SGD.

    OMP_NUM_THREADS=1 python -m benchmarks.update_speed [--quick]

The model is 100 XGBoost trees of depth 6 with five ID columns, fitted on the first quarter of the flights data. The
rest is learned in order. Our times include finding the leaves, looking up the IDs and scoring each row, for all the
candidate learning rates. The others run one, and are timed with their features ready and with making them.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from river import linear_model, optim
from scipy import sparse
from sklearn.linear_model import SGDClassifier
from xgboost import XGBClassifier

from benchmarks.datasets import flights_table
from treelr_export.model.arrays import Ints
from treelr_export.training.estimators import TreeLRClassifier
from treelr_export.training.online.head import OnlineHead
from treelr_export.training.online.learners import LEARNERS
from treelr_export.training.online.update import update

N_TREES, DEPTH, RIVER_ROWS = 100, 6, 20_000


def best_seconds(run: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def show(name: str, n_rows: int, seconds: float) -> None:
    print(f"| {name} | {n_rows / seconds:,.0f} |", flush=True)


def time_command(model: TreeLRClassifier, X: pd.DataFrame, y: Ints, ending: str) -> None:
    """From the first block read to the last row learned. Exporting and checking take the same time for any file."""
    with tempfile.TemporaryDirectory() as folder:
        path, marks = Path(folder, f"rows.{ending}"), {}
        getattr(X.assign(click=y), f"to_{ending}")(path, index=False)

        def mark(stage: str, done: float | None) -> None:
            marks[stage] = time.perf_counter()

        update(model, path, Path(folder, "new.pkl"), Path(folder, "new.onnx"), target="click", progress=mark)
        show(f"`update` from {ending}, reading included", len(y), marks["Learning"] - marks["Loading"])


def time_others(model: TreeLRClassifier, X: pd.DataFrame, y: Ints) -> None:
    source, rows = model._base_source(), model._to_rows(X)

    def features() -> Ints:
        """Each row's one-hot column indices, for the leaves that XGBoost finds and for the categories."""
        leaves = model.model_.leaf_ids(rows)
        codes = np.column_stack([leaves, *(pd.factorize(column)[0] for column in rows.text.T)])
        return np.asarray(codes + np.cumsum([0, *codes.max(axis=0)[:-1] + 1]))

    def scikit_learn() -> None:
        SGDClassifier("log_loss", learning_rate="constant", eta0=0.001, shuffle=False).partial_fit(ones, y, [0, 1])

    def river() -> None:
        learner = linear_model.LogisticRegression(optim.AdaGrad(0.003))
        for row, label in zip(dicts, y.tolist(), strict=False):
            learner.learn_one(row, label)

    columns, making = features(), best_seconds(features, 1) / len(y)
    assert columns.shape[1] == source.scorer.forest.n_trees + rows.text.shape[1]
    starts = np.arange(len(y) + 1, dtype=np.int32) * columns.shape[1]
    ones = sparse.csr_matrix((np.ones(columns.size), columns.ravel().astype(np.int32), starts))
    dicts = [dict.fromkeys(row, 1.0) for row in columns[:RIVER_ROWS].tolist()]
    for name, run, n_rows in (("scikit-learn SGD", scikit_learn, len(y)), ("River AdaGrad", river, len(dicts))):
        seconds = best_seconds(run, 2)
        show(f"{name}, features ready", n_rows, seconds)
        show(f"{name}, with XGBoost's leaves", n_rows, seconds + making * n_rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="use every 20th flight")
    table = flights_table()[:: 20 if parser.parse_args().quick else 1]
    X = table.drop(columns=["date", "late"])
    y = table["late"].to_numpy()
    first = len(table) // 4
    pa.set_cpu_count(1)
    trees = XGBClassifier(n_estimators=N_TREES, max_depth=DEPTH, n_jobs=1)
    model = TreeLRClassifier(trees, head="l2", C=0.01, n_jobs=1).fit(X[:first], y[:first])
    X, y = X[first:], y[first:]
    base, rows = model._base_source(), model._to_rows(X)
    assert base.scorer.forest.n_trees == N_TREES

    print("| Learner | Rows a second |\n|---|---|")
    for learner in LEARNERS:

        def learn(learner: str = learner) -> None:
            OnlineHead(base, learner=learner).learn(rows, y)

        show(f"{learner}, rows in memory", len(y), best_seconds(learn))
    for ending in ("parquet", "csv"):
        time_command(model, X, y, ending)
    time_others(model, X, y)


if __name__ == "__main__":
    main()
