"""Choose the rate from the data: the model that is served is a blend of the lanes, each learning at its own rate.

A served model stands still until the next update, so the rate that best predicts the very next row is too high: it
chases what will be gone in an hour. The lanes are judged instead by their weights as *held* at the last checkpoint, on
rows that those weights have not learned from. Checkpoints fall at fixed row counts, so the choice does not depend on
how the rows were split into updates.

The blend minimises a second-order estimate of that loss. A lane earns a share only for gains beyond chance, and the
first lane learns nothing, so without drift the model stays as it was.
"""

import numpy as np
from scipy.optimize import nnls
from scipy.special import expit, ndtr, softmax

from treelr_export.model.arrays import Array, Floats
from treelr_export.training.online.learners import N_LANES

_MEMORY = 0.9  # the share of the evidence that outlasts a checkpoint
_STANDARD_ERRORS = 1.5  # of a lane's gain that are put down to chance


def rows_to_next_checkpoint(n_rows: int) -> int:
    """Short at first, so that a small update can take effect, and growing with the stream after 8,192 rows."""
    return max(32, min(n_rows // 2, 8192), n_rows // 16)


def probabilities(margins: Floats, *, probit: bool) -> Floats:
    """(n_rows, n_classes) from (n_rows, n_margins)."""
    if margins.shape[1] > 1:
        return np.asarray(softmax(margins, axis=1))
    return np.asarray((ndtr if probit else expit)(np.hstack([-margins, margins])))


def evidence_of(rows: list[Array], shares: Floats, *, probit: bool) -> Floats:
    """(N_LANES + 2, N_LANES): the loss's curvature in the shares, its pull on each, and the variance of that pull.

    `rows` holds the `held`, `offsets`, `targets` and `row_weights` of `loop.Work`.
    """
    held, offsets, targets, weights = (array.astype(np.float64) for array in rows)
    change = held - offsets[:, :, None]  # (n_rows, n_margins, N_LANES)
    margins = offsets + change @ shares
    p = probabilities(margins, probit=probit)[:, -margins.shape[1] :]
    if margins.shape[1] > 1:
        change -= (p[:, :, None] * change).sum(axis=1, keepdims=True)
        curvature, error = p, targets - p
    elif probit:
        margins = np.clip(margins, -8, 8)
        density = np.exp(-(margins**2) / 2) / np.sqrt(2 * np.pi)
        slope = density / (ndtr(margins) * ndtr(-margins))
        curvature, error = slope * density, slope * (targets - p)
    else:
        curvature, error = p * (1 - p), targets - p
    change, weights = change.reshape(-1, N_LANES), np.repeat(weights, margins.shape[1])
    curvature, error = curvature.ravel() * weights, error.ravel() * weights
    gram = (change.T * curvature) @ change
    return np.vstack([gram, gram @ shares + error @ change, (curvature * weights) @ change**2])


def faded(evidence: Floats) -> Floats:
    return np.vstack([evidence[:-1] * _MEMORY, evidence[-1] * _MEMORY**2])


def best_shares(evidence: Floats) -> Floats:
    """(N_LANES,): shares that are not negative and sum to 1."""
    gram, pull, variance = evidence[:-2], evidence[-2], evidence[-1]
    gain, scale = pull - _STANDARD_ERRORS * np.sqrt(variance), float(np.trace(gram))
    if not scale > 0 or (gain[1:] <= 0).all():
        return np.eye(1, N_LANES).ravel()
    # As least squares: minimise |root' s - root^-1 gain|, with one heavy row that holds the sum to 1.
    ridge = 1e-6 * np.diag(gram) + 1e-12 * scale
    root, heavy = np.linalg.cholesky(gram + np.diag(ridge)), 100 * np.sqrt(scale + np.abs(gain).max())
    wanted = np.append(np.linalg.solve(root, gain), heavy)
    shares: Floats = nnls(np.vstack([root.T, np.full(N_LANES, heavy)]), wanted, maxiter=1000)[0]
    return shares / float(shares.sum())


def blended(lanes: Array, shares: Floats) -> Floats:
    """The last axis, weighted by the shares. Not a matrix product, whose rounding depends on a row's place."""
    total = np.zeros(lanes.shape[:-1])
    for lane in np.flatnonzero(shares):
        total += lanes[..., lane].astype(np.float64) * shares[lane]
    return total
