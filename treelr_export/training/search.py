"""Choose a plan by validation: the trees' shapes and sizes, a linear model, their weights, and the head's penalty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, TypeAlias

import numpy as np

from treelr_export.model.arrays import Array, Floats
from treelr_export.training import boosting
from treelr_export.training.blend import Blend, blend
from treelr_export.training.encoding import Features, is_id, learn_features
from treelr_export.training.linear import Design, Solution, solve
from treelr_export.training.metrics import log_loss
from treelr_export.training.plan import Grower, Grown, Head, Plan, Progress, features_of, grow, linear_layout, stages
from treelr_export.training.problem import TINY_ROWS, Problem, Target
from treelr_export.training.user_trees import UserTrees

HeadKind: TypeAlias = Literal["auto", "l2", "l1", "textbook", "none"]
HEADS: tuple[HeadKind, ...] = ("auto", "l2", "l1", "textbook", "none")
MODEL, TREES, LINEAR = "trees + LR", "trees alone", "LR alone"

_WORTHWHILE = 3e-4  # the share of the loss that a part must remove to earn its place in the graph
_ONE_FOLD_CELLS = 1_000_000  # a design's cells times its margins, past which one fold chooses the penalty


@dataclass(frozen=True)
class Recipe:
    trees: UserTrees | Literal["default", "none"]
    head: HeadKind
    penalty: float | None  # None to tune it
    held_out: float | None
    ids: tuple[int, ...]  # the text columns that a textbook head reads
    own_scores: bool  # whether the user's trees may stand as they are, which leaves no intercept to correct


@dataclass(frozen=True, eq=False)
class Choice:
    plan: Plan
    loss: float  # on the validation rows


@dataclass(frozen=True, eq=False)
class _Trial:
    """One set of trees, on every fold."""

    grower: Grower
    folds: list[Grown]
    margins: Floats  # of the validation rows


@dataclass(frozen=True, eq=False)
class _Fit:
    """A linear problem on one fold, and the rows that judge its solutions."""

    design: Design
    target: Target
    offset: Floats
    check: Design
    check_offset: Floats


class Search:
    def __init__(self, problem: Problem, recipe: Recipe, progress: Progress) -> None:
        self.problem, self.recipe, self.progress = problem, recipe, progress
        folds = problem.folds()
        self.train, self.checks = [problem[fold.train] for fold in folds], [problem[fold.valid] for fold in folds]
        self.valid = problem.target[np.concatenate([fold.valid for fold in folds])]
        self.starts = np.cumsum([0, *map(len, self.checks)])

    def run(self, *, compare: bool = False) -> dict[str, Choice]:
        """The model, and beside it its parts alone: always with `compare`, otherwise where the search meets them."""
        recipe = self.recipe
        if recipe.trees == "none":
            return {MODEL: self._linear()[0]}
        if recipe.head == "textbook" and not compare:
            return {MODEL: self._textbook()}
        choices = self._with_trees(self._default_trials() if recipe.trees == "default" else self._user_trials())
        if compare and LINEAR not in choices:
            choices[LINEAR] = self._linear()[0]
        n_members = len(choices[MODEL].plan.growers)
        for name, choice in choices.items():
            growers = tuple(grower.refined(self.problem, n_members) for grower in choice.plan.growers)
            held_out = recipe.held_out if growers else None
            choices[name] = replace(choice, plan=replace(choice.plan, growers=growers, held_out=held_out))
        return choices

    def _textbook(self) -> Choice:
        """`LogisticRegression()` on the one-hot leaves and the named IDs, with nothing tuned or validated."""
        recipe = self.recipe
        assert isinstance(recipe.trees, UserTrees)
        head = Head(recipe.ids, leaves=True, penalty=recipe.penalty or 1.0)
        plan = Plan((recipe.trees,), (0.0,), self.problem.target.prior(), head=head, held_out=recipe.held_out)
        return Choice(plan, math.nan)

    def _with_trees(self, trials: Sequence[_Trial]) -> dict[str, Choice]:
        recipe, parts = self.recipe, [trial.margins for trial in trials]
        mix = blend(parts, len(trials), self.valid)
        trees = Choice(_plan(trials, mix), self.valid.loss(mix.margins(parts)))
        alone = self._own_scores(trials[0]) or trees
        if recipe.head == "none":
            return {MODEL: alone}
        if recipe.head == "textbook":
            return {MODEL: self._textbook(), TREES: alone}
        if recipe.head != "auto":
            return {MODEL: self._with_head(trees, trials, mix, mix.margins(parts), []), TREES: alone}

        linear, linear_margins, linear_offsets = self._linear()
        both = blend([*parts, linear_margins], len(trials), self.valid)
        margins = both.margins([*parts, linear_margins])
        plan = replace(_plan(trials, both), linear_scale=both.weights[-1], linear_penalty=linear.plan.linear_penalty)
        best = _better(trees, Choice(plan, self.valid.loss(margins)))
        if best is trees:
            both, margins, linear_offsets = mix, mix.margins(parts), []
        if len(self.problem) >= TINY_ROWS and (recipe.trees != "default" or self._text()):
            best = _better(best, self._with_head(best, trials, both, margins, linear_offsets))
        return {MODEL: alone if alone.loss < best.loss else best, TREES: alone, LINEAR: linear}

    def _text(self) -> tuple[int, ...]:
        return tuple(column for column in self.problem.features if self.problem.columns[column].is_text)

    def _default_trials(self) -> list[_Trial]:
        firsts, rests = zip(*(stages(train, self.recipe.held_out) for train in self.train), strict=True)
        has_ids = any(is_id(self.problem, column) for column in self.problem.features)

        @cache
        def encoded(ids: bool) -> tuple[list[tuple[Problem, Features, Array]], list[Array]]:
            folds, on_rests = [], []
            for first, rest, check in zip(firsts, rests, self.checks, strict=True):
                features = learn_features(first, ids=ids)
                folds.append((first, features, features_of(features.encodings, check)))
                on_rests.append(features.values if rest is first else features_of(features.encodings, rest))
            return folds, on_rests

        def attempt(shape: boosting.Shape) -> tuple[boosting.Shape, _Trial]:
            self.progress(f"Trying trees ({shape.name})")
            folds, on_rests = encoded(shape.ids and has_ids)
            stopped, members, margins = boosting.stop_early(shape, folds, self.valid)
            grown = [Grown([m], rest, [seen]) for m, rest, seen in zip(members, rests, on_rests, strict=True)]
            return stopped, _Trial(stopped, grown, margins)

        tried = [attempt(shape) for shape in boosting.shapes(self.problem)]
        best, _ = min(tried, key=lambda pair: self.valid.loss(pair[1].margins))
        if another := boosting.bolder(best, self.problem):
            tried.append(attempt(another))
        return [trial for _, trial in tried]

    def _user_trials(self) -> list[_Trial]:
        trees = self.recipe.trees
        assert isinstance(trees, UserTrees)
        folds = [grow([trees], train, self.recipe.held_out, self.progress) for train in self.train]
        members = [fold.members[0] for fold in folds]
        margins = [m.margins(features_of(m.encodings, c)) for m, c in zip(members, self.checks, strict=True)]
        return [_Trial(trees, folds, np.vstack(margins))]

    def _own_scores(self, trial: _Trial) -> Choice | None:
        """The user's trees as their library scores them."""
        members = [fold.members[0] for fold in trial.folds]
        if not (self.recipe.own_scores and isinstance(trial.grower, UserTrees) and trial.grower.predicts(members[0])):
            return None
        scores = np.vstack(
            [m.own_scores(features_of(m.encodings, c)) for m, c in zip(members, self.checks, strict=True)]
        )
        valid = self.valid
        if valid.task == "regression":
            loss = valid.loss((scores - valid.centre) / valid.spread)
        else:
            loss = log_loss(valid.y, scores, valid.weights)
        return Choice(Plan((trial.grower,), (1.0,), np.zeros(valid.n_margins), own_scores=True), loss)

    def _linear(self) -> tuple[Choice, Floats, list[Floats]]:
        """The linear model alone, its validation margins, and its margins on each fold's rows for the head."""
        self.progress("Trying a linear model")
        fits, rests = [], []
        for train, check in zip(self.train, self.checks, strict=True):
            first, rest = stages(train, self.recipe.held_out)
            layout, prior = linear_layout(first), first.target.prior()
            fits.append(_Fit(layout.design(first), first.target, prior, layout.design(check), prior))
            rests.append(fits[-1].design if rest is first else layout.design(rest))
        fixed = self.recipe.penalty if self.recipe.trees == "none" else None
        penalty, solutions, margins = self._tune(fits, strongest=256 * self.valid.curvature(), fixed=fixed)
        plan = Plan((), (), np.zeros(self.valid.n_margins), linear_scale=1.0, linear_penalty=penalty)
        offsets = [fit.offset + found.margins(rest) for fit, found, rest in zip(fits, solutions, rests, strict=True)]
        return Choice(plan, self.valid.loss(margins)), margins, offsets

    def _with_head(
        self, below: Choice, trials: Sequence[_Trial], mix: Blend, margins: Floats, linear: Sequence[Floats]
    ) -> Choice:
        recipe, fits = self.recipe, []
        head = Head(self._text(), leaves=recipe.head != "auto" or recipe.trees != "default", l1=recipe.head == "l1")
        used = [(trial, weight) for trial, weight in zip(trials, mix.weights, strict=False) if weight]
        self.progress("Tuning the head")
        for k, check in enumerate(self.checks):
            members, rest = [trial.folds[k].members[0] for trial, _ in used], used[0][0].folds[k].rest
            rows = head.sample(rest, members)
            features = [trial.folds[k].features[0][rows] for trial, _ in used]
            offset = mix.bias + (mix.weights[-1] * linear[k][rows] if linear else 0.0)
            for member, values, (_, weight) in zip(members, features, used, strict=True):
                offset = offset + weight * member.margins(values)
            on_check = head.design(check, members, [features_of(member.encodings, check) for member in members])
            below_check = margins[self.starts[k] : self.starts[k + 1]]
            fits.append(
                _Fit(head.design(rest[rows], members, features), rest.target[rows], offset, on_check, below_check)
            )
        strongest = 64 * math.sqrt(self.valid.curvature()) if head.l1 else 4096 * self.valid.curvature()
        strongest *= 16 if head.leaves and not head.l1 else 1
        penalty, _, margins = self._tune(fits, strongest=strongest, fixed=recipe.penalty, l1=head.l1)
        plan = replace(below.plan, head=replace(head, penalty=penalty))
        return Choice(plan, self.valid.loss(margins))

    def _tune(
        self, fits: Sequence[_Fit], *, strongest: float, fixed: float | None, l1: bool = False
    ) -> tuple[float, list[Solution], Floats]:
        """Weaken the penalty while validation improves. Returns it, each fold's solution, and their margins."""

        def attempt(penalty: float, starts: Sequence[Solution | None]) -> tuple[list[Solution], Floats]:
            pairs = list(zip(fits, starts, strict=False))
            found = [solve(fit.design, fit.target, fit.offset, penalty, l1=l1, start=start) for fit, start in pairs]
            return found, np.vstack([f.check_offset + s.margins(f.check) for f, s in zip(fits, found, strict=False)])

        if fixed is not None or len(self.problem) < TINY_ROWS:
            return fixed or 1.0, *attempt(fixed or 1.0, [None] * len(fits))
        n_cells = (fits[0].design.dense.size + fits[0].design.ones.nnz) * self.valid.n_margins
        n_folds = 1 if n_cells > _ONE_FOLD_CELLS else len(fits)
        reference = self.valid[np.arange(self.starts[n_folds])]
        best_loss, best_penalty, solutions = math.inf, strongest, list[Solution]()
        for penalty in strongest / 3.0 ** np.arange(11):
            found, margins = attempt(penalty, solutions or [None] * n_folds)
            if (loss := reference.loss(margins)) > best_loss * (1 - 2e-5):
                break
            best_loss, best_penalty, solutions, best_margins = loss, float(penalty), found, margins
        if n_folds == len(fits):
            return best_penalty, solutions, best_margins
        return best_penalty, *attempt(best_penalty, [*solutions, *[None] * (len(fits) - 1)])


def _plan(trials: Sequence[_Trial], mix: Blend) -> Plan:
    used = [index for index in range(len(trials)) if mix.weights[index]]
    return Plan(tuple(trials[index].grower for index in used), tuple(mix.weights[used].tolist()), mix.bias)


def _better(simple: Choice, richer: Choice) -> Choice:
    return richer if richer.loss < simple.loss * (1 - _WORTHWHILE) else simple
