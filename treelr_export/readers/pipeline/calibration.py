"""The calibrators of a CalibratedClassifierCV, as a link."""

from dataclasses import replace
from typing import Any

import numpy as np
import sklearn

from treelr_export.errors import TreeLRError
from treelr_export.model.link import LOGISTIC, SOFTMAX, Affine, Interpolate, Link, Log
from treelr_export.model.scorer import ClassLabel
from treelr_export.readers.corrections import OlderCalibratedClassifier
from treelr_export.readers.ensembles.common import major_minor, scaling_link
from treelr_export.readers.pipeline.fold import TreePart, UnfoldedModel, positive_class, probabilities_of
from treelr_export.readers.pipeline.introspect import name_of

# From 1.10 a calibrator reads predict_proba before decision_function, and all but the isotonic take its logits.
_PROBABILITIES_FIRST = major_minor(sklearn) >= (1, 10)


def calibration_link(fold: Any, member: UnfoldedModel, classes: tuple[ClassLabel, ...]) -> Link:
    """From one fold's margins to its calibrated probabilities."""
    binary, calibrators = len(classes) == 2, fold.calibrators
    if member.classes != classes:
        raise TreeLRError(
            "A fold of the CalibratedClassifierCV was fitted without one of the classes. Use stratified folds, or "
            "fewer of them, and refit."
        )
    is_older = isinstance(fold, OlderCalibratedClassifier)
    if is_older and fold.reads_probabilities:
        member = replace(member, decision=None)
    probabilities_first = _PROBABILITIES_FIRST and not is_older
    response = None if probabilities_first and member.link is not None else member.decision
    log = _clipped_log(member) if probabilities_first and response is None else None
    if fold.method == "temperature" and log:
        return (
            *probabilities_of(member, fold.estimator),
            log,
            *scaling_link(calibrators[0].beta_, len(classes)),
            "softmax",
        )
    if fold.method == "temperature":
        return _temperature(float(calibrators[0].beta_), member, fold.estimator)
    if fold.method == "sigmoid" and log:
        # The sum of the other classes is 1 - p, and unlike it is exactly 0 where every tree agrees.
        selector = np.eye(len(classes))[:, int(binary) :]
        pairs, difference = (
            np.hstack([selector, 1 - selector]),
            np.vstack([np.eye(selector.shape[1]), -np.eye(selector.shape[1])]),
        )
        logit = Affine(pairs, np.zeros(pairs.shape[1])), log, Affine(difference, np.zeros(selector.shape[1]))
        response = probabilities_of(member, fold.estimator) + logit
    elif response is None:
        response = probabilities_of(member, fold.estimator)
        response = positive_class(response) if binary else response
    if fold.method == "sigmoid":
        slopes, intercepts = np.array([(each.a_, each.b_) for each in calibrators], np.float64).T
        response += (Affine(np.diag(-slopes), -intercepts), "sigmoid")
    else:
        xs = tuple(each.X_thresholds_.astype(np.float64) for each in calibrators)
        response += (Interpolate(xs, tuple(each.y_thresholds_.astype(np.float64) for each in calibrators)),)
    return (*response, "complement" if binary else "normalize")


def _clipped_log(member: UnfoldedModel) -> Log:
    """scikit-learn keeps probabilities away from 0 and 1 by the precision of their type."""
    first = member.parts[0]
    eps = float(np.finfo(first.bound.ensemble.output_dtype if isinstance(first, TreePart) else "float64").eps)
    return Log(eps, 1 - eps)


def _temperature(beta: float, member: UnfoldedModel, estimator: Any) -> Link:
    n_classes = len(member.classes or ())
    ending = LOGISTIC if n_classes == 2 else SOFTMAX
    if member.decision is not None:  # two classes get the logits -d and d
        return (
            member.decision + (scaling_link(2 * beta, 1) if n_classes == 2 else scaling_link(beta, n_classes)) + ending
        )
    link = probabilities_of(member, estimator)
    if link[-len(ending) :] != ending:
        raise TreeLRError(
            f"Temperature scaling of a {name_of(estimator)} takes the logarithm of its probabilities, which the graph "
            "cannot. Calibrate with method='sigmoid' or 'isotonic'."
        )
    return link[: -len(ending)] + scaling_link(beta, 1 if n_classes == 2 else n_classes) + ending
