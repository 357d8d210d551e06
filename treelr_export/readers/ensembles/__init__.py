"""Fitted trees of each training library, read into one `Ensemble`. docs/routing.md has each library's rules.

The margins of an `Ensemble` are the library's raw scores (its `decision_function`, where it has one), and the link
does the rest.

xgboost*.py, lightgbm*.py, catboost.py, sklearn_*.py  one reader a library, imported only when needed
trained.py                                            our estimators, where they are a step of a larger model
inputs.py, thresholds.py, common.py                   what the readers share
"""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Any, Literal, TypeAlias

from treelr_export.errors import TreeLRError, damaged
from treelr_export.readers.facts import Fact
from treelr_export.readers.source import Ensemble

Rounds: TypeAlias = Literal["best", "all"] | int

_KINDS = ("Classifier", "Regressor")
_CLASSIC = ("DecisionTree", "ExtraTree", "RandomForest", "ExtraTrees", "GradientBoosting", "AdaBoost", "Bagging")

# (library, class) to the module that reads it. Classes are matched by name, so that no library is imported to rule
# it out, and exactly, since a subclass may predict something else.
_READERS = {
    **{("sklearn", family + kind): "sklearn_trees" for family in _CLASSIC for kind in _KINDS},
    ("sklearn", "RandomTreesEmbedding"): "sklearn_trees",
    **{("sklearn", "HistGradientBoosting" + kind): "sklearn_hist" for kind in _KINDS},
    **{("xgboost", family + kind): "xgboost" for family in ("XGB", "XGBRF") for kind in _KINDS},
    **{("xgboost", name): "xgboost" for name in ("Booster", "XGBModel", "XGBRanker")},
    **{("lightgbm", "LGBM" + kind): "lightgbm" for kind in (*_KINDS, "Ranker", "Model")},
    ("lightgbm", "Booster"): "lightgbm",
    **{("catboost", "CatBoost" + kind): "catboost" for kind in (*_KINDS, "Ranker", "")},
}


def is_ensemble(obj: object) -> bool:
    """Whether this is one of the libraries' tree classes, fitted or not."""
    return _reader(obj) is not None


def read_ensemble(
    obj: Any,
    *,
    missing: float | None = None,
    sparse: bool | None = None,
    rounds: Rounds | None = None,
    category_columns: Collection[str] | None = None,
) -> Ensemble:
    """Read and check fitted trees. Nothing is predicted until their arrays are known to be sound.

    The options are what a library does not save. For XGBoost, `missing` is the value that stood for a missing one in
    training, and `sparse` says whether the rows are sparse, or is None if that is unknown. For LightGBM,
    `category_columns` names the pandas categories among the user's rows.
    """
    reader, name = "trained" if is_ours(obj) else _reader(obj), type(obj).__name__
    if reader is None:
        raise TreeLRError(f"{name} is not a supported tree model. Use scikit-learn, XGBoost, LightGBM or CatBoost.")
    if reader not in ("xgboost", "trained") and missing is not None and not math.isnan(missing):
        raise TreeLRError(f"--missing is for XGBoost, but {name} records what it takes for missing. Leave it out.")
    options: dict[str, dict[str, object]] = {
        "xgboost": {"missing": missing, "sparse": sparse, "stops_at_best": rounds is not None},
        "lightgbm": {"category_columns": category_columns},
    }
    module = import_module(f"{__name__}.{reader}")
    with reading(name):
        stated = None
        if rounds is not None:
            obj, stated = _with_rounds(obj, rounds, module)
        ensemble: Ensemble = module.read(obj, **options.get(reader, {}))
    findings = ensemble.findings if stated is None else (*ensemble.findings, stated)
    return replace(ensemble, findings=findings, estimator=obj if ensemble.estimator is None else ensemble.estimator)


def _with_rounds(obj: Any, rounds: Rounds, reader: ModuleType) -> tuple[Any, Fact]:
    """A copy that predicts with these rounds. A reader's `count_rounds` gives all that a model holds, and the best."""
    name = type(obj).__name__
    n_rounds, n_best = reader.count_rounds(obj) if hasattr(reader, "count_rounds") else (None, None)
    if n_rounds is None:
        raise TreeLRError(f"--rounds is for boosted trees, but {name} has no rounds to choose from. Leave it out.")
    wanted = n_rounds if rounds == "all" else n_best if rounds == "best" else rounds
    if wanted is None:
        raise TreeLRError(f"The {name} records no best round. Pass --rounds a number, or leave it out to use all.")
    if wanted > n_rounds:
        raise TreeLRError(f"--rounds is {wanted:,}, but the {name} holds {n_rounds:,}. Pass that many or fewer.")
    return reader.first_rounds(obj, wanted), Fact("rounds", f"{wanted:,} of {n_rounds:,}", "stated")


def is_ours(obj: object) -> bool:
    """Whether this is a model that this package trained or updated."""
    return not isinstance(obj, type) and callable(getattr(type(obj), "_to_source", None))


def _reader(obj: object) -> str | None:
    return _READERS.get((str(type(obj).__module__).partition(".")[0], type(obj).__qualname__))


@contextmanager
def reading(name: str) -> Iterator[None]:
    """A loaded object can hold anything in any attribute, and each library has exception types of its own."""
    try:
        yield
    except (TreeLRError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0][:200]
        raise damaged(f"{name} cannot be read ({type(error).__name__}: {cause})") from error
