import itertools
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tests.export.forests import Misread, full_tree_classifier
from treelr_export import Predictor, TreeLRError, to_onnx
from treelr_export.graph.metadata import golden_entries, metadata, read_golden
from treelr_export.model.columns import Column
from treelr_export.model.scorer import CategoryTerm, NumberTerm


@pytest.fixture(scope="module")
def proto():
    scorer, one = full_tree_classifier(n_columns=6), np.ones(1)
    site = CategoryTerm(7, np.arange(3.0), np.array([[0.5], [-0.5], [0.2]]), 0 * one, one)
    columns = (*scorer.columns, Column("price"), Column("site", ("a", "b", "🙂")))
    return to_onnx(Misread(replace(scorer, columns=columns, terms=(NumberTerm(6, one, one), site))))


@pytest.fixture(scope="module")
def passes(proto):
    predictor, entries = Predictor(proto), golden_entries(proto)
    frame, wanted = pd.DataFrame([entry["cells"] for entry in entries]), pd.DataFrame(entries)

    def check(service):
        scores = predictor.predict_proba(service(frame))[np.arange(len(frame)), wanted["output"]]
        return bool((np.abs(scores - wanted["score"]) <= wanted["tolerance"]).all())

    return check


def test_a_faithful_service_passes(passes, proto):
    assert passes(lambda frame: frame)
    assert all(value.isascii() for value in metadata(proto).values())


def test_any_two_swapped_columns_fail(passes):
    for a, b in itertools.combinations([f"c{i}" for i in range(6)] + ["price"], 2):
        assert not passes(lambda frame, a=a, b=b: frame.rename(columns={a: b, b: a})), (a, b)


@pytest.mark.parametrize("column", [f"c{i}" for i in range(6)])
def test_one_column_rounded_to_float32_fails(passes, column):
    assert not passes(lambda frame: frame.assign(**{column: frame[column].astype("float32").astype("float64")}))


def test_missing_sent_as_zero_and_a_mangled_category_fail(passes):
    assert not passes(lambda frame: frame.fillna({f"c{i}": 0 for i in range(6)}))
    assert not passes(lambda frame: frame.replace("🙂", "??"))


def test_golden_rows_hold_nothing_of_the_users_rows_and_can_be_left_out():
    model, X = Misread(full_tree_classifier()), np.full((3, 5), 0.123456)
    assert to_onnx(model, X).SerializeToString() == to_onnx(model).SerializeToString()
    assert golden_entries(to_onnx(model, golden=False)) == []


def test_a_newer_or_damaged_format_is_refused():
    with pytest.raises(TreeLRError, match=r"format 2\. Upgrade"):
        read_golden(json.dumps({"version": 2}))
    with pytest.raises(TreeLRError, match="damaged"):
        read_golden('{"version": 1, "rows": [3]}')
