"""The models that are compared, as parameters of `TreeLRClassifier` and `TreeLRRegressor`."""

from dataclasses import dataclass
from typing import Any

import xgboost
from sklearn import ensemble
from sklearn.base import BaseEstimator

DEFAULT, TREES_ALONE = "TreeLR (default)", "Trees alone"
SWEEP_DESCRIPTION = "XGBoost trees of depth 4 at learning rate 0.1"

_ROUNDS = 100
_MAX_TREES = 300  # in a textbook model, where each round adds a tree for every class
_SWEEP_ROUNDS = (1, 4, 16, 64, 256)
_MAX_SWEEP_TREES = 1300
_MAX_EXACT_VALUES = 3_000_000  # rows times columns times margins, past which classic gradient boosting takes minutes


@dataclass(frozen=True, eq=False)
class ModelSpec:
    name: str
    description: str
    settings: dict[str, Any]


def model_specs(*, regression: bool, n_margins: int, n_values: int, threads: int | None) -> list[ModelSpec]:
    """The default model comes last. `n_values` is the training rows times the columns."""
    kind = "Regressor" if regression else "Classifier"
    rounds = max(min(_ROUNDS, _MAX_TREES // n_margins), 5)
    forest = getattr(ensemble, f"RandomForest{kind}")(_ROUNDS, max_depth=4, max_features="sqrt", n_jobs=threads or -1)
    if n_values * n_margins <= _MAX_EXACT_VALUES:
        boosted = getattr(ensemble, f"GradientBoosting{kind}")(n_estimators=rounds, max_depth=3)
    else:
        boosted = getattr(ensemble, f"HistGradientBoosting{kind}")(max_iter=rounds, max_depth=3, early_stopping=False)

    def textbook(name: str, trees: BaseEstimator, size: str) -> ModelSpec:
        head = "ridge" if regression else "logistic"
        description = (
            f"The textbook recipe: {type(trees).__name__} ({size}) on half of the rows, then an untuned {head} "
            "regression on the one-hot leaves of the other half."
        )
        return ModelSpec(name, description, {"trees": trees, "head": "textbook", "held_out": 0.5})

    return [
        ModelSpec(
            "LR", "A linear model on the numbers and one-hot categories, with a tuned penalty.", {"trees": "none"}
        ),
        ModelSpec(TREES_ALONE, "The default's early-stopped XGBoost trees, with no linear part.", {"head": "none"}),
        textbook("RF+LR", forest, f"{_ROUNDS} trees of depth 4"),
        textbook("GBDT+LR", boosted, f"{rounds} rounds of depth 3"),
        textbook(
            "XGBoost+LR", _xgboost(regression, threads, n_estimators=rounds, max_depth=3), f"{rounds} rounds of depth 3"
        ),
        ModelSpec(DEFAULT, "What the train command fits: trees and head, both chosen by validation.", {}),
    ]


def sweep_rounds(n_margins: int) -> list[int]:
    return [rounds for rounds in _SWEEP_ROUNDS if rounds <= 4 or rounds * n_margins <= _MAX_SWEEP_TREES]


def sweep_trees(rounds: int, *, regression: bool, threads: int | None) -> xgboost.XGBModel:
    return _xgboost(regression, threads, n_estimators=rounds, max_depth=4, learning_rate=0.1)


def _xgboost(regression: bool, threads: int | None, **settings: float) -> xgboost.XGBModel:
    return (xgboost.XGBRegressor if regression else xgboost.XGBClassifier)(n_jobs=threads, **settings)
