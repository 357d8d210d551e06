"""One complete way to read a model, and the `Source` that it makes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from sklearn.pipeline import FeatureUnion

from treelr_export.errors import TreeLRError
from treelr_export.model.link import Link
from treelr_export.readers.ensembles.categories import column_names
from treelr_export.readers.pipeline.fold import fold
from treelr_export.readers.pipeline.heads import Reading, Voting, needs_head, probabilities_of, read_predictor
from treelr_export.readers.pipeline.input_columns import InputColumns
from treelr_export.readers.pipeline.introspect import (
    end_of,
    is_library_part,
    is_ours,
    is_trees,
    library_of,
    name_of,
    trees_in,
)
from treelr_export.readers.pipeline.symbolic import ReferenceRows, SymbolicTable
from treelr_export.readers.pipeline.trace import Doubt, Stated, Trace, require_fitted
from treelr_export.readers.reference import StackJudge, ensemble_judge, given_to
from treelr_export.readers.source import Ensemble, Source

_STEPS_IN_FLOAT32 = "Steps: computed in float32, as the sample is"


@dataclass(frozen=True, eq=False)
class Assembly:
    source: Source  # judged by the parts, each run by its own library
    doubts: tuple[Doubt, ...]
    judged_by_owner: Callable[[Any], Source]  # the same, with scores from the user's object that holds the parts


def ensemble_source(ensemble: Ensemble) -> Source:
    """Trees with their own leaf values and link."""
    if ensemble.needs_head:
        raise needs_head(ensemble.description.partition(":")[0], ensemble.needs_head)
    return Source(
        scorer=ensemble.scorer,
        reference=ensemble_judge(ensemble),
        description=(ensemble.description,),
        checked_against="the model itself",
        libraries=ensemble.libraries,
        missing=ensemble.missing,
        named=ensemble.named,
        absent="missing" if "xgboost" in ensemble.libraries else "zero",
    )


def assemble_whole(model: Any, given: Stated) -> Assembly:
    """A model that records how its parts go together, such as a Pipeline."""

    first = end_of(model, 0)

    def read(trace: Trace, float32: bool) -> tuple[Reading, SymbolicTable]:
        table = _every_input(trace, float32, matters=not is_trees(first) or library_of(first) == "xgboost")
        return read_predictor(model, table, trace), table

    def traced() -> Assembly:
        return assemble(model, lambda: inputs_of(model, given), read, given, f"the {name_of(model)} itself")

    if not is_trees(model):
        return traced()
    if is_ours(model) and given.missing is not None:
        raise TreeLRError(f"--missing is for XGBoost, but {name_of(model)} records what is missing. Leave it out.")
    source = model.to_source() if is_ours(model) else ensemble_source(given.fitted_on(model, None))
    return Assembly(source, (), lambda owner: traced().judged_by_owner(owner))


def assemble(
    last: Any,
    new_inputs: Callable[[], InputColumns],
    read: Callable[[Trace, bool], tuple[Reading, SymbolicTable]],
    given: Stated,
    checked_against: str,
) -> Assembly:
    """`read(trace, float32)` follows the model, and gives its reading and the table that `last` predicts from."""
    trace, float32 = Trace(given, new_inputs()), False
    reading, table = read(trace, float32)
    if trace.arithmetic and given.sample is not None and given.sample.float32:
        trace, float32 = Trace(given, new_inputs()), True
        reading, table = read(trace, float32)
        trace.description[_STEPS_IN_FLOAT32] = None
    link: Link = probabilities_of(reading, end_of(last, -1))
    scorer, kept = fold(reading, link, trace, float32=float32)
    inputs = trace.inputs
    voting = [part.bound for part in reading.sums if isinstance(part, Voting)]

    def scores_from(model: Any, table: SymbolicTable) -> Callable[[ReferenceRows], Any]:
        if is_trees(model):
            return lambda batch: voting[0].ensemble.predict(given_to(voting[0], batch))
        runnable = trace.runnable(model)
        method = "predict_proba" if scorer.classes is not None and hasattr(model, "predict_proba") else "predict"
        return lambda batch: getattr(runnable, method)(table.run(batch))

    widest = max(len(inputs.names), trace.widest_dense, *(bound.table.width for bound in inputs.bound))
    reference = StackJudge(
        scorer, kept, len(inputs.names), inputs.bound, voting, reading.guards, scores_from(last, table), widest
    )
    missing = "; ".join(dict.fromkeys(bound.ensemble.missing for bound in inputs.bound))
    if missing != "NaN" and not all(bound.table.is_input for bound in inputs.bound):
        missing += " (in what the steps give the trees)"
    if trace.doubts:
        checked_against = "its parts, each run by its own library"
    source = Source(
        scorer, reference, tuple(trace.description), checked_against, trace.libraries, missing, inputs.named
    )
    if "xgboost" in trace.libraries and not trace.given.sparse:
        alone = not scorer.terms and all(bound.table.is_input for bound in inputs.bound)
        source = replace(source, absent="missing" if alone else "unclear")

    def judged_by_owner(owner: Any) -> Source:
        steps_first = not all(bound.table.is_input for bound in inputs.bound)
        whole = _every_input(trace, float32, matters=steps_first or "xgboost" in trace.libraries)
        own_judge = replace(reference, predict=scores_from(owner, whole))
        return replace(source, reference=own_judge, checked_against=f"the {name_of(owner)}'s own code")

    return Assembly(source, tuple(trace.doubts), judged_by_owner)


def _every_input(trace: Trace, float32: bool, *, matters: bool) -> SymbolicTable:
    """The user's rows. They stay sparse only where that `matters`: to steps, and to XGBoost."""
    sparse = trace.given.sparse and matters
    return trace.inputs.table(range(len(trace.inputs.names)), sparse=sparse, float32=float32)


def inputs_of(part: Any, given: Stated) -> InputColumns:
    """The columns that a part was fitted on."""
    first = end_of(part, 0)
    while isinstance(first, FeatureUnion):
        members = [member for _, member in first.transformer_list if not isinstance(member, str)]
        if not members:
            break
        first = end_of(members[0], 0)
    if is_trees(first):
        ensemble = given.ensemble(first)
        return InputColumns([column.name for column in ensemble.scorer.columns], named=ensemble.named)
    if is_library_part(first):
        require_fitted(first)
    if (n_columns := getattr(first, "n_features_in_", None)) is not None:
        names = getattr(first, "feature_names_in_", None)
        return InputColumns(column_names(names, n_columns), named=names is not None)
    for trees in trees_in(first):  # a step that records nothing passes its input to the trees that it holds
        return inputs_of(trees, given)
    raise TreeLRError(
        f"The first step, {name_of(first)}, does not record its columns. Use scikit-learn's own steps, fitted."
    )
