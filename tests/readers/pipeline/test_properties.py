"""Random chains of steps: the pulled-back trees reach the leaves that the Pipeline's own steps lead to."""

import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing as prep
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from tests.readers.checking import forest, leaves, lgbm, xgb
from treelr_export.export.parity.edge_rows import edge_rows
from treelr_export.model import evaluate
from treelr_export.readers.pipeline.derived import Number
from treelr_export.readers.read import read_model

pytestmark = pytest.mark.filterwarnings("ignore")

FIRST = [
    SimpleImputer(add_indicator=True),
    SimpleImputer(strategy="most_frequent"),
    SimpleImputer(strategy="constant", fill_value=0),
    make_pipeline(prep.FunctionTransformer(np.sqrt), SimpleImputer(strategy="median")),
    make_pipeline(prep.StandardScaler(), SimpleImputer()),
    prep.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2),
    prep.TargetEncoder(cv=2),
]
THEN = [
    prep.StandardScaler(),
    prep.MinMaxScaler((-1, 2), clip=True),
    prep.RobustScaler(),
    prep.MaxAbsScaler(),
    prep.Binarizer(threshold=0.5),
    prep.KBinsDiscretizer(4, encode="ordinal", strategy="uniform"),
    prep.OneHotEncoder(handle_unknown="infrequent_if_exist", max_categories=4, sparse_output=False),
    SimpleImputer(missing_values=0, strategy="constant", fill_value=0.5),
]
TREES = [xgb(), xgb(missing=0), lgbm(min_child_samples=3), lgbm(zero_as_missing=True, min_child_samples=3), forest()]


def random_pipeline(random):
    def chain():
        later = random.integers(len(THEN), size=random.integers(3))
        return make_pipeline(clone(FIRST[random.integers(len(FIRST))]), *(clone(THEN[step]) for step in later))

    members = [(chain(), ["a"]), (chain(), ["b", "a"]), (prep.OneHotEncoder(handle_unknown="ignore"), ["c"])]
    columns = make_column_transformer(*members, sparse_threshold=float(random.integers(2)))
    return make_pipeline(columns, clone(TREES[random.integers(len(TREES))]))


@pytest.mark.parametrize("seed", range(12))
def test_random_steps_reach_the_pipelines_own_leaves(seed):
    random = np.random.default_rng(seed)
    X = np.round(random.normal(1, 2, size=(150, 3)), random.integers(2)) * 10.0 ** random.integers(-2, 4)
    y = (X.sum(axis=1) > np.median(X.sum(axis=1))).astype(int)
    frame = pd.DataFrame(np.where(random.random(X.shape) < 0.1, np.nan, X), columns=["a", "b", "c"])
    model = random_pipeline(random).fit(frame, y)
    source = read_model(model)
    rows = edge_rows(source.scorer)
    edges = pd.DataFrame(rows.numbers[source.reference(rows).routed], columns=frame.columns)
    assert len(edges) > len(rows) / 2
    frame, trees = pd.concat([frame, edges]), source.scorer.forest
    reached = trees.leaf_id[evaluate.leaves(trees, frame.to_numpy())]
    np.testing.assert_array_equal(reached, leaves(model[-1], model[0].transform(frame)))


def test_an_input_threshold_is_the_last_float_on_its_side():
    random = np.random.default_rng(0)
    thresholds = np.concatenate(
        [random.normal(size=500) * 10.0 ** random.integers(-300, 300, 500), [0, 5e-324, -1e308]]
    )
    column = Number(0).then(lambda x: (x - 0.1) / 3, "a scaler")
    pulled = column.input_thresholds(thresholds)
    assert (column(pulled) <= thresholds).all() and (column(np.nextafter(pulled, np.inf)) > thresholds).all()
