"""Seeded tables and small fitted models of every supported library, shared by the tests."""

import numpy as np
import pandas as pd

LIBRARIES = ("GradientBoosting", "RandomForest", "ExtraTrees", "HistGradientBoosting", "XGB", "LGBM", "CatBoost")


def numbers(seed=0, n_rows=300, n_columns=5, *, nan=0.0, zeros=0.0):
    """Columns of unlike kinds: normal, small counts, time stamps that float32 cannot tell apart, and wide ranges."""
    rng = np.random.default_rng(seed)
    kinds = (
        lambda: rng.normal(size=n_rows),
        lambda: rng.integers(-2, 6, n_rows).astype(float),
        lambda: 1.7e9 + rng.integers(0, 5000, n_rows),
        lambda: rng.normal(size=n_rows) * 10.0 ** rng.integers(-6, 6, n_rows),
    )
    X = np.column_stack([kinds[column % len(kinds)]() for column in range(n_columns)])
    X[rng.random(X.shape) < zeros] = 0
    X[rng.random(X.shape) < nan] = np.nan
    return X


def frame(seed=0, n_rows=400, *, nan=0.0):
    """Numbers beside pandas categories of strings, of small integers and of integers that no float holds."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(numbers(seed, n_rows, 2, nan=nan), columns=["price", "count"])
    categories = {"site": list("qwertyui"), "slot": [40, -3, 0, 7, 1000], "user": [2**60 + k for k in range(4)]}
    for index, (name, values) in enumerate(categories.items()):
        codes = np.where(rng.random(n_rows) < nan, -1, rng.integers(0, len(values), n_rows))
        table.insert(2 * index, name, pd.Categorical.from_codes(codes, values))
    return table


def target(X, n_classes=2, seed=0):
    """Classes from 0, or numbers if `n_classes` is None, that depend on every column and on what is missing."""
    rng = np.random.default_rng(seed)
    score = rng.normal(size=len(X)) * 0.3
    for _, column in pd.DataFrame(X).items():
        if isinstance(column.dtype, pd.CategoricalDtype):
            score += rng.normal(size=len(column.cat.categories) + 1)[column.cat.codes]
        else:
            score += np.sin(5 * column.rank(pct=True).fillna(rng.random()).to_numpy() + rng.normal())
    if n_classes is None:
        return score
    return np.argsort(np.argsort(score)) * n_classes // len(score)


def estimator(library, *, regression=False, n_trees=5, depth=3, seed=0, **settings):
    """An unfitted, quiet, single-threaded model of one of `LIBRARIES`."""
    name = library + ("Regressor" if regression else "Classifier")
    common = {"n_estimators": n_trees, "max_depth": depth, "random_state": seed}
    if library == "XGB":
        import xgboost as module

        common |= {"n_jobs": 1, "enable_categorical": True}
    elif library == "LGBM":
        import lightgbm as module

        common |= {"n_jobs": 1, "verbose": -1, "min_child_samples": 5, "min_data_per_group": 5}
    elif library == "CatBoost":
        import catboost as module

        common |= {"thread_count": 1, "verbose": False, "allow_writing_files": False}
    else:
        import sklearn.ensemble as module

        if library == "HistGradientBoosting":
            common["max_iter"] = common.pop("n_estimators")
    return getattr(module, name)(**common | settings)


def fitted(library, X=None, n_classes=2, **settings):
    X = numbers() if X is None else X
    return estimator(library, regression=n_classes is None, **settings).fit(X, target(X, n_classes))
