"""Latency from the C++ and Java examples, with and without the kernel library: 100 trees of depth 6, one thread.

python -m benchmarks.embedding [DATA_FOLDER] [--quick]

It trains on the credit table if a folder is given, and otherwise on synthetic rows of the same shape.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder
from xgboost import XGBClassifier

from benchmarks.datasets import load
from tests.embedding.toolchain import build_cpp, build_java, events, run, write_rows
from treelr_export import kernel_library, to_onnx
from treelr_export.predictor.benchmark import cpu_name

BATCHES = "1,4,16,64,256,1024"


def _synthetic() -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(30_000, 23))).add_prefix("x")
    return X, np.sin(2 * X).sum(axis=1) / 3 > rng.logistic(size=len(X))


def _export(X: Any, y: Any, folder: Path) -> tuple[Path, Path]:
    trees = XGBClassifier(n_estimators=100, max_depth=6, n_jobs=1).fit(X, y)
    encoder = OneHotEncoder(handle_unknown="ignore").fit(trees.apply(X))
    head = LogisticRegression(C=0.01).fit(encoder.transform(trees.apply(X)), y)
    (folder / "model.onnx").write_bytes(to_onnx((trees, encoder, head)).SerializeToString())
    write_rows(folder / "rows.tsv", X[:16_384].to_dict("list"))
    return folder / "model.onnx", folder / "rows.tsv"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--quick", action="store_true", help="too short for true figures")
    arguments = parser.parse_args()
    options = ["--batch", BATCHES, "--seconds", 0.05 if arguments.quick else 1]
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        files = _export(*(load("credit", arguments.folder) if arguments.folder else _synthetic()), folder)
        languages = {"C++": build_cpp(folder / "cpp"), "Java": build_java(folder / "java", java=("java",))}
        print(f"Microseconds for one call of Scorer.score, with other rows on each call. {cpu_name()}, one thread.\n")
        print("| Language | Batch | Stock p50 | Stock p99 | Plugin p50 | Plugin p99 | Stock / plugin |")
        print("|---|--:|--:|--:|--:|--:|--:|")
        for language, programs in languages.items():
            _, *stock = events(run(*programs.example, *files, *options).stdout)
            loaded, *plugin = events(run(*programs.example, *files, *options, "--kernel", kernel_library()).stdout)
            assert loaded["engine"] == "kernel"
            for slow, fast in zip(stock, plugin, strict=True):
                times = " | ".join(timed[key] for timed in (slow, fast) for key in ("p50_us", "p99_us"))
                ratio = float(slow["p50_us"]) / float(fast["p50_us"])
                print(f"| {language} | {slow['batch']} | {times} | {ratio:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
