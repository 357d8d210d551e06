"""The tree families that the command line offers by name, each with settings that suit a head."""

from importlib import import_module
from typing import Any

from treelr_export.training.problem import Task, TrainingError

_FAMILIES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "gradient-boosting": ("sklearn.ensemble", "GradientBoosting", {}),
    "hist-gradient-boosting": ("sklearn.ensemble", "HistGradientBoosting", {}),
    "random-forest": ("sklearn.ensemble", "RandomForest", {"max_leaf_nodes": 128, "min_samples_leaf": 5}),
    "adaboost": ("sklearn.ensemble", "AdaBoost", {}),
    "bagging": ("sklearn.ensemble", "Bagging", {"n_estimators": 30, "max_samples": 0.2}),
    "lightgbm": ("lightgbm", "LGBM", {"verbose": -1}),
    "catboost": ("catboost", "CatBoost", {"verbose": 0, "allow_writing_files": False}),
}


def named_trees(name: str, task: Task) -> Any:
    """The estimators' `trees` parameter for a family's name, "xgboost" (the default search) or "none"."""
    if name in ("xgboost", "none"):
        return None if name == "xgboost" else name
    module, family, settings = _FAMILIES[name]
    try:
        library = import_module(module)
    except ImportError:
        raise TrainingError(f"--trees {name} needs that library. Install it with: pip install {module}") from None
    return getattr(library, family + ("Regressor" if task == "regression" else "Classifier"))(**settings)
