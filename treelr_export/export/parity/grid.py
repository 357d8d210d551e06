"""The values of each column that are worth testing: both sides of each threshold, categories, NaN and infinities.

Any other value routes like one of them, so a question about all rows becomes one about positions in this grid.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from treelr_export.model.arrays import Array, Dtype, Floats, Ints, offsets, round_down
from treelr_export.model.columns import UNSEEN, Column
from treelr_export.model.scorer import CategoryTerm, NumberTerm, Scorer, Term

# The rarity of a value. Generated rows use the least rare values they can, as the original model may raise on others.
# UNUSUAL: NaN and unseen categories. EXTREME: infinities, and values that make a score NaN.
ORDINARY, UNUSUAL, EXTREME = RARITIES = range(3)
TINY, HUGE = 1e-30, 1e37  # libraries put thresholds beyond these to separate zero or NaN from other values
SATURATED_MARGIN = 15


@dataclass(frozen=True, eq=False)
class Grid:
    values: Floats  # (n_positions,); column after column: NaN, then increasing numbers that the input type holds
    rarity: Array  # int8, (n_positions,); every column has an ORDINARY value
    start: Ints  # (n_columns + 1,)
    above_threshold: Ints  # (n_thresholds,); for each threshold, the first position of its column that exceeds it
    missing: Ints  # (n_features, 2); the positions in each feature's missing interval, as [first, stop)

    @cached_property
    def by_rarity(self) -> Ints:
        """The positions sorted by rarity. An index into this is a *rank*."""
        return np.argsort(self.rarity, kind="stable")

    @cached_property
    def ranks(self) -> Ints:
        """(n_rarities, n_positions + 1): values of rarity r in [a, b) have the ranks [ranks[r, a], ranks[r, b])."""
        counts = np.stack([offsets(self.rarity == rarity) for rarity in RARITIES])
        ranks: Ints = counts + offsets(counts[:, -1])[:-1, None]
        return ranks

    def draw(self, n_rows: int, rng: np.random.Generator) -> Ints:
        """(n_rows, n_columns): random positions of ordinary values."""
        bounds = self.ranks[ORDINARY, self.start]
        return self.by_rarity[rng.integers(bounds[:-1], bounds[1:], (n_rows, len(bounds) - 1))]


def beside(thresholds: Array, dtype: Dtype) -> Floats:
    """(2, n): the two neighbouring `dtype` values that each threshold separates, of those that are not denormal.

    A library's worker threads, or a service that checks the golden rows, may read a denormal input as 0.
    """
    low = round_down(thresholds, dtype)
    with np.errstate(over="ignore"):
        values = np.stack([low, np.nextafter(low, np.array(np.inf, dtype))]).astype(np.float64)
    smallest = float(np.finfo(np.float32).tiny)  # libraries round float64 inputs to float32
    outwards = np.stack([np.where(values[0] < 0, -smallest, 0.0), np.where(values[1] > 0, smallest, 0.0)])
    return np.where((np.abs(values) < smallest) & (values != 0), outwards, values)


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
    forest = scorer.forest
    n_columns = len(scorer.columns)
    column_of_feature = np.array([feature.column for feature in forest.features] or [0], np.int64)
    column_of_threshold = np.repeat(column_of_feature[forest.feature], forest.n_thresholds)
    column_start = offsets(np.bincount(column_of_threshold, minlength=n_columns))
    indices_by_column = np.split(np.argsort(column_of_threshold), column_start[1:-1])
    has_sets = np.bincount(column_of_feature[forest.feature[forest.n_thresholds > 1]], minlength=n_columns) > 0
    intervals: list[list[tuple[float, float]]] = [[] for _ in scorer.columns]
    for feature in forest.features:
        intervals[feature.column].append(feature.missing)

    terms = terms_by_column(scorer)
    thresholds = [np.unique(forest.thresholds[indices]) for indices in indices_by_column]
    typical = _typical_numbers(scorer, thresholds)
    values, rarities = [], []
    for index, column in enumerate(scorer.columns):
        ends = [interval_ends(interval, dtype) for interval in intervals[index]]
        edges = np.concatenate([beside(thresholds[index], dtype).ravel(), *ends, round_down(typical[index], dtype)])
        numbers, rarity = _numbers_and_rarity(column, edges, terms[index], bool(has_sets[index]), dtype)
        nan_gives_nan = any(np.isnan(term.if_missing).any() for term in terms[index])
        values.append(np.concatenate([[np.nan], numbers]))
        rarities.append(np.concatenate([[EXTREME if nan_gives_nan else UNUSUAL], rarity]).astype(np.int8))

    start = offsets(np.array([len(column_values) for column_values in values]))
    above_threshold = np.empty(len(forest.thresholds), np.int64)
    for index, indices in enumerate(indices_by_column):
        above_threshold[indices] = (
            start[index] + 1 + np.searchsorted(values[index][1:], forest.thresholds[indices], "right")
        )
    missing = np.zeros((len(column_of_feature), 2), np.int64)
    for index, feature in enumerate(forest.features):
        numbers = values[feature.column][1:]
        low, high = feature.missing
        first = np.searchsorted(numbers, low)
        stop = max(first, numbers.searchsorted(high, "right"))
        missing[index] = start[feature.column] + 1 + np.array([first, stop])
    return Grid(np.concatenate(values), np.concatenate(rarities), start, above_threshold, missing)


def _numbers_and_rarity(
    column: Column, edges: Floats, terms: list[Term], has_sets: bool, dtype: Dtype
) -> tuple[Floats, Array]:
    """A column's numbers in increasing order, and the rarity of each."""
    if column.categories is not None:
        codes = np.arange(UNSEEN, len(column.categories))
        return codes, np.where((codes == UNSEEN) & (len(codes) > 1), UNUSUAL, ORDINARY)
    categories = [round_down(term.categories, dtype) for term in terms if isinstance(term, CategoryTerm)]
    numbers = np.unique(np.concatenate([edges, *categories, [-np.inf, np.inf]]))
    if any(isinstance(term, NumberTerm) for term in terms):
        numbers = numbers[np.abs(numbers) < HUGE]
    moderate = np.abs(numbers) < HUGE
    ordinary = moderate
    if categories:
        ordinary = moderate & np.isin(numbers, np.concatenate(categories))
    elif has_sets:  # categorical splits expect integers
        ordinary = moderate & (numbers.round() == numbers)
    if not ordinary.any():
        ordinary = moderate
    return numbers, np.where(ordinary, ORDINARY, np.where(moderate, UNUSUAL, EXTREME))


def _typical_numbers(scorer: Scorer, thresholds: list[Floats]) -> list[Floats]:
    """Values for the columns that have no threshold to indicate their range.

    A column with a linear weight gets values that move the margin by about 1, centred so that the sigmoid does not
    saturate.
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
