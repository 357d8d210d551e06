import numpy as np
import pandas as pd
import pytest

from tests.readers.ensembles.checking import assert_same_as_user
from tests.strategies import LIBRARIES, estimator, fitted, frame, numbers, target
from treelr_export.errors import TreeLRError
from treelr_export.readers.ensembles import is_ensemble, read_ensemble

WITH_CATEGORIES = ("HistGradientBoosting", "XGB", "LGBM")


@pytest.mark.parametrize("n_classes", [None, 2, 3])
@pytest.mark.parametrize("library", LIBRARIES)
def test_leaves_and_scores_match_the_library(library, n_classes):
    X = numbers(nan=0 if library == "GradientBoosting" else 0.1, zeros=0.1)
    ensemble = assert_same_as_user(fitted(library, X, n_classes), X)
    assert ensemble.scorer.dtype == ("float64" if library in ("HistGradientBoosting", "LGBM") else "float32")
    assert not ensemble.named and ensemble.scorer.columns[1].name == "x1"
    assert ensemble.description[0].startswith(library) and "trees, depth 3" in ensemble.description[0]


@pytest.mark.parametrize("library", LIBRARIES)
def test_names_and_class_labels_are_kept_and_nan_is_routed_though_training_had_none(library):
    X = pd.DataFrame(numbers(), columns=list("abcde"))
    labels = np.array([0, 1] if library == "XGB" else ["no", "yes"])
    ensemble = assert_same_as_user(estimator(library).fit(X, labels[target(X)]), X)
    assert ensemble.named and [column.name for column in ensemble.scorer.columns] == list("abcde")
    assert ensemble.scorer.classes == tuple(labels.tolist())


@pytest.mark.parametrize("nan", [0, 0.1])
@pytest.mark.parametrize("library", WITH_CATEGORIES)
def test_categories_are_passed_as_values_not_codes(library, nan):
    X = frame(nan=nan)
    if library == "HistGradientBoosting" and nan:
        X["user"] = X["user"].cat.rename_categories(list("abcd"))  # it would read these integers as equal floats
    settings = {"max_cat_to_onehot": 1} if library == "XGB" else {}  # so that it splits on sets in every version
    scorer = assert_same_as_user(fitted(library, X, 3, depth=4, **settings), X).scorer
    assert [column.is_text for column in scorer.columns] == [True, False, False, False, True]
    assert scorer.forest.n_thresholds.max() > 2


@pytest.mark.parametrize("library", ["HistGradientBoosting", "LGBM"])
def test_unseen_categories_follow_the_library(library):
    X = frame()
    model = fitted(library, X, depth=4)
    X["site"] = X["site"].cat.rename_categories({"q": "new"})
    X["slot"] = X["slot"].cat.rename_categories({7: 8})
    assert_same_as_user(model, X)


@pytest.mark.parametrize("library", LIBRARIES)
def test_an_unfitted_model_is_refused(library):
    with pytest.raises(TreeLRError, match=f"The {library}Classifier is not fitted"):
        read_ensemble(estimator(library))


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_subclass_is_not_the_librarys_class(library):
    base = type(estimator(library))
    assert is_ensemble(base())
    assert not is_ensemble(type(base.__name__, (base,), {"__module__": "__main__"})())


def test_a_missing_value_is_stated_only_for_xgboost():
    with pytest.raises(TreeLRError, match="--missing is for XGBoost"):
        read_ensemble(fitted("LGBM"), missing=0)
