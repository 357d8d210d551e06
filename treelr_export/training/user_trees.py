"""Trees of the user's choosing, fitted with their own settings."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.utils import get_tags

from treelr_export.model.arrays import Floats
from treelr_export.model.scorer import Scorer
from treelr_export.readers.ensembles import is_ensemble
from treelr_export.training.encoding import Features, learn_features
from treelr_export.training.fitted import Member
from treelr_export.training.problem import Problem, Target, Task, TrainingError

_CATEGORY_SETTINGS = ("cat_features", "categorical_features", "categorical_feature", "feature_types")


@dataclass(frozen=True)
class UserTrees:
    template: Any

    @property
    def name(self) -> str:
        return type(self.template).__name__

    def check(self, task: Task) -> None:
        if not is_ensemble(self.template) or not hasattr(self.template, "fit"):
            raise TrainingError(
                f"trees={self.name} is not a supported tree estimator. Pass one from scikit-learn, XGBoost, LightGBM "
                "or CatBoost, None for the default, or 'none' for a linear model alone."
            )
        wanted, other = ("regressor", "Classifier") if task == "regression" else ("classifier", "Regressor")
        if self.name.endswith(other):
            raise TrainingError(f"trees={self.name} does not suit this target. Pass the {wanted} of that family.")
        settings = self.template.get_params()
        for name in _CATEGORY_SETTINGS:
            if settings.get(name) is not None and not isinstance(settings[name], str):
                raise TrainingError(f"{self.name} sets {name}, but gets only numbers. Name those columns in ids=.")
        if (missing := settings.get("missing")) is not None and not np.isnan(missing):
            raise TrainingError(f"{self.name} sets missing={missing}. Leave that out, and put NaN in those cells.")

    def features(self, problem: Problem) -> Features:
        from_sklearn = type(self.template).__module__.startswith("sklearn")
        return learn_features(problem, fill=from_sklearn and not get_tags(self.template).input_tags.allow_nan)

    def grow(self, problem: Problem, features: Features) -> Member:
        trees, target = self._seeded(problem.seed), problem.target
        weighted = {} if np.all(target.weights == 1) else {"sample_weight": target.weights}
        try:
            trees.fit(features.values, target.given, **weighted)
        except Exception as error:  # each library has exception types of its own
            raise TrainingError(f"{self.name} could not be fitted: {str(error).strip()[:300]}") from error
        member = Member(trees, features.encodings)
        return replace(member, leaf_weights=_own_weights(member.ensemble.scorer, target))

    def predicts(self, member: Member) -> bool:
        """Whether the trees have scores of their own that export. An embedding has only leaves."""
        return (is_classifier(member.trees) or is_regressor(member.trees)) and member.ensemble.needs_head is None

    def refined(self, problem: Problem, n_shapes: int) -> "UserTrees":
        return self

    def _seeded(self, seed: int) -> Any:
        trees = clone(self.template)
        settings = trees.get_params()
        if all(settings.get(name) is None for name in ("random_state", "random_seed", "seed")):
            trees.set_params(random_state=seed)
        return trees


def _own_weights(scorer: Scorer, target: Target) -> Floats:
    """(n_leaves, n_margins): the trees' raw scores as a start for the head, which finds their scale."""
    forest = scorer.forest
    weights = np.zeros((forest.n_leaves, scorer.n_margins))
    outputs = forest.first_output[forest.tree_of_leaf, None] + np.arange(forest.width)
    np.put_along_axis(weights, outputs, forest.values, axis=1)
    weights[: forest.leaf_start[1]] += scorer.bias
    if target.task == "regression" and not scorer.link:
        weights[: forest.leaf_start[1]] -= target.centre
        weights /= target.spread
    if target.task == "binary" and scorer.n_margins == 2:
        return weights[:, 1:] - weights[:, :1]
    return weights if scorer.n_margins == target.n_margins else np.zeros((forest.n_leaves, target.n_margins))
