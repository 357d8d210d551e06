"""The formats that XGBoost, LightGBM and CatBoost write themselves."""

import json
import re

from treelr_export.errors import TreeLRError
from treelr_export.files.allowed import require


def load_lightgbm(data: bytes) -> object:
    text = data.decode("utf-8-sig").replace("\r\n", "\n")  # its table of sizes counts one byte for a line break
    if "\nend of trees" not in text or "\nend of parameters" not in text:
        raise EOFError  # LightGBM would load what is there, and lose trees or category labels
    return require("lightgbm").Booster(model_str=text)


def load_xgboost(data: bytes) -> object:
    """The wrapper if one saved the file, since after early stopping it uses fewer trees than the Booster."""
    if b"learner" not in data and re.search(rb'"(tree_info|oblivious_trees|features_info|nodeid)"', data):
        raise TreeLRError("It is a JSON description of a model, which cannot be loaded. Write it with save_model().")
    xgboost = require("xgboost")
    raw = bytearray(data.removeprefix(b"\xef\xbb\xbf").lstrip())
    booster = xgboost.Booster(model_file=raw)
    kind = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
    if kind not in ("classifier", "regressor"):
        return booster
    wrapper = xgboost.XGBClassifier() if kind == "classifier" else xgboost.XGBRegressor()
    wrapper.load_model(raw)
    return wrapper


def load_catboost(data: bytes) -> object:
    return require("catboost").CatBoost().load_model(blob=data)
