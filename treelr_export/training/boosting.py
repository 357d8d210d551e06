"""The default trees: XGBoost in several shapes, each stopped early on the folds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xgboost
from scipy.special import expit

from treelr_export.model.arrays import Array, Floats
from treelr_export.training.encoding import Features, is_id, learn_features
from treelr_export.training.fitted import Member
from treelr_export.training.problem import TINY_ROWS, Problem, Target

STEP = 5  # rounds between looks at the validation loss
PATIENCE = 4  # looks without a gain before stopping
SEARCH_ROUNDS = 400
MAX_TREES = 1000  # for one margin, shared between the shapes that are kept
SEARCH_TREES = 3000  # for one shape and all the classes together
SEARCH_VISITS = 800_000_000  # rows times those trees
MIN_RATE = 0.025  # lower rates add trees and gain nothing
LARGE_ROWS = 60_000  # past this, longer steps save time and cost little
N_BINS = 512
_OBJECTIVES = {"binary": "binary:logistic", "multiclass": "multi:softprob", "regression": "reg:squarederror"}


@dataclass(frozen=True)
class Shape:
    """One way to grow trees. Shapes that differ make different errors, which a blend then cancels."""

    name: str
    rate: float
    settings: dict[str, Any] = field(default_factory=dict)
    ids: bool = True  # whether the trees see ID columns, which helps if they matter and adds noise if not
    rounds: int = SEARCH_ROUNDS

    def features(self, problem: Problem) -> Features:
        return learn_features(problem, ids=self.ids)

    def grow(self, problem: Problem, features: Features) -> Member:
        data = _data(features.values, problem)
        return Member(xgboost.train(self.parameters(problem), data, self.rounds), features.encodings, scale=1.0)

    def parameters(self, problem: Problem) -> dict[str, Any]:
        target = problem.target
        fixed = {"objective": _OBJECTIVES[target.task], "eta": self.rate, "max_bin": N_BINS}
        fixed |= {"seed": problem.seed, "nthread": problem.n_threads, "verbosity": 0, "seed_per_iteration": True}
        if target.task == "multiclass":
            return self.settings | fixed | {"num_class": target.n_margins, "base_score": 0.5} | _for_classes(self)
        if target.task == "binary":
            return self.settings | fixed | {"base_score": float(expit(target.prior()[0])), "max_delta_step": 3}
        return self.settings | fixed | {"base_score": 0.0, "min_child_weight": 3}

    def refined(self, problem: Problem, n_shapes: int) -> "Shape":
        """The same distance in smaller steps, as far as the limit on trees allows, and a little on for more rows."""
        if len(problem) < TINY_ROWS:
            return self
        distance = self.rate * self.rounds * 1.15
        most = min(MAX_TREES, _search_rounds(problem) * 5 // 2) // n_shapes
        lowest_rate = MIN_RATE if len(problem) <= LARGE_ROWS else self.rate * 0.6
        rounds = max(min(math.ceil(distance / lowest_rate), most), self.rounds)
        return replace(self, rate=distance / rounds, rounds=rounds)


def _leafwise(n_leaves: int) -> dict[str, Any]:
    return {"grow_policy": "lossguide", "max_leaves": n_leaves, "max_depth": 12}


def shapes(problem: Problem) -> list[Shape]:
    if len(problem) < TINY_ROWS:
        return [Shape("depth 3", 0.3, {"max_depth": 3, "min_child_weight": 0.5}, rounds=30)]
    small = {"max_depth": 2, "subsample": 0.7, "colsample_bynode": 0.4, "lambda": 5}
    exact = {"max_depth": 4, "colsample_bytree": 0.7, "lambda": 2, "min_child_weight": 0.1}
    random = {"max_depth": 6, "subsample": 0.8, "colsample_bynode": 0.3, "lambda": 10}
    deep = _leafwise(64) | {"subsample": 0.9, "colsample_bytree": 0.8, "lambda": 10}
    has_ids = any(is_id(problem, column) for column in problem.features)
    found = [
        Shape("depth 2", 0.15, small),
        Shape("depth 4", 0.12, exact, ids=False),
        Shape("depth 6", 0.08, random),
        Shape("64 leaves", 0.08, deep, ids=False),
    ]
    if has_ids:
        found.append(Shape("64 leaves with IDs", 0.08, deep))
    haste = (2 if len(problem) > LARGE_ROWS else 1) * (2 if problem.target.n_margins > 5 else 1)
    return [replace(shape, rate=min(shape.rate * haste, 0.5), rounds=_search_rounds(problem)) for shape in found]


def bolder(best: Shape, problem: Problem) -> Shape | None:
    """One more shape to try if the best was still improving when its rounds ran out, as happens with little noise."""
    if len(problem) < TINY_ROWS or best.rounds < 0.9 * _search_rounds(problem):
        return None
    if "max_leaves" in best.settings and problem.target.n_margins == 1:
        return replace(best, name="192 leaves", settings=best.settings | _leafwise(192), rate=best.rate * 1.25)
    return replace(best, name=f"{best.name}, longer steps", rate=min(best.rate * 2.5, 0.5))


def _search_rounds(problem: Problem) -> int:
    """Each round is a tree for every class, so many classes get fewer; and fewer still on many rows."""
    most = min(SEARCH_TREES, max(SEARCH_VISITS // len(problem), 2 * SEARCH_ROUNDS))
    return max(min(SEARCH_ROUNDS, most // problem.target.n_margins), 4 * STEP)


def _for_classes(shape: Shape) -> dict[str, Any]:
    return {"min_child_weight": 0.1, "lambda": shape.settings.get("lambda", 1) / 5}


def stop_early(
    shape: Shape, folds: Sequence[tuple[Problem, Features, Array]], valid: Target
) -> tuple[Shape, list[Member], Floats]:
    """Boost all folds in step until their joint loss stops falling.

    Each fold is its training rows, their features and the features of its validation rows. Returns the shape with
    its best number of rounds, each fold's trees, and the margins of the validation rows.
    """
    runs = []
    for problem, features, held_out in folds:
        data = _data(features.values, problem)
        check = xgboost.DMatrix(held_out, nthread=problem.n_threads)
        runs.append((xgboost.Booster(shape.parameters(problem), [data, check]), data, check))
    best_loss, best_rounds, best_margins = math.inf, 0, np.empty(0)
    for done in range(STEP, shape.rounds + 1, STEP):
        for booster, data, _ in runs:
            for index in range(done - STEP, done):
                booster.update(data, index)
        parts = [booster.predict(check, output_margin=True, strict_shape=True) for booster, _, check in runs]
        margins = np.vstack(parts).astype(np.float64)
        if (loss := valid.loss(margins)) < best_loss * (1 - 1e-4):
            best_loss, best_rounds, best_margins = loss, done, margins
        elif done - best_rounds >= PATIENCE * STEP:
            break
    members = [Member(run[0][:best_rounds], fold[1].encodings, 1.0) for run, fold in zip(runs, folds, strict=True)]
    return replace(shape, rounds=best_rounds), members, best_margins


def _data(values: Array, problem: Problem) -> Any:
    target = problem.target
    weights = None if np.all(target.weights == 1) else target.weights
    return xgboost.QuantileDMatrix(values, target.y, weight=weights, max_bin=N_BINS, nthread=problem.n_threads)
