"""What reading a model gives: our reading of it, and the user's own objects to judge that reading."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from treelr_export.model.arrays import Array, Bools, Ints
from treelr_export.model.columns import Rows
from treelr_export.model.scorer import Scorer


@dataclass(frozen=True, eq=False)
class ReferenceOutput:
    """What the user's objects, run by their own library, say of some rows. Nothing in it comes from our reading."""

    scores: Array  # (n_rows, n_classes) probabilities or (n_rows, n_targets), in the float type the library returned
    leaves: Ints | None  # (n_rows, n_trees) leaf ids, in the forest's order; None where the library cannot tell
    scored: Bools  # (n_rows,); False where Python would raise, and `scores` holds nothing
    routed: Bools  # (n_rows,); the same for `leaves`


@dataclass(frozen=True, eq=False)
class Source:
    scorer: Scorer  # folded and not yet pruned
    reference: Callable[[Rows], ReferenceOutput]
    description: tuple[str, ...]  # a line for each part, such as "XGBClassifier: 100 trees, depth 6"
    checked_against: str  # what parity is checked against, in words
    libraries: Mapping[str, str] = field(default_factory=dict)  # distribution name to version
    missing: str = "NaN"  # what counts as missing, in words
    named: bool = True  # False where the model recorded no column names, and they are x0, x1, ...
    absent: Literal["zero", "missing", "unclear"] = "zero"  # what it takes a cell for that a sparse matrix leaves out


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Fitted trees of one library. The callables take the library's own input: an array, sparse matrix or frame."""

    scorer: Scorer  # with the ensemble's own leaf values and link
    native: Callable[[Rows], Any]  # rows as the library's input, with the names and categories that it was fitted on
    apply: Callable[[Any], Ints]  # the library's leaf ids, (n_rows, n_trees), in the order of its flattened `apply`
    predict: Callable[[Any], Array]  # the library's own scores, shaped as `ReferenceOutput.scores`
    can_apply: Callable[[Rows], Bools]  # False for rows on which `apply` would raise
    can_predict: Callable[[Rows], Bools]
    description: str
    libraries: Mapping[str, str]
    missing: str = "NaN"
    named: bool = True
    needs_head: str | None = None  # why its own scores cannot be exported, as with linear leaves; its routing can
