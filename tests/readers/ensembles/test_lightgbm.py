import re

import lightgbm
import numpy as np
import pandas as pd
import pytest

from tests.readers.ensembles.checking import assert_exact, assert_same_as_user
from tests.releases import needs
from tests.strategies import estimator, fitted, frame, numbers, target
from treelr_export.errors import TreeLRError
from treelr_export.readers.ensembles import read_ensemble
from treelr_export.readers.ensembles.thresholds import lost_categories

X = numbers(nan=0.1, zeros=0.2)


@pytest.mark.parametrize("n_classes", [None, 2, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {"zero_as_missing": True},
        {"use_missing": False},
        {"boosting_type": "rf", "subsample": 0.6, "subsample_freq": 1},
        {"boosting_type": "dart", "drop_rate": 0.5},
        {"min_child_samples": 1000},
        {"sigmoid": 0.6},
    ],
    ids=str,
)
def test_settings_are_exact_in_the_wrapper_and_its_booster(settings, n_classes):
    model = fitted("LGBM", X, n_classes, n_trees=3, **settings)
    assert_same_as_user(model, X)
    assert_exact(lightgbm.Booster(model_str=model.booster_.model_to_string()), X)


@pytest.mark.parametrize("reg_sqrt", [False, True])
@pytest.mark.parametrize(
    "objective",
    [
        "binary",
        "xentropy",
        "xentlambda",
        "poisson",
        "gamma",
        "tweedie",
        "l2",
        "l1",
        "huber",
        "fair",
        "quantile",
        "mape",
    ],
)
def test_regression_objectives_are_exact(objective, reg_sqrt):
    y = target(X) if objective == "binary" else (1 + target(X, 8)) / 12
    model = estimator("LGBM", regression=True, n_trees=2, objective=objective, reg_sqrt=reg_sqrt).fit(X, y)
    assert assert_same_as_user(model, X).scorer.classes is None


def squared_error(truth, margin):
    return margin - truth, np.ones(len(truth))


def test_other_kinds_of_model_are_exact():
    ranker = lightgbm.LGBMRanker(n_estimators=3, verbose=-1, n_jobs=1).fit(X, target(X), group=[30] * 10)
    for model in (
        ranker,
        fitted("LGBM", X, 3, objective="multiclassova", sigmoid=2),
        fitted("LGBM", X, objective="cross_entropy"),
        fitted("LGBM", X, None, objective=squared_error),
    ):
        assert_same_as_user(model, X)


@needs("lightgbm", "4.5")  # earlier, its predict_proba gives the wrong shape
def test_a_softmax_over_two_classes_is_exact():
    assert_same_as_user(fitted("LGBM", X, objective="multiclass", num_class=2), X)


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"linear_tree": True}, "linear models"),
        ({"objective": squared_error}, "custom objective"),
        ({"pred_early_stop": True}, "pred_early_stop"),
    ],
)
def test_scores_that_are_no_sum_of_leaves_need_a_head_but_still_route(settings, why):
    assert why in assert_exact(fitted("LGBM", X, **settings), X).needs_head


def test_trees_past_the_best_round_are_left_out():
    booster = fitted("LGBM", X).booster_
    booster.best_iteration = 2
    assert assert_exact(booster, X).scorer.forest.n_trees == 2


def test_a_model_trained_further_with_zeros_missing_holds_both_rules():
    model = estimator("LGBM", zero_as_missing=True).fit(X, target(X), init_model=fitted("LGBM", X).booster_)
    assert assert_same_as_user(model, X).missing == "NaN and 0"


@pytest.mark.parametrize("zero_as_missing", [False, True])
def test_codes_in_an_array_are_truncated(zero_as_missing):
    codes = X.copy()
    codes[:, 1] = (codes[:, 1] + 2) ** 2
    model = estimator("LGBM", zero_as_missing=zero_as_missing).fit(codes, target(codes), categorical_feature=[1])
    assert assert_same_as_user(model, codes).scorer.forest.n_thresholds.max() > 2


@pytest.mark.parametrize("settings", [{}, {"zero_as_missing": True}, {"use_missing": False}], ids=str)
def test_ordered_categories_are_split_on_their_codes(settings):
    table = frame(nan=0.1)
    table["site"], table["slot"] = table["site"].cat.as_ordered(), table["slot"].cat.as_ordered()
    assert_same_as_user(fitted("LGBM", table, depth=5, **settings), table)


def test_labels_find_their_columns_among_constant_and_integer_coded_ones():
    table = frame()
    table.insert(0, "constant", pd.Categorical(["same"] * len(table)))
    table.insert(0, "code", np.arange(len(table)) % 20)
    model = estimator("LGBM").fit(
        table, target(table), categorical_feature=["code", "constant", "site", "slot", "user"]
    )
    columns = assert_same_as_user(model, table).scorer.columns
    assert [column.name for column in columns if column.is_text] == ["constant", "site", "user"]


def test_an_ordered_category_that_could_be_either_of_two_columns_is_refused():
    codes = np.arange(90) % 3
    table = pd.DataFrame({"plain": codes[::-1], "ordered": pd.Categorical.from_codes(codes, [5, 6, 7], ordered=True)})
    with pytest.raises(TreeLRError, match="which columns were pandas categories, such as 'plain' or 'ordered'"):
        read_ensemble(fitted("LGBM", table))


def test_labels_that_float32_cannot_hold_are_found():
    table = frame()
    assert lost_categories(read_ensemble(fitted("LGBM", table, depth=5)).scorer.forest) == []
    table["slot"] = table["slot"].cat.rename_categories(lambda label: 2**30 + label + 1)
    assert lost_categories(assert_same_as_user(fitted("LGBM", table, depth=5), table).scorer.forest) == [2]


@pytest.mark.parametrize(("field", "message"), [("right_child", "same node"), ("threshold", "not a number")])
def test_damaged_trees_are_refused_before_they_run(field, message):
    value = -1 if field == "right_child" else "nan"
    text = re.sub(r"tree_sizes=.*\n", "", fitted("LGBM").booster_.model_to_string())
    text = re.sub(rf"{field}=\S+", f"{field}={value}", text, count=1)
    with pytest.raises(TreeLRError, match=f"The model is damaged: .*{message}"):
        read_ensemble(lightgbm.Booster(model_str=text))
