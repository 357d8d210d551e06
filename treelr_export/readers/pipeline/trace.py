"""What is gathered while following one reading of a model from its inputs to its scores."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import sklearn
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from treelr_export.errors import TreeLRError
from treelr_export.model.forest import Feature, Forest
from treelr_export.readers.ensembles import missing_is_unrecorded, read_ensemble
from treelr_export.readers.ensembles.checks import unfitted
from treelr_export.readers.evidence import Sample
from treelr_export.readers.ours import as_ensemble
from treelr_export.readers.pipeline.derived import Number
from treelr_export.readers.pipeline.input_columns import InputColumns
from treelr_export.readers.pipeline.introspect import is_ours, library_of, name_of
from treelr_export.readers.pipeline.symbolic import BoundEnsemble, LeafStates, Lookup, SymbolicTable
from treelr_export.readers.source import Ensemble

_LIGHTGBM_ZERO = float(np.float32(1e-35))


class Misfit(TreeLRError):
    """The parts do not go together in the way that was tried."""


class MissingUnrecorded(TreeLRError):
    """XGBoost's trees show that something other than NaN was missing in training, and nothing says what."""


class Doubt(NamedTuple):
    """Something that a reading assumes, which only scores can prove."""

    text: str
    code: Any = None  # the user's own object or function, if that is what is in doubt


@dataclass(eq=False)
class Stated:
    """What the user stated. It also keeps each ensemble, so that trying several layouts reads the trees once."""

    sample: Sample | None = None
    missing: float | None = None
    _read: dict[tuple[int, bool], tuple[Any, Ensemble]] = field(default_factory=dict)
    _shows_signs: dict[int, bool] = field(default_factory=dict)

    @property
    def sparse(self) -> bool:
        """Whether the model's input is a sparse matrix."""
        return self.missing == 0 or (self.missing is None and self.sample is not None and self.sample.sparse)

    def ensemble(self, trees: Any, sparse: bool | None = None) -> Ensemble:
        """`sparse` says whether the trees' own input is sparse. Leave it out to read only their columns and shape."""
        key = id(trees), self.sparse if sparse is None else sparse
        if key not in self._read:
            missing = None if self.reads_absent(trees, key[1]) else self.missing
            if is_ours(trees):
                self._read[key] = trees, as_ensemble(trees.to_source())
            else:
                self._read[key] = trees, read_ensemble(trees, missing=missing, sparse=key[1])
        return self._read[key][1]

    def reads_absent(self, trees: Any, sparse: bool | None) -> bool:
        """Whether what is missing for these trees is just the cells that sparse rows leave out."""
        markers = getattr(trees, "missing", None), self.missing or None
        has_marker = any(marker is not None and not np.isnan(marker) for marker in markers)
        return bool(sparse) and library_of(trees) == "xgboost" and not has_marker

    def fitted_on(self, trees: Any, sparse: bool | None) -> Ensemble:
        """The trees with their rule for missing values. `sparse` is None where no step or sample tells."""
        if sparse is None and self.missing is None and not self.sparse and self._is_unrecorded(trees):
            raise MissingUnrecorded(
                f"The {name_of(trees)} has splits that only tell a present value from an absent one, as when XGBoost "
                "is fitted on sparse rows, where zeros are missing. It does not save that. Pass --missing 0 if it was "
                "fitted on sparse rows, --missing with the value of missing= (nan by default) if not, or --data and "
                "--expect with scores from your own code."
            )
        return self.ensemble(trees, sparse)

    def _is_unrecorded(self, trees: Any) -> bool:
        if id(trees) not in self._shows_signs:
            self._shows_signs[id(trees)] = missing_is_unrecorded(trees)
        return self._shows_signs[id(trees)]


@dataclass(eq=False)
class Trace:
    given: Stated
    inputs: InputColumns
    description: dict[str, None] = field(default_factory=dict)  # a line for each part, in order
    doubts: list[Doubt] = field(default_factory=list)
    libraries: dict[str, str] = field(default_factory=dict)
    arithmetic: bool = False  # a step computes on the inputs, so the trees' own input type no longer suffices
    widest_dense: int = 0  # the most columns that a step is given other than as a sparse matrix
    _kept: dict[int, Any] = field(default_factory=dict)
    _stand_ins: dict[int, Any] = field(default_factory=dict)

    def visit(self, part: Any, table: SymbolicTable) -> None:
        """Check that one of scikit-learn's steps or heads is fitted, and on as many columns as it is given."""
        require_fitted(part)
        require_width(part, getattr(part, "n_features_in_", table.width), table)
        self.libraries["scikit-learn"] = sklearn.__version__
        self._kept[id(part)] = part
        self.widest_dense = max(self.widest_dense, 0 if table.sparse else table.width)

    def note(self, part: Any, detail: str) -> None:
        self.description[f"{name_of(part)}: {detail}"] = None

    def place(self, trees: Any, table: SymbolicTable) -> BoundEnsemble:
        """Add trees that read `table` to the model."""
        if table.has_leaves:
            raise TreeLRError(
                f"The {name_of(trees)} reads the leaves of other trees, but only a linear head can be folded into "
                "leaves. Use a head such as LogisticRegression."
            )
        ensemble = self.given.fitted_on(trees, table.sparse)
        require_width(trees, len(ensemble.scorer.columns), table)
        for place, block in table.blocks_with_offsets():
            if isinstance(block, Number):
                if (labels := ensemble.scorer.columns[place].categories) is None:
                    self.inputs.read_as_number(block.column)
                else:
                    self.inputs.read_as_text(block.column, labels)
        self.inputs.bound.append(BoundEnsemble(ensemble, table, self._routing(trees, ensemble.scorer.forest, table)))
        self.description |= dict.fromkeys(ensemble.description.splitlines())
        self.libraries |= ensemble.libraries
        self._kept[id(trees)] = trees
        return self.inputs.bound[-1]

    def leaves(self, trees: Any, table: SymbolicTable) -> list[Lookup]:
        """A column of leaf ids for each tree. Calibrated folds that share their trees share these too."""
        ensemble = self.given.fitted_on(trees, table.sparse)
        known = (bound for bound in self.inputs.bound if bound.ensemble is ensemble and bound.table is table)
        bound = next(known, None) or self.place(trees, table)
        forest = ensemble.scorer.forest
        ids = np.split(forest.leaf_id, forest.leaf_start[1:-1])
        return [Lookup.of(LeafStates(bound, tree), column[:, None]) for tree, column in enumerate(ids)]

    def _routing(self, trees: Any, forest: Forest, table: SymbolicTable) -> Forest:
        """Two libraries route a tiny value differently when it is stored in a sparse matrix."""
        if (
            table.sparse and not table.is_input and library_of(trees) == "lightgbm"
        ):  # which takes it for zero only in dense rows
            dense_cut = np.nextafter(-_LIGHTGBM_ZERO, -np.inf)
            return replace(
                forest, thresholds=np.where(forest.thresholds == dense_cut, -_LIGHTGBM_ZERO, forest.thresholds)
            )
        if not table.is_input and self.given.reads_absent(trees, table.sparse):  # present, though float32 makes it 0
            return replace(forest, features=tuple(Feature(feature.column, (0.0, 0.0)) for feature in forest.features))
        return forest

    def stand_in(self, part: Any, other: Any) -> None:
        """Have the judge run `other` in place of a part."""
        self._stand_ins[id(part)] = other

    def runnable(self, model: Any) -> Any:
        """The model itself, or a copy of its containers around the stand-ins. The user's objects never change."""
        try:
            return copy.deepcopy(model, self._kept | self._stand_ins) if self._stand_ins else model
        except TypeError:  # it holds a lock or an open file; the judge then leaves out the rows on which it raises
            return model


def require_fitted(part: Any) -> None:
    try:
        check_is_fitted(part)
    except NotFittedError:
        raise unfitted(part) from None


def require_width(part: Any, expected: int, table: SymbolicTable) -> None:
    if expected != table.width:
        raise Misfit(
            f"The {name_of(part)} was fitted on {expected:,} columns, but the parts before it give {table.width:,}. "
            "Check that all the parts come from one training run."
        )
