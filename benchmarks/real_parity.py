"""Train trees + encoder + LR on public tables with three libraries, export each by the command, and show the errors.

python -m benchmarks.real_parity DATA_FOLDER [--quick]
"""

import argparse
import json
import pickle
import subprocess
import warnings
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightgbm import LGBMClassifier
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OneHotEncoder
from xgboost import XGBClassifier

from benchmarks.datasets import load
from benchmarks.export_cost import COMMAND

LIBRARIES = {
    "scikit-learn": lambda n: GradientBoostingClassifier(n_estimators=n, max_depth=4, random_state=0),
    "XGBoost": lambda n: XGBClassifier(n_estimators=n, max_depth=6, n_jobs=1),
    "LightGBM": lambda n: LGBMClassifier(n_estimators=n, n_jobs=1, verbose=-1),
}


def train(trees: Any, X: Any, y: Any) -> tuple[Any, Any, Any]:
    """The textbook recipe: the head is fitted on rows that the trees have not seen."""
    for_trees, for_head, y_trees, y_head = train_test_split(X, y, test_size=0.5, random_state=0, stratify=y)
    trees.fit(for_trees, y_trees)
    leaves = trees.apply(for_head) if hasattr(trees, "apply") else trees.predict(for_head, pred_leaf=True)
    encoder = OneHotEncoder(handle_unknown="ignore")
    features = encoder.fit_transform(leaves.reshape(len(leaves), -1))
    return trees, encoder, LogisticRegression(max_iter=50).fit(features, y_head)


def export(model: Any, X: Any, folder: Path) -> str:
    (folder / "model.pkl").write_bytes(pickle.dumps(model))
    X.to_parquet(folder / "rows.parquet")
    command = [*COMMAND, "model.pkl", "--data", "rows.parquet", "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        return f"exit {done.returncode}: {' '.join(done.stderr.split())[:300]} | | | |"
    parity = json.loads(done.stdout)["parity"]
    hit, possible = parity["coverage"]["leaves"].values()
    return (
        f"{parity['n_given_checked']:,} | {parity['n_generated_rows']:,} | {hit:,} of {possible:,} | "
        f"{parity['worst_error']:.1e} | {parity['worst_relative_error']:.1e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quick", action="store_true", help="a tenth of the trees, on 3,000 rows")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Data | Trees | Real rows | Generated rows | Leaves reached | Worst error | Worst relative error |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name, library in product(("credit", "higgs", "letter"), LIBRARIES):
        X, y = load(name, arguments.folder)
        n_rounds = 20 if name == "letter" else 100  # a round is 26 trees there
        if arguments.quick:
            X, y, n_rounds = X[:3000], y[:3000], n_rounds // 10
        with TemporaryDirectory() as folder:
            result = export(train(LIBRARIES[library](n_rounds), X, y), X, Path(folder))
        print(f"| {name} | {library} | {result} |", flush=True)


if __name__ == "__main__":
    main()
