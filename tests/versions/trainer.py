"""Fit and save random models as a user would, with nothing of treelr_export: `python trainer.py FOLDER SEED N_CASES`.

Each case is a folder with the model's file, and `case.pkl`: the rows, what the model gave for them, and the options
that are true of it. That file holds only plain Python values, so that any version of NumPy reads it.
"""

import pickle
import random
import sys
import warnings
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path

import joblib
import lightgbm
import numpy as np
import pandas as pd
import scipy.sparse
import xgboost
from sklearn import ensemble, model_selection, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

N_ROWS, N_FITTED, N_SEEN = 600, 300, 400  # the rows between the last two stop or calibrate; the rest are held out
CATEGORIES = ["d", "a", "c", "b"]
STEPS = [
    *["StandardScaler"] * 3,
    "MinMaxScaler",
    "MaxAbsScaler",
    "RobustScaler",
    "PowerTransformer",
    "QuantileTransformer",
]

# Cases take these in turn, so that a short run still meets each kind of model whose scores a release has changed.
KINDS = [
    ("xgboost", "plain"),
    ("lightgbm", "calibrated"),
    ("xgboost", "dart"),
    ("forest", "calibrated"),
    ("xgboost", "early stopping"),
    ("lightgbm", "early stopping"),
    ("boosting", "pipeline"),
    ("xgboost", "head"),
    ("xgboost", "objective"),
    ("histogram", "plain"),
    ("lightgbm", "head"),
    ("xgboost", "pipeline"),
    ("xgboost", "calibrated"),
    ("lightgbm", "dart"),
    ("catboost", "early stopping"),
    ("xgboost", "booster"),
    ("lightgbm", "pipeline"),
    ("boosting", "head"),
    ("xgboost", "medians"),
    ("lightgbm", "booster"),
    ("boosting", "calibrated"),
    ("forest", "medians"),
    ("lightgbm", "objective"),
    ("boosting", "threshold"),
    ("xgboost", "float32 pipeline"),
]


def release(module):
    return tuple(map(int, import_module(module).__version__.split(".")[:2]))


def in_container(values, container, dtype):
    """The rows as the user's code holds them. The test calls this too."""
    values = np.array(values, dtype)
    if container == "array":
        return values
    if container == "csr":
        return scipy.sparse.csr_matrix(values)
    if container == "stored zeros":  # every zero of the even rows
        stored = np.nonzero((values != 0) | (np.arange(len(values)) % 2 == 0)[:, None])
        return scipy.sparse.csr_matrix((values[stored], stored), shape=values.shape)
    frame = pd.DataFrame(values, columns=["age", "ratio", "count", "amount", "group"])
    if container == "categories":
        frame["group"] = pd.Categorical.from_codes(values[:, 4].astype(int), CATEGORIES)
    return frame


@dataclass
class Case:
    library: str
    kind: str
    task: str
    container: str
    dtype: str
    missing: float | None  # what stands in the rows for a missing value, if they have any
    format: str = ""
    details: dict = field(default_factory=dict)


def draw_case(choose, library, kind):
    if kind == "float32 pipeline":  # in which a step's every rounding counts
        return replace(draw_case(choose, library, "pipeline"), dtype="float32")
    tasks = ["binary", "binary", "multiclass"] + ["regression"] * (kind not in ("calibrated", "head"))
    containers = ["frame", "frame", "array", "array"]
    if library in ("xgboost", "lightgbm", "forest") and kind not in ("pipeline", "medians"):
        containers += ["csr", "stored zeros"]
    if library in ("xgboost", "lightgbm", "histogram") and kind in ("plain", "early stopping", "dart"):
        containers += ["categories"]
    task = {"objective": "regression", "threshold": "binary"}.get(kind) or choose(tasks)
    case = Case(library, kind, task, choose(containers), choose(["float64", "float64", "float32", "int64"]), None)
    if case.container in ("csr", "stored zeros"):
        case.dtype = choose(["float64", "float32"])
    elif kind == "medians" or (kind == "pipeline" and choose([True, False])):
        case.dtype, case.missing = choose(["float64", "float32"]), np.nan
    elif library != "boosting":
        case.missing = choose([None, *[np.nan] * (case.dtype != "int64"), *[-999] * (library == "xgboost")])
    return case


def draw_rows(rng, case):
    values = np.c_[
        rng.integers(18, 70, N_ROWS),
        rng.normal(size=N_ROWS).round(2) * (100 if case.dtype == "int64" else 1),
        rng.poisson(1, N_ROWS),
        rng.lognormal(5, 1, N_ROWS) * (rng.random(N_ROWS) < 0.7),
        rng.integers(0, 4, N_ROWS),
    ]
    scaled = (values - values.mean(axis=0)) / values.std(axis=0)
    signal = scaled @ rng.normal(size=5) + (values[:, 4] == 2) + rng.normal(size=N_ROWS)
    if case.missing is not None:
        values[:, 1:4][rng.random((N_ROWS, 3)) < 0.1] = case.missing
    if case.task == "regression":
        return values, np.exp(signal / signal.std() / 2)
    return values, np.digitize(signal, np.quantile(signal, [0.7] if case.task == "binary" else [0.5, 0.8]))


def new_trees(case, choose):
    kind = "Regressor" if case.task == "regression" else "Classifier"
    if case.library == "xgboost":
        settings = {"n_estimators": 8, "max_depth": 3, "tree_method": "hist", "n_jobs": 1, "random_state": 0}
        settings |= {"missing": case.missing or np.nan, "enable_categorical": case.container == "categories"}
        if case.kind == "dart":
            settings |= {"booster": "dart", "rate_drop": 0.4}
        if case.kind == "early stopping":
            settings |= {"n_estimators": 30, "learning_rate": 0.9, "early_stopping_rounds": 3}
        if case.kind == "objective":
            objectives = ["count:poisson", "reg:gamma", "reg:tweedie", "reg:absoluteerror", "binary:logitraw"]
            objective = choose(objectives + ["reg:quantileerror"] * 2 * (release("xgboost") >= (2, 0)))
            settings["objective"] = case.details["objective"] = objective
            if objective == "reg:quantileerror":
                settings["quantile_alpha"] = np.array([0.45, 0.5, 0.55])
            if objective == "binary:logitraw":
                kind, case.task = "Classifier", "binary"
        return getattr(xgboost, f"XGB{kind}")(**settings)
    if case.library == "lightgbm":
        settings = {"n_estimators": 8, "num_leaves": 6, "n_jobs": 1, "verbose": -1, "random_state": 0}
        if case.kind == "dart":
            settings |= {"boosting_type": "dart", "drop_rate": 0.4}
        if case.kind == "early stopping":
            settings |= {"n_estimators": 30, "learning_rate": 0.9}
        if case.kind == "objective":
            settings["objective"] = case.details["objective"] = choose(["poisson", "gamma", "tweedie", "quantile"])
        return getattr(lightgbm, f"LGBM{kind}")(**settings)
    if case.library == "catboost":
        settings = {"iterations": 20, "depth": 3, "learning_rate": 0.9, "early_stopping_rounds": 3, "thread_count": 1}
        return getattr(import_module("catboost"), f"CatBoost{kind}")(**settings, verbose=0, allow_writing_files=False)
    if case.library == "histogram":
        settings = {"max_iter": 6, "max_depth": 3, "categorical_features": "from_dtype", "random_state": 0}
        return getattr(ensemble, f"HistGradientBoosting{kind}")(**settings)
    family = "RandomForest" if case.library == "forest" else "GradientBoosting"
    return getattr(ensemble, family + kind)(n_estimators=5, max_depth=3, random_state=0)


def outputs(model, X):
    if hasattr(model, "predict_proba"):
        return model.predict_proba(X), model.predict(X)
    return model.predict(X), None


def fit(case, choose, X, y):
    """What the user saves, and the scores and labels that their code gives for every row."""
    trees = new_trees(case, choose)
    y = y > np.median(y) if case.details.get("objective") == "binary:logitraw" else y
    fitted, rest = (X[:N_FITTED], y[:N_FITTED]), (X[N_FITTED:N_SEEN], y[N_FITTED:N_SEEN])
    if case.kind == "early stopping":
        quiet = {"callbacks": [lightgbm.early_stopping(3, verbose=False)]} if case.library == "lightgbm" else {}
        model = trees.fit(*fitted, eval_set=[rest], **(quiet or {"verbose": False}))
    elif case.kind == "calibrated":
        method = choose(["sigmoid", "isotonic"] + ["temperature"] * (release("sklearn") >= (1, 8)))
        case.details |= {"method": method, "frozen": choose([True, False, False])}
        if case.details["frozen"] and release("sklearn") < (1, 6):
            model = CalibratedClassifierCV(trees.fit(*fitted), method=method, cv="prefit").fit(*rest)
        elif case.details["frozen"]:
            frozen = import_module("sklearn.frozen").FrozenEstimator(trees.fit(*fitted))
            model = CalibratedClassifierCV(frozen, method=method).fit(*rest)
        else:
            model = CalibratedClassifierCV(trees, method=method, cv=2).fit(*fitted)
    elif case.kind == "pipeline":
        imputer = [SimpleImputer(strategy="median")] if case.missing is not None else []
        case.details["step"] = choose(STEPS)
        scaler = getattr(preprocessing, case.details["step"])()
        step = choose([scaler, make_column_transformer((scaler, [0, 3]), remainder="passthrough")])
        model = make_pipeline(*imputer, step, trees).fit(*fitted)
    elif case.kind == "threshold":
        tuned = model_selection.TunedThresholdClassifierCV(trees, scoring=choose(["f1", "balanced_accuracy"]), cv=2)
        model = choose([tuned, model_selection.FixedThresholdClassifier(trees, threshold=0.3)]).fit(*fitted)
    elif case.kind == "medians":
        medians = np.nanmedian(np.asarray(X), axis=0)
        X = (
            X.fillna(dict(zip(X.columns, medians, strict=True)))
            if hasattr(X, "columns")
            else np.where(X == X, X, medians)
        )
        return {"model": trees.fit(X[:N_FITTED], y[:N_FITTED]), "medians": medians.tolist()}, *outputs(trees, X)
    elif case.kind == "head":
        return fit_head(case, choose, trees.fit(*fitted), X, y)
    elif case.kind == "booster" and case.library == "xgboost":
        booster = trees.fit(*fitted).get_booster()
        return booster, booster.predict(xgboost.DMatrix(X, missing=trees.missing)), None
    elif case.kind == "booster":
        return trees.fit(*fitted).booster_, trees.booster_.predict(X), None
    else:
        model = trees.fit(*fitted)
    return model, *outputs(model, X)


def fit_head(case, choose, trees, X, y):
    leaves = trees.predict(X, pred_leaf=True) if case.library == "lightgbm" else trees.apply(X)
    leaves = leaves.reshape(N_ROWS, -1)
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore").fit(leaves[:N_SEEN])
    if release("sklearn") < (1, 8):
        case.details |= choose([{}, {"multi_class": "ovr"}, {"multi_class": "multinomial"}, {"solver": "liblinear"}])
    blocks, layout = [encoder.transform(leaves)], "leaves"
    if case.missing is None and case.container in ("frame", "array"):
        raw = np.asarray(X, np.float64)
        blocks, layout = choose([(blocks, layout), ([*blocks, raw], "leaves, raw"), ([raw, *blocks], "raw, leaves")])
    columns = scipy.sparse.hstack(blocks, format="csr")
    head = LogisticRegression(**case.details).fit(columns[:N_SEEN], y[:N_SEEN])
    case.details["layout"] = layout
    parts = choose([(trees, encoder, head), {"lr": head, "gbdt": trees, "encoder": encoder, "note": "first try"}])
    return parts, *outputs(head, columns)


def save(case, choose, model, folder):
    formats = ["pkl", "pkl", "joblib", "skops"]
    if case.kind in ("plain", "dart", "early stopping", "objective", "booster"):
        formats += {"xgboost": ["json", "ubj"] * 2, "lightgbm": ["txt"] * 3, "catboost": ["cbm"] * 3}.get(
            case.library, []
        )
    case.format = choose([name for name in formats if (name, case.library) != ("skops", "catboost")])
    path = folder / f"model.{case.format}"
    if case.format == "pkl":
        path.write_bytes(pickle.dumps(model, choose([2, 4, 5])))
    elif case.format == "joblib":
        joblib.dump(model, path, compress=choose([0, 3]))
    elif case.format == "skops":
        import_module("skops.io").dump(model, path)
    else:
        getattr(model, "booster_", model).save_model(str(path))


def true_options(case):
    options = {"dtype": "float32" if case.dtype == "float32" else "float64"} if case.kind == "pipeline" else {}
    if case.library == "xgboost" and case.container != "stored zeros":
        options["missing"] = 0.0 if case.container == "csr" else float(case.missing or np.nan)
    return options


def write_case(folder, seed):
    choose, rng = random.Random(seed).choice, np.random.default_rng(seed)
    case = draw_case(choose, *KINDS[seed % len(KINDS)])
    values, y = draw_rows(rng, case)
    model, scores, labels = fit(case, choose, in_container(values, case.container, case.dtype), y)
    folder.mkdir(parents=True)
    save(case, choose, model, folder)
    record = {"values": values.tolist(), "scores": scores.tolist(), "options": true_options(case)}
    record |= {"labels": None if labels is None else labels.ravel().tolist(), "scores_dtype": str(scores.dtype)}
    record["releases"] = {module: release(module) for module in ("sklearn", "xgboost", "lightgbm")}
    (folder / "case.pkl").write_bytes(pickle.dumps(record | {"case": vars(case)}))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    first, n_cases = map(int, sys.argv[2:])
    for number in range(first, first + n_cases):
        write_case(Path(sys.argv[1]) / str(number), number)
    assert not any(module.startswith("treelr_export") for module in sys.modules)
