"""Carry a lasting change in the base rate into the intercept, for a model that will score later rows."""

import numpy as np
from scipy.optimize import minimize

from treelr_export.model.arrays import Floats
from treelr_export.training.problem import Target

_N_PERIODS = 20
_N_LATEST_PERIODS = 2
_MIN_PERIOD_ROWS = 20
_MIN_AUTOCORRELATION = 2 / np.sqrt(_N_PERIODS)  # two standard errors


def lasting_shift(target: Target, margins: Floats) -> Floats:
    """(n_margins,): what to add to the intercept, given the margins of rows in time order.

    It is the shift that fits the latest rows, times the autocorrelation of the residuals from one period to the next.
    Good and bad days that do not last have none, and leave the intercept as it is.
    """
    no_shift = np.zeros(target.n_margins)
    if len(target) < _N_PERIODS * _MIN_PERIOD_ROWS:
        return no_shift
    periods = np.array_split(np.arange(len(target)), _N_PERIODS)
    gradient = target.loss_and_gradient(margins)[1]
    residuals = np.array([gradient[rows].sum(axis=0) / target.weights[rows].sum() for rows in periods])
    residuals -= residuals.mean(axis=0)
    earlier, later = residuals[:-1], residuals[1:]
    autocorrelation = (earlier * later).sum() / (np.linalg.norm(earlier) * np.linalg.norm(later) + 1e-300)
    if autocorrelation < _MIN_AUTOCORRELATION:
        return no_shift
    rows = np.concatenate(periods[-_N_LATEST_PERIODS:])
    latest, latest_margins = target[rows], margins[rows]

    def objective(shift: Floats) -> tuple[float, Floats]:
        """The penalty keeps the shift finite if the latest rows lack a class."""
        loss, gradient = latest.loss_and_gradient(latest_margins + shift)
        return loss + shift @ shift / 2, gradient.sum(axis=0) + shift

    return np.asarray(autocorrelation * minimize(objective, no_shift, jac=True, method="L-BFGS-B").x)
