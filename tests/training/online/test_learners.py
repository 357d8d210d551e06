import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit, ndtr, softmax

from treelr_export.training.online.learners import N_CANDIDATES, best_mixing_weights, loss_statistics

LINKS = {
    "logistic": lambda margins: expit(np.hstack([-margins, margins])),
    "probit": lambda margins: ndtr(np.hstack([-margins, margins])),
    "softmax": lambda margins: softmax(margins, axis=1),
}


@pytest.mark.parametrize("link", LINKS)
def test_the_hessian_and_gradient_match_finite_differences_of_the_log_loss(link):
    rng = np.random.default_rng(0)
    n_rows, n_margins = 50, 3 if link == "softmax" else 1
    base = rng.normal(size=(n_rows, n_margins))
    corrections = rng.normal(size=(n_rows, n_margins, N_CANDIDATES))
    row_weights, start = rng.uniform(0.5, 2, n_rows), rng.dirichlet(np.ones(N_CANDIDATES))
    n_classes = max(n_margins, 2)
    one_hot = np.eye(n_classes)[rng.integers(n_classes, size=n_rows)]

    def loss(mixing_weights, targets):
        return -row_weights @ (targets * np.log(LINKS[link](base + corrections @ mixing_weights))).sum(axis=1)

    def gradient(at, targets):
        return np.array([loss(at + step, targets) - loss(at - step, targets) for step in steps]) / 2e-4

    steps = 1e-4 * np.eye(N_CANDIDATES)
    expected_targets = LINKS[link](base + corrections @ start)
    hessian = [(gradient(start + h, expected_targets) - gradient(start - h, expected_targets)) / 2e-4 for h in steps]

    rows = [base[:, :, None] + corrections, base, one_hot[:, -n_margins:], row_weights]
    statistics = loss_statistics(rows, start, probit=link == "probit")

    np.testing.assert_allclose(statistics[:-2], hessian, atol=1e-4)
    np.testing.assert_allclose(statistics[:-2] @ start - statistics[-2], gradient(start, one_hot), atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_the_mixing_weights_match_a_general_solver(seed):
    rng = np.random.default_rng(seed)
    corrections = rng.normal(size=(200, N_CANDIDATES)) * (np.arange(N_CANDIDATES) > 0)
    hessian = corrections.T @ corrections
    negative_gradient = hessian @ rng.uniform(0, 0.3, N_CANDIDATES)
    gain = negative_gradient - 1.5 * np.sqrt(np.diag(hessian))

    expected = minimize(
        lambda w: (w @ hessian @ w / 2 - gain @ w) / 100,
        np.full(N_CANDIDATES, 1 / N_CANDIDATES),
        bounds=[(0, 1)] * N_CANDIDATES,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-12,
    )

    actual = best_mixing_weights(np.vstack([hessian, negative_gradient, np.diag(hessian)]))
    np.testing.assert_allclose(actual, expected.x, atol=1e-4)
