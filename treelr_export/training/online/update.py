"""Update a saved model from a file of new rows, and write it back beside its refreshed, verified graph."""

import copy
import hashlib
import os
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from treelr_export._format import counted, listing, table, titled
from treelr_export.data.atomic import replacing
from treelr_export.data.column_names import listed, search
from treelr_export.data.frames import to_frame
from treelr_export.data.model_rows import stream_rows
from treelr_export.data.tables import TableFile, open_table, reading
from treelr_export.errors import TreeLRError, names_arguments
from treelr_export.export.pipeline import Export, GraphOptions, export_model
from treelr_export.graph.metadata import Signature, load_model
from treelr_export.graph.outputs import EXTRA_OUTPUTS
from treelr_export.model.arrays import Array, Dtype, Ints
from treelr_export.model.columns import Rows
from treelr_export.model.scorer import Scorer
from treelr_export.readers.options import ReadOptions, read_options
from treelr_export.readers.read import load
from treelr_export.training.online.base import check_scorable
from treelr_export.training.online.guards import Tally, UpdateMetrics, UpdateRefused
from treelr_export.training.online.head import OnlineHead
from treelr_export.training.online.learners import BOPR
from treelr_export.training.online.updated import UpdatedModel
from treelr_export.training.target import class_indices

_PARITY_ROWS = 2000  # of the new rows, checked beside the generated ones
_FILES_REMEMBERED = 10_000


@dataclass(frozen=True, eq=False)
class Update:
    """What `update` learned and wrote."""

    n_rows: int
    n_rows_since_training: int
    old: UpdateMetrics
    new: UpdateMetrics  # of each row just before it was learned
    learner: str
    rates: tuple[tuple[float, float, float], ...]  # mixing weight and learning rates for leaves and IDs; largest first
    n_categories: dict[str, int]  # in each ID column's vocabulary
    refusal: str | None  # why the update would have been refused without `force`
    output: Path
    onnx: Path
    export: Export

    def to_dict(self) -> dict[str, object]:
        return {
            "n_rows": self.n_rows,
            "n_rows_ever": self.n_rows_since_training,
            "old": self.old.to_dict(),
            "new": self.new.to_dict(),
            "learner": self.learner,
            "rates": [dict(zip(("share", "leaf_rate", "id_rate"), rate, strict=True)) for rate in self.rates],
            "n_labels": self.n_categories,
            "overruled": self.refusal,
            "output": str(self.output),
            "onnx": str(self.onnx),
            "export": self.export.to_dict(),
        }

    def __str__(self) -> str:
        def figures(metrics: UpdateMetrics) -> list[str]:
            return [f"{metrics.ne:.4f}", f"{metrics.log_loss:.4f}", f"{metrics.calibration:.3f}"]

        def rate_line(mixing_weight: float, leaf_rate: float, id_rate: float) -> str:
            line = f"{mixing_weight:4.0%} at {leaf_rate:.3g}"
            if self.n_categories and id_rate != leaf_rate:
                return f"{line} for leaves and {id_rate:.3g} for IDs"
            return line if leaf_rate else f"{line} (the model as trained)"

        largest_first = sorted(self.n_categories.items(), key=lambda item: item[1], reverse=True)
        vocabularies = [f"{count:,} in {name!r}" for name, count in largest_first]
        header = "", "NE", "log loss", "calibration"
        scores = table(header, [["old model", *figures(self.old)], ["new model", *figures(self.new)]]).splitlines()
        learned = f"{counted(self.n_rows, 'row')}, {self.n_rows_since_training:,} since training, with {self.learner}"
        fields = [
            ("Learned", [learned]),
            ("Scored", [*scores, "each row was scored before it was learned"]),
            (
                "Prior" if self.learner == BOPR else "Rate",
                [rate_line(*rate) for rate in self.rates if rate[0] >= 0.005],
            ),
            ("IDs", [listing(vocabularies, 4)] if vocabularies else []),
            ("Forced", [self.refusal] if self.refusal else []),
            *self.export.parity.fields(),
            ("Wrote", [f"{self.output} and {self.onnx}"]),
        ]
        return titled(fields)


@names_arguments(max_labels="max_categories")
def update(
    model: object,
    rows: str | os.PathLike[str],
    output: str | os.PathLike[str],
    onnx: str | os.PathLike[str],
    *,
    options: ReadOptions | None = None,
    header: bool | None = None,
    target: str | None = None,
    learner: str | None = None,
    rate: float | None = None,
    max_categories: int | None = None,
    negative_rate: float = 1.0,
    dtype: Dtype | None = None,
    force: bool = False,
    progress: Callable[[str, float | None], None] = lambda stage, done: None,
) -> Update:
    """Learn from `rows` in their order, then write the model to `output` and its graph to `onnx`.

    `negative_rate` is the fraction of negatives that down-sampling kept. Unless `force` is set, `UpdateRefused` is
    raised for rows that look broken or make the model worse. After any error, the files are as they were.
    """
    if not 1e-6 <= negative_rate <= 1:
        raise TreeLRError(
            f"--negative-rate is {negative_rate}, but must be the fraction of negatives kept, such as 0.1."
        )
    rows, output, onnx = Path(rows), Path(output), Path(onnx)
    progress("Loading", None)
    updated = _updatable(model, options or ReadOptions(), output)
    head = OnlineHead(updated._base_source(), updated.online_)
    old = head.scorer()
    head = OnlineHead(
        head.base, copy.deepcopy(updated.online_), learner=learner, rate=rate, max_categories=max_categories
    )
    state, classes = head.state, old.classes or ()
    if negative_rate < 1 and len(classes) > 2:
        raise TreeLRError(f"--negative-rate needs two classes, but the model has {len(classes)}. Leave it out.")

    target = target or updated.target_name_
    names = [column.name for column in old.columns]
    file = open_table(rows, header=header, hints=[*names, target] if target else names)
    target = _target_column(file, old, target)
    digest = _digest(rows)
    is_repeat = digest in state.learned_files
    if is_repeat and not force:
        raise _refused(f"The model has already learned from {rows}, or from a file with the same contents.")
    tally, last_rows = Tally(len(classes)), None
    for block, y, done in _labelled_rows(file, head, target):
        weights = np.where(y == 0, 1 / negative_rate, 1.0)
        tally.add(y, weights, head.learn(block, y, weights, old=old))
        last_rows = block[-_PARITY_ROWS:]
        progress("Learning", done)
    if last_rows is None:
        raise TreeLRError(f"{rows} holds no rows, so there is nothing to learn. The model is as it was.")
    refusal = tally.fault()
    if refusal and not force:
        raise _refused(refusal)

    if not is_repeat:
        state.learned_files = [*state.learned_files, digest][-_FILES_REMEMBERED:]
    updated.online_, updated.target_name_ = state, target
    if not isinstance(updated, UpdatedModel):  # so that `partial_fit` goes on as this update did
        updated.learner, updated.online_rate = state.learner, state.rate
    saved = _pickled(updated)
    with np.errstate(over="ignore"):  # the parity check takes the numbers as the model reads them
        rounded = last_rows.numbers.astype(old.dtype).astype(np.float64) + 0.0
    frame = to_frame(old.columns, Rows(rounded, last_rows.text))
    graph = _options_of(onnx, old)
    graph = replace(graph, dtype=dtype or graph.dtype)
    export = export_model(updated, read_options(frame), graph, lambda stage: progress(stage, None))
    # Both are written out before either is renamed, and the graph goes first. A crash between the two leaves the
    # old learner, so running the same update again writes the same pair.
    with replacing(output) as pickle_draft:
        pickle_draft.write_bytes(saved)
        export = export.save(onnx)
    old_metrics, new_metrics = tally.metrics()
    return Update(
        n_rows=tally.n_rows,
        n_rows_since_training=state.n_rows,
        old=old_metrics,
        new=new_metrics,
        learner=state.learner,
        rates=_rates(head),
        n_categories={old.columns[ids.column].name: len(ids.weight_indices) for ids in state.vocabularies},
        refusal=refusal,
        output=output,
        onnx=onnx,
        export=export,
    )


def _updatable(saved: Any, options: ReadOptions, output: Path) -> Any:
    """A `TreeLRClassifier` or an `UpdatedModel` that may be changed."""
    model, options = load(saved, options)
    if hasattr(model, "_base_source") and hasattr(model, "online_"):
        if any(stated is not None for stated in (options.sample, options.layout, options.missing)):
            raise TreeLRError("This model records how it is read. Leave out --data, --expect, --layout and --missing.")
        return copy.copy(model)
    if model is not saved and output.exists():
        paths = saved if isinstance(saved, list | tuple) else [saved]
        if any(output.samefile(path) for path in paths):
            raise TreeLRError(
                f"{output} is your own model, and an updated one is saved in another form, which your code may not "
                "read. Choose another name for the output; later updates can replace that file."
            )
    return UpdatedModel(model, options)


def _target_column(file: TableFile, scorer: Scorer, target: str | None) -> str:
    """The stated target, or else the column that `join` writes by default."""
    if target and search([target], [column.name for column in scorer.columns]) != [None]:
        raise TreeLRError(f"The model reads column {target!r}, so it cannot be the target. Check --target.")
    name = target or "click"
    if search([name], file.names) == [None]:
        missing = f"has no column {target!r}" if target else "has a target that the model does not know by name"
        raise TreeLRError(f"{file.path} {missing}. Name it with --target. The table has {listed(file.names)}.")
    return name


def _labelled_rows(file: TableFile, head: OnlineHead, target: str) -> Iterator[tuple[Rows, Ints, float]]:
    """Blocks of rows, their class indices, and the fraction of the file that has been read."""
    scorer = head.base.scorer
    classes: Array = np.array(scorer.classes, object)
    for rows, block in stream_rows(file, head.scorer().columns, named=head.base.named, beside=[(target, "text")]):
        if not len(rows):
            continue
        with reading(file.path):
            codes, labels = pd.factorize(block.columns[0].to_pandas())
            if (codes < 0).any():
                row = block.rows[codes.argmin()]
                raise TreeLRError(f"Column {target!r} is empty in row {row}. Label the row, or remove it.")
            check_scorable(scorer, rows, block.rows)
            y = class_indices(np.asarray(labels, object), classes)[codes]
        yield rows, y, block.done


def _digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _refused(cause: str) -> UpdateRefused:
    return UpdateRefused(f"The update was refused. {cause}\nNo file was changed. To update all the same, pass --force.")


def _pickled(model: object) -> bytes:
    try:
        return pickle.dumps(model, protocol=5)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TreeLRError(f"The model cannot be pickled again ({error}). Define its parts in a module.") from error


def _options_of(onnx: Path, scorer: Scorer) -> GraphOptions:
    """How the graph that is being replaced was exported, so that a service finds the same inputs and outputs."""
    try:
        proto = load_model(onnx)
        signature = Signature.of(proto)
    except TreeLRError:
        return GraphOptions()
    if list(signature.names) != [column.name for column in scorer.columns]:
        return GraphOptions()
    outputs = tuple(name for name in EXTRA_OUTPUTS if name in signature.outputs)
    return GraphOptions(signature.dtype, outputs, plain=not proto.functions)


def _rates(head: OnlineHead) -> tuple[tuple[float, float, float], ...]:
    """`Update.rates`, with candidates that have the same learning rates added together."""
    totals: dict[tuple[float, float], float] = {}
    for mixing_weight, (leaf_rate, id_rate) in zip(head.mixing_weights(), head.candidate_rates, strict=True):
        rates = float(leaf_rate), float(id_rate if head.state.vocabularies else leaf_rate)
        totals[rates] = totals.get(rates, 0) + float(mixing_weight)
    return tuple(sorted(((total, *rates) for rates, total in totals.items() if total), reverse=True))
