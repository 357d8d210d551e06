"""Which leaf each row reaches in each tree, from the kernel."""

from collections.abc import Callable

import numpy as np

from treelr_export.kernel import format as fmt
from treelr_export.kernel.packing import pack
from treelr_export.kernel.runtime import Kernel
from treelr_export.model.arrays import Array, Ints
from treelr_export.model.forest import Forest


def leaf_finder(forest: Forest, n_columns: int) -> Callable[[Array], Ints]:
    """Equal to `evaluate.leaves(forest, matrix)`: each tree adds its leaf's index to a separate margin."""
    first, margin = forest.leaf_start[:-1], np.arange(forest.n_trees)
    indices = (np.arange(forest.n_leaves) - first[forest.tree_of_leaf]).astype(np.float64)[:, None]
    kernels = []
    for start in range(0, forest.n_trees, fmt.MAX_MARGINS):
        in_kernel = (start <= margin) & (margin < start + fmt.MAX_MARGINS)
        indexed = forest.with_values(
            indices * in_kernel[forest.tree_of_leaf, None], np.where(in_kernel, margin - start, 0)
        )
        kernels.append(
            Kernel(pack(indexed, np.zeros(in_kernel.sum()), n_columns=n_columns, dtype="float64"), "float64")
        )

    def leaves(matrix: Array) -> Ints:
        parts = [kernel.scores(matrix) for kernel in kernels]
        reached: Ints = (parts[0] if len(parts) == 1 else np.hstack(parts)).astype(np.int64)
        reached += first
        return reached

    return leaves
