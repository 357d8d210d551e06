"""How long an exported file takes to score, by engine and batch size."""

import itertools
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pandas as pd
from threadpoolctl import threadpool_limits

from treelr_export._format import duration, table
from treelr_export.data.frames import to_rows
from treelr_export.errors import TreeLRError
from treelr_export.graph.metadata import N_ORDINARY_ROWS, Signature, columns_of, load_model
from treelr_export.model.columns import Rows
from treelr_export.predictor import Predictor
from treelr_export.predictor.engines import open_session
from treelr_export.predictor.inspect import golden_entries
from treelr_export.readers.request import Given, load, sample_of

BATCHES = (1, 16, 128, 1024)
STOCK, PLUGIN, PREDICTOR, PYTHON = "stock", "plugin", "Predictor", "Python"
POOL_ROWS = 8192  # too many for a branch predictor to learn
MAX_BATCH_CELLS = 70_000_000
MAX_THREADS = 1024
MIN_CALLS = 5


@dataclass(frozen=True)
class Timing:
    engine: str
    batch: int
    p50_us: float
    p99_us: float
    rows_per_second: float
    n_calls: int


@dataclass(frozen=True)
class Benchmark:
    timings: tuple[Timing, ...]
    timed: dict[str, str]  # engine to the call that was timed
    cpu: str
    threads: int
    rows: str  # where they came from
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        stock = {timing.batch: timing.p50_us for timing in self.timings if timing.engine == STOCK}
        lines = [
            (
                t.engine,
                f"{t.batch:,}",
                duration(t.p50_us),
                duration(t.p99_us),
                f"{t.rows_per_second:,.0f}",
                _speed(stock[t.batch] / t.p50_us),
            )
            for t in self.timings
        ]
        timings = table(("Engine", "Batch", "p50", "p99", "Rows/s", "Against stock"), lines)
        method = f"{self.conditions()}. Other rows on each call, {self.rows}. Python's call overhead is included."
        return "\n".join([timings, "", method, *(f"{k}: {v}" for k, v in self.timed.items()), *self.notes])

    def conditions(self) -> str:
        return f"{self.cpu}, {self.threads} thread{'s' * (self.threads > 1)}"

    def brief(self) -> list[str]:
        names = {STOCK: "stock onnxruntime", PREDICTOR: "the kernel"}
        return [
            ", ".join(f"{duration(t.p50_us)} at batch {t.batch:,}" for t in self.timings if t.engine == engine)
            + f" on {names.get(engine, engine)}"
            for engine in self.timed
        ] + [f"(p50 from Python; {self.conditions()})"]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Contender:
    name: str
    timed: str
    prepare: Callable[[Rows], Any]  # not timed
    call: Callable[[Any], Any]


def benchmark(
    onnx: Any,
    X: Any = None,
    *,
    batches: Sequence[int] = BATCHES,
    threads: int = 1,
    model: Any = None,
    seconds: float = 0.25,
    layout: str | None = None,
    missing: float | None = None,
    trust: bool | None = None,
    header: bool | None = None,
    progress: Callable[[str], None] | None = None,
) -> Benchmark:
    """Time an exported file, proto or bytes on each engine, for about `seconds` at each batch size.

    `X` holds the rows to score, which are otherwise generated. With `model`, the Python model is timed too;
    `layout`, `missing` and `trust` are then as for `to_onnx`.
    """
    proto = load_model(onnx)
    signature = Signature.of(proto)
    _check_settings(batches, threads, seconds, len(signature.names))
    pool, origin = _pool(proto, X, header, max(POOL_ROWS, 2 * max(batches)))
    contenders, notes = [_session(proto, threads, plugin=False)], []
    if proto.functions:
        try:
            contenders.append(_session(proto, threads, plugin=True))
        except TreeLRError as error:
            notes.append(f"The plugin was not timed. {error}")
    contenders.append(_predictor(proto, threads))
    if model is not None:
        contenders.append(_python(Given(model, layout=layout, missing=missing, trust=trust), signature, pool[:8]))
    with threadpool_limits(threads):
        timings = tuple(_timings(contenders, pool, batches, seconds, progress))
    return Benchmark(timings, {c.name: c.timed for c in contenders}, cpu_name(), threads, origin, tuple(notes))


def glance(proto: onnx.ModelProto) -> Benchmark:
    """A rough figure in a fraction of a second, with no need for a linker."""
    contenders = [_session(proto, 1, plugin=False)]
    if proto.functions:
        contenders.append(_predictor(proto, 1))
    pool, origin = _pool(proto, None, None, 2048)
    timings = tuple(_timings(contenders, pool, (1, 1024), 0.03, None))
    return Benchmark(timings, {c.name: c.timed for c in contenders}, cpu_name(), 1, origin)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if os.access(info, os.R_OK) else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _speed(ratio: float) -> str:
    return f"{ratio:,.1f}x" if ratio >= 0.5 else f"1/{1 / ratio:,.0f}"


def _check_settings(batches: Sequence[int], threads: int, seconds: float, n_columns: int) -> None:
    largest = MAX_BATCH_CELLS // max(n_columns, 16)
    if not len(batches) or not all(1 <= batch <= largest for batch in batches):
        raise TreeLRError(f"Batch sizes must lie between 1 and {largest:,} for this model, as in 1,16,128,1024.")
    if not 1 <= threads <= MAX_THREADS:
        raise TreeLRError(f"The number of threads is {threads}, but it must lie between 1 and {MAX_THREADS:,}.")
    if not 0 < seconds < float("inf"):
        raise TreeLRError(f"The time for each measurement is {seconds}, but it must be a number of seconds above 0.")


def _timings(
    contenders: Sequence[Contender],
    pool: Rows,
    batches: Sequence[int],
    seconds: float,
    progress: Callable[[str], None] | None,
) -> Iterator[Timing]:
    for batch, contender in itertools.product(sorted(set(batches)), contenders):
        if progress:
            progress(f"Timing {contender.name} at batch {batch:,}")
        # Slow calls get through few inputs, and a data frame is slow to make.
        inputs, deadline = [], time.perf_counter() + seconds
        for start in range(0, len(pool) - batch + 1, batch):
            inputs.append(contender.prepare(pool[start : start + batch]))
            if len(inputs) > 1 and time.perf_counter() > deadline:
                break
        turns = itertools.cycle(inputs)
        _run(contender.call, turns, seconds / 5, 1)  # warm up
        micros = np.array(_run(contender.call, turns, seconds, MIN_CALLS)) / 1e3
        p50, p99 = np.percentile(micros, [50, 99]).tolist()
        yield Timing(contender.name, batch, p50, p99, float(batch * 1e6 / micros.mean()), len(micros))


def _run(call: Callable[[Any], Any], inputs: Iterator[Any], seconds: float, min_calls: int) -> list[int]:
    """The nanoseconds of each call."""
    clock, taken = time.perf_counter_ns, list[int]()
    deadline = clock() + seconds * 1e9
    while len(taken) < min_calls or clock() < deadline:
        rows = next(inputs)
        start = clock()
        call(rows)
        taken.append(clock() - start)
    return taken


def _pool(proto: onnx.ModelProto, X: Any, header: bool | None, n_rows: int) -> tuple[Rows, str]:
    signature, rng = Signature.of(proto), np.random.default_rng(0)
    if X is not None:
        rows = sample_of(X, header).rows(columns_of(proto), signature.named)
        rows, origin = rows[np.resize(rng.permutation(len(rows)), n_rows)], "taken from your data"
    elif entries := golden_entries(proto):
        rows = to_rows([entry["cells"] for entry in entries], names=signature.names, text=signature.text)
        rows = rows[:N_ORDINARY_ROWS]
        mixed = (np.take_along_axis(a, rng.integers(len(a), size=(n_rows, a.shape[1])), 0) for a in vars(rows).values())
        rows, origin = Rows(*mixed), "generated from the model's thresholds (--data gives truer figures)"
    else:
        n_text = len(signature.text)
        rows = Rows(rng.normal(size=(n_rows, len(signature.names) - n_text)), np.full((n_rows, n_text), "", object))
        origin = "of random numbers, since the file has no golden rows (--data gives truer figures)"
    with np.errstate(over="ignore"):
        return Rows(np.ascontiguousarray(rows.numbers, signature.dtype), rows.text), origin


def _session(proto: onnx.ModelProto, threads: int, *, plugin: bool) -> Contender:
    signature, session = Signature.of(proto), open_session(proto, threads=threads, plugin=plugin)
    timed = f"InferenceSession.run on onnxruntime {onnxruntime.__version__}" + " with the kernel library" * plugin
    return Contender(PLUGIN if plugin else STOCK, timed, signature.feed, partial(session.run, [signature.scores]))


def _predictor(proto: onnx.ModelProto, threads: int) -> Contender:
    predictor = Predictor(proto, threads=threads)
    signature, engine = predictor.signature, "the kernel" if predictor.engine == "kernel" else "onnxruntime"
    call = predictor.predict if signature.classes is None else predictor.predict_proba
    timed = f"Predictor.{'predict' if signature.classes is None else 'predict_proba'} on {engine}"
    return Contender(PREDICTOR, timed, lambda rows: rows if signature.text else rows.numbers, call)


def _python(given: Given, signature: Signature, trial: Rows) -> Contender:
    """The model's own method where it has one that takes these rows, and otherwise its parts in turn."""
    model, trust = load(given.model, given.trust)
    method = "predict" if signature.classes is None else "predict_proba"
    numeric = signature.numeric

    def native(rows: Rows) -> Any:
        if not signature.named and not signature.text:
            return rows.numbers
        text = pd.DataFrame(rows.text, columns=signature.text)
        return pd.DataFrame(rows.numbers, columns=numeric).join(text.mask(text == ""))[list(signature.names)]

    try:
        getattr(model, method)(native(trial))
        return Contender(PYTHON, f"{type(model).__name__}.{method}", native, getattr(model, method))
    except Exception:  # it has no such method, or the user's library wants the rows in another form
        source, _ = Given(model, layout=given.layout, missing=given.missing, trust=trust).read()
    if [column.name for column in source.scorer.columns] != list(signature.names):
        raise TreeLRError("The Python model has other columns than the file. Give the model that it was exported from.")
    return Contender(PYTHON, "the model's parts, each run by its own library", lambda rows: rows, source.reference)
