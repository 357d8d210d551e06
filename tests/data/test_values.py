import numpy as np
import pytest

from treelr_export.data.values import category_of_cell, category_of_value, integer_spelling, similar_category


@pytest.mark.parametrize("number", [0, 7, -12, 10**15 - 1])
def test_a_whole_float_is_the_same_category_in_memory_and_in_a_file(number):
    expected = str(number)
    for value in (number, float(number), np.float64(number)):
        assert category_of_value(value, "id", 0) == expected
        assert category_of_cell(str(value), frozenset([expected])) == expected


@pytest.mark.parametrize("text", ["007", "7.5", "7.", "v1.0", "1.0.0", "9007199254740993.0"])
def test_other_text_keeps_its_spelling(text):
    assert integer_spelling(text) == text


def test_a_known_category_is_never_respelled():
    assert category_of_cell("7.0", frozenset(["7", "7.0"])) == "7.0"


def test_categories_that_differ_in_case_are_similar_unless_they_are_ids():
    assert similar_category("PHONE.", frozenset(["phone", "tv"])) == "phone"
    assert similar_category("ab1", frozenset(f"aB{n}" for n in range(1001))) is None
