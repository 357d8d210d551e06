"""GBDT+LR as scikit-learn estimators."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pandas as pd
from joblib import effective_n_jobs
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from treelr_export.data.frames import to_rows
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Floats, Ints
from treelr_export.model.columns import Rows
from treelr_export.readers.source import Source
from treelr_export.training.arguments import checked_frame, checked_weights, column_place
from treelr_export.training.convert import to_source
from treelr_export.training.features import as_frame, time_order
from treelr_export.training.fitted import FORMAT_VERSION, Fitted
from treelr_export.training.fitting import MAX_CLASSES, Examples, Settings, fit
from treelr_export.training.plan import Progress
from treelr_export.training.problem import Task, TrainingError
from treelr_export.training.search import HeadKind


class _TreeLR(BaseEstimator):  # type: ignore[misc]
    model_: Fitted

    def __init__(
        self,
        trees: Any = None,
        *,
        head: HeadKind = "auto",
        held_out: float | None = None,
        C: float | None = None,
        ids: Iterable[str | int] | None = None,
        time: str | int | None = None,
        subsample: float = 1.0,
        n_jobs: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.trees = trees
        self.head = head
        self.held_out = held_out
        self.C = C
        self.ids = ids
        self.time = time
        self.subsample = subsample
        self.n_jobs = n_jobs
        self.random_state = random_state

    def to_source(self) -> Source:
        """The model as the exporter reads it."""
        return self.base_source()

    def base_source(self) -> Source:
        """The model as `fit` left it."""
        check_is_fitted(self)
        classes = tuple(self.classes_.tolist()) if hasattr(self, "classes_") else None
        if classes not in (known := self.model_.sources):
            named = hasattr(self, "feature_names_in_")
            known[classes] = to_source(self.model_, classes, name=type(self).__name__, named=named)
        return known[classes]

    def to_rows(self, X: Any) -> Rows:
        """Rows for the model's columns. Tables are matched by name, so their order and extra columns do not matter."""
        check_is_fitted(self)
        names = [column.name for column in self.model_.columns]
        text = [column.name for column in self.model_.columns if column.is_text]
        named = hasattr(self, "feature_names_in_")
        if (frame := as_frame(X)) is None or not named:
            frame = checked_frame(self, X, reset=False)
            frame.columns = list(self.feature_names_in_) if named else names
        elif not len(frame):
            raise TrainingError("The table has no rows. Pass at least one.")
        try:
            return to_rows(frame, names=names, text=text, named=named)
        except TreeLRError as error:
            raise TrainingError(str(error)) from None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("format_version", None)) not in range(1, FORMAT_VERSION + 1):
            raise TreeLRError(
                f"This {type(self).__name__} was saved in format {version!r}, but this treelr-export reads formats "
                f"1 to {FORMAT_VERSION}. Upgrade treelr-export, or train the model again."
            )
        self.__dict__.update(state)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, progress: Progress | None = None) -> Self:
        """`progress` is called with a description of each step as it starts."""
        self.fit_and_test(X, y, None, sample_weight=sample_weight, progress=progress)
        return self

    def fit_and_test(
        self,
        X: Any,
        y: Any,
        test: Ints | None,
        *,
        refit: bool = True,
        sample_weight: Any = None,
        progress: Progress | None = None,
    ) -> dict[str, Floats]:
        """Tune and fit without the rows at the positions `test`, score those, and with `refit` fit on every row.

        Returns the test rows' scores under "trees + LR", "trees alone" and "LR alone".
        """
        self.__dict__.pop("model_", None)
        frame, name = checked_frame(self, X, reset=True), getattr(y, "name", None)
        if y is None:
            raise TrainingError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        weights = checked_weights(sample_weight, len(frame))
        if len(frame) == 1:
            raise TrainingError("Training needs at least two rows, but got 1 sample.")
        y = column_or_1d(y, warn=True)
        check_consistent_length(frame, y)
        if len(gaps := np.flatnonzero(pd.isna(y))):
            raise TrainingError(f"The target y contains NaN or None, first in row {gaps[0]}. Remove those rows.")
        task, y = self._target(y, weights)
        named = hasattr(self, "feature_names_in_")
        names = list(self.feature_names_in_) if named else [f"x{place}" for place in range(frame.shape[1])]
        wanted = [self.ids] if isinstance(self.ids, str | int) else [] if self.ids is None else self.ids
        ids, order, unused = {column_place("ids", column, names) for column in wanted}, None, None
        if self.time is not None:
            time = column_place("time", self.time, names)
            order = time_order(frame.iloc[:, time], names[time])
            if named:
                del names[time]
                frame, ids = frame[names], {place - (place > time) for place in ids - {time}}
            else:
                unused = time
        examples = Examples(frame, tuple(names), unused, task, y, weights, order)
        trained = fit(examples, self._settings(ids), progress or (lambda step: None), test, refit)
        self.model_, self.validation_ = trained.model, trained.validation
        self.target_name_ = name if isinstance(name, str) else None
        self.online_: Any = None  # what `partial_fit` has learned since
        return trained.tested

    def _settings(self, ids: Iterable[int]) -> Settings:
        return Settings(
            trees=self.trees,
            head=self.head,
            held_out=self.held_out,
            C=self.C,
            ids=tuple(sorted(ids)),
            subsample=self.subsample,
            negative_rate=getattr(self, "negative_rate", 1.0),
            n_threads=effective_n_jobs(self.n_jobs) if self.n_jobs else 0,
            seed=int(check_random_state(self.random_state).randint(2**31 - 1)),
        )

    def _target(self, y: Array, weights: Floats) -> tuple[Task, Array]:
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        return "regression", y


class TreeLRClassifier(ClassifierMixin, _TreeLR):  # type: ignore[misc]
    """Boosted trees with a logistic head, tuned by validation, that export as one ONNX graph.

    Parameters
    ----------
    trees : estimator, None or "none"
        None searches over several shapes of XGBoost trees and blends the best. An unfitted scikit-learn, XGBoost,
        LightGBM or CatBoost ensemble is fitted with its own settings. "none" fits the linear model alone.
    head : "auto", "l2", "l1", "textbook" or "none"
        "auto" keeps what validation shows best. "l2" and "l1" weigh every leaf and label, starting from the trees'
        margins. "textbook" is an untuned logistic regression on the one-hot leaves. "none" leaves the trees alone.
    held_out : float, optional
        The share of rows that the head learns from and the trees do not. By default both learn from all.
    C : float, optional
        The inverse of the head's penalty, as in scikit-learn. By default it is tuned.
    ids : list of names or positions, optional
        Columns of numbers that are labels. Text and category columns always are.
    time : name or position, optional
        A column that orders the rows. Validation then uses the latest. It is not a feature.
    subsample : float
        The share of rows to learn from.
    negative_rate : float
        The share of negative rows to keep. The intercept is corrected, so probabilities stay calibrated.
    learner, online_rate
        How `partial_fit` updates the head.
    n_jobs : int, optional
        Threads for the default trees. None uses every core.
    random_state : int, RandomState or None

    Attributes
    ----------
    validation_ : dict
        Normalized entropy on the validation rows, of the model and of its parts alone.
    """

    def __init__(
        self,
        trees: Any = None,
        *,
        head: HeadKind = "auto",
        held_out: float | None = None,
        C: float | None = None,
        ids: Iterable[str | int] | None = None,
        time: str | int | None = None,
        subsample: float = 1.0,
        negative_rate: float = 1.0,
        learner: str = "per-coordinate",
        online_rate: float | None = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
    ) -> None:
        super().__init__(trees, head=head, held_out=held_out, C=C, ids=ids, time=time, subsample=subsample)
        self.negative_rate = negative_rate
        self.learner = learner
        self.online_rate = online_rate
        self.n_jobs = n_jobs
        self.random_state = random_state

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Update the head from new rows, with the trees frozen. The first call on an unfitted model is `fit`."""
        known = self.classes_ if self.__sklearn_is_fitted__() else np.unique(y)
        if classes is not None and set(np.asarray(classes).tolist()) != set(known.tolist()):
            raise TrainingError(
                f"classes is {np.asarray(classes).tolist()}, but the trees learn from rows of {known.tolist()}. "
                "The first rows must hold every class."
            )
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight)
        rows, y = self.to_rows(X), column_or_1d(y, warn=True)
        check_consistent_length(rows.numbers, y)
        indices = pd.Index(known, dtype=object).get_indexer(y.astype(object))
        if len(strange := np.flatnonzero(indices < 0)):
            raise TrainingError(
                f"Row {strange[0]} has the class {y.tolist()[strange[0]]!r}, but the model knows {known.tolist()}. "
                "Call fit to add a class."
            )
        head = self._online_head()
        head.learn(rows, indices, None if sample_weight is None else checked_weights(sample_weight, len(y)))
        self.online_ = head.state
        return self

    def predict_proba(self, X: Any) -> Floats:
        rows = self.to_rows(X)
        return self.model_.scores(rows) if self.online_ is None else self.to_source().reference(rows).scores

    def predict(self, X: Any) -> Array:
        best = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[best])

    def to_source(self) -> Source:
        base = self.base_source()
        return base if self.online_ is None else self._online_head().to_source()

    def _online_head(self) -> Any:
        from treelr_export.training.online.head import OnlineHead

        return OnlineHead(self.base_source(), self.online_, learner=self.learner, rate=self.online_rate)

    def _target(self, y: Array, weights: Floats) -> tuple[Task, Ints]:
        check_classification_targets(y)
        self.classes_: Array = np.unique(y[weights > 0])
        if len(self.classes_) == 1:
            raise TrainingError(
                f"The target has one class, {self.classes_.tolist()[0]!r}. Training needs at least two."
            )
        if len(self.classes_) > MAX_CLASSES:
            raise TrainingError(
                f"The target has {len(self.classes_):,} classes, but the limit is {MAX_CLASSES}. "
                "If it is a quantity, train a regressor."
            )
        return "binary" if len(self.classes_) == 2 else "multiclass", np.searchsorted(self.classes_, y)


class TreeLRRegressor(RegressorMixin, _TreeLR):  # type: ignore[misc]
    """Boosted trees with a linear head, for squared error. The parameters are those of `TreeLRClassifier`.

    `validation_` holds root mean squared errors.
    """

    def predict(self, X: Any) -> Floats:
        rows = self.to_rows(X)
        return self.model_.scores(rows)[:, 0]
