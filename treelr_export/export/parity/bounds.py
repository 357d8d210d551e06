"""How far a score may lie from the library's."""

from dataclasses import dataclass

import numpy as np

from treelr_export.model.arrays import Array, Floats
from treelr_export.model.link import Branches, Interpolate, Link, Step
from treelr_export.model.scorer import Scorer

ABSOLUTE = 1e-5  # of a probability; of the outputs' scale in regression
RELATIVE = 1e-4  # of a probability
UNDERFLOW = 1e-30  # float32 holds little below this
FLOAT32_DRIFT = 1e-3  # the most that a library's float32 sums are believed to move a probability, relatively
FLOAT64_CANCELLATION = 1e-12


@dataclass(frozen=True, eq=False)
class Bounds:
    scorer: Scorer
    scale: Floats | None  # (n_targets,) in regression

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
        if self.scale is not None:
            return ABSOLUTE * np.fmax(self.scale, np.abs(expected)) + UNDERFLOW
        relative = np.fmin(RELATIVE * np.abs(expected) + allowance + UNDERFLOW, ABSOLUTE)
        return np.where(expected == 0, ABSOLUTE, relative)

    def library_noise(self, library: Array, exact: Floats) -> Floats:
        """The library's own rounding error, by which the relative bound gives way. The absolute one never does.

        It is the distance from float64 arithmetic, but only as far as rounding explains it: a library loses digits
        where it subtracts, as in `1 - p` and between the points of a calibration curve, and where it sums in float32.
        """
        steps, in_float32 = _steps(self.scorer.link), "float32" in (library.dtype.name, self.scorer.dtype)
        subtracts = np.full(exact.shape[1], self.interpolates or "complement" in steps[:-1])
        subtracts[0] |= "complement" in steps
        explained = np.where(subtracts, ABSOLUTE, FLOAT32_DRIFT * np.abs(exact) * in_float32)
        noise: Floats = np.fmin(np.abs(library - exact), explained) + FLOAT64_CANCELLATION * subtracts
        return noise


def _steps(link: Link) -> list[Step]:
    """With the steps inside any branches."""
    inner = [step for outer in link if isinstance(outer, Branches) for part in outer.links for step in _steps(part)]
    return [*inner, *link]


def distance(scores: Array, expected: Floats) -> Floats:
    """NaN is infinitely far from any number, and matches only NaN."""
    with np.errstate(invalid="ignore", over="ignore"):
        same = (scores == expected.astype(scores.dtype)) & np.isinf(scores) | np.isnan(scores) & np.isnan(expected)
        return np.where(same, 0, np.nan_to_num(np.abs(scores - expected), nan=np.inf, posinf=np.inf))


def margin_bounds(expected: Floats) -> Floats:
    sizes = np.where(np.isfinite(expected), np.abs(expected), 0)
    bounds: Floats = RELATIVE * np.maximum(sizes, np.maximum(np.median(sizes, axis=0), 1))
    return bounds
