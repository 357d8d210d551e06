"""The few values of each column that are worth trying: on and beside each cut, its labels, NaN and the infinities.

Any other value routes like one of them, so a question about all rows becomes one about positions in this grid.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from treelr_export.model.arrays import Array, Dtype, Floats, Ints, offsets, round_down
from treelr_export.model.columns import UNSEEN, Column
from treelr_export.model.scorer import CategoryTerm, NumberTerm, Scorer, Term

# Grades of values. Rows keep to the lowest grade they can, because Python may raise on a row with a higher one.
PLAIN, ODD, EXTREME = GRADES = range(3)  # ODD: NaN and unseen labels. EXTREME: infinities, and what makes a score NaN
TINY, HUGE = 1e-30, 1e37  # libraries cut at such values to set zero or NaN apart
SATURATED_MARGIN = 15


@dataclass(frozen=True, eq=False)
class Grid:
    values: Floats  # (n_positions,); column after column: NaN, then increasing numbers that the input type holds
    grade: Array  # int8, (n_positions,); every column has a PLAIN value
    start: Ints  # (n_columns + 1,)
    above_cut: Ints  # (n_cuts,); the first position of its column that exceeds each of the forest's cuts
    missing: Ints  # (n_features, 2); the positions in each feature's missing interval, as [first, stop)

    @cached_property
    def by_grade(self) -> Ints:
        """The positions in order of grade. An index into this is a *rank*."""
        return np.argsort(self.grade, kind="stable")

    @cached_property
    def ranks(self) -> Ints:
        """(n_grades, n_positions + 1): the values of a grade in positions [a, b) have ranks [ranks[a], ranks[b])."""
        counts = np.stack([offsets(self.grade == grade) for grade in GRADES])
        ranks: Ints = counts + offsets(counts[:, -1])[:-1, None]
        return ranks

    def draw(self, n_rows: int, rng: np.random.Generator) -> Ints:
        """(n_rows, n_columns): the position of a random plain value for each cell."""
        bounds = self.ranks[PLAIN, self.start]
        return self.by_grade[rng.integers(bounds[:-1], bounds[1:], (n_rows, len(bounds) - 1))]


def beside(thresholds: Array, dtype: Dtype) -> Floats:
    """(2, n): the two neighbouring `dtype` values that each cut tells apart."""
    low = round_down(thresholds, dtype)
    with np.errstate(over="ignore"):
        return np.stack([low, np.nextafter(low, np.array(np.inf, dtype))]).astype(np.float64)


def interval_ends(interval: tuple[float, float], dtype: Dtype) -> Floats:
    """The values just inside and just outside a closed interval; none if it is empty."""
    low, high = interval
    return beside(np.array([np.nextafter(low, -np.inf), high] if low <= high else []), dtype).ravel()


def terms_by_column(scorer: Scorer) -> list[list[Term]]:
    terms: list[list[Term]] = [[] for _ in scorer.columns]
    for term in scorer.terms:
        terms[term.column].append(term)
    return terms


def build_grid(scorer: Scorer, dtype: Dtype) -> Grid:
    forest, n_columns = scorer.forest, len(scorer.columns)
    column_of_feature = np.array([feature.column for feature in forest.features] or [0], np.int64)
    column_of_cut = np.repeat(column_of_feature[forest.feature], forest.n_thresholds)
    cuts_in = np.split(np.argsort(column_of_cut), offsets(np.bincount(column_of_cut, minlength=n_columns))[1:-1])
    has_sets = np.bincount(column_of_feature[forest.feature[forest.n_thresholds > 1]], minlength=n_columns) > 0
    intervals: list[list[tuple[float, float]]] = [[] for _ in scorer.columns]
    for feature in forest.features:
        intervals[feature.column].append(feature.missing)

    terms = terms_by_column(scorer)
    thresholds = [np.unique(forest.thresholds[which]) for which in cuts_in]
    typical = _typical_numbers(scorer, thresholds)
    values, grades = [], []
    for index, column in enumerate(scorer.columns):
        ends = [interval_ends(interval, dtype) for interval in intervals[index]]
        edges = np.concatenate([beside(thresholds[index], dtype).ravel(), *ends, round_down(typical[index], dtype)])
        numbers, grade = _graded(column, edges, terms[index], bool(has_sets[index]), dtype)
        fatal = any(np.isnan(term.if_missing).any() for term in terms[index])
        values.append(np.concatenate([[np.nan], numbers]))
        grades.append(np.concatenate([[EXTREME if fatal else ODD], grade]).astype(np.int8))

    start, above_cut = offsets(np.array([len(v) for v in values])), np.empty(len(forest.thresholds), np.int64)
    for index, which in enumerate(cuts_in):
        above_cut[which] = start[index] + 1 + np.searchsorted(values[index][1:], forest.thresholds[which], "right")
    missing = np.zeros((len(column_of_feature), 2), np.int64)
    for index, feature in enumerate(forest.features):
        numbers, (low, high) = values[feature.column][1:], feature.missing
        first = np.searchsorted(numbers, low)
        missing[index] = start[feature.column] + 1 + np.array([first, max(first, numbers.searchsorted(high, "right"))])
    return Grid(np.concatenate(values), np.concatenate(grades), start, above_cut, missing)


def _graded(column: Column, edges: Floats, terms: list[Term], has_sets: bool, dtype: Dtype) -> tuple[Floats, Array]:
    """A column's numbers in order, and the grade of each."""
    if column.categories is not None:
        codes = np.arange(UNSEEN, len(column.categories))
        return codes, np.where((codes == UNSEEN) & (len(codes) > 1), ODD, PLAIN)
    labels = [round_down(term.categories, dtype) for term in terms if isinstance(term, CategoryTerm)]
    numbers = np.unique(np.concatenate([edges, *labels, [-np.inf, np.inf]]))
    if any(isinstance(term, NumberTerm) for term in terms):
        numbers = numbers[np.abs(numbers) < HUGE]
    ordinary = np.abs(numbers) < HUGE
    plain = ordinary & (
        np.isin(numbers, np.concatenate(labels)) if labels else (numbers.round() == numbers) | (not has_sets)
    )
    return numbers, np.where(plain if plain.any() else ordinary, PLAIN, np.where(ordinary, ODD, EXTREME))


def _typical_numbers(scorer: Scorer, thresholds: list[Floats]) -> list[Floats]:
    """Values for the columns whose cuts say nothing of their range.

    A weighted column gets values that move the margin by about 1, placed so that the probabilities are not all 0 or 1.
    """
    known = [column[(np.abs(column) < HUGE) & (np.abs(column) > TINY)] for column in thresholds]
    typical = [np.array([] if len(column) else [0.0, 1.0]) for column in known]
    weighted = [term for term in scorer.terms if isinstance(term, NumberTerm) and term.weights.any()]
    free = [term for term in weighted if not len(known[term.column])]
    if not free:
        return typical
    margin = scorer.bias.copy()
    for term in weighted:
        if len(known[term.column]):
            margin += np.clip(np.median(known[term.column]), *term.bounds) * term.weights
    weights = np.column_stack([term.weights for term in free])
    steps = 1 / np.maximum(np.abs(weights).max(axis=0), 1e-9)
    centres = np.zeros(len(free))
    if scorer.classes is not None and np.abs(margin).max() > SATURATED_MARGIN:
        centres = np.linalg.lstsq(weights * steps, -margin, rcond=1e-3)[0].round(1)
    for term, step, centre in zip(free, steps, centres, strict=True):
        typical[term.column] = step * (centre + np.linspace(-1, 1, 9) / np.sqrt(len(free)))
    return typical
