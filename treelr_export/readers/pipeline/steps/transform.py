"""Follow a table through any supported transformer, and through the containers that hold several."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import RandomTreesEmbedding
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import get_tags

from treelr_export._format import counted
from treelr_export.errors import TreeLRError
from treelr_export.readers.pipeline.introspect import is_library_part, name_of, steps_of, unwrap
from treelr_export.readers.pipeline.steps.encoders import encode
from treelr_export.readers.pipeline.steps.imputers import impute, indicate
from treelr_export.readers.pipeline.steps.leaves import embed, own_code
from treelr_export.readers.pipeline.steps.scalers import FUNCTIONS, function_order, reorder, scaler_order, weight_order
from treelr_export.readers.pipeline.symbolic import SymbolicTable
from treelr_export.readers.pipeline.trace import Trace, require_fitted, require_width

_ENCODERS = (preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder, preprocessing.TargetEncoder)
_ALWAYS_DENSE = (preprocessing.MinMaxScaler, preprocessing.KBinsDiscretizer, preprocessing.PowerTransformer)


def through(steps: Sequence[Any], table: SymbolicTable, trace: Trace) -> SymbolicTable:
    for step, following in zip(steps, [*steps[1:], None], strict=False):
        table = transform(step, table, trace, following)
    return table


def transform(step: Any, table: SymbolicTable, trace: Trace, following: Any = None) -> SymbolicTable:
    step = unwrap(step)
    if isinstance(step, Pipeline):
        return through(steps_of(step), table, trace)
    if table.sparse is None and is_library_part(step) and hasattr(step, "feature_names_in_"):
        table = replace(table, sparse=False)  # it was fitted on a data frame
    if isinstance(step, ColumnTransformer | FeatureUnion):
        return _side_by_side(step, table, trace)
    if isinstance(step, RandomTreesEmbedding):
        return embed(step, table, trace)
    if isinstance(step, FunctionTransformer):
        return _function(step, table, trace, following)
    if not is_library_part(step):
        return own_code(step, table, trace, following)
    trace.visit(step, table)
    if isinstance(step, _ENCODERS):
        return encode(step, table, trace)
    trace.note(step, counted(table.width, "column"))
    if isinstance(step, SelectorMixin):
        guard = table.finite(allow_nan=get_tags(step).input_tags.allow_nan)
        return table.after(step, table.chosen(step.get_support(indices=True)), guard)
    trace.arithmetic = True
    if isinstance(step, SimpleImputer | MissingIndicator):
        return (impute if isinstance(step, SimpleImputer) else indicate)(step, table, trace.inputs)
    return _scaled(step, table, trace)


def _scaled(step: Any, table: SymbolicTable, trace: Trace) -> SymbolicTable:
    order = scaler_order(step, table)
    if order is None:
        raise TreeLRError(
            f"The step {name_of(step)} is not supported: only steps that make each column from one input column, in "
            "order or by label, can be exported exactly. Run it before the model, and export the steps after it."
        )
    centres = isinstance(step, preprocessing.StandardScaler) and step.with_mean
    sparse = False if centres or isinstance(step, _ALWAYS_DENSE) else table.sparse
    guards = [table.finite(allow_nan=get_tags(step).input_tags.allow_nan)]
    blocks = reorder(order, table)
    if order.least > -np.inf:  # Box-Cox raises where it is not defined
        guards.append(replace(table, blocks=tuple(blocks)).finite(allow_nan=False))
    scaled = table.after(step, blocks, *guards, sparse=sparse)
    if isinstance(step, preprocessing.KBinsDiscretizer) and step.encode != "ordinal":
        binned = encode(step._encoder, scaled, trace, noted=False)
        return replace(binned, run=scaled.run, float32=table.float32)
    return scaled


def _function(step: FunctionTransformer, table: SymbolicTable, trace: Trace, following: Any) -> SymbolicTable:
    guards = [table.finite(allow_nan=False)] if step.validate else []
    if step.func is None:
        return table.after(step, table.blocks, *guards)
    if isinstance(step.func, np.ufunc) and step.func in FUNCTIONS and not step.kw_args:
        order = function_order(step.func)
        trace.arithmetic = True
        trace.note(step, order.name)
        return table.after(step, reorder(order, table), *guards)
    if isinstance(step.func, np.ufunc):
        raise TreeLRError(
            f"The step numpy.{step.func.__name__} is not supported. Of NumPy's functions, only "
            f"{', '.join(function.__name__ for function in FUNCTIONS)} are. Run it before the model."
        )
    return own_code(step, replace(table, guards=(*table.guards, *guards)) if guards else table, trace, following)


def _side_by_side(step: Any, table: SymbolicTable, trace: Trace) -> SymbolicTable:
    parts = []
    for name, member, given in _members(step, table):
        part = given if isinstance(member, str) else transform(member, given, trace)
        if (weight := (step.transformer_weights or {}).get(name)) is not None:
            trace.arithmetic = True
            part = replace(part, blocks=tuple(reorder(weight_order(weight), part)))
        parts.append(part)
    if isinstance(step, ColumnTransformer):
        sparse = bool(step.sparse_output_)
    else:
        forms = {part.sparse for part in parts}
        sparse = True if True in forms else None if None in forms else False  # type: ignore[assignment]
    return table.after(
        step,
        [block for part in parts for block in part.blocks],
        *(guard for part in parts for guard in part.guards),
        sparse=sparse,
        float32=all(part.float32 for part in parts),
    )


def _members(step: Any, table: SymbolicTable) -> Iterator[tuple[str, Any, SymbolicTable]]:
    """Each transformer that gives any columns, with its name and its input."""
    if isinstance(step, FeatureUnion):
        yield from ((name, member, table) for name, member in step.transformer_list if not _is_dropped(member))
        return
    require_fitted(step)
    require_width(step, step.n_features_in_, table)
    for name, member, _ in step.transformers_:
        if not _is_dropped(member) and len(columns := step._transformer_to_input_indices[name]):
            yield name, member, table.select(list(columns))


def _is_dropped(member: Any) -> bool:
    return isinstance(member, str) and member == "drop"
