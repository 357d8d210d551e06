"""A plan is everything that the search decides. Carrying it out on any rows gives a fitted model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from treelr_export.model.arrays import Array, Floats, Ints, offsets
from treelr_export.model.scorer import CategoryTerm, NumberTerm, Term
from treelr_export.training.boosting import Shape
from treelr_export.training.fitted import BLOCK_ROWS, Encoding, Fitted, Member
from treelr_export.training.linear import Design, Layout, Solution, learn_layout, solve
from treelr_export.training.problem import Problem
from treelr_export.training.user_trees import UserTrees

Grower: TypeAlias = Shape | UserTrees
Progress: TypeAlias = Callable[[str], None]  # called with the step that is starting

MAX_LEAF_CELLS = 100_000_000  # rows times trees in a head's design, at 12 bytes each; past it the rows are sampled


@dataclass(frozen=True)
class Head:
    """A linear model on top of the blended margins, which are its fixed offset."""

    text: tuple[int, ...]  # the columns whose labels it reads
    leaves: bool
    penalty: float = 1.0
    l1: bool = False

    def layout(self, problem: Problem) -> Layout:
        return learn_layout(problem, numbers=False, text=self.text)

    def design(self, problem: Problem, members: Sequence[Member], features: Sequence[Array]) -> Design:
        if not self.leaves:
            return self.layout(problem).design(problem)
        forests = [member.ensemble.scorer.forest for member in members]
        first_leaf = offsets(np.array([forest.n_leaves for forest in forests]))
        leaves = np.empty((len(problem), sum(forest.n_trees for forest in forests)), np.int32)
        for start in range(0, len(problem), BLOCK_ROWS):
            block = slice(start, start + BLOCK_ROWS)
            parts = zip(members, features, first_leaf, strict=False)
            leaves[block] = np.hstack([first + member.leaf_places(values[block]) for member, values, first in parts])
        return self.layout(problem).design(problem, leaves, int(first_leaf[-1]))

    def sample(self, problem: Problem, members: Sequence[Member]) -> Ints:
        """The rows whose design fits in memory."""
        n_trees = sum(member.ensemble.scorer.forest.n_trees for member in members) if self.leaves else 0
        if len(problem) * n_trees <= MAX_LEAF_CELLS:
            return np.arange(len(problem))
        return problem.divide(MAX_LEAF_CELLS / n_trees / len(problem))[1]


@dataclass(frozen=True, eq=False)
class Grown:
    """Fitted trees, and the rows left for the head as each member sees them."""

    members: list[Member]
    rest: Problem
    features: list[Array]


@dataclass(frozen=True, eq=False)
class Plan:
    """`head(sum of scale * trees + linear_scale * linear model + bias)`."""

    growers: tuple[Grower, ...]
    scales: tuple[float, ...]
    bias: Floats
    linear_scale: float = 0.0
    linear_penalty: float = 1.0
    head: Head | None = None
    held_out: float | None = None  # the share of rows that the head gets and the trees do not
    own_scores: bool = False


def linear_layout(problem: Problem) -> Layout:
    return learn_layout(problem, numbers=True, text=[c for c in problem.features if problem.columns[c].is_text])


def stages(problem: Problem, held_out: float | None) -> tuple[Problem, Problem]:
    """The rows for the trees, and those for the head."""
    if held_out is None:
        return problem, problem
    first, second = problem.divide(held_out)
    return problem[first], problem[second]


def features_of(encodings: Sequence[Encoding], problem: Problem) -> Array:
    columns = [encoding.apply(problem.cells(encoding.column)) for encoding in encodings]
    return np.ascontiguousarray(np.array(columns, np.float32).T)


def grow(growers: Sequence[Grower], problem: Problem, held_out: float | None, progress: Progress) -> Grown:
    first, rest = stages(problem, held_out)
    members, seen = [], []
    for grower in growers:
        progress(f"Fitting trees ({grower.name}) on {len(first):,} rows")
        features = grower.features(first)
        members.append(grower.grow(first, features))
        seen.append(features.values if rest is first else features_of(features.encodings, rest))
    return Grown(members, rest, seen)


def scaled(member: Member, scale: float) -> Member:
    weights = None if member.leaf_weights is None else member.leaf_weights * scale
    return replace(member, scale=member.scale * scale, leaf_weights=weights)


def carry_out(plans: Sequence[Plan], problem: Problem, progress: Progress) -> list[Fitted]:
    """Trees that several of the plans share are fitted once."""
    growers = {grower.name: grower for plan in plans for grower in plan.growers}
    every, models = grow(list(growers.values()), problem, plans[0].held_out, progress), []
    for plan in plans:
        places = [list(growers).index(grower.name) for grower in plan.growers]
        members, features = [every.members[k] for k in places], [every.features[k] for k in places]
        models.append(_finish(plan, Grown(members, every.rest if places else problem, features), problem, progress))
    return models


def _finish(plan: Plan, grown: Grown, problem: Problem, progress: Progress) -> Fitted:
    members = [scaled(member, scale) for member, scale in zip(grown.members, plan.scales, strict=True)]
    target, rest, bias, terms = problem.target, grown.rest, plan.bias.copy(), list[Term]()
    if not plan.own_scores:
        offset = np.tile(bias, (len(rest), 1))
        if plan.linear_scale:
            progress("Fitting the linear model")
            terms, moved, margins = _linear_part(plan, stages(problem, plan.held_out)[0], rest)
            bias, offset = bias + moved, offset + margins
        # Validation on the latest rows put their drift in the bias. The trees have now seen them, so it is refitted.
        if head := plan.head or (Head((), leaves=False) if problem.timed else None):
            progress("Fitting the head")
            rows = head.sample(rest, grown.members)
            rest, features = rest[rows], [values[rows] for values in grown.features]
            offset = sum((member.margins(f) for member, f in zip(members, features, strict=True)), offset[rows])
            design = head.design(rest, grown.members, features)
            solution = solve(design, rest.target, offset, head.penalty, l1=head.l1, n_steps=200)
            on_labels, _, on_leaves = head.layout(rest).terms(solution.weights)
            terms, bias = _merged([*terms, *on_labels]), bias + solution.bias
            members = _with_leaves(members, on_leaves) if head.leaves else members
        members, terms = [scaled(m, target.spread) for m in members], [_scaled_term(t, target.spread) for t in terms]
        bias = bias * target.spread + target.centre
    return Fitted(target.task, problem.columns, tuple(members), tuple(terms), bias, plan.own_scores)


def _scaled_term(term: Term, scale: float) -> Term:
    term = replace(term, weights=term.weights * scale, if_missing=term.if_missing * scale)
    return term if isinstance(term, NumberTerm) else replace(term, if_unseen=term.if_unseen * scale)


def _linear_part(plan: Plan, problem: Problem, rest: Problem) -> tuple[list[Term], Floats, Floats]:
    """Its terms, its bias, and its margins on the head's rows, all scaled."""
    layout = linear_layout(problem)
    design = layout.design(problem)
    found = solve(design, problem.target, problem.target.prior(), plan.linear_penalty, n_steps=100)
    solution = Solution(found.weights * plan.linear_scale, (found.bias + problem.target.prior()) * plan.linear_scale)
    terms, moved, _ = layout.terms(solution.weights)
    return terms, moved + solution.bias, solution.margins(design if rest is problem else layout.design(rest))


def _with_leaves(members: Sequence[Member], weights: Floats) -> list[Member]:
    ends = np.cumsum([member.ensemble.scorer.forest.n_leaves for member in members])
    return [
        replace(member, leaf_weights=added if member.leaf_weights is None else member.leaf_weights + added)
        for member, added in zip(members, np.split(weights, ends[:-1]), strict=True)
    ]


def _merged(terms: Sequence[Term]) -> list[Term]:
    """One look-up for each text column."""
    labels: dict[int, CategoryTerm] = {}
    for term in terms:
        if isinstance(term, CategoryTerm):
            if other := labels.get(term.column):
                unseen, missing = term.if_unseen + other.if_unseen, term.if_missing + other.if_missing
                term = CategoryTerm(term.column, term.categories, term.weights + other.weights, unseen, missing)
            labels[term.column] = term
    return [*(term for term in terms if not isinstance(term, CategoryTerm)), *labels.values()]
