"""`verify` of files as the first release wrote them: with no facts, no threshold, and steps computed in float64."""

import json

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

from tests.readers.checking import numbers, xgb
from treelr_export import ParityError, verify
from treelr_export.export.pipeline import GraphOptions, export_model
from treelr_export.readers.options import read_options

X, Y = numbers()


def earlier_file(model, steps, input_type):
    proto = export_model(model, read_options(dtype=steps), GraphOptions(input_type)).proto
    (entry,) = (entry for entry in proto.metadata_props if entry.key == "treelr.source")
    entry.value = json.dumps({key: value for key, value in json.loads(entry.value).items() if key != "facts"})
    return proto


def scaled(dtype, **options):
    return make_pipeline(MinMaxScaler(), xgb(**options)).fit(X.astype(dtype), Y)


def test_a_file_that_only_narrowed_its_input_passes_for_its_model_alone():
    model = scaled(np.float64)
    proto = earlier_file(model, "float64", "float32")
    assert "given the rows as float64" in verify(model, proto).checked_against
    with pytest.raises(ParityError, match="another model"):
        verify(scaled(np.float64, max_depth=2), proto)


def test_a_float32_model_passes_only_if_it_was_read_in_float32():
    model = scaled(np.float32)
    assert verify(model, earlier_file(model, "float32", "float32")).worst_error < 1e-5
    with pytest.raises(ParityError, match=r"earlier release.*took the rows for float64"):
        verify(model, earlier_file(model, "float64", "float32"))
