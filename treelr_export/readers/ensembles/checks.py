"""What the readers refuse, and how they describe what they accept."""

from types import ModuleType

from treelr_export._format import counted
from treelr_export.errors import TreeLRError, damaged
from treelr_export.model.forest import Forest

MAX_COLUMNS = 5_000_000


def require(condition: object, problem: str) -> None:
    """Refuse the model as damaged unless `condition` holds."""
    if not condition:
        raise damaged(problem)


def unfitted(model: object) -> TreeLRError:
    return TreeLRError(f"The {type(model).__name__} is not fitted. Fit it, save it again and export that.")


def check_columns(n_columns: int) -> int:
    require(n_columns > 0, "it reads no columns")
    if n_columns > MAX_COLUMNS:
        raise TreeLRError(f"The model reads {n_columns:,} columns, but the limit is {MAX_COLUMNS:,}. Train on fewer.")
    return n_columns


def describe(model: object, forest: Forest, *notes: str) -> str:
    """A line such as "XGBClassifier: 100 trees, depth 6"."""
    name = type(model).__name__
    if name == "Booster":
        name = f"{type(model).__module__.partition('.')[0]}.Booster"
    trees = counted(forest.n_trees, "tree")
    return ", ".join([f"{name}: {trees}", f"depth {len(forest.levels)}", *notes])


def release(library: ModuleType) -> tuple[int, ...]:
    """The major and minor version of an imported library."""
    return tuple(map(int, library.__version__.split(".")[:2]))
