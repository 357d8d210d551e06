"""Every string in a file is UTF-8."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from tests.forests import category_finder
from treelr_export import Predictor, to_onnx
from treelr_export.errors import TreeLRError
from treelr_export.graph.build import build_model
from treelr_export.graph.metadata import metadata, read_golden


def fitted(name, category):
    X = pd.DataFrame([["a"], [category], ["b"]], columns=pd.Index([name], dtype=object), dtype=object)
    y = np.array(["no", "yes", "no"], object)
    return make_pipeline(OneHotEncoder(handle_unknown="ignore"), DecisionTreeClassifier()).fit(X, y), X


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("category", ["🙂", "a\0b"])
def test_categories_are_stored_as_utf8(category, plain):
    model, X = fitted("mood 🙂", category)
    proto = to_onnx(model, plain=plain)
    nodes = proto.graph.node if plain else proto.functions[0].node
    (encoder,) = (node for node in nodes if node.op_type == "LabelEncoder")
    keys = [key.decode() for attribute in encoder.attribute for key in attribute.strings]
    assert sorted(keys) == sorted(["", "a", "b", category])
    assert Predictor(proto).predict(X).tolist() == ["no", "yes", "no"]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (("mood", "caf\udce9"), "In column 'mood', the category"),
        (("caf\udce9", "x"), "The column name"),
    ],
)
def test_a_lone_surrogate_is_refused(parts, message):
    with pytest.raises(TreeLRError, match=rf"{message} 'caf\\udce9' holds a lone surrogate"):
        to_onnx(fitted(*parts)[0])


def test_golden_rows_catch_a_service_that_encodes_an_emoji_otherwise():
    """As Java does without `ModifiedUtf8`, so that the category is unseen."""
    proto = to_onnx(fitted("mood", "🙂")[0])
    entries = read_golden({entry.key: entry.value for entry in proto.metadata_props}["treelr.golden"])
    moods = [(entry["cells"]["mood"] or "").replace("🙂", "unseen") for entry in entries]
    scores = Predictor(proto).predict_proba(pd.DataFrame({"mood": moods}))
    errors = [abs(row[entry["output"]] - entry["score"]) for row, entry in zip(scores, entries, strict=True)]
    assert any(error > entry["tolerance"] for error, entry in zip(errors, entries, strict=True))


@pytest.mark.parametrize("category, version", [("é", 1), ("NA", 2), (" x", 2), ("🙂", 2), ("a\0b", 2)])
def test_a_file_is_of_version_1_only_if_a_reader_of_that_version_finds_its_categories(category, version):
    proto = build_model(category_finder(["a", category]), dtype="float32", source={})
    assert json.loads(metadata(proto)["treelr.format"])["version"] == version
