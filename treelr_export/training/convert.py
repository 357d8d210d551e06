"""A fitted model as the exporter takes it: one forest over the user's own columns, and Python to judge it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from treelr_export.model.arrays import Floats
from treelr_export.model.columns import UNSEEN, Rows
from treelr_export.model.forest import Feature, Forest, Tree, build_forest
from treelr_export.model.scorer import CategoryTerm, ClassLabel, Scorer
from treelr_export.readers.ensembles.thresholds import to_float32
from treelr_export.readers.pipeline.derived import CategoryMap, Derived, Number
from treelr_export.readers.pipeline.pullback import pull_back
from treelr_export.readers.source import ReferenceOutput, Source
from treelr_export.training.fitted import LINKS, Fitted, Member


def to_source(model: Fitted, classes: tuple[ClassLabel, ...] | None, *, name: str, named: bool) -> Source:
    def reference(rows: Rows) -> ReferenceOutput:
        every = np.ones(len(rows), np.bool_)
        return ReferenceOutput(model.scores(rows), model.leaf_ids(rows), scored=every, routed=every)

    method = "predict" if classes is None else "predict_proba"
    return Source(
        scorer=_scorer(model, classes),
        reference=reference,
        description=(name, *(member.ensemble.description for member in model.members), *_head_lines(model)),
        checked_against=f"{name}.{method}, with the leaves of the library that trained its trees",
        libraries={key: value for member in model.members for key, value in member.ensemble.libraries.items()},
        named=named,
    )


def _scorer(model: Fitted, classes: tuple[ClassLabel, ...] | None) -> Scorer:
    forests = [_over_columns(member, model) for member in model.members]
    if model.own_scores:
        own = model.members[0].ensemble.scorer
        return replace(own, columns=model.columns, forest=forests[0], classes=classes, dtype="float32")
    forests = [_with_head(forest, member) for forest, member in zip(forests, model.members, strict=True)]
    bias = sum((member.scale * member.ensemble.scorer.bias for member in model.members if member.scale), model.bias)
    return Scorer(model.columns, _joined(forests), bias, LINKS[model.task], classes, "float32", model.terms)


def _over_columns(member: Member, model: Fitted) -> Forest:
    text = {place for place, column in enumerate(model.columns) if column.is_text}
    forest = pull_back(member.ensemble.scorer.forest, _derived(member), text)
    features = (Feature(f.column, (UNSEEN, UNSEEN)) if f.column in text else f for f in forest.features)
    return replace(forest, features=tuple(features))


def _derived(member: Member) -> Callable[[int], Derived]:
    def rounded(x: Floats) -> Floats:
        return to_float32(x).astype(np.float64)

    steps = (rounded,) if member.ensemble.scorer.dtype == "float64" else ()

    def derived(feature: int) -> Derived:
        encoding = member.encodings[feature]
        if (table := encoding.table) is None:
            return Number(encoding.column, steps, if_nan=encoding.fill)
        # No code lies beyond the labels but the unseen one, which will count as missing. Clipping adds no cut there.
        codes = np.arange(len(table) - 1, dtype=np.float64)
        clipped = Number(encoding.column, (lambda x: np.clip(x, 0, max(len(codes) - 1, 0)),))
        return CategoryMap(clipped, codes, np.append(table, table[-1]))

    return derived


def _with_head(forest: Forest, member: Member) -> Forest:
    if member.leaf_weights is None:
        return forest.with_values(forest.values * member.scale, forest.first_output)
    values = member.leaf_weights.copy()
    if member.scale:
        values[np.arange(forest.n_leaves), forest.first_output[forest.tree_of_leaf]] += (
            member.scale * forest.values[:, 0]
        )
    return forest.with_values(values)


def _joined(forests: list[Forest]) -> Forest:
    if not forests:
        node = np.zeros(1, np.int64)
        leaf = Tree(node - 1, node - 1, node, np.zeros(1), node.astype(np.bool_), node, np.zeros((1, 1)))
        return build_forest([Feature(0)], [leaf])
    places: dict[Feature, int] = {}
    trees = []
    for forest in forests:
        renumbered = np.array([places.setdefault(feature, len(places)) for feature in forest.features])
        trees += [replace(tree, feature=renumbered[tree.feature]) for tree in forest.trees()]
    return build_forest(list(places), trees)


def _head_lines(model: Fitted) -> list[str]:
    labels = [term for term in model.terms if isinstance(term, CategoryTerm)]
    counts = {
        "leaves": sum(len(member.leaf_weights) for member in model.members if member.leaf_weights is not None),
        "labels": sum(len(term.categories) for term in labels),
        "numeric columns": len({term.column for term in model.terms}) - len(labels),
    }
    parts = [f"{count:,} {what}" for what, count in counts.items() if count]
    return [f"Linear head: {', '.join(parts)}"] if parts and not model.own_scores else []
