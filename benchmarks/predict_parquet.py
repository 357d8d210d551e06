"""Is `predict` on a large Parquet file bound by reading it, and is its memory constant?

python -m benchmarks.predict_parquet [--rows 10000000] [--folder SCRATCH]

The rows are synthetic: 23 float64 columns and an ID, as Arrow writes them by default, in about 200 bytes a row.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

N_COLUMNS, GROUP_ROWS = 23, 500_000


def make_rows(n_rows: int, first: int) -> pa.Table:
    rng = np.random.default_rng(first)
    columns = {f"f{i}": rng.normal(size=n_rows) for i in range(N_COLUMNS)}
    return pa.table({"id": np.arange(first, first + n_rows)} | columns)


def write_rows(path: Path, n_rows: int) -> None:
    with pq.ParquetWriter(path, make_rows(0, 0).schema) as writer:
        for first in range(0, n_rows, GROUP_ROWS):
            writer.write(make_rows(min(GROUP_ROWS, n_rows - first), first))


def write_model(path: Path) -> None:
    from xgboost import XGBClassifier

    from treelr_export import to_onnx

    X = make_rows(20_000, 0).drop_columns("id").to_pandas()
    y = np.sin(X).sum(axis=1) + X.f0 * X.f1 > 0
    path.write_bytes(to_onnx(XGBClassifier(n_estimators=100, max_depth=6, n_jobs=1).fit(X, y)).SerializeToString())


def read_only(folder: Path, name: str) -> None:
    for _ in pq.ParquetFile(folder / name, pre_buffer=False).iter_batches(use_threads=False):
        pass


def predict(folder: Path, name: str) -> None:
    from treelr_export.batch import score_file

    score_file(folder / "model.onnx", folder / name, folder / "scores.parquet", keep=["id"])


def measure(job: Callable[[Path, str], None], folder: Path) -> tuple[float, float]:
    """Seconds, the best of three after a warm-up, and the process's peak resident megabytes."""
    job(folder, "warm.parquet")
    times = []
    for _ in range(3):
        start = time.perf_counter()
        job(folder, "rows.parquet")
        times.append(time.perf_counter() - start)
    return min(times), int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000, help="the larger size; the other is a tenth of it")
    parser.add_argument("--folder", help="where to put the scratch files")
    arguments = parser.parse_args()
    print("| Rows | Reading alone (s) | predict (s) | Ratio | Peak memory of predict (MB) |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        folder = Path(scratch)
        write_model(folder / "model.onnx")
        write_rows(folder / "warm.parquet", 1000)
        for n_rows in (arguments.rows // 10, arguments.rows):
            write_rows(folder / "rows.parquet", n_rows)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
                (reading, _), (scoring, peak) = (
                    fresh.submit(measure, j, folder).result() for j in (read_only, predict)
                )
            print(f"| {n_rows:,} | {reading:.2f} | {scoring:.2f} | {scoring / reading:.2f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
