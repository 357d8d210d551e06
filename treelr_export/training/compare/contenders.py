"""The models that are compared, as settings of our own estimators."""

from dataclasses import dataclass
from typing import Any

import xgboost
from sklearn import ensemble

DEFAULT, TREES_ALONE = "TreeLR (default)", "Trees alone"
SWEEP_SHAPE = "XGBoost trees of depth 4 at learning rate 0.1"

_ROUNDS = 100
_MOST_TREES = 300  # in a textbook model, where each round adds a tree for every class
_SWEEP_ROUNDS = (1, 4, 16, 64, 256)
_MOST_SWEEP_TREES = 1300
_MOST_EXACT_CELLS = 3_000_000  # rows times columns times margins, past which classic gradient boosting takes minutes


@dataclass(frozen=True, eq=False)
class Contender:
    name: str
    description: str
    settings: dict[str, Any]


def contenders(*, regression: bool, n_margins: int, n_cells: int, threads: int | None) -> list[Contender]:
    """Our default comes last. `n_cells` is the training rows times the columns."""
    kind = "Regressor" if regression else "Classifier"
    rounds = max(min(_ROUNDS, _MOST_TREES // n_margins), 5)
    forest = getattr(ensemble, f"RandomForest{kind}")(_ROUNDS, max_depth=4, max_features="sqrt", n_jobs=threads or -1)
    if n_cells * n_margins <= _MOST_EXACT_CELLS:
        boosted = getattr(ensemble, f"GradientBoosting{kind}")(n_estimators=rounds, max_depth=3)
    else:
        boosted = getattr(ensemble, f"HistGradientBoosting{kind}")(max_iter=rounds, max_depth=3, early_stopping=False)

    def textbook(name: str, trees: Any, size: str) -> Contender:
        head = "ridge" if regression else "logistic"
        description = (
            f"The textbook recipe: {type(trees).__name__} ({size}) on half of the rows, then an untuned {head} "
            "regression on the one-hot leaves of the other half."
        )
        return Contender(name, description, {"trees": trees, "head": "textbook", "held_out": 0.5})

    return [
        Contender("LR", "A linear model on the numbers and one-hot labels, with a tuned penalty.", {"trees": "none"}),
        Contender(TREES_ALONE, "The default's early-stopped XGBoost trees, with no linear part.", {"head": "none"}),
        textbook("RF+LR", forest, f"{_ROUNDS} trees of depth 4"),
        textbook("GBDT+LR", boosted, f"{rounds} rounds of depth 3"),
        textbook(
            "XGBoost+LR", _xgboost(regression, threads, n_estimators=rounds, max_depth=3), f"{rounds} rounds of depth 3"
        ),
        Contender(DEFAULT, "What the train command fits: trees and head, both chosen by validation.", {}),
    ]


def sweep_rounds(n_margins: int) -> list[int]:
    return [rounds for rounds in _SWEEP_ROUNDS if rounds <= 4 or rounds * n_margins <= _MOST_SWEEP_TREES]


def sweep_trees(rounds: int, *, regression: bool, threads: int | None) -> Any:
    return _xgboost(regression, threads, n_estimators=rounds, max_depth=4, learning_rate=0.1)


def _xgboost(regression: bool, threads: int | None, **settings: Any) -> Any:
    return (xgboost.XGBRegressor if regression else xgboost.XGBClassifier)(n_jobs=threads, **settings)
