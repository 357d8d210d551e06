"""Latency from the C++ and Java examples, with and without the kernel library, on one thread.

python -m benchmarks.embedding [DATA_FOLDER] [--against PYTHON] [--quick]

The first table is for 100 trees of depth 6 on numbers: the credit table, or without a folder synthetic rows of its
shape. The second needs the folder, and is for the default TreeLRClassifier on Criteo and Avazu. For --int-ids, Criteo's
model is trained on its hexadecimal IDs as integers, and the program supplies integers.

--against names a Python with an earlier release. That one then trains the click models, and its file and its library
are timed beside ours, by the same programs. The models are kept in build/benchmarks; delete them to train again.
"""

import argparse
import hashlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder
from xgboost import XGBClassifier

from benchmarks.clock import POOL_ROWS, markdown
from benchmarks.datasets import Dataset, load
from tests.embedding.toolchain import Programs, build_cpp, build_java, events, run, write_rows
from treelr_export import kernel_library, to_onnx
from treelr_export.data.atomic import write_bytes
from treelr_export.predictor.benchmark import cpu_name

BATCHES, CLICK_BATCHES = (1, 4, 16, 64, 256, 1024), (1, 16, 128, 1024)
CACHE = Path(__file__).parents[1] / "build" / "benchmarks"
QUICK_ROWS = 2000

# For a Python of any release, in a folder of its own.
_TRAIN = """
import pickle, numpy, pandas, treelr_export
model = treelr_export.TreeLRClassifier().fit(pandas.read_parquet("X.parquet"), numpy.load("y.npy"))
with open("model.pkl", "wb") as file:
    pickle.dump(model, file)
"""
_EXPORT = """
import sys, onnx, treelr_export
onnx.save(treelr_export.to_onnx(sys.argv[1]), sys.argv[2])
print(treelr_export.kernel_library())
"""


@dataclass(frozen=True)
class Setup:
    model: Path
    rows: Path
    library: Path
    ids: str = "text"


@dataclass(frozen=True)
class Timing:
    p50_us: list[float]  # for each batch size
    p99_us: list[float]
    scores: Any


def _time(programs: Programs, setup: Setup, batches: tuple[int, ...], seconds: float) -> tuple[Timing, Timing]:
    """On stock onnxruntime, and with the library."""
    scores, timings = setup.model.with_suffix(".scores"), []
    options = ["--batch", ",".join(map(str, batches)), "--seconds", seconds, "--ids", setup.ids, "--output", scores]
    for engine, library in {"onnxruntime": "", "kernel": setup.library}.items():
        loaded, *timed = events(run(*programs.example, setup.model, setup.rows, *options, "--kernel", library).stdout)
        assert loaded["engine"] == engine
        p50_us, p99_us = ([float(event[key]) for event in timed] for key in ("p50_us", "p99_us"))
        timings.append(Timing(p50_us, p99_us, np.loadtxt(scores)))
    stock, plugin = timings
    np.testing.assert_allclose(plugin.scores, stock.scores, atol=1e-5)
    return stock, plugin


def _synthetic() -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(30_000, 23))).add_prefix("x")
    return X, np.sin(2 * X).sum(axis=1) / 3 > rng.logistic(size=len(X))


def _numeric_setup(X: Any, y: Any, folder: Path) -> Setup:
    trees = XGBClassifier(n_estimators=100, max_depth=6, n_jobs=1).fit(X, y)
    encoder = OneHotEncoder(handle_unknown="ignore").fit(trees.apply(X))
    head = LogisticRegression(C=0.01).fit(encoder.transform(trees.apply(X)), y)
    (folder / "model.onnx").write_bytes(to_onnx((trees, encoder, head)).SerializeToString())
    write_rows(folder / "rows.tsv", X[:POOL_ROWS].to_dict("list"))
    return Setup(folder / "model.onnx", folder / "rows.tsv", kernel_library())


def _numeric_table(languages: Mapping[str, Programs], setup: Setup, seconds: float) -> str:
    rows = []
    for language, programs in languages.items():
        stock, plugin = _time(programs, setup, BATCHES, seconds)
        for size, *times in zip(BATCHES, stock.p50_us, stock.p99_us, plugin.p50_us, plugin.p99_us, strict=True):
            rows.append([language, size, *times, f"{times[0] / times[2]:.1f}x"])
    return markdown(["Language", "Batch", "Stock p50", "Stock p99", "Plugin p50", "Plugin p99", "Stock / plugin"], rows)


def _trained(name: str, data: Dataset, python: Path, folder: Path) -> tuple[Path, Path]:
    """The default model's pickle, and rows to score."""
    (X, y), rows = data, folder / f"{name}.tsv"
    pickled = CACHE / f"embedding-{name}-{len(X)}-{hashlib.sha256(bytes(python)).hexdigest()[:8]}.pkl"
    if not pickled.exists():
        X.to_parquet(folder / "X.parquet")
        np.save(folder / "y.npy", y)
        run(python, "-I", "-c", _TRAIN, cwd=folder, timeout=None)
        CACHE.mkdir(parents=True, exist_ok=True)
        write_bytes(pickled, (folder / "model.pkl").read_bytes())
    write_rows(rows, X[:POOL_ROWS].to_dict("list"))
    return pickled, rows


def _click_setups(name: str, data: Dataset, against: Path | None, folder: Path) -> dict[str, Setup]:
    python, (X, y), setups = against or Path(sys.executable), data, {}
    trained = {"text": _trained(name, data, python, folder)}
    trained["int"] = trained["text"]
    if name == "criteo":
        text = X.select_dtypes(exclude="number")
        X = X.assign(**text.map(lambda cell: str(int(cell, 16)), na_action="ignore"))
        trained["int"] = _trained("criteo-integers", (X, y), python, folder)
    for ids, (pickled, rows) in trained.items():
        setups[ids] = Setup(folder / f"{name}-{ids}.onnx", rows, kernel_library(), ids)
        setups[ids].model.write_bytes(to_onnx(pickled, int_ids=ids == "int").SerializeToString())
    if against:
        (pickled, rows), model = trained["text"], folder / f"{name}-earlier.onnx"
        library = run(against, "-I", "-c", _EXPORT, pickled, model, cwd=folder).stdout.splitlines()[-1]
        setups["earlier"] = Setup(model, rows, Path(library))
    return setups


def _click_rows(programs: Programs, setups: Mapping[str, Setup], seconds: float) -> Iterator[list[object]]:
    timings = {kind: _time(programs, setup, CLICK_BATCHES, seconds) for kind, setup in setups.items()}
    if "earlier" in timings:
        np.testing.assert_allclose(timings["text"][0].scores, timings["earlier"][0].scores, atol=1e-5)
    for index, size in enumerate(CLICK_BATCHES):
        p50_us = {kind: [timing.p50_us[index] for timing in pair] for kind, pair in timings.items()}
        row: list[object] = [size, *(us for pair in p50_us.values() for us in pair)]
        if "earlier" in p50_us:
            compared = [("text", 0), ("text", 1), ("int", 1)]
            row += [f"{p50_us['earlier'][engine] / p50_us[kind][engine]:.1f}x" for kind, engine in compared]
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--against", metavar="PYTHON", type=lambda path: Path(path).absolute())
    parser.add_argument("--quick", action="store_true", help="too short and too small for true figures")
    arguments = parser.parse_args()
    if arguments.against and not arguments.folder:
        parser.error("--against needs the data folder")
    seconds, n_rows = (0.02, QUICK_ROWS) if arguments.quick else (1, None)
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        languages = {"C++": build_cpp(folder / "cpp"), "Java": build_java(folder / "java", java=("java",))}
        print(f"Microseconds for one call of Scorer.score, with other rows on each call. {cpu_name()}, one thread.\n")
        X, y = load("credit", arguments.folder) if arguments.folder else _synthetic()
        print(_numeric_table(languages, _numeric_setup(X[:n_rows], y[:n_rows], folder), seconds), flush=True)

        header = ["Language", "Batch", "Stock", "Plugin", "Stock, `--int-ids`", "Plugin, `--int-ids`"]
        if arguments.against:
            header += ["Earlier stock", "Earlier plugin", "Stock gain", "Plugin gain", "Plugin gain, `--int-ids`"]
        for name in ("criteo", "avazu") if arguments.folder else ():
            X, y = load(name, arguments.folder)
            setups = _click_setups(name, (X[:n_rows], y[:n_rows]), arguments.against, folder)
            rows = [
                [key, *row] for key, programs in languages.items() for row in _click_rows(programs, setups, seconds)
            ]
            print(f"{name.capitalize()}, p50:\n\n{markdown(header, rows)}", flush=True)


if __name__ == "__main__":
    main()
