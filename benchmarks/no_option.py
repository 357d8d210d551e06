"""The share of ordinary models that export from their file with no option, and whether those files are exact.

python -m benchmarks.no_option DATA_FOLDER [--models N] [--seed N]

Each model draws, with equal chances, a public table, a library, a recipe, a dense container and a file format.
"""

import argparse
import pickle
import random
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import joblib
import lightgbm
import numpy as np
import pandas as pd
from catboost import CatBoostClassifier
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

from benchmarks.datasets import load
from treelr_export import Predictor, TreeLRError, to_onnx
from treelr_export.readers.facts import OpenQuestions

N_FITTED, N_HELD_OUT = 1000, 400
TABLES = ("credit", "higgs", "adult", "bank", "hr", "criteo")  # the last has missing numbers
RECIPES = ("plain", "early stopping", "scaler", "one-hot and scaler", "calibrated", "leaves and head")
CONTAINERS = ("frame", "frame", "array", "float32 array")
LIBRARIES: dict[str, Callable[[int, int], Any]] = {
    "XGBoost": lambda n, depth: XGBClassifier(n_estimators=n, max_depth=depth, n_jobs=1),
    "LightGBM": lambda n, depth: lightgbm.LGBMClassifier(n_estimators=n, max_depth=depth, n_jobs=1, verbose=-1),
    "CatBoost": lambda n, depth: CatBoostClassifier(n, depth=depth, verbose=0, allow_writing_files=False),
    "scikit-learn": lambda n, depth: ensemble.GradientBoostingClassifier(n_estimators=n, max_depth=depth),
}
NATIVE_FORMATS = {"XGBoost": "json", "LightGBM": "txt", "CatBoost": "cbm"}


def draw_rows(table: pd.DataFrame, library: str, recipe: str, container: str) -> Any:
    """A ColumnTransformer is given the frame with its short text columns, and other models its numbers."""
    numbers = table.select_dtypes("number")
    if library == "scikit-learn" and "scaler" not in recipe:
        numbers = numbers.fillna(-1)
    if recipe == "one-hot and scaler":
        return numbers.join(table.drop(columns=numbers.columns).loc[:, lambda text: text.nunique() < 20])
    return numbers if container == "frame" else numbers.to_numpy(np.float32 if "float32" in container else None)


def fit(choose: Callable[[Any], Any], library: str, recipe: str, X: Any, y: Any) -> tuple[Any, Any]:
    """What the user saves, and the probabilities that it gives for every row."""
    trees = LIBRARIES[library](choose([20, 50, 100]), choose([3, 4, 6]))
    model, fitted = trees, (X[:N_FITTED], y[:N_FITTED])
    if "scaler" in recipe:
        imputer = [SimpleImputer(strategy="median")] if pd.DataFrame(X).isna().any(axis=None) else []
        steps = [*imputer, choose([StandardScaler, StandardScaler, MinMaxScaler])()]
        if recipe == "one-hot and scaler":
            numbers, encoder = list(X.select_dtypes("number")), OneHotEncoder(handle_unknown="ignore")
            parts = (make_pipeline(*steps), numbers), (encoder, list(X.columns.difference(numbers)))
            steps = [make_column_transformer(*parts, sparse_threshold=0)]
        model = make_pipeline(*steps, trees)
    elif recipe == "calibrated":
        model = CalibratedClassifierCV(trees, method=choose(["sigmoid", "isotonic"]), cv=3)
    if recipe != "early stopping":
        model.fit(*fitted)
    elif library == "scikit-learn":
        trees.set_params(n_iter_no_change=5).fit(*fitted)
    else:
        quiet = {"callbacks": [lightgbm.log_evaluation(0)]} if library == "LightGBM" else {"verbose": False}
        trees.set_params(early_stopping_rounds=5).fit(*fitted, eval_set=[(X[N_FITTED:], y[N_FITTED:])], **quiet)
    if recipe != "leaves and head":
        return model, model.predict_proba(X)
    if library == "LightGBM":
        leaves = trees.predict(X, pred_leaf=True)
    else:
        leaves = trees.calc_leaf_indexes(X) if library == "CatBoost" else trees.apply(X).reshape(len(X), -1)
    encoder = OneHotEncoder(handle_unknown="ignore").fit(leaves[:N_FITTED])
    head = LogisticRegression().fit(encoder.transform(leaves[:N_FITTED]), y[:N_FITTED])
    return (trees, encoder, head), head.predict_proba(encoder.transform(leaves))


def outcome(model: Any, path: Path, X: Any, scores: Any) -> str:
    if path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(model))
    elif path.suffix == ".joblib":
        joblib.dump(model, path)
    else:
        getattr(model, "booster_", model).save_model(str(path))
    try:
        error = np.abs(Predictor(to_onnx(path)).predict_proba(X) - scores).max()
    except OpenQuestions as asked:
        return f"asks: {', '.join(question.topic for question in asked.questions)}"
    except TreeLRError as refusal:
        return f"refused: {refusal.message[:120]}"
    return "exact" if error <= 1e-5 else f"WRONG by {error:.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", type=int, default=240)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    tables = cache(lambda name: load(name, arguments.folder))
    counts: dict[str, Counter[str]] = {name: Counter() for name in (*LIBRARIES, "All")}
    for seed in range(arguments.seed, arguments.seed + arguments.models):
        choose = random.Random(seed).choice
        np.random.seed(seed)  # scikit-learn's default generator
        name, library, recipe, container = drawn = list(map(choose, (TABLES, list(LIBRARIES), RECIPES, CONTAINERS)))
        table, y = tables(name)
        rows = np.random.permutation(len(y))[: N_FITTED + N_HELD_OUT]
        X = draw_rows(table.iloc[rows].reset_index(drop=True), library, recipe, container)
        model, scores = fit(choose, library, recipe, X, y[rows])
        has_native = library in NATIVE_FORMATS and recipe in ("plain", "early stopping")
        suffix = choose(["pkl", "joblib", *([NATIVE_FORMATS[library]] * 2 if has_native else [])])
        with TemporaryDirectory() as folder:
            result = outcome(model, Path(folder, f"model.{suffix}"), X, scores)
        if result != "exact":
            print(f"{seed}: {', '.join(drawn)}, {suffix}: {result}", flush=True)
        for group in (library, "All"):
            counts[group][result.split()[0].rstrip(":")] += 1
    print("| Trees | Models | Exact with no option | Asked a question | Refused | Wrong |\n|---|--:|--:|--:|--:|--:|")
    for group, count in counts.items():
        share = f"{count['exact']} ({count['exact'] / max(count.total(), 1):.0%})"
        print(f"| {group} | {count.total()} | {share} | {count['asks']} | {count['refused']} | {count['WRONG']} |")


if __name__ == "__main__":
    main()
