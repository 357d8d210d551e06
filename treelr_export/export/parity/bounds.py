"""The tolerances: how far an exported score may differ from the original model's."""

from dataclasses import dataclass

import numpy as np

from treelr_export.model.arrays import Array, Floats
from treelr_export.model.link import Branches, Interpolate, Link, Step
from treelr_export.model.scorer import Scorer
from treelr_export.readers.source import TOLERANCE

ABSOLUTE = TOLERANCE  # for a probability; in regression it is multiplied by the scale of the predictions
RELATIVE = 1e-4  # for a probability
UNDERFLOW = 1e-30  # float32 loses relative precision not far below this
FLOAT32_DRIFT = 1e-3  # the largest relative error in a probability that is attributed to a library's float32 sums
FLOAT64_CANCELLATION = 1e-12


@dataclass(frozen=True, eq=False)
class Bounds:
    """The tolerance of each score of one model."""

    scorer: Scorer
    scale: Floats | None  # (n_targets,); the 95th percentile of the absolute predictions, or None for a classifier

    @classmethod
    def of(cls, scorer: Scorer, ordinary: Floats) -> "Bounds":
        """`ordinary` holds the scores of ordinary rows, which set the scale in regression."""
        if scorer.classes is not None:
            return cls(scorer, None)
        return cls(scorer, np.quantile(np.where(np.isfinite(ordinary), np.abs(ordinary), 0), 0.95, axis=0))

    @property
    def interpolates(self) -> bool:
        return any(isinstance(step, Interpolate) for step in _steps(self.scorer.link))

    def around(self, expected: Floats, allowance: Floats | float = 0.0) -> Floats:
        """The tolerance of each expected score. `allowance` is added to the relative bound only."""
        if self.scale is not None:
            return ABSOLUTE * np.fmax(self.scale, np.abs(expected)) + UNDERFLOW
        relative = np.fmin(RELATIVE * np.abs(expected) + allowance + UNDERFLOW, ABSOLUTE)
        return np.where(expected == 0, ABSOLUTE, relative)

    def library_noise(self, library: Array, exact: Floats) -> Floats:
        """The library's rounding error, which is added to the relative bound but never to the absolute one.

        It is the distance from float64 arithmetic, capped at what rounding can explain: a library loses digits
        where it subtracts, as in `1 - p` and between the points of a calibration curve, and where it sums in float32.
        """
        steps = _steps(self.scorer.link)
        drift = FLOAT32_DRIFT if "float32" in (library.dtype.name, self.scorer.dtype) else 0.0
        subtracts = np.full(exact.shape[1], self.interpolates or "complement" in steps[:-1])
        subtracts[0] |= "complement" in steps
        explained = np.where(subtracts, ABSOLUTE, drift * np.abs(exact))
        noise: Floats = np.fmin(np.abs(library - exact), explained) + np.where(subtracts, FLOAT64_CANCELLATION, 0)
        return noise


def has_steep_curve(link: Link) -> bool:
    """Whether a calibration curve magnifies rounding, which it does on too few rows for a sample to show it."""
    curves = (
        curve for step in _steps(link) if isinstance(step, Interpolate) for curve in zip(step.xs, step.ys, strict=True)
    )
    return any((np.abs(np.diff(ys)) > np.diff(xs)).any() for xs, ys in curves)


def _steps(link: Link) -> list[Step]:
    """The link's steps, including those nested in branches."""
    inner = [step for outer in link if isinstance(outer, Branches) for part in outer.links for step in _steps(part)]
    return [*inner, *link]


def distance(scores: Array, expected: Floats) -> Floats:
    """The absolute difference. NaN is infinitely far from any number, and matches only NaN."""
    with np.errstate(invalid="ignore", over="ignore"):
        same = (scores == expected.astype(scores.dtype)) & np.isinf(scores) | np.isnan(scores) & np.isnan(expected)
        return np.where(same, 0, np.nan_to_num(np.abs(scores - expected), nan=np.inf, posinf=np.inf))


def margin_bounds(expected: Floats) -> Floats:
    """Relative to the largest of the margin, the median margin and 1."""
    sizes = np.where(np.isfinite(expected), np.abs(expected), 0)
    bounds: Floats = RELATIVE * np.maximum(sizes, np.maximum(np.median(sizes, axis=0), 1))
    return bounds
