import catboost
import numpy as np
import pandas as pd
import pytest

from tests.readers.ensembles.checking import assert_exact, assert_same_as_user
from tests.strategies import estimator, fitted, frame, numbers, target
from treelr_export.errors import TreeLRError
from treelr_export.readers.ensembles import read_ensemble

X = numbers(nan=0.1, zeros=0.2)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("nan_mode", ["Min", "Max"])
@pytest.mark.parametrize("grow_policy", ["SymmetricTree", "Depthwise", "Lossguide"])
def test_every_grow_policy_is_exact(grow_policy, nan_mode, n_classes):
    leaves = {} if grow_policy == "SymmetricTree" else {"min_data_in_leaf": 30}
    assert_same_as_user(
        fitted("CatBoost", X, n_classes, depth=5, grow_policy=grow_policy, nan_mode=nan_mode, **leaves), X
    )


@pytest.mark.parametrize("loss", ["MAE", "Poisson", "Tweedie:variance_power=1.5", "RMSEWithUncertainty", "MultiRMSE"])
def test_regression_losses_are_exact(loss):
    y = np.column_stack([target(X, 5), target(X, 3)]) if loss == "MultiRMSE" else target(X, 5)
    assert_same_as_user(estimator("CatBoost", regression=True, loss_function=loss).fit(X, y), X)


@pytest.mark.parametrize(
    ("n_classes", "settings"),
    [
        (3, {"loss_function": "MultiClassOneVsAll"}),
        (2, {"loss_function": "MultiClass"}),
        (2, {"loss_function": "CrossEntropy"}),
        (2, {"class_names": [1, 0]}),
        (2, {"depth": 0}),
        (2, {"ignored_features": [0, 3]}),
    ],
    ids=str,
)
def test_classifier_settings_are_exact(n_classes, settings):
    assert_same_as_user(fitted("CatBoost", X, n_classes, **settings), X)


def test_scale_and_bias_are_applied():
    model = fitted("CatBoost", X)
    model.set_scale_and_bias(0.5, 2.0)
    assert_same_as_user(model, X)


def test_a_file_loaded_into_the_base_class_is_still_a_classifier(tmp_path):
    table = pd.DataFrame(X, columns=list("abcde"))
    estimator("CatBoost").fit(table, np.array(["no", "yes"])[target(X)]).save_model(str(tmp_path / "model.cbm"))
    ensemble = assert_exact(catboost.CatBoost().load_model(str(tmp_path / "model.cbm")), table)
    assert ensemble.scorer.classes == ("no", "yes") and ensemble.named


def test_a_multi_label_model_needs_a_head():
    model = estimator("CatBoost", loss_function="MultiLogloss").fit(X, (X[:, :2] > 0) * 1)
    assert "several labels" in assert_exact(model, X).needs_head


def test_categorical_features_are_refused_by_name():
    with pytest.raises(TreeLRError, match="Column 'site' is a CatBoost categorical feature"):
        read_ensemble(fitted("CatBoost", frame()[["price", "site"]], cat_features=["site"]))
