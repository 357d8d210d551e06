"""The learners, and the candidate rates that each one runs side by side."""

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Floats

DEFAULT_LEARNER = "per-coordinate"
DEFAULT_MAX_LABELS = 100_000
BOPR = "bopr"
LEAST_STEP = 1e-5  # as in the paper, a step decays no further, so that learning never stops

# Each learner's candidates are `_CANDIDATES` times this. The first five are the schemes of He et al. 2014, table 2.
LEARNERS = {
    "per-coordinate": 1.0,  # rate / (1 + sqrt(the weight's sum of squared gradients))
    "per-weight-sqrt": 1.0,  # rate / sqrt(rows that reached the weight)
    "per-weight": 10.0,  # rate / rows that reached the weight
    "global": 3.0,  # rate / sqrt(all rows)
    "constant": 0.03,
    BOPR: 0.1,  # Bayesian online probit regression; the "rate" is each weight's prior variance
}

# (leaf rate, ID rate). A row moves a leaf of every tree at once but one weight of an ID column, so IDs often want the
# higher rate. The first candidate learns nothing, which is the right answer where nothing has changed.
# The leaf rates suit up to 100 trees, and shrink in proportion for more.
_CANDIDATES = np.array(
    [(0, 0)]
    + [(rate, rate) for rate in (0.1, 0.03, 0.01, 0.003, 0.001, 0.0003, 0.0001)]
    + [(0.003, 0.03), (0.0001, 0.03), (0.01, 0.1), (0.001, 0.1), (0, 0.1), (0.003, 0.3), (0.0001, 0.3), (0.0001, 1)]
)
N_LANES = len(_CANDIDATES)


def check_settings(learner: str | None, rate: float | None, max_labels: int | None) -> None:
    if learner is not None and learner not in LEARNERS:
        raise TreeLRError(f"There is no learner {learner!r}. Choose one of: {', '.join(LEARNERS)}.")
    if rate is not None and not 0 < rate <= 1000:
        raise TreeLRError(f"The rate is {rate}, but must be above 0 and at most 1000. Leave it out to have it chosen.")
    if max_labels is not None and max_labels < 0:
        raise TreeLRError(f"The most labels to keep is {max_labels}, but it cannot be negative.")


def candidate_rates(learner: str, rate: float | None, n_trees: int) -> Floats:
    """(N_LANES, 2): each lane's rate for leaves and for IDs. A stated rate fills every lane."""
    if rate is not None:
        return np.full((N_LANES, 2), float(rate))
    return np.asarray(_CANDIDATES * LEARNERS[learner] * np.array([100 / max(n_trees, 100), 1]))
