"""Time and peak memory of the export command, parity included, on synthetic models that are large in different ways.

python -m benchmarks.export_cost [CASE...] [--quick] [--compact] [--keep FOLDER]
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

COMMAND = [sys.executable, "-c", "from treelr_export.cli.main import main; main()"]

# The libraries are imported where the models are trained: a child's peak memory starts from its parent's.


def _data(n_rows: int, n_columns: int, n_classes: int = 2) -> tuple[Any, Any]:
    import numpy as np

    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_columns)).astype(np.float32)
    signal = np.sin(2 * X[:, :20]) @ rng.normal(size=(min(n_columns, 20), n_classes)) / 3
    return X, (signal + rng.gumbel(size=signal.shape)).argmax(axis=1)


def _with_head(trees: Any, X: Any, y: Any) -> tuple[Any, Any, Any]:
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import OneHotEncoder

    leaves = trees.fit(X, y).apply(X)
    encoder = OneHotEncoder(handle_unknown="ignore").fit(leaves)
    return trees, encoder, LogisticRegression(C=0.01, max_iter=5).fit(encoder.transform(leaves), y)


def _boosted(n_rounds: int, depth: int, n_columns: int, n_classes: int, n_rows: int, scale: float) -> Any:
    from xgboost import XGBClassifier

    trees = XGBClassifier(n_estimators=max(int(n_rounds * scale), 2), max_depth=depth, learning_rate=0.05, n_jobs=1)
    return _with_head(trees, *_data(max(int(n_rows * scale), 1000), n_columns, n_classes))


def _forest(scale: float) -> Any:
    from sklearn.ensemble import RandomForestClassifier

    return _with_head(RandomForestClassifier(100, max_features=2, random_state=0), *_data(int(55_000 * scale), 28))


def _categories(scale: float) -> Any:
    import numpy as np
    import pandas as pd
    from sklearn.compose import ColumnTransformer
    from sklearn.ensemble import RandomTreesEmbedding
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    X, y = _data(int(1_000_000 * scale), 4)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(user=np.char.add("u", np.arange(len(X)).astype(str)))
    trees = RandomTreesEmbedding(20, random_state=0)
    both = [("trees", trees, list("abcd")), ("ids", OneHotEncoder(handle_unknown="ignore"), ["user"])]
    return make_pipeline(ColumnTransformer(both), LogisticRegression(max_iter=5)).fit(frame, y)


def _hashed(library: str, head: str, log_width: int, scale: float) -> Any:
    """30 small trees on sparse rows of 20 entries, of which 10 fall in 60 columns that carry the signal."""
    import numpy as np
    from lightgbm import LGBMClassifier
    from scipy import sparse
    from sklearn.ensemble import GradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import OneHotEncoder
    from xgboost import XGBClassifier

    rng, n_rows, width = np.random.default_rng(0), 2000, max(int(2**log_width * scale), 64)
    common = rng.choice(width, 60, replace=False)
    columns = np.hstack([rng.choice(common, (n_rows, 10)), rng.integers(width, size=(n_rows, 10))]).ravel()
    X = sparse.csr_matrix((rng.normal(size=len(columns)), (np.arange(len(columns)) // 20, columns)), (n_rows, width))
    y = (X[:, common] @ rng.normal(size=60) + rng.normal(size=n_rows) > 0).astype(int)
    trees = {
        "lightgbm": LGBMClassifier(n_estimators=30, num_leaves=8, n_jobs=1, verbose=-1),
        "xgboost": XGBClassifier(n_estimators=30, max_depth=3, n_jobs=1),
        "sklearn": GradientBoostingClassifier(n_estimators=30, max_features=0.1, random_state=0),
    }[library].fit(X, y)
    if head == "bare":
        return trees
    leaves = trees.predict(X, pred_leaf=True) if library == "lightgbm" else trees.apply(X).reshape(n_rows, -1)
    encoder = OneHotEncoder(handle_unknown="ignore").fit(leaves)
    features = sparse.hstack([encoder.transform(leaves), *([X] if head == "raw" else [])], format="csr")
    return trees, encoder, LogisticRegression(max_iter=10).fit(features, y)


def _too_large(_: float) -> Any:
    from sklearn.ensemble import RandomForestClassifier

    forest = RandomForestClassifier(1, max_features=2, random_state=0).fit(*_data(48_000, 28))
    forest.n_estimators = 40_000_000 // forest.estimators_[0].tree_.node_count
    forest.estimators_ *= forest.n_estimators
    return forest


CASES: dict[str, tuple[str, Callable[[float], Any]]] = {
    "50": ("50 trees of depth 8", partial(_boosted, 50, 8, 28, 2, 50_000)),
    "500": ("500 trees of depth 8", partial(_boosted, 500, 8, 28, 2, 50_000)),
    "wide": ("200 trees of depth 6, 1,000 columns", partial(_boosted, 200, 6, 1000, 2, 5000)),
    "classes": ("2,600 trees of depth 4, 26 classes", partial(_boosted, 100, 4, 16, 26, 5000)),
    "forest": ("A forest of about 2 million nodes", _forest),
    "labels": ("20 trees and a million categories", _categories),
    "refusal": ("A forest of 40 million nodes", _too_large),
}
_HEADS = {"bare": "alone", "leaves": "with a head", "raw": "with a head that also reads every column"}
_SPARSE_MODELS = [("lightgbm", "bare"), ("xgboost", "leaves"), ("sklearn", "leaves"), ("lightgbm", "raw")]
OPTIONS = {"wide": ["--missing=nan"]}  # the model does not show that its rows were dense
for (_library, _head), _log_width in product(_SPARSE_MODELS, (12, 16, 20)):
    _case = f"sparse-{_library}-{_head}-{_log_width}"
    _title = f"30 {_library} trees {_HEADS[_head]}, {2**_log_width:,} sparse columns"
    CASES[_case] = _title, partial(_hashed, _library, _head, _log_width)
    OPTIONS[_case] = ["--missing=0"] * (_library == "xgboost") + ["--layout=leaves, raw"] * (_head == "raw")


def _train(case: str, scale: float, path: Path) -> None:
    import warnings

    with warnings.catch_warnings(action="ignore"):
        path.write_bytes(pickle.dumps(CASES[case][1](scale)))


def _saved(case: str, scale: float, folder: Path) -> Path:
    path = folder / f"{case}-{scale}.pkl"
    if not path.exists():
        with ProcessPoolExecutor(1) as pool:
            pool.submit(_train, case, scale, path).result()
    return path


def measure(model: Path, options: Sequence[str] = ()) -> tuple[float, float, str]:
    """Seconds, peak megabytes, and what came of it."""
    start = time.perf_counter()
    command = [*COMMAND, model, "-o", model.with_suffix(".onnx"), "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    if status:
        return seconds, peak_mb, f"exit {os.waitstatus_to_exitcode(status)}: {' '.join(output.split())[:200]}"
    report = json.loads(output)
    parity = report["parity"]
    coverage = [f"{c['hit'] / c['possible']:.0%} of {name}" for name, c in parity["coverage"].items() if c["possible"]]
    sizes = f"{report['n_nodes']:,} nodes, {report['size_bytes'] / 1e6:.1f} MB, {parity['n_generated_rows']:,} rows"
    return seconds, peak_mb, f"{sizes}; {', '.join(coverage).replace('_', ' ')}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"names or their beginnings, of {', '.join(CASES)}")
    parser.add_argument("--compact", action="store_true", help="export with --compact")
    parser.add_argument("--quick", action="store_true", help="models of a twentieth the size")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the trained models between runs")
    arguments = parser.parse_args()
    with TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        measure(_saved("50", 0.05, folder))  # compiles the kernel, which is cached from then on
        print("| Model | Seconds | Peak MB | Result |\n|---|--:|--:|---|")
        wanted = arguments.cases or CASES
        for case in (case for case in CASES if any(f"{case}-".startswith(f"{name}-") for name in wanted)):
            options = OPTIONS.get(case, []) + ["--compact"] * arguments.compact
            seconds, peak_mb, result = measure(_saved(case, 0.05 if arguments.quick else 1.0, folder), options)
            print(f"| {CASES[case][0]} | {seconds:.1f} | {peak_mb:,.0f} | {result} |", flush=True)


if __name__ == "__main__":
    main()
