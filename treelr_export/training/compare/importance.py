"""Which columns a trained model leans on: by the gain of its splits, and by the loss when a column is shuffled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from treelr_export.model.arrays import Array, Floats
from treelr_export.model.columns import Column, Rows, positions
from treelr_export.training.compare.quality import loss
from treelr_export.training.fitted import Fitted
from treelr_export.training.metrics import ratio

N_SHUFFLES = 3
_CELL_BUDGET = 100_000_000  # rows times columns squared: each column's shuffle scores every column again
_FEWEST_ROWS, _MOST_ROWS = 500, 20_000


@dataclass(frozen=True)
class Importance:
    column: str
    gain: float  # its share of the total gain of the trees' splits
    permutation: float  # the share by which the loss rises when it is shuffled


def importances(columns: Sequence[Column], gains: Floats, rises: Floats) -> tuple[Importance, ...]:
    """The most important first, by permutation."""
    found = map(Importance, (column.name for column in columns), gains.tolist(), rises.tolist())
    return tuple(sorted(found, key=lambda one: (-np.nan_to_num(one.permutation), -one.gain)))


def gain_shares(model: Fitted) -> Floats:
    """(n_columns,), for a model whose members are the default XGBoost trees. Each counts by its weight in the blend."""
    gains = np.zeros(len(model.columns))
    for member in model.members:
        for feature, gain in member.trees.get_score(importance_type="total_gain").items():
            gains[member.encodings[int(feature.removeprefix("f"))].column] += abs(member.scale) * gain
    return gains / (gains.sum() or 1)


def permutation_rises(
    score: Callable[[Rows], Array], columns: Sequence[Column], rows: Rows, y: Array, seed: int
) -> tuple[Floats, int]:
    """(n_columns,), and how many of the rows were used."""
    rng = np.random.default_rng(seed)
    chosen = rng.permutation(len(rows))[: np.clip(_CELL_BUDGET // len(columns) ** 2, _FEWEST_ROWS, _MOST_ROWS)]
    rows, y = rows[chosen], y[chosen]  # a copy, so it can be shuffled in place
    unshuffled, rises = loss(y, score(rows)), np.zeros(len(columns))
    for block, places in zip((rows.numbers, rows.text), positions(columns), strict=True):
        for cells, place in zip(block.T, places, strict=True):
            kept, losses = cells.copy(), []
            for _ in range(N_SHUFFLES):
                cells[:] = rng.permutation(kept)
                losses.append(loss(y, score(rows)))
            cells[:] = kept
            rises[place] = ratio(float(np.mean(losses)), unshuffled) - 1
    return rises, len(rows)


def cumulative(values: Sequence[float]) -> list[float]:
    """The share of the total that the 0, 1, 2, ... most important columns hold. A negative value counts as none."""
    running = np.cumsum([0, *np.sort(np.fmax(values, 0))[::-1]])
    shares: list[float] = (running / (running[-1] or 1)).tolist()
    return shares
