"""What a model does not record is stated or proved, and never guessed."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, LabelEncoder, OneHotEncoder, StandardScaler

from tests.readers.checking import boosted, check, clicks, forest, leaves, lgbm, numbers, with_holes, xgb
from treelr_export.errors import ParityError, TreeLRError
from treelr_export.export.api import to_onnx
from treelr_export.readers.files.models import load_models
from treelr_export.readers.options import ReadOptions
from treelr_export.readers.read import read_model

pytestmark = pytest.mark.filterwarnings("ignore")


def by_hand(ids, starts, width):
    matrix = np.zeros((len(ids), width))
    for row, reached in zip(matrix, ids.astype(int), strict=True):
        row[starts + reached] += 1
    return matrix


def fitted_head(matrix, y):
    head = LogisticRegression(max_iter=30).fit(matrix, y)
    return head, head.predict_proba(matrix)


def not_loaded(model, tmp_path):
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(model))
    return load_models([tmp_path / "model.pkl"])


@pytest.mark.parametrize(("shift", "layout"), [(0, "tree*6+leaf"), (-1, "tree*6+leaf-1")])
def test_hand_made_offsets_are_stated_or_proved(shift, layout):
    X, y = numbers()
    trees = lgbm().fit(X, y)
    head, scores = fitted_head(by_hand(leaves(trees, X), np.arange(4) * 6 + shift, 24), y)
    with pytest.raises(TreeLRError, match=r"(?s)--layout 'tree\*6\+leaf' .*--layout 'tree\*6\+leaf-1'.*expect="):
        read_model((trees, head))
    check((trees, head), X, scores, layout=layout.replace("+", " + ").upper())
    assert f"Layout: {layout}" in check((trees, head), X, scores, expect=scores[:, 1]).source.description


def test_a_wrong_stated_layout_fails_on_the_expected_scores():
    X, y = numbers()
    trees = lgbm().fit(X, y)
    head, scores = fitted_head(by_hand(leaves(trees, X), np.arange(4) * 6 - 1, 24), y)
    with pytest.raises(ParityError, match=r"does not give the scores in --expect.*The worst is row \d+ \(x0="):
        to_onnx((trees, head), X, expect=scores, layout="tree*6+leaf")
    with pytest.raises(TreeLRError, match=r"tree\*3\+leaf does not give each leaf a column of its own"):
        read_model((trees, head), ReadOptions(layout="tree*3+leaf"))
    with pytest.raises(TreeLRError, match="Cannot read the layout from 'twigs'"):
        read_model((trees, head), ReadOptions(layout="raw, twigs"))


def test_cumulative_node_counts_after_raw_columns():
    X, y = numbers()
    trees = forest().fit(X, y)
    counts = np.cumsum([0, *(tree.tree_.node_count for tree in trees)])
    head, scores = fitted_head(np.hstack([X, by_hand(trees.apply(X), counts[:-1], counts[-1])]), y)
    assert "Layout: raw, offset+leaf" in check((trees, head), X, scores, expect=scores).source.description


def test_ranks_of_leaves_with_no_encoder_saved():
    X, y = numbers()
    trees = xgb().fit(X, y)
    head, scores = fitted_head(OneHotEncoder().fit_transform(trees.apply(X)), y)
    assert "Layout: offset+rank" in check((trees, head), X, scores, expect=scores).source.description


def test_raw_columns_on_either_side():
    X, y = numbers()
    trees, encoder = xgb().fit(X, y), OneHotEncoder()
    encoded = encoder.fit_transform(trees.apply(X))
    head, scores = fitted_head(sparse.hstack([encoded, X]), y)
    with pytest.raises(TreeLRError, match=r"--layout 'leaves, raw'[^$]*--layout 'raw, leaves'"):
        read_model((trees, encoder, head))
    assert "Layout: leaves, raw" in check((trees, encoder, head), X, scores, expect=scores).source.description
    head, scores = fitted_head(sparse.hstack([X[:, 1:3], encoded, X[:, :1]]), y)
    check((trees, encoder, head), X, scores, layout="raw(1:3), leaves, raw(0)", sample=True)


def test_where_a_loose_scaler_applies_is_proved():
    X, y = numbers()
    trees, encoder, scaler = xgb().fit(X, y), OneHotEncoder(), StandardScaler()
    head, scores = fitted_head(sparse.hstack([scaler.fit_transform(X), encoder.fit_transform(trees.apply(X))]), y)
    model = {"scaler": scaler, "gbdt": trees, "enc": encoder, "lr": head}
    assert "Layout: prepared raw, leaves" in check(model, X, scores, expect=scores).source.description
    alone = xgb().fit(scaler.transform(X), y)
    with pytest.raises(TreeLRError, match="--layout 'prepared leaves'"):
        read_model((scaler, alone))
    check((scaler, alone), X, alone.predict_proba(scaler.transform(X)), layout="prepared leaves")


@pytest.mark.parametrize("unnamed", [None, "trees", "ids"])
def test_the_inputs_of_an_id_encoder_are_found(unnamed):
    frame, y = clicks()
    frame = frame.drop(columns="note")
    inputs, labels = frame[["price", "age"]], frame[["site", "slot"]]
    inputs, labels = (
        inputs.to_numpy() if unnamed == "trees" else inputs,
        labels.to_numpy() if unnamed == "ids" else labels,
    )
    trees, encoder, ids = forest().fit(inputs, y), OneHotEncoder(), OneHotEncoder(handle_unknown="ignore")
    head, scores = fitted_head(
        sparse.hstack([ids.fit_transform(labels), encoder.fit_transform(trees.apply(inputs))]), y
    )
    check((ids, trees, encoder, head), frame, scores, expect=scores)
    check((ids, trees, encoder, head), frame, scores, layout="ids(site, slot), leaves(price, age)")


def test_ids_that_the_trees_also_split_as_categories():
    frame, y = clicks()
    frame = frame[["price", "site"]]
    inputs = frame.assign(site=pd.Categorical(frame.site, ["shop", "news", "mail"]))
    trees, encoder, ids = lgbm(min_data_per_group=5).fit(inputs, y), OneHotEncoder(), OneHotEncoder()
    matrix = sparse.hstack([encoder.fit_transform(leaves(trees, inputs)), ids.fit_transform(frame[["site"]])])
    head, scores = fitted_head(matrix, y)
    check((trees, encoder, ids, head), frame, scores, layout="leaves, ids")


def test_layouts_that_the_rows_cannot_tell_apart_are_refused():
    X, y = numbers()
    trees = lgbm().fit(X, y)
    head, _ = fitted_head(by_hand(leaves(trees, X), np.arange(4) * 6, 24), y)
    reached = np.arange(4) * 6 + leaves(trees, X[:1])[0]
    head.coef_[0, np.concatenate([reached, reached - 1])] = 0.5
    scores = head.predict_proba(by_hand(leaves(trees, X[:1]), np.arange(4) * 6, 24))
    with pytest.raises(TreeLRError, match=r"Both --layout 'tree\*6\+leaf' and --layout 'tree\*6\+leaf-1' give"):
        to_onnx((trees, head), X[:1], expect=scores)


def test_an_encoder_of_one_class_of_trees_needs_proof():
    X, y = numbers(3)
    trees, encoder = boosted().fit(X, y), OneHotEncoder()
    head, scores = fitted_head(encoder.fit_transform(trees.apply(X)[:, :, 0]), y)
    with pytest.raises(TreeLRError, match="The OneHotEncoder reads only 4 trees, and does not record which"):
        read_model((trees, encoder, head))
    check((trees, encoder, head), X, scores, expect=scores)


def test_get_dummies_names_record_the_layout():
    frame, y = clicks()
    inputs = frame[["price", "slot"]]
    trees = lgbm(n_estimators=11).fit(inputs, y)
    ids = pd.DataFrame(leaves(trees, inputs), columns=[f"gbdt_leaf_{tree}" for tree in range(11)])
    matrix = pd.get_dummies(pd.concat([frame[["price", "site", "slot"]], ids], axis=1), columns=["site", *ids, "slot"])
    head, scores = fitted_head(matrix, y)
    with pytest.raises(TreeLRError, match="The head reads price beside the leaves, and does not record whether"):
        to_onnx((trees, head), frame)
    check((trees, head), frame, scores, expect=scores)
    export = check((trees, head), frame, scores, sample=True, layout="names")
    assert "get_dummies: 66 leaf columns, known by name" in export.source.description


def test_expected_scores_are_checked_even_where_nothing_is_in_doubt():
    X, y = numbers(n_rows=2100)
    trees = forest().fit(X, y)
    scores = trees.predict_proba(X)[:, 1]
    scores[2050] += 1e-4
    with pytest.raises(ParityError, match="The worst is row 2,051"):
        to_onnx(trees, X, expect=scores)
    with pytest.raises(TreeLRError, match="--expect holds 5 rows of scores, but --data holds 2,100"):
        to_onnx(trees, X, expect=scores[:5])


def test_a_leftover_part_is_named_until_scores_show_that_it_is_unused():
    X, y = numbers()
    model = {"trees": forest().fit(X, y), "target": LabelEncoder().fit(y)}
    with pytest.raises(TreeLRError, match=r"It also holds 'target' \(LabelEncoder\)"):
        read_model(model)
    scores = model["trees"].predict_proba(X)
    check(model, X, scores, expect=scores)


class GbdtLr:
    def __init__(self, factor=1.0):
        self.template, self.factor = LogisticRegression(), factor

    def fit(self, X, y):
        self.parts = {"gbdt": lgbm().fit(X, y)}
        self.lr = LogisticRegression().fit(self.encode(X), y)
        return self

    def encode(self, X):
        assert np.isfinite(X).all()
        return by_hand(leaves(self.parts["gbdt"], X), np.arange(4) * 6 - 1, 24)

    def predict_proba(self, X):
        return self.lr.predict_proba(self.encode(X))[:, 1] * self.factor


def test_a_users_class_is_the_reference_when_trusted():
    X, y = numbers()
    model = GbdtLr().fit(X, y)
    export = check(model, X, np.column_stack([1 - model.predict_proba(X), model.predict_proba(X)]), sample=True)
    assert "the GbdtLr's code" in str(export) and "Layout: tree*6+leaf-1" in export.source.description
    with pytest.raises(ParityError):
        to_onnx(GbdtLr(factor=0.9).fit(X, y), X)


def test_a_users_class_that_was_not_loaded_needs_scores(tmp_path):
    X, y = numbers()
    model = GbdtLr().fit(X, y)
    scores, inert = model.predict_proba(X), not_loaded(model, tmp_path)
    for layout in (None, "tree*6+leaf-1"):
        with pytest.raises(TreeLRError, match=r"GbdtLr may do more than the parts.*\n *--trust"):
            read_model(inert, ReadOptions(layout=layout, trust=False))
    with pytest.raises(TreeLRError, match="GbdtLr is not run, so its predict may choose the class"):
        to_onnx(inert, X, expect=scores, trust=False)
    export = check(inert, X, np.column_stack([1 - scores, scores]), expect=scores, trust=False, threshold=0.5)
    assert "400 scores from your code" in str(export)
    with pytest.raises(ParityError, match=r"layouts tried, 'tree\*6\+leaf-1' came nearest"):
        to_onnx(inert, X, expect=scores * 0.99)


def gbdt_apply(X, model):
    return model.apply(X)[:, :, 0]


def test_a_function_around_apply(tmp_path):
    X, y = numbers()
    step = FunctionTransformer(gbdt_apply, kw_args={"model": boosted().fit(X, y)})
    model = make_pipeline(step, OneHotEncoder(), LogisticRegression()).fit(X, y)
    scores = model.predict_proba(X)
    assert "the Pipeline itself" in str(check(model, X, scores, sample=True))
    with pytest.raises(TreeLRError, match=r"gbdt_apply may do more than the parts.*\n *--trust"):
        read_model(not_loaded(model, tmp_path), ReadOptions(trust=False))
    check(not_loaded(model, tmp_path), X, scores, expect=scores)


class WithLeaves(TransformerMixin, BaseEstimator):
    def fit(self, X, y):
        self.trees_ = xgb().fit(X, y)
        self.encoder_ = OneHotEncoder().fit(self.trees_.apply(X))
        return self

    def transform(self, X):
        return sparse.hstack([X, self.encoder_.transform(self.trees_.apply(X))])


def test_a_users_transformer_that_adds_leaves_to_the_columns(tmp_path):
    X, y = numbers()
    model = make_pipeline(WithLeaves(), LogisticRegression(max_iter=30)).fit(X, y)
    scores = model.predict_proba(X)
    assert "Layout: raw, leaves" in check(model, X, scores, sample=True).source.description
    check(not_loaded(model, tmp_path), X, scores, expect=scores)


def test_xgboost_on_sparse_rows_is_refused_until_that_is_stated_or_shown():
    X, y = numbers()
    X = np.hstack([np.median(X, axis=0) < X, with_holes(X, 0)[:, 1:2]])
    trees = xgb().fit(sparse.csr_matrix(X), y)
    scores = trees.predict_proba(sparse.csr_matrix(X))
    with pytest.raises(TreeLRError, match=r"(?s)fitted on sparse rows.*--missing 0"):
        read_model(trees)
    check(trees, X, scores, missing=0)
    check(trees, sparse.csr_matrix(X), scores, sample=True)
    assert "NaN and 0" in check(trees, X, scores, expect=scores).source.missing


def test_a_missing_value_that_xgboost_did_not_save_is_found_from_scores():
    X, y = numbers()
    X = with_holes(X, -999)
    trees = xgb(missing=-999).fit(X, y)
    booster = xgboost.Booster(model_file=trees.get_booster().save_raw("json"))
    assert check(booster, X, trees.predict_proba(X), expect=trees.predict_proba(X)).source.missing == "NaN and -999"


class Broken(GbdtLr):
    def predict_proba(self, X):
        raise KeyError("no such column")


def test_own_code_that_cannot_run_is_reported_and_scores_replace_it():
    X, y = numbers()
    model = Broken().fit(X, y)
    with pytest.raises(TreeLRError, match=r"cannot be run to check the graph \(KeyError: 'no such column'\).*--expect"):
        to_onnx(model, X)
    scores = model.lr.predict_proba(model.encode(X))
    check(model, X, scores, expect=scores)
