"""Train every model on one split, and gather what the report shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.graph.build import build_model
from treelr_export.model.arrays import Array, Floats, Ints
from treelr_export.model.columns import Rows
from treelr_export.model.prune import prune
from treelr_export.predictor import Predictor
from treelr_export.predictor.benchmark import PREDICTOR, STOCK, benchmark, cpu_name
from treelr_export.training.compare import quality
from treelr_export.training.compare.contenders import TREES_ALONE, Contender, contenders, sweep_rounds, sweep_trees
from treelr_export.training.compare.groups import parse_groups
from treelr_export.training.compare.importance import gain_shares, importances, permutation_rises
from treelr_export.training.compare.result import Ablation, Comparison, Latency, Model, Size
from treelr_export.training.dataset import Prepared
from treelr_export.training.features import time_order
from treelr_export.training.online.replay import Replay, replay
from treelr_export.training.plan import Progress
from treelr_export.training.problem import divide

MAX_ROWS = 100_000
BATCH = 1024
_SECONDS = 0.03  # for each timing
_REPLAY_ROUNDS = 100
_FEW_ROWS = 10


def compare(
    table: Prepared,
    *,
    groups: Sequence[str] = (),
    max_rows: int = MAX_ROWS,
    seed: int = 0,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """`groups` are written `NAME=COLUMN,COLUMN`. Models learn from a sample of `max_rows` rows if there are more."""
    left_out = parse_groups(groups, [name for name in table.X.columns if name != table.time])
    train, test = table.split(seed)
    notes = []
    if len(train) > max_rows:
        notes.append(f"The training rows are sampled from {len(train):,}. Raise --max-rows to use more.")
        train = train[divide(table.y[train], max_rows / len(train), seed)[1]]
    trial = _Trial(table, train, test, {"random_state": seed, "n_jobs": threads}, progress or (lambda step: None))
    if trial.labels and (counts := np.bincount(trial.y, minlength=len(trial.labels))).min() < _FEW_ROWS:
        rarest = trial.labels[counts.argmin()]
        notes.append(
            f"The test rows hold {counts.min()} of class {rarest!r}, too few to trust the figures or intervals."
        )
    order = np.arange(len(test)) if table.time else np.random.default_rng(seed).permutation(len(test))
    jackknife = quality.Jackknife(trial.y, order)

    n_cells = len(train) * table.X.shape[1]
    *others, ours = contenders(regression=trial.regression, n_margins=trial.n_margins, n_cells=n_cells, threads=threads)
    default = trial.fit(ours.name)
    reference = trial.scores(default)
    models, with_trees = [], default
    for contender in others:
        try:
            model = trial.fit(contender.name, **contender.settings)
        except TreeLRError as error:
            notes.append(f"{contender.name} is left out. {error}")
            continue
        models.append(_judge(contender, model, trial, jackknife, reference))
        if contender.name == TREES_ALONE and not default.model_.members:
            with_trees = model
            notes.append("The default model kept no trees, so importance by gain is that of the trees alone.")
    models.append(_judge(ours, default, trial, jackknife, reference))

    trial.progress("Shuffling each column")
    predictor, columns = Predictor(_graph(default)), default.model_.columns

    def score(rows: Rows) -> Floats:
        found = predictor.predict(rows)[:, None] if trial.regression else predictor.predict_proba(rows)
        return trial.for_every_class(default, found)

    rises, n_shuffled_rows = permutation_rises(score, columns, default.to_rows(trial.X), trial.y, seed)
    return Comparison(
        target=table.target,
        task=table.task,
        classes=trial.labels,
        n_train_rows=len(train),
        n_test_rows=len(test),
        time=table.time,
        seed=seed,
        readings=table.readings,
        models=tuple(models),
        sizes=tuple(_size(trial, rounds) for rounds in sweep_rounds(trial.n_margins)),
        importances=importances(columns, gain_shares(with_trees.model_), rises),
        n_shuffled_rows=n_shuffled_rows,
        ablations=tuple(_ablations(trial, left_out, jackknife, reference)),
        replay=_replay(trial, notes) if table.time else None,
        timing=f"Latency is the median call from Python at batch {BATCH:,}, on one thread of {cpu_name()}.",
        notes=tuple(notes),
    )


@dataclass(eq=False)
class _Trial:
    """One split of a table, and the settings that every model on it shares."""

    table: Prepared
    train: Ints
    test: Ints
    settings: dict[str, Any]
    progress: Progress

    def __post_init__(self) -> None:
        self.X, self.y = self.table.X.iloc[self.test], self.table.y[self.test]
        classes = self.table.classes
        self.regression = classes is None
        self.labels = () if classes is None else tuple(map(str, classes.tolist()))
        self.n_margins = len(self.labels) if len(self.labels) > 2 else 1

    def fit(self, name: str, *, without: Sequence[str] = (), **settings: Any) -> Any:
        ids = [column for column in self.table.ids if column not in without]
        model = self.table.estimator(ids=ids, **self.settings, **settings)
        X, y = self.table.X.iloc[self.train].drop(columns=list(without)), self.table.y[self.train]
        return model.fit(X, y, progress=lambda step: self.progress(f"{name}: {step}"))

    def scores(self, model: Any) -> Floats:
        found = model.predict(self.X)[:, None] if self.regression else model.predict_proba(self.X)
        return self.for_every_class(model, found)

    def for_every_class(self, model: Any, scores: Array) -> Floats:
        """A class that the training rows lack gets no chance."""
        if self.regression:
            return scores.astype(np.float64)
        spread = np.zeros((len(scores), len(self.labels)))
        spread[:, model.classes_] = scores
        return spread

    def latency(self, model: Any) -> Latency:
        self.progress("Timing")
        timings = benchmark(_graph(model), self.X.iloc[: 8 * BATCH], batches=[BATCH], seconds=_SECONDS).timings
        micros = {timing.engine: timing.p50_us / BATCH for timing in timings}
        return Latency(micros[PREDICTOR], micros[STOCK])


def _graph(model: Any) -> Any:
    """The graph that an export would write. It is only run here, so its parity is not proved."""
    scorer = prune(model.to_source().scorer)
    return build_model(scorer, dtype=scorer.dtype, source={})


def _n_trees(model: Any) -> int:
    return sum(member.ensemble.scorer.forest.n_trees for member in model.model_.members)


def _judge(contender: Contender, model: Any, trial: _Trial, jackknife: quality.Jackknife, reference: Floats) -> Model:
    scores = trial.scores(model)
    return Model(
        name=contender.name,
        description=contender.description,
        n_trees=_n_trees(model),
        figures=quality.figures(jackknife, scores),
        against_default=jackknife.change(scores, reference),
        latency=trial.latency(model),
        classes=() if trial.regression else quality.by_class(trial.y, scores, trial.labels),
        roc=None if trial.regression else quality.roc(trial.y, scores),
        reliability=quality.reliability(trial.y, scores),
    )


def _size(trial: _Trial, rounds: int) -> Size:
    """One fit gives both figures: the trees under the head still predict for themselves."""
    trees = sweep_trees(rounds, regression=trial.regression, threads=trial.settings["n_jobs"])
    model = trial.fit(f"Sweep, up to round {rounds}", trees=trees, head="l2")
    (member,) = model.model_.members
    alone = member.own_scores(member.features(model.model_.matrix(model.to_rows(trial.X))))
    losses = (quality.loss(trial.y, scores) for scores in (trial.for_every_class(model, alone), trial.scores(model)))
    return Size(_n_trees(model), next(losses), next(losses), trial.latency(model))


def _ablations(
    trial: _Trial, groups: Mapping[str, tuple[str, ...]], jackknife: quality.Jackknife, reference: Floats
) -> list[Ablation]:
    found = []
    for name, columns in groups.items():
        scores = trial.scores(trial.fit(f"Without {name}", without=columns))
        found.append(
            Ablation(name, columns, jackknife.estimate(quality.loss, scores), jackknife.change(scores, reference))
        )
    return found


def _replay(trial: _Trial, notes: list[str]) -> Replay | None:
    """Quick trees stand in for the default, since the model is trained again for every period."""
    table = trial.table
    assert table.time is not None
    if trial.regression:
        notes.append("There is no replay over time, since online updates are for classifiers.")
        return None
    # Both sides of the split are thinned alike, so that the periods stay even in time.
    order = time_order(table.X[table.time], table.time)
    share = len(trial.train) / (len(order) - len(trial.test))
    rows = order[np.linspace(0, len(order) - 1, round(share * len(order))).astype(np.int64)]
    rounds = min(_REPLAY_ROUNDS, sweep_rounds(trial.n_margins)[-1])
    trees = sweep_trees(rounds, regression=False, threads=trial.settings["n_jobs"])
    X = table.X.iloc[rows]
    try:
        return replay(
            table.estimator(trees=trees, **trial.settings), X, table.y[rows], X[table.time], progress=trial.progress
        )
    except TreeLRError as error:
        notes.append(f"There is no replay over time. {error}")
        return None
