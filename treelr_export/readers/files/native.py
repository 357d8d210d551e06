"""The formats that XGBoost, LightGBM and CatBoost write themselves."""

import json
import re
import tempfile
from pathlib import Path

from treelr_export.errors import TreeLRError
from treelr_export.readers.files.allowlist import import_optional


def load_lightgbm(data: bytes) -> object:
    text = data.decode("utf-8-sig").replace("\r\n", "\n")  # its table of sizes counts one byte for a line break
    # LightGBM 2 wrote no parameters, and neither does a later one that saves such a model again.
    is_early = "\nparameters:" not in text and re.search(r"\n(feature importances:|pandas_categorical:)", text)
    if not is_early and ("\nend of trees" not in text or "\nend of parameters" not in text):
        raise EOFError  # LightGBM would load what is there, and lose trees or categories
    check_lightgbm(text)
    return import_optional("lightgbm").Booster(model_str=text)


def check_lightgbm(text: str) -> None:
    """LightGBM writes through these indices while it loads, so a wrong one corrupts memory and may not crash."""
    header, *trees = text.partition("\nend of trees")[0].split("\nTree=")
    last_feature = _integers(header, "max_feature_idx")
    for tree in trees:
        (n_leaves,) = _integers(tree, "num_leaves")
        if n_leaves == 1:
            continue
        left, right, features = (_integers(tree, key) for key in ("left_child", "right_child", "split_feature"))
        if not len(left) == len(right) == len(features) == n_leaves - 1:
            raise ValueError("the arrays of a tree differ in length")
        if sorted([0, *left, *right]) != list(range(-n_leaves, n_leaves - 1)):
            raise ValueError("a split points outside its tree")
        if min(features) < 0 or [max(features)] > last_feature:
            raise ValueError("a split reads a column that the model does not have")


def _integers(block: str, key: str) -> list[int]:
    return [int(word) for word in block.partition(f"\n{key}=")[2].partition("\n")[0].split()]


def load_xgboost(data: bytes) -> object:
    """A Booster, or the scikit-learn wrapper if one saved the file: after early stopping that uses fewer trees."""
    if b'"features_info"' in data and b'"learner"' not in data:
        return _load_catboost_json(data)
    if b"learner" not in data and re.search(rb'"(tree_info|nodeid)"', data):
        raise TreeLRError("It is a JSON description of a model, which cannot be loaded. Write it with save_model().")
    xgboost = import_optional("xgboost")
    raw = bytearray(data.removeprefix(b"\xef\xbb\xbf").lstrip())
    booster = xgboost.Booster(model_file=raw)
    if (saved_by := booster.attr("scikit_learn")) is None:
        return booster
    wrappers = {"classifier": xgboost.XGBClassifier, "regressor": xgboost.XGBRegressor, "ranker": xgboost.XGBRanker}
    wrapper = wrappers.get(json.loads(saved_by).get("_estimator_type"), xgboost.XGBRanker)()
    wrapper.load_model(raw)
    if "c" in (booster.feature_types or ()):
        wrapper.enable_categorical = True  # which older releases do not restore
    return wrapper


def load_catboost(data: bytes) -> object:
    return _as_catboost_estimator(blob=data)


def _load_catboost_json(data: bytes) -> object:
    with tempfile.TemporaryDirectory() as folder:  # CatBoost reads JSON only from a file
        path = Path(folder, "model.json")
        path.write_bytes(data)
        return _as_catboost_estimator(fname=str(path), format="json")


def _as_catboost_estimator(**source: object) -> object:
    """A model with classes is a classifier, whose `predict` gives labels, as it was before it was saved."""
    catboost = import_optional("catboost")
    model = catboost.CatBoost().load_model(**source)
    return catboost.CatBoostClassifier().load_model(**source) if len(model.classes_) else model
