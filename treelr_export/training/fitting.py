"""From an estimator's settings and rows to a fitted model: sample, search, and carry out the plan."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xgboost

from treelr_export.data.frames import to_rows
from treelr_export.model.arrays import Array, Floats, Ints
from treelr_export.training.encoding import with_sorted_labels
from treelr_export.training.features import learn_columns
from treelr_export.training.fitted import Fitted
from treelr_export.training.metrics import entropy
from treelr_export.training.plan import Progress, carry_out, stages
from treelr_export.training.problem import Problem, Target, Task, TrainingError
from treelr_export.training.search import HEADS, MODEL, HeadKind, Recipe, Search
from treelr_export.training.user_trees import UserTrees

MAX_CLASSES = 300


@dataclass(frozen=True)
class Settings:
    """The estimators' parameters, with columns as positions."""

    trees: Any
    head: HeadKind
    held_out: float | None
    C: float | None
    ids: tuple[int, ...]
    subsample: float
    negative_rate: float
    n_threads: int
    seed: int

    def __post_init__(self) -> None:
        if not isinstance(self.head, str) or self.head not in HEADS:
            raise TrainingError(f"head is {self.head!r}, but must be one of {', '.join(map(repr, HEADS))}.")
        _check_number("subsample", self.subsample, "above 0 and at most 1", 1)
        _check_number("negative_rate", self.negative_rate, "above 0 and at most 1", 1)
        if self.held_out is not None:
            _check_number("held_out", self.held_out, "between 0 and 1", math.nextafter(1, 0))
        if self.C is not None:
            _check_number("C", self.C, "above 0", 1e300)
        if self.has_no_trees and self.head not in ("auto", "l2"):
            raise TrainingError(f"trees='none' fits a linear model with an L2 penalty. Leave out head={self.head!r}.")

    @property
    def has_no_trees(self) -> bool:
        return isinstance(self.trees, str) and self.trees == "none"


def _check_number(name: str, value: Any, expected: str, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float | np.number) or not 0 < value <= most:
        raise TrainingError(f"{name} is {value!r}, but must be a number {expected}.")


@dataclass(frozen=True, eq=False)
class Examples:
    frame: Any  # pandas
    names: tuple[str, ...]
    unused: int | None  # a column that is only there to keep the others' positions
    task: Task
    y: Array  # class indices or values
    weights: Floats
    order: Ints | None  # the rows from earliest to latest


@dataclass(frozen=True, eq=False)
class Trained:
    model: Fitted
    validation: dict[str, float]  # of the model and of its parts alone: NE, or RMSE for regression
    tested: dict[str, Floats]  # their scores for the test rows


def fit(examples: Examples, settings: Settings, progress: Progress, test: Ints | None, refit: bool) -> Trained:
    """The `test` rows take no part in the search, nor in the models that score them. A `refit` has every row."""
    recipe = _recipe(settings, examples.task)
    weights = examples.weights.copy()
    weights[[] if test is None else test] = 0
    progress("Reading the columns")
    problem = _problem(replace(examples, weights=weights), settings)
    search = Search(problem, recipe, progress)
    choices = search.run(compare=test is not None)
    validation = {name: _score(choice.loss, search.valid) for name, choice in choices.items()}
    del search

    def carry(names: list[str], problem: Problem) -> list[Fitted]:
        models = carry_out([choices[name].plan for name in names], problem, progress)
        # He et al. 2014: keeping negatives at rate w multiplies the odds by 1 / w.
        return [replace(model, bias=model.bias + math.log(settings.negative_rate)) for model in models]

    if test is None:
        return Trained(carry([MODEL], problem)[0], validation, {})
    models = dict(zip(choices, carry(list(choices), problem), strict=True))
    text = [column.name for column in problem.columns if column.is_text]
    rows = to_rows(examples.frame.iloc[test].set_axis(examples.names, axis=1), names=examples.names, text=text)
    tested = {name: model.scores(rows) for name, model in models.items()}
    del problem
    return Trained(carry([MODEL], _problem(examples, settings))[0] if refit else models[MODEL], validation, tested)


def _recipe(settings: Settings, task: Task) -> Recipe:
    if settings.negative_rate < 1 and task != "binary":
        raise TrainingError("negative_rate needs a target of two classes. Use subsample instead.")
    penalty = None if settings.C is None else 1 / settings.C
    recipe = Recipe("default", settings.head, penalty, settings.held_out, settings.ids, settings.negative_rate == 1)
    if settings.has_no_trees:
        return replace(recipe, trees="none", held_out=None)
    if settings.trees is None and settings.head != "textbook":
        return recipe
    family = xgboost.XGBRegressor if task == "regression" else xgboost.XGBClassifier
    trees = UserTrees(family(n_jobs=settings.n_threads) if settings.trees is None else settings.trees)
    trees.check(task)
    return replace(recipe, trees=trees)


def _problem(examples: Examples, settings: Settings) -> Problem:
    rows = _sample(examples, settings)
    y, weights = examples.y[rows], examples.weights[rows] / examples.weights[rows].mean()
    if examples.task == "regression":
        centre = float(np.average(y, weights=weights))
        spread = math.sqrt(np.average((y - centre) ** 2, weights=weights)) or 1.0
        target = Target("regression", (y - centre) / spread, weights, 1, y, centre, spread)
    else:
        target = Target(examples.task, y, weights, 1 if examples.task == "binary" else int(y.max()) + 1, y)
    columns, matrix = learn_columns(examples.frame, examples.names, settings.ids, rows)
    features = tuple(place for place in range(len(columns)) if place != examples.unused)
    if not features:
        raise TrainingError("There is no column to learn from besides the time. Add at least one feature.")
    timed = examples.order is not None
    problem = Problem(columns, matrix, np.arange(len(rows)), target, features, timed, settings.seed, settings.n_threads)
    return with_sorted_labels(problem, stages(problem, settings.held_out)[0])


def _sample(examples: Examples, settings: Settings) -> Ints:
    """The rows to learn from, in time order if there is one."""
    rows = np.arange(len(examples.y)) if examples.order is None else examples.order
    rows = rows[examples.weights[rows] > 0]
    y = examples.y[rows]
    rate = settings.subsample * np.where(y == 0, settings.negative_rate, 1.0)
    kept = np.random.default_rng([settings.seed, 1]).random(len(rows)) < rate
    if kept.sum() < 2 or (examples.task != "regression" and len(np.unique(y[kept])) < len(np.unique(y))):
        raise TrainingError(
            f"Sampling leaves {kept.sum():,} of {len(rows):,} rows, too few to learn every class or value from. "
            "Raise subsample or negative_rate, or give more rows."
        )
    return rows[kept]


def _score(loss: float, valid: Target) -> float:
    if valid.task == "regression":
        return math.sqrt(2 * loss) * valid.spread
    baseline = entropy(np.bincount(valid.y, valid.weights))
    return loss / baseline if baseline else math.nan
