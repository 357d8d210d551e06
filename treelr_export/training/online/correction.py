"""What has been learned, as a model: the base plus one correction for each leaf, each label and the intercept."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, ndtri

from treelr_export.model import evaluate
from treelr_export.model.arrays import Array, Floats, Ints, offsets
from treelr_export.model.columns import UNSEEN, Column, Rows, encode
from treelr_export.model.forest import Forest
from treelr_export.model.link import PROBIT, Affine, Branches, Interpolate, Link
from treelr_export.model.scorer import CategoryTerm, NumberTerm, Scorer, Term
from treelr_export.readers.source import ReferenceOutput, Source
from treelr_export.training.online.base import column_values
from treelr_export.training.online.learners import BOPR
from treelr_export.training.online.rate_selection import blended, probabilities
from treelr_export.training.online.state import INTERCEPT, LearnerState, Vocabulary

# BOPR starts from the base model, so the base's logit is carried to the probit scale, along straight lines.
_LOGITS = 24 * np.sinh(np.linspace(-2, 2, 81)) / np.sinh(2)
_PROBITS = -np.sign(_LOGITS) * ndtri(expit(-np.abs(_LOGITS)))
_BOPR_LINK: Link = (  # on three margins: the base's logit, the correction's mean, and the variance
    Branches((1, 2), ((Interpolate((_LOGITS,), (_PROBITS,)),), ())),
    Affine(np.array([[1.0, 0], [1, 0], [0, 1]]), np.zeros(2)),
    "standardize",
    *PROBIT,
)


def on_probit_scale(logits: Floats) -> Floats:
    return np.asarray(np.interp(logits, _LOGITS, _PROBITS))


@dataclass(frozen=True, eq=False)
class _Labels:
    column: int
    labels: list[str | float]  # sorted
    weights: Floats  # (n_labels + 2, n); then that of any other label, then that of a missing value

    def of(self, values: Array) -> Floats:
        places = {label: place for place, label in enumerate(self.labels)}
        return self.weights[[-1 if v == "" or v != v else places.get(v, -2) for v in values.tolist()]]


class Correction:
    """A copy of the learned weights, with the lanes blended. Each has `n_margins` values, or for BOPR two."""

    def __init__(self, base: Scorer, state: LearnerState, shares: Floats) -> None:
        self._base, self._probit = base, state.learner == BOPR
        table = blended(state.weights, shares)[:, None]
        if self._probit:
            table = np.column_stack([table, -blended(state.history, shares)])

        def of_cells(cells: list[int]) -> Floats:
            return table[state.coordinates(np.array(cells))].reshape(len(cells), -1)

        def of_column(vocabulary: Vocabulary) -> _Labels:
            labels = sorted(vocabulary.cells)
            weights = of_cells([*(vocabulary.cells[label] for label in labels), vocabulary.other, vocabulary.missing])
            kept = np.flatnonzero((weights[:-2] != weights[-2]).any(axis=1)).tolist()
            return _Labels(vocabulary.column, [labels[place] for place in kept], weights[[*kept, -2, -1]])

        self._leaves = table[: state.n_leaf_values].reshape(base.forest.n_leaves, -1)
        self._bias = of_cells([INTERCEPT])[0] + ([0, 1] if self._probit else 0)
        self._ids = [ids for ids in map(of_column, state.vocabularies) if ids.weights.any()]

    def scorer(self) -> Scorer:
        """The base with the correction folded in. New labels go through the trees as unseen ones did."""
        base, columns = self._base, list(self._base.columns)
        terms: list[Term] = []
        for ids in self._ids:
            column = columns[ids.column]
            if column.categories is not None:
                new = (str(label) for label in ids.labels if label not in column.codes)
                columns[ids.column] = replace(column, categories=(*column.categories, *new))
            terms.append(self._label_term(ids, columns[ids.column]))
        merged = {ids.column for ids in self._ids}
        terms += [self._widened(t) for t in base.terms if not (isinstance(t, CategoryTerm) and t.column in merged)]
        grown = {i: len(old.categories or ()) for i, old in enumerate(base.columns) if old != columns[i]}
        forest = _routing_as_unseen(base.forest, grown)
        return replace(
            base,
            columns=tuple(columns),
            forest=replace(forest, values=self._joined(forest.values, self._leaves)),
            bias=self._joined(base.bias, self._bias),
            terms=tuple(terms),
            link=_BOPR_LINK if self._probit else base.link,
        )

    def reference(self, source: Source, rows: Rows) -> ReferenceOutput:
        """The base library's own scores, moved by the corrections of the leaves that it says each row reaches."""
        output, forest = source.reference(rows), self._base.forest
        scored = output.scored if output.leaves is None else output.scored & output.routed
        if not scored.any():
            return replace(output, scored=scored)
        if output.leaves is None:
            reached = evaluate.leaves(forest, encode(self._base.columns, rows))
        else:
            reached = _leaves_of_ids(forest, output.leaves)
        change = np.tile(self._bias, (len(rows), 1))
        for leaf, first in zip(reached.T, forest.first_output, strict=True):
            change[:, first : first + self._leaves.shape[1]] += self._leaves[leaf]
        for ids in self._ids:
            change += ids.of(column_values(self._base, rows, ids.column))
        margins = self._base_margins(output.scores, rows, reached)
        if self._probit:
            margins = (on_probit_scale(margins) + change[:, :1]) / np.sqrt(change[:, 1:])
        else:
            margins = margins + change
        scores = probabilities(margins, probit=self._probit).astype(output.scores.dtype)
        return replace(output, scores=scores, scored=scored)

    def _base_margins(self, scores: Array, rows: Rows, reached: Ints) -> Floats:
        """The margins behind the library's probabilities."""
        p = np.maximum(scores.astype(np.float64), np.finfo(np.float64).tiny)
        if self._base.n_margins > 1:
            return np.asarray(np.log(p))
        # Libraries give class 0 as 1 - p, which has few digits near p = 1, and a correction would magnify their loss.
        # Our reading fills them in, but only within the rounding of what the library gave.
        rounding = 2 * float(np.finfo(scores.dtype).eps)
        if len(coarse := np.flatnonzero(p[:, 0] < 1e5 * rounding)):
            ours = expit(-evaluate.margins(self._base, encode(self._base.columns, rows[coarse]), reached[coarse])[:, 0])
            p[coarse, 0] = np.where((ours > 0) & (np.abs(ours - p[coarse, 0]) <= rounding), ours, p[coarse, 0])
        return np.asarray(np.log(p[:, 1:]) - np.log(p[:, :1]))

    def _joined(self, own: Floats, learned: Floats) -> Floats:
        return np.concatenate([own, learned], axis=-1) if self._probit else own + learned

    def _label_term(self, ids: _Labels, column: Column) -> CategoryTerm:
        """One term for the base's weights of this column and the learned ones."""
        own = [term for term in self._base.terms if isinstance(term, CategoryTerm) and term.column == ids.column]
        codes = np.array([column.codes[str(label)] for label in ids.labels] if column.is_text else ids.labels, float)
        order, labels = np.argsort(codes), np.unique(np.concatenate([codes, *(term.categories for term in own)]))
        learned = CategoryTerm(ids.column, codes[order], ids.weights[order], ids.weights[-2], ids.weights[-1])

        def base_margins(parts: list[Floats], shape: tuple[int, ...] = ()) -> Floats:
            return sum(parts, np.zeros((*shape, self._base.n_margins)))

        known = base_margins([evaluate.term_margins(term, labels) for term in own], labels.shape)
        return CategoryTerm(
            ids.column,
            labels,
            self._joined(known, evaluate.term_margins(learned, labels)),
            self._joined(base_margins([term.if_unseen for term in own]), learned.if_unseen),
            self._joined(base_margins([term.if_missing for term in own]), learned.if_missing),
        )

    def _widened(self, term: Term) -> Term:
        def padded(own: Floats) -> Floats:
            return self._joined(own, np.zeros((*own.shape[:-1], len(self._bias))))

        term = replace(term, weights=padded(term.weights), if_missing=padded(term.if_missing))
        return term if isinstance(term, NumberTerm) else replace(term, if_unseen=padded(term.if_unseen))


def _leaves_of_ids(forest: Forest, ids: Ints) -> Ints:
    """The library's leaf ids as rows of `forest.values`."""
    span = int(forest.leaf_id.max()) + 1
    keys = forest.tree_of_leaf * span + forest.leaf_id
    order = np.argsort(keys)
    places = np.searchsorted(keys[order], np.arange(forest.n_trees) * span + ids)
    return order[np.minimum(places, len(order) - 1)]


def _routing_as_unseen(forest: Forest, n_labels: dict[int, int]) -> Forest:
    """The forest with codes from `n_labels[column]` up routed as `UNSEEN` is. Other values go where they did."""
    limit = np.array([n_labels.get(feature.column, np.nan) - 0.5 for feature in forest.features])
    splits = np.flatnonzero(~forest.is_leaf)
    splits = splits[~np.isnan(limit[forest.feature[splits]])]
    if not len(splits):
        return forest
    unseen_right = evaluate.goes_right(forest, splits, np.full(len(splits), UNSEEN))
    counts, parts, done = forest.n_thresholds.copy(), [], 0
    for node, right in zip(splits.tolist(), unseen_right, strict=True):
        thresholds, edge = forest.thresholds_of(node), limit[forest.feature[node]]
        thresholds = thresholds[thresholds < edge]
        if len(thresholds) % 2 != right:
            thresholds = np.append(thresholds, edge)
        parts += [
            forest.thresholds[done : forest.threshold_start[node]],
            thresholds if len(thresholds) else np.array([np.inf]),
        ]
        counts[node], done = len(parts[-1]), forest.threshold_start[node + 1]
    return replace(
        forest, thresholds=np.concatenate([*parts, forest.thresholds[done:]]), threshold_start=offsets(counts)
    )
