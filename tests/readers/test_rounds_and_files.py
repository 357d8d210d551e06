"""A file and the same model in memory export alike, and `rounds` gives the library's scores for those rounds."""

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder

from tests.readers.checking import boosted, check, forest, lgbm, numbers, xgb
from treelr_export import Predictor, TreeLRError, to_onnx, verify

pytestmark = pytest.mark.filterwarnings("ignore")

X, Y = numbers()
FRAME = pd.DataFrame(X, columns=list("abcd"))
NOISY = np.where(np.random.default_rng(0).random(len(Y)) < 0.25, 1 - Y, Y)


def cat(kind=catboost.CatBoostClassifier, **options):
    return kind(
        **{"iterations": 6, "depth": 3, "verbose": 0, "thread_count": 1, "allow_writing_files": False} | options
    )


def stopped_early(kind=xgboost.XGBClassifier):
    model = kind(n_estimators=60, max_depth=4, learning_rate=0.6, early_stopping_rounds=4, n_jobs=1)
    queries = dict(qid=np.arange(300) // 20, eval_qid=[np.arange(100) // 20]) if kind is xgboost.XGBRanker else {}
    model.fit(FRAME[:300], NOISY[:300], eval_set=[(FRAME[300:], NOISY[300:])], verbose=False, **queries)
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    return model


@pytest.mark.parametrize(
    ("trees", "first_two"),
    [
        (xgb(), lambda model, X: model.predict_proba(X, iteration_range=(0, 2))),
        (lgbm(), lambda model, X: model.predict_proba(X, num_iteration=2)),
        (cat(), lambda model, X: model.predict_proba(X, ntree_end=2)),
        (boosted(), lambda model, X: list(model.staged_predict_proba(X))[1]),
        (HistGradientBoostingClassifier(max_iter=4), lambda model, X: list(model.staged_predict_proba(X))[1]),
    ],
)
def test_a_number_of_rounds(trees, first_two):
    model = make_pipeline(MinMaxScaler(), trees).fit(*numbers(3))
    rows, before = numbers(3)[0], model.predict_proba(numbers(3)[0])
    check(model, rows, first_two(trees, model[0].transform(rows)), rounds=2, sample=True)
    np.testing.assert_array_equal(model.predict_proba(rows), before)
    with pytest.raises(TreeLRError, match=r"--rounds is 9, but the \w+ holds [46]"):
        to_onnx(model, rounds=9)


@pytest.mark.parametrize(
    ("trees", "rounds", "message"),
    [(forest(), 2, "no rounds to choose"), (lgbm(), "best", "no best round"), (lgbm(), "0", "must be best, all")],
)
def test_rounds_that_cannot_be_had(trees, rounds, message):
    with pytest.raises(TreeLRError, match=message):
        to_onnx(trees.fit(X, Y), rounds=rounds)


def test_a_booster_that_stopped_early_is_asked_which_rounds_score():
    model = stopped_early()
    booster, best = model.get_booster(), model.predict_proba(FRAME)
    every = booster.predict(xgboost.DMatrix(FRAME))
    with pytest.raises(TreeLRError, match=r"(?s)Boosting rounds.*--rounds all.*--rounds best"):
        to_onnx(booster)
    check(booster, FRAME, best, rounds="best")
    check(booster, FRAME, best, expect=best)
    for trees in (booster, model):
        check(trees, FRAME, np.column_stack([1 - every, every]), rounds="all")


@pytest.mark.parametrize("up_to_best", [False, True])
def test_an_encoder_of_the_leaves_records_the_rounds(up_to_best):
    booster = stopped_early().get_booster()
    rounds = (0, booster.best_iteration + 1 if up_to_best else 0)
    encoder = OneHotEncoder()
    encoded = encoder.fit_transform(booster.predict(xgboost.DMatrix(FRAME), pred_leaf=True, iteration_range=rounds))
    head = LogisticRegression().fit(encoded, Y)
    check((booster, encoder, head), FRAME, head.predict_proba(encoded))


def with_threshold():
    model = cat().fit(FRAME, np.array(["no", "yes"])[Y])
    model.set_probability_threshold(0.2)
    return model


@pytest.mark.parametrize(
    ("fit", "name", "options"),
    [
        *((lambda kind=kind: stopped_early(kind), "m.ubj", {}) for kind in (xgboost.XGBClassifier, xgboost.XGBRanker)),
        (lambda: stopped_early(xgboost.XGBRegressor), "m.json", {}),
        (lambda: xgboost.XGBRegressor(objective="binary:logistic", n_estimators=5).fit(FRAME, Y), "m.json", {}),
        (with_threshold, "m.cbm", {}),
        (with_threshold, "m.json", {"format": "json"}),
        (lambda: cat().fit(FRAME, Y == 1), "m.cbm", {}),
        (lambda: cat(loss_function="CrossEntropy").fit(FRAME, Y * 0.8), "m.cbm", {}),
        (lambda: cat().fit(FRAME, numbers(3)[1] * 0.5), "m.cbm", {}),
        (lambda: cat(catboost.CatBoostRegressor, loss_function="Poisson").fit(FRAME, Y), "m.cbm", {}),
    ],
)
def test_a_file_exports_as_the_model_in_memory(fit, name, options, tmp_path):
    model = fit()
    model.save_model(str(tmp_path / name), **options)
    proto = to_onnx(tmp_path / name)
    verify(model, proto)  # compares the classes, the threshold and the hash
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(Predictor(proto).predict_proba(FRAME), model.predict_proba(FRAME), atol=1e-5)
    else:
        np.testing.assert_allclose(Predictor(proto).predict(FRAME), model.predict(FRAME), atol=1e-5)


def test_a_text_file_of_lightgbm_2_is_read_and_a_truncated_one_is_not(tmp_path):
    model, path = lgbm().fit(X, Y), tmp_path / "m.txt"
    text = model.booster_.model_to_string()
    path.write_text(text.partition("end of trees")[0] + "\nfeature importances:\nColumn_0=9\n")
    lightgbm.Booster(model_file=path)
    check(path, X, model.predict_proba(X))
    path.write_text(text.partition("parameters:")[0])
    with pytest.raises(TreeLRError, match="cut off"):
        to_onnx(path)


def test_the_sample_shows_which_lightgbm_column_is_the_ordered_category():
    band = pd.cut(X[:, 0], [-9, -1, 0, 1, 9], labels=[1, 2, 3, 4])
    frame = pd.DataFrame({"children": np.arange(len(X)) % 3, "band": band})
    model = lgbm().fit(frame, Y)
    with pytest.raises(TreeLRError, match=r"Call to_onnx\(model, X\) with a data frame"):
        to_onnx(model)
    check(model, frame, model.predict_proba(frame), sample=True)
