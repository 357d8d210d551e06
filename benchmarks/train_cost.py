"""Time and peak memory of training with default settings, as the rows grow.

    python -m benchmarks.train_cost [--rows 100000,1000000] [--threads 2] [--command]

The table is synthetic: 30 numbers with interactions and missing values, and 10 columns of up to 100,000 categories.
Each size runs in a new process, whose memory includes the table. --command times `treelr-export train` on a Parquet
file, which adds the held-out test, the export and its parity check. `--rows 5000` is a quick run.
"""

import argparse
import contextlib
import io
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import expit

from treelr_export.training.estimators import TreeLRClassifier

VOCABULARIES = (3, 8, 20, 50, 100, 500, 2000, 10_000, 30_000, 100_000)


def table(n_rows: int) -> pa.Table:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, n_rows)).astype(np.float32)
    margin = -2.5 + 0.6 * x[0] * x[1] + np.sin(2 * x[2]) + 0.8 * (x[3] > 0) * x[4] + 0.15 * x[5:20].sum(axis=0)
    x[20:25][rng.random((5, n_rows)) < 0.2] = np.nan
    columns = {f"n{k}": pa.array(values) for k, values in enumerate(x)}
    for k, n_categories in enumerate(VOCABULARIES):
        drawn = (n_categories * rng.random(n_rows) ** 3).astype(np.int64)
        margin += rng.normal(0, 0.25, n_categories)[drawn]
        columns[f"c{k}"] = pa.array([f"id{code}" for code in range(n_categories)]).take(drawn)
    return pa.table(columns | {"click": (rng.random(n_rows) < expit(margin)).astype(np.int64)})


def measure(n_rows: int, threads: int, command: bool) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU, and the peak in GB."""
    run = import_module("treelr_export.cli.main").run

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.parquet"
        pq.write_table(table(n_rows), path)
        frame = pq.read_table(path).slice(0, 0 if command else None).to_pandas()
        start, cpu_start = time.perf_counter(), time.process_time()
        if command:
            options = ["--target", "click", "--threads", str(threads), "-o", f"{folder}/model.pkl"]
            with contextlib.redirect_stdout(io.StringIO()):
                if run(["train", str(path), *options]):
                    raise RuntimeError("The command failed.")
        else:
            TreeLRClassifier(n_jobs=threads).fit(frame.drop(columns="click"), frame["click"])
        seconds = time.perf_counter() - start
        cpu_seconds = time.process_time() - cpu_start
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, cpu_seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", default="100000,1000000")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--command", action="store_true")
    args = parser.parse_args()
    print("| Rows x 40 columns | Seconds | CPU seconds | Peak GB |\n| --- | --- | --- | --- |")
    for n_rows in map(int, args.rows.split(",")):
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
            seconds, cpu_seconds, peak_gb = pool.submit(measure, n_rows, args.threads, args.command).result()
        print(f"| {n_rows:,} | {seconds:.1f} | {cpu_seconds:.1f} | {peak_gb:.2f} |", flush=True)


if __name__ == "__main__":
    main()
