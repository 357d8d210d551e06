"""Read the last step of a model: trees with their leaf values, a linear head, and the wrappers around either."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sklearn
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline

from treelr_export._format import counted
from treelr_export.errors import TreeLRError
from treelr_export.inert import inert_name
from treelr_export.model.arrays import Floats, offsets
from treelr_export.model.link import IDENTITY, LOGISTIC, ONE_VS_REST, SOFTMAX, Affine, Branches, Interpolate, Link, Log
from treelr_export.model.scorer import ClassLabel
from treelr_export.readers.ensembles.common import class_labels, major_minor, require, scaling_link
from treelr_export.readers.pipeline.introspect import is_linear, is_trees, name_of, steps_of, unwrap
from treelr_export.readers.pipeline.steps.transform import transform_all
from treelr_export.readers.pipeline.symbolic import BoundEnsemble, Guard, SymbolicTable
from treelr_export.readers.pipeline.trace import Trace, require_fitted

# From 1.10 a calibrator reads predict_proba before decision_function, and all but the isotonic take its logits.
_PROBABILITIES_FIRST = major_minor(sklearn) >= (1, 10)


@dataclass(frozen=True, eq=False)
class LinearPart:
    """A table times a head's weights, added to the margins from `first` on."""

    table: SymbolicTable
    weights: Floats  # (width, n)
    first: int = 0


@dataclass(frozen=True, eq=False)
class TreePart:
    """Trees that add their leaf values to the margins from `first` on."""

    bound: BoundEnsemble
    first: int = 0


@dataclass(frozen=True, eq=False)
class UnfoldedModel:
    """A model before folding. `link` and `decision` take its margins to `predict_proba` and `decision_function`."""

    parts: tuple[LinearPart | TreePart, ...]
    bias: Floats
    link: Link | None  # None where a classifier gives no probabilities
    decision: Link | None
    classes: tuple[ClassLabel, ...] | None
    guards: tuple[Guard, ...]


def read_predictor(model: Any, table: SymbolicTable, trace: Trace) -> UnfoldedModel:
    model = unwrap(model)
    if isinstance(model, Pipeline) and (steps := steps_of(model)):
        return read_predictor(steps[-1], transform_all(steps[:-1], table, trace), trace)
    if is_trees(model):
        return _trees(model, table, trace)
    if isinstance(model, CalibratedClassifierCV):
        return _calibrated(model, table, trace)
    if isinstance(model, OneVsRestClassifier):
        return _one_vs_rest(model, table, trace)
    if is_linear(model):
        return _linear(model, table, trace)
    if inert_name(model) is not None:
        raise TreeLRError(
            f"The model ends in {inert_name(model)}, which is not a supported head and was not loaded. "
            "End it in trees or in a linear model such as LogisticRegression."
        )
    raise TreeLRError(
        f"The model ends in {name_of(model)}, but only trees and linear models can be exported, alone, calibrated or "
        "one-vs-rest. End it in one of those, such as LogisticRegression."
    )


def probabilities_of(unfolded: UnfoldedModel, model: Any) -> Link:
    if unfolded.link is None:
        raise TreeLRError(
            f"The {name_of(model)} gives no probabilities. Use a head that does, such as LogisticRegression or "
            "SGDClassifier(loss='log_loss'), or wrap it in CalibratedClassifierCV."
        )
    return unfolded.link


def _trees(model: Any, table: SymbolicTable, trace: Trace) -> UnfoldedModel:
    bound = trace.bind(model, table)
    scorer = bound.ensemble.scorer
    bound.ensemble.require_scores()
    decision = IDENTITY if hasattr(model, "decision_function") else None
    return UnfoldedModel((TreePart(bound),), scorer.bias, scorer.link, decision, scorer.classes, table.guards)


def _linear(head: Any, table: SymbolicTable, trace: Trace) -> UnfoldedModel:
    trace.visit(head, table)
    if not hasattr(head, "coef_"):
        raise TreeLRError(f"The {name_of(head)} has no coefficients. Export the linear model inside it.")
    coef = head.coef_.toarray() if sparse.issparse(head.coef_) else head.coef_
    weights = np.atleast_2d(np.asarray(coef, np.float64)).T
    require(len(weights) == table.width, f"the {name_of(head)}'s coefficients do not fit its columns")
    bias = np.zeros(weights.shape[1]) + np.ravel(head.intercept_)
    require(np.isfinite(weights).all() and np.isfinite(bias).all(), f"a weight of the {name_of(head)} is not a number")
    classes = class_labels(head.classes_) if is_classifier(head) else None
    if classes is not None:
        n_margins = 1 if len(classes) == 2 else len(classes)
        require(len(bias) == n_margins, f"the {name_of(head)}'s coefficients do not fit its classes")
    trace.note(head, f"{np.count_nonzero(weights):,} of {weights.size:,} weights in use")
    guards = (*table.guards, table.finite(allow_nan=False))
    return UnfoldedModel((LinearPart(table, weights),), bias, _linear_link(head, len(bias)), IDENTITY, classes, guards)


def _linear_link(head: Any, n_margins: int) -> Link | None:
    if not is_classifier(head):
        link = getattr(getattr(head, "_base_loss", None), "link", None)  # Poisson, Gamma and Tweedie regression
        return ("exp",) if type(link).__name__ == "LogLink" else IDENTITY
    if not hasattr(head, "predict_proba"):
        return None
    if getattr(head, "loss", None) == "modified_huber":
        ramp = Interpolate((np.array([-1.0, 1.0]),) * n_margins, (np.array([0.0, 1.0]),) * n_margins)
        return (ramp, "complement" if n_margins == 1 else "normalize")
    # Before scikit-learn 1.8, LogisticRegression could also be one-vs-rest, or multinomial on two classes.
    style = getattr(head, "multi_class", None) if isinstance(head, LogisticRegression) else "ovr"
    if n_margins == 1:
        return scaling_link(2 if style == "multinomial" else 1, 1) + LOGISTIC
    return ONE_VS_REST if style == "ovr" or head.solver == "liblinear" else SOFTMAX


def _one_vs_rest(model: Any, table: SymbolicTable, trace: Trace) -> UnfoldedModel:
    require_fitted(model)
    if model.multilabel_:
        raise TreeLRError("The OneVsRestClassifier predicts several labels a row. Export each of its estimators_.")
    members = [read_predictor(member, table, trace) for member in model.estimators_]
    trace.note(model, f"{len(model.classes_)} classes")
    classes = class_labels(model.classes_)
    if len(members) == 1:
        return replace(members[0], classes=classes)
    joined = _join(members, classes)
    link = _branches(members, [None if m.link is None else _positive(m.link) for m in members])
    decision = _branches(members, [member.decision for member in members])
    return replace(joined, link=None if link is None else (*link, "normalize"), decision=decision)


def _calibrated(model: Any, table: SymbolicTable, trace: Trace) -> UnfoldedModel:
    require_fitted(model)
    classes, folds = class_labels(model.classes_), model.calibrated_classifiers_
    members = [read_predictor(fold.estimator, table, trace) for fold in folds]
    trace.note(model, f"{model.method}, {counted(len(folds), 'fold')}")
    link = _branches(
        members, [_calibration(fold, member, classes) for fold, member in zip(folds, members, strict=True)]
    )
    assert link is not None
    if len(folds) > 1:
        link += (Affine(np.tile(np.eye(len(classes)), (len(folds), 1)) / len(folds), np.zeros(len(classes))),)
    return replace(_join(members, classes), link=link)


def _calibration(fold: Any, member: UnfoldedModel, classes: tuple[ClassLabel, ...]) -> Link:
    """From one fold's margins to its calibrated probabilities."""
    binary, calibrators = len(classes) == 2, fold.calibrators
    if member.classes != classes:
        raise TreeLRError(
            "A fold of the CalibratedClassifierCV was fitted without one of the classes. Use stratified folds, or "
            "fewer of them, and refit."
        )
    response = None if _PROBABILITIES_FIRST and member.link is not None else member.decision
    log = _clipped_log(member) if _PROBABILITIES_FIRST and response is None else None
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
        response = _positive(response) if binary else response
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


def _positive(link: Link) -> Link:
    """Only the second of two probabilities."""
    return link[:-1] if link[-1:] == ("complement",) else (*link, Affine(np.array([[0.0], [1.0]]), np.zeros(1)))


def _branches(members: Sequence[UnfoldedModel], links: Sequence[Link | None]) -> Link | None:
    present = [link for link in links if link is not None]
    if len(present) < len(links):
        return None
    if len(present) == 1 or all(link in (IDENTITY, ("sigmoid",)) and link == present[0] for link in present):
        return present[0]
    return (Branches(tuple(len(member.bias) for member in members), tuple(present)),)


def _join(members: Sequence[UnfoldedModel], classes: tuple[ClassLabel, ...]) -> UnfoldedModel:
    """Several models with their margins side by side, and as yet no link."""
    firsts = offsets(np.array([len(member.bias) for member in members])).tolist()
    return UnfoldedModel(
        parts=tuple(
            replace(part, first=part.first + first)
            for member, first in zip(members, firsts, strict=False)
            for part in member.parts
        ),
        bias=np.concatenate([member.bias for member in members]),
        link=None,
        decision=None,
        classes=classes,
        guards=tuple(dict.fromkeys(guard for member in members for guard in member.guards)),
    )
