"""Trees as the block engine reads them: one step a leaf, in pieces of at most 256 steps.

Every leaf but a tree's first is the leftmost under the right side of exactly one split. That split is its step's
test, and the leftmost leaf under the split itself is its parent. A leaf is a *candidate* for a row that passes its
test and for which its parent is one. The row's leaf is its rightmost candidate.
"""

import numpy as np

from treelr_export.kernel import format as fmt
from treelr_export.model.arrays import Array, Ints, offsets, ranges
from treelr_export.model.forest import Forest

_FEWEST_OWN_LEAVES = 32  # a tree so deep that its pieces hold fewer is left to the walk


def pack_pieces(forest: Forest, mask_of_node: Ints) -> dict[str, Array]:
    """The block engine's sections, or none if a tree is too deep or the tests are too many."""
    splits = np.flatnonzero(~forest.is_leaf)
    opened = forest.first_leaf[forest.right[splits]]
    parent, mask = np.full(forest.n_leaves, -1), np.full(forest.n_leaves, fmt.ONES)
    parent[opened], mask[opened] = forest.first_leaf[splits], mask_of_node[splits]
    pieces = _cut(forest, parent) if mask.max() < fmt.MAX_MASKS else None
    if pieces is None:
        return {}
    leaves = np.concatenate([members for members, _, _ in pieces])
    counts = np.array([len(members) for members, _, _ in pieces])
    piece = np.repeat(np.arange(len(pieces)), counts)
    first, stop = np.array([own for _, *own in pieces]).T
    keys, start = piece * forest.n_leaves + leaves, offsets(counts)[:-1]
    place = np.arange(len(leaves)) - start[piece]
    parent_place = np.searchsorted(keys, piece * forest.n_leaves + parent[leaves]) - start[piece]
    parent_place[parent[leaves] < 0] = 0  # the first leaf is a candidate for every row

    groups, group, member = _group(counts, forest.first_output[forest.tree_of_leaf[first]])
    n_pieces, n_steps, size = (groups[name].astype(np.int64) for name in ("n_pieces", "n_steps", "size"))
    step_start, weight_start = offsets(n_pieces * n_steps), offsets(n_pieces * size * forest.width)
    steps = np.zeros(step_start[-1], fmt.STEP)
    at = ranges(step_start[group] + member * n_steps[group], counts)
    steps[at] = mask[leaves] << 8 | parent_place

    weights = np.zeros(weight_start[-1], np.float32)
    own = (first[piece] <= leaves) & (leaves < stop[piece])
    at, stride = (
        (weight_start[group] + member * size[group])[piece[own]] + place[own],
        (n_pieces * size)[group][piece[own]],
    )
    for output in range(forest.width):
        weights[at + output * stride] = forest.values[leaves[own], output]
    return {"groups": groups, "steps": steps, "weights": weights}


def _cut(forest: Forest, parent: Ints) -> list[tuple[Ints, int, int]] | None:
    """For each piece, its leaves in order, and the range of those whose weights it adds.

    The other leaves weigh nothing: before the range, the parents that it needs; after it, the leaves that
    take a row away from it.
    """
    rights, end = np.zeros(forest.n_nodes, np.int64), forest.first_leaf[1:].copy()
    for splits in forest.levels:
        rights[splits + 1], rights[forest.right[splits]] = rights[splits], rights[splits] + 1
    after = np.zeros(forest.n_leaves, np.int64)  # the first leaf past the split that opens each leaf
    for splits in reversed(forest.levels):
        end[splits] = after[forest.first_leaf[forest.right[splits]]] = end[forest.right[splits]]
    n_before, n_after = rights[forest.is_leaf], (forest.depth - rights)[forest.is_leaf]

    pieces = []
    for first, last in zip(forest.leaf_start[:-1].tolist(), forest.leaf_start[1:].tolist(), strict=True):
        while first < last:
            stops = np.arange(first + 1, min(last, first + fmt.PIECE_LEAVES) + 1)
            stop = int(stops[n_before[first] + stops - first + n_after[stops - 1] <= fmt.PIECE_LEAVES].max(initial=0))
            if stop < min(last, first + _FEWEST_OWN_LEAVES):
                return None
            earlier, later = [first], [stop]
            while parent[earlier[-1]] >= 0:
                earlier.append(parent[earlier[-1]])
            while later[-1] < last:
                later.append(after[later[-1]])
            pieces.append((np.array([*earlier[:0:-1], *range(first, stop), *later[:-1]]), first, stop))
            first = stop
    return pieces


def _group(counts: Ints, first_output: Ints) -> tuple[Array, Ints, Ints]:
    """Groups of pieces alike in size and outputs; then each piece's group, and its place in it."""
    n_steps = -(-counts // 4) * 4
    groups: list[list[int]] = []
    group, member = np.zeros((2, len(counts)), np.int64)
    for piece in np.lexsort((-n_steps, first_output)).tolist():
        kind = [max(8, 1 << (int(counts[piece]) - 1).bit_length()), int(first_output[piece])]
        if not groups or groups[-1][2:] != kind or groups[-1][0] == fmt.GROUP_PIECES:
            groups.append([0, int(n_steps[piece]), *kind])
        group[piece], member[piece] = len(groups) - 1, groups[-1][0]
        groups[-1][0] += 1
    return np.array([tuple(fields) for fields in groups], fmt.GROUP), group, member
