"""Small fitted models of every kind that people save."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from scipy.stats import loguniform
from sklearn import ensemble, feature_selection, linear_model, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV, StratifiedKFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline, make_union
from xgboost import XGBClassifier
from xgboost.callback import EarlyStopping

_rng = np.random.default_rng(0)
X = _rng.normal(size=(120, 4))
y = (X[:, 0] + X[:, 1] * X[:, 2] > 0).astype(int)
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(city=pd.Categorical(np.array(["Oslo", "Rome", "NA"])[y + y[::-1]]))


def forest():
    return ensemble.RandomForestClassifier(3, max_depth=3, random_state=0)


def xgboost(**options):
    return XGBClassifier(n_estimators=3, max_depth=3, n_jobs=1, **options)


def lightgbm():
    return LGBMClassifier(n_estimators=3, num_leaves=5, min_child_samples=5, n_jobs=1, verbose=-1)


def catboost():
    return CatBoostClassifier(3, depth=2, thread_count=1, verbose=False, allow_writing_files=False)


def stack(trees):
    leaves = trees.fit(X, y).apply(X).reshape(len(X), -1)
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore").fit(leaves)
    return trees, encoder, linear_model.LogisticRegression().fit(encoder.transform(leaves), y)


@cache
def estimators():
    """Name to (fitted estimator, its input)."""
    numbers = make_pipeline(SimpleImputer(add_indicator=True), preprocessing.StandardScaler())
    columns = ColumnTransformer(
        [
            ("numbers", numbers, make_column_selector(dtype_include=np.number)),
            ("city", preprocessing.OneHotEncoder(min_frequency=2), ["city"]),
            ("code", preprocessing.OrdinalEncoder(), slice(4, 5)),
        ],
        remainder="passthrough",
    )
    union = make_union(
        preprocessing.FunctionTransformer(np.exp),
        preprocessing.RobustScaler(),
        preprocessing.QuantileTransformer(n_quantiles=5),
        preprocessing.KBinsDiscretizer(3, encode="onehot-dense"),
        feature_selection.SelectKBest(k=2),
    )
    seeded = np.random.RandomState(0)
    on_arrays = {
        "forest": forest(),
        "boosting": ensemble.GradientBoostingClassifier(n_estimators=3, random_state=0),
        "adaboost": ensemble.AdaBoostClassifier(n_estimators=2, random_state=seeded),
        "bagging": ensemble.BaggingClassifier(n_estimators=2, random_state=0),
        "embedding": make_pipeline(ensemble.RandomTreesEmbedding(2), linear_model.SGDClassifier("log_loss")),
        "catboost": catboost(),
        "union": make_pipeline(union, forest()),
        "sparse head": linear_model.LogisticRegressionCV(Cs=2, cv=2),
        "one against the rest": OneVsRestClassifier(linear_model.LogisticRegression()),
        "isotonic": CalibratedClassifierCV(forest(), method="isotonic", cv=2),
        "frozen": CalibratedClassifierCV(FrozenEstimator(forest().fit(X, y))),
        "grid": GridSearchCV(forest(), {"max_depth": [2]}, scoring="roc_auc", cv=StratifiedKFold(2)),
        "random": RandomizedSearchCV(forest(), {"ccp_alpha": loguniform(1e-4, 1e-3)}, n_iter=1, cv=2),
    }
    on_frames = {
        "histogram": ensemble.HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=5),
        "xgboost": xgboost(enable_categorical=True),
        "lightgbm": lightgbm(),
        "columns": make_pipeline(columns, forest()),
    }
    with warnings.catch_warnings(action="ignore"):
        fitted = {name: (model.fit(X, y), X) for name, model in on_arrays.items()}
        fitted |= {name: (model.fit(FRAME, y), FRAME) for name, model in on_frames.items()}
        stopped = xgboost(callbacks=[EarlyStopping(1)]).fit(X, y, eval_set=[(X, y)], verbose=False)
    fitted["sparse head"][0].sparsify()
    return fitted | {"early stopping": (stopped, X)}
