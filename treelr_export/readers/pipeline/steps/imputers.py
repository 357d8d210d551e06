"""SimpleImputer and MissingIndicator."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from treelr_export.model.arrays import Bools, Floats
from treelr_export.readers.pipeline.derived import Number
from treelr_export.readers.pipeline.input_columns import InputColumns, is_blank
from treelr_export.readers.pipeline.symbolic import Block, CategoryStates, Guard, Lookup, SymbolicTable


def impute(step: Any, table: SymbolicTable, inputs: InputColumns) -> SymbolicTable:
    # A column that was empty in training has no statistic, and is dropped.
    kept = np.flatnonzero(~pd.isna(step.statistics_) | step.keep_empty_features)
    fills = step.statistics_[kept].astype(getattr(step, "_fill_dtype", step.statistics_.dtype))
    blocks: list[Block] = []
    for first, block in replace(table, blocks=table.chosen(kept)).blocks_with_offsets():
        if isinstance(block, Lookup):
            blocks.append(_filled_lookup(block, fills[first:], step.missing_values))
        else:
            marked = _marked(block, step.missing_values, inputs)
            blocks.append(_filled(marked, inputs.fill_key(block, fills[first : first + 1])))
    if step.add_indicator:
        blocks += _indicators(step.indicator_, table, inputs)
    return table.after(step, blocks, _takes(step, table))


def indicate(step: Any, table: SymbolicTable, inputs: InputColumns) -> SymbolicTable:
    guards = [_takes(step, table)]
    if step.features == "missing-only" and step.error_on_new:
        others = np.setdiff1d(np.arange(table.width), step.features_)
        marked = [
            _marked(block, step.missing_values, inputs) if isinstance(block, Number) else block
            for block in table.chosen(others)
        ]
        guards.append(replace(table, blocks=tuple(marked)).finite(allow_nan=False))
    sparse = table.sparse if step.sparse == "auto" else bool(step.sparse)
    return table.after(step, _indicators(step, table, inputs), *guards, sparse=sparse, float32=False)


def _marked(column: Number, marker: Any, inputs: InputColumns) -> Number:
    """The column with the step's `missing_values` turned into NaN."""
    if is_blank(marker):
        if column.is_raw:
            inputs.spell_blank(column.column, marker)
        return column
    key = float(inputs.keys(column, np.array([marker], object))[0])
    if isinstance(marker, str):
        inputs.spell_blank(column.column, marker)  # so an empty cell is the marker too
    return column.replacing(key, key, np.nan)


def _filled(column: Number, fill: float) -> Number:
    return column.with_exceptions(lambda x: np.where(np.isnan(x), fill, x))


def _is_marker(values: Floats, marker: Any) -> Bools:
    return np.isnan(values) if is_blank(marker) else np.asarray(values == marker)


def _filled_lookup(block: Lookup, fills: Floats, marker: Any) -> Lookup:
    return block.mapped(lambda values, columns: np.where(_is_marker(values, marker), fills[columns], values))


def _indicators(step: Any, table: SymbolicTable, inputs: InputColumns) -> list[Block]:
    blocks: list[Block] = []
    for block in table.chosen(step.features_):
        if isinstance(block, Lookup):
            blocks.append(block.mapped(lambda values, _: _is_marker(values, step.missing_values).astype(np.float64)))
        else:
            source = _marked(block, step.missing_values, inputs)
            blocks.append(Lookup.of(CategoryStates(source, np.zeros(0)), np.array([[0.0], [1.0]])))
    return blocks


def _takes(step: Any, table: SymbolicTable) -> Guard:
    return table.finite(allow_nan=is_blank(step.missing_values) or isinstance(step.missing_values, str))
