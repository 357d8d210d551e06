"""A head's weights on derived columns, as terms on the input columns."""

from dataclasses import replace

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Floats
from treelr_export.model.evaluate import term_margins
from treelr_export.model.forest import NO_INTERVAL
from treelr_export.model.scorer import CategoryTerm, NumberTerm, Term
from treelr_export.readers.pipeline.derived import CategoryMap, Derived, Line, Number, find_keys
from treelr_export.readers.pipeline.input_columns import InputColumns
from treelr_export.readers.pipeline.symbolic import CategoryStates


def number_term(column: Number, weights: Floats, inputs: InputColumns) -> tuple[NumberTerm, Floats]:
    """The term for `column * weights`, and a constant to add with it."""
    inputs.read_as_number(column.column)
    if isinstance(column.line, str):
        raise _not_linear(column, inputs)
    missing, value = _one_kind_of_missing(column, inputs)
    slope, offset, low, high = column.line
    return NumberTerm(
        column.column, slope * weights, (value - offset) * weights, missing, (low, high)
    ), offset * weights


def category_term(labels: CategoryStates, weights: Floats, inputs: InputColumns) -> Term:
    """The term that adds each state's row of `weights`."""
    source = labels.source
    if not len(labels.keys) and source.column not in inputs.codes and not weights[0].any():  # a missing indicator
        missing, value = _one_kind_of_missing(source, inputs)
        inputs.read_as_number(source.column)
        return NumberTerm(source.column, weights[0], weights[int(np.isnan(value))], missing, (0.0, 0.0))
    if source.steps or any(hole.low != hole.high for hole in source.holes):
        raise _not_linear(source, inputs)
    keys = np.union1d(labels.keys, [hole.low for hole in source.holes])
    rows = weights[find_keys(labels.keys, source(np.append(keys, np.nan)))]
    return CategoryTerm(source.column, keys, rows[:-1], weights[-2], rows[-1])


def moved_terms(term: Term, column: Derived, inputs: InputColumns) -> tuple[list[Term], Floats | float]:
    """A term of one of our own estimators, which reads `column`, as terms on the input and a constant."""
    if isinstance(column, CategoryMap):
        return [
            category_term(CategoryStates(column.source, column.keys), term_margins(term, column.values), inputs)
        ], 0.0
    if column.is_raw:
        return [replace(term, column=column.column)], 0.0
    if isinstance(term, CategoryTerm):
        weights = np.vstack([term.weights, term.if_unseen, term.if_missing])
        points = replace(column, holes=tuple(hole for hole in column.holes if hole.high < np.inf))
        return [category_term(CategoryStates(points, term.categories), weights, inputs)], 0.0
    marked = column if term.missing == NO_INTERVAL else column.replacing(*term.missing, np.nan)
    clipped = marked.then(lambda x: np.clip(x, *term.bounds), Line(1.0, 0.0, *term.bounds))
    moved, constant = number_term(clipped, term.weights, inputs)
    stays_missing = np.isnan(_one_kind_of_missing(clipped, inputs)[1])
    return [replace(moved, if_missing=term.if_missing - constant) if stays_missing else moved], constant


def _one_kind_of_missing(column: Number, inputs: InputColumns) -> tuple[tuple[float, float], float]:
    """The interval that counts as NaN does, and their value."""
    if not column.holes:
        return NO_INTERVAL, column.if_nan
    (low, high, value), *others = column.holes
    if others or not np.array_equal(value, column.if_nan, equal_nan=True):
        raise TreeLRError(
            f"The head reads column {inputs.names[column.column]!r} with more than one marker for a missing value, "
            "but the graph takes NaN and one other, filled alike. Replace the markers with NaN and refit."
        )
    return (float(low), float(high)), value


def _not_linear(column: Number, inputs: InputColumns) -> TreeLRError:
    step = column.line if isinstance(column.line, str) else "a scaler and an encoder"
    return TreeLRError(
        f"The head reads column {inputs.names[column.column]!r} through {step}. Beside the leaves, the graph takes "
        "numbers (scaled, clipped or imputed) and labels. Compute that column before the model, and refit."
    )
