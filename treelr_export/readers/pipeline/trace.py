"""What is gathered while following a model from its inputs to its scores."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import sklearn
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from treelr_export.errors import TreeLRError
from treelr_export.readers.ensembles.common import unfitted
from treelr_export.readers.options import ReadOptions
from treelr_export.readers.pipeline.derived import Number
from treelr_export.readers.pipeline.input_columns import InputColumns
from treelr_export.readers.pipeline.introspect import name_of
from treelr_export.readers.pipeline.symbolic import BoundEnsemble, LeafStates, Lookup, SymbolicTable
from treelr_export.readers.source import Ensemble


class LayoutMismatch(TreeLRError):
    """The parts do not fit together in the way that was tried."""


class MissingUnrecorded(TreeLRError):
    """The trees show that something other than NaN was missing in training, and nothing says what."""


class Assumption(NamedTuple):
    """Something that a conversion assumes, which only scores can prove."""

    text: str
    code: object = None  # the user's object or function, if the assumption is about that


@dataclass(eq=False)
class Trace:
    options: ReadOptions
    inputs: InputColumns
    description: dict[str, None] = field(default_factory=dict)  # a line for each part, in order
    assumptions: list[Assumption] = field(default_factory=list)
    libraries: dict[str, str] = field(default_factory=dict)
    arithmetic: bool = False  # a step computes on the inputs, so the trees' input type no longer suffices
    widest_dense: int = 0  # the most columns that a step is given other than as a sparse matrix
    _visited: dict[int, object] = field(default_factory=dict)
    _stand_ins: dict[int, object] = field(default_factory=dict)

    def input_table(
        self, columns: Sequence[int] | None = None, *, sparse: bool, for_trees: bool = True
    ) -> SymbolicTable:
        """Some of the inputs, or all. They are sparse only if the user's rows are, and `sparse` allows it."""
        columns = range(len(self.inputs.names)) if columns is None else columns
        sparse = sparse and self.options.sparse
        return self.inputs.table(columns, sparse=sparse, float32=self.options.float32, for_trees=for_trees)

    def visit(self, part: Any, table: SymbolicTable) -> None:
        """Check that one of scikit-learn's steps or heads is fitted, and on as many columns as it is given."""
        require_fitted(part)
        require_width(part, getattr(part, "n_features_in_", table.width), table)
        self.libraries["scikit-learn"] = sklearn.__version__
        self._visited[id(part)] = part
        self.widest_dense = max(self.widest_dense, 0 if table.sparse else table.width)

    def note(self, part: object, detail: str) -> None:
        self.description[f"{name_of(part)}: {detail}"] = None

    def ensemble(self, trees: object, table: SymbolicTable) -> Ensemble:
        return checked_ensemble(trees, table.sparse, self.options)

    def bind(self, trees: object, table: SymbolicTable) -> BoundEnsemble:
        """Add trees that read `table` to the model."""
        if table.has_leaves:
            raise TreeLRError(
                f"The {name_of(trees)} reads the leaves of other trees, but only a linear head can be folded into "
                "leaves. Use a head such as LogisticRegression."
            )
        ensemble = self.ensemble(trees, table)
        require_width(trees, len(ensemble.scorer.columns), table)
        for start, block in table.blocks_with_offsets():
            if isinstance(block, Number):
                categories = ensemble.scorer.columns[start].categories
                if categories is None:
                    self.inputs.read_as_number(block.column)
                else:
                    self.inputs.read_as_text(block.column, categories)
        forest = ensemble.scorer.forest
        if table.sparse and not table.is_input:
            forest = ensemble.sparse_forest or forest
        self.inputs.bound.append(BoundEnsemble(ensemble, table, forest))
        self.description |= dict.fromkeys(ensemble.description)
        self.libraries |= ensemble.libraries
        self._visited[id(trees)] = trees
        return self.inputs.bound[-1]

    def leaves(self, trees: object, table: SymbolicTable) -> list[Lookup]:
        """A column of leaf ids for each tree. Calibrated folds that share their trees share these too."""
        ensemble = self.ensemble(trees, table)
        earlier = (bound for bound in self.inputs.bound if bound.ensemble is ensemble and bound.table is table)
        bound = next(earlier, None) or self.bind(trees, table)
        forest = ensemble.scorer.forest
        ids = np.split(forest.leaf_id, forest.leaf_start[1:-1])
        return [Lookup.of(LeafStates(bound, tree), column[:, None]) for tree, column in enumerate(ids)]

    def stand_in(self, part: object, other: object) -> None:
        """Have the reference model run `other` instead of a part."""
        self._stand_ins[id(part)] = other

    def runnable(self, model: Any) -> Any:
        """The model itself, or a copy of its containers around the stand-ins. The user's objects never change."""
        try:
            return copy.deepcopy(model, self._visited | self._stand_ins) if self._stand_ins else model
        except TypeError:  # it holds a lock or an open file; the reference then leaves out the rows on which it raises
            return model


def checked_ensemble(trees: object, sparse: bool | None, options: ReadOptions) -> Ensemble:
    """The trees with their rule for missing values. `sparse` is None where no step tells."""
    ensemble = options.ensemble(trees, sparse)
    if sparse is None and ensemble.missing_is_unrecorded:
        raise MissingUnrecorded(
            f"The {name_of(trees)} has splits that only tell a present value from an absent one, as when XGBoost "
            "is fitted on sparse rows, where zeros are missing. It does not save that. Pass --missing 0 if it was "
            "fitted on sparse rows, --missing with the value of missing= (nan by default) if not, or --data and "
            "--expect with scores from your own code."
        )
    return ensemble


def require_fitted(part: object) -> None:
    try:
        check_is_fitted(part)
    except NotFittedError:
        raise unfitted(part) from None


def require_width(part: object, expected: int, table: SymbolicTable) -> None:
    if expected != table.width:
        raise LayoutMismatch(
            f"The {name_of(part)} was fitted on {expected:,} columns, but the parts before it give {table.width:,}. "
            "Check that all the parts come from one training run."
        )
