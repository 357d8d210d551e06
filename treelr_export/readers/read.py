"""From whatever the user saved to a `Source`."""

from dataclasses import replace
from typing import Any

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array
from treelr_export.model.columns import Rows
from treelr_export.model.link import LOGISTIC, SOFTMAX
from treelr_export.readers.ensembles import is_ensemble, read_ensemble
from treelr_export.readers.evidence import Sample
from treelr_export.readers.source import Ensemble, Source, Verdict


def read_model(
    model: Any,
    *,
    sample: Sample | None = None,
    expect: Array | None = None,
    layout: str | None = None,
    missing: float | None = None,
    trust: bool = False,
) -> Source:
    if expect is not None or layout is not None:
        raise TreeLRError("--expect and --layout are not supported.")
    if hasattr(model, "to_source"):
        source: Source = model.to_source()
        return source
    sparse = True if sample and sample.sparse else None
    if is_ensemble(model):
        return ensemble_source(read_ensemble(model, missing=missing, sparse=sparse))
    parts = list(model.values() if isinstance(model, dict) else model if isinstance(model, list | tuple) else [model])
    trees = [part for part in parts if is_ensemble(part)]
    encoders = [part for part in parts if type(part).__name__ == "OneHotEncoder"]
    heads = [part for part in parts if type(part).__name__ == "LogisticRegression"]
    if not len(trees) == len(encoders) == len(heads) == 1 or len(parts) != 3:
        raise TreeLRError("The model must be trees, a OneHotEncoder and a LogisticRegression.")
    ensemble, encoder, head = read_ensemble(trees[0], missing=missing, sparse=sparse), encoders[0], heads[0]
    forest, start = ensemble.scorer.forest, 0
    values = np.zeros((forest.n_leaves, len(head.coef_)))
    for tree, ids in enumerate(encoder.categories_):
        for column, leaf in enumerate(ids, start):
            values[(forest.tree_of_leaf == tree) & (forest.leaf_id == leaf)] = head.coef_[:, column]
        start += len(ids)
    scorer = replace(
        ensemble.scorer,
        forest=forest.with_values(values),
        bias=np.asarray(head.intercept_, float),
        link=LOGISTIC if len(head.coef_) == 1 else SOFTMAX,
        classes=tuple(head.classes_.tolist()),
    )
    stack = replace(
        ensemble,
        scorer=scorer,
        predict=lambda X: head.predict_proba(encoder.transform(ensemble.apply(X))),
        can_predict=ensemble.can_apply,
        needs_head=None,
    )
    return ensemble_source(stack)


def ensemble_source(ensemble: Ensemble) -> Source:
    """Trees with their own leaf values and link."""
    if ensemble.needs_head:
        raise TreeLRError(ensemble.needs_head)

    def run(function: Any, rows: Rows, able: Array) -> Array:
        some = function(ensemble.native(rows[able])) if able.any() else np.zeros((0, 1))
        whole = np.zeros((len(rows), some.shape[1]), some.dtype)
        whole[able] = some
        return whole

    def judge(rows: Rows) -> Verdict:
        scored, routed = ensemble.can_predict(rows), ensemble.can_apply(rows)
        return Verdict(run(ensemble.predict, rows, scored), run(ensemble.apply, rows, routed), scored, routed)

    found = (ensemble.found,)
    return Source(
        ensemble.scorer, judge, found, "the model itself", ensemble.libraries, ensemble.missing, ensemble.named
    )
