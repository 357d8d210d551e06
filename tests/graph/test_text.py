"""Every string in a file is UTF-8."""

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from treelr_export import Predictor, to_onnx
from treelr_export.errors import TreeLRError


def fitted(name, category, label="yes"):
    X = pd.DataFrame([["a"], [category], ["b"]], columns=pd.Index([name], dtype=object), dtype=object)
    y = np.array(["no", label, "no"], object)
    return make_pipeline(OneHotEncoder(handle_unknown="ignore"), DecisionTreeClassifier()).fit(X, y), X


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("category", ["🙂", "a\0b"])
def test_categories_are_stored_once_as_utf8(category, plain):
    model, X = fitted("mood 🙂", category)
    proto = to_onnx(model, plain=plain)
    (encoder,) = (node for node in proto.graph.node if node.op_type == "LabelEncoder")
    keys = [key.decode() for attribute in encoder.attribute for key in attribute.strings]
    assert sorted(keys) == sorted(["", "a", "b", category])
    assert Predictor(proto).predict(X).tolist() == ["no", "yes", "no"]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (("mood", "caf\udce9"), "In column 'mood', the category"),
        (("caf\udce9", "x"), "The column name"),
        (("mood", "x", "caf\udce9"), "The class"),
    ],
)
def test_a_lone_surrogate_is_refused(parts, message):
    with pytest.raises(TreeLRError, match=rf"{message} 'caf\\udce9' holds a lone surrogate"):
        to_onnx(fitted(*parts)[0])
