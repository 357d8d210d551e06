"""The ways to run an exported file in this process. Each takes rows and gives the file's outputs by name."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.graph.metadata import CATEGORY_IDS, Signature
from treelr_export.graph.partition import Partition, split_at_operator
from treelr_export.graph.protos import ModelProto
from treelr_export.kernel.packing import engines_of, forcing
from treelr_export.kernel.runtime import Kernel
from treelr_export.model.arrays import Array
from treelr_export.model.columns import CategoryIds, Rows


def open_session(proto: ModelProto, *, threads: int = 1, plugin: bool = False) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if plugin:
        from treelr_export.kernel.library import kernel_library

        options.register_custom_ops_library(str(kernel_library()))
    try:
        return onnxruntime.InferenceSession(
            proto.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
        )
    except Exception as error:  # onnxruntime's errors share no other base class
        raise TreeLRError(
            f"onnxruntime {onnxruntime.__version__} cannot load the model: {str(error)[:300]}. Export it again."
        ) from error


Outputs: TypeAlias = dict[str, Array]
_TASK_ROWS = 2048  # the fewest that are worth a thread's waking


def best_class(scores: Array) -> Array:
    """The place of each row's first highest score. For two classes `argmax` takes as long as a small model."""
    best: Array = (
        scores.argmax(axis=1)
        if scores.shape[1] != 2 or len(scores) < 128
        else (scores[:, 1] > scores[:, 0]).astype(np.intp)
    )
    return best


class _Session:
    def __init__(self, proto: ModelProto, threads: int) -> None:
        self._session: Any = open_session(proto, threads=threads)
        self._inputs, self._outputs = (
            [value.name for value in values] for values in (proto.graph.input, proto.graph.output)
        )

    def __call__(self, feed: Outputs) -> Outputs:
        try:
            results = self._session.run(self._outputs, {name: feed[name] for name in self._inputs})
        except Exception as error:  # onnxruntime's errors share no other base class
            raise TreeLRError(f"onnxruntime cannot run the model: {str(error)[:300]}. Export it again.") from error
        return dict(zip(self._outputs, results, strict=True))


class StockEngine:
    category_ids: tuple[CategoryIds, ...] = ()  # it takes the labels themselves

    def __init__(self, proto: ModelProto, signature: Signature, threads: int) -> None:
        self._signature, self._session = signature, _Session(proto, threads)

    def __call__(self, rows: Rows) -> Outputs:
        return self._session(self._signature.feed(rows))

    def scores(self, rows: Rows) -> Array:
        return self(rows)[self._signature.scores]


class KernelEngine:
    """The kernel, with onnxruntime for any nodes before and after it."""

    def __init__(self, parts: Partition, signature: Signature, threads: int) -> None:
        self._signature, self._sums, self._threads = signature, parts.sums, threads
        self._front, self._tail = (part and _Session(part, threads) for part in (parts.front, parts.tail))
        self._pool = ThreadPoolExecutor(threads - 1) if threads > 1 else None
        self.kernel = Kernel(parts.tables, signature.dtype)
        self.category_ids, self._read_text = parts.category_ids, parts.read_text
        self.is_whole_model = parts.front is None and parts.sums == signature.scores
        if parts.sums == signature.scores and signature.classes and self.kernel.n_outputs != len(signature.classes):
            raise TreeLRError("The kernel tables in this model are damaged (classes). Export the model again.")

    def with_tables(self, tables: Array) -> "KernelEngine":
        other = copy(self)
        other.kernel = Kernel(tables, self._signature.dtype)
        return other

    def __call__(self, rows: Rows) -> Outputs:
        outputs = self._run(rows, tail=True)
        if self._signature.classes is not None:
            outputs["label"] = self._signature.labels[best_class(outputs["probabilities"])]
        return {name: outputs[name] for name in self._signature.outputs}

    def scores(self, rows: Rows) -> Array:
        return self._run(rows, tail=self._sums != self._signature.scores)[self._signature.scores]

    def try_scores(self, X: Any) -> Array | None:
        """The kernel's quick entry, for an array that is too small to share between threads."""
        return self.kernel.try_scores(X) if type(X) is np.ndarray and X.ndim and len(X) < 2 * _TASK_ROWS else None

    def _run(self, rows: Rows, *, tail: bool) -> Outputs:
        feed = self._signature.feed(rows)
        if self._read_text:
            feed[CATEGORY_IDS] = self._ids_of(rows.text)
        (matrix,) = self._front(feed).values() if self._front else (feed["X"],)
        outputs = {self._sums: self._kernel_scores(matrix)}
        return outputs | self._tail(feed | outputs) if tail and self._tail else outputs

    def _ids_of(self, text: Array) -> Array:
        if text.dtype == object:
            return np.column_stack([self.category_ids[place](text[:, place].tolist()) for place in self._read_text])
        return text if len(self._read_text) == text.shape[1] else text[:, self._read_text]

    def _kernel_scores(self, matrix: Array) -> Array:
        n_tasks = min(self._threads, len(matrix) // _TASK_ROWS)
        if self._pool is None or n_tasks < 2:
            return self.kernel.scores(matrix)
        scores = np.empty((len(matrix), self.kernel.n_outputs), np.float32)
        size = -(-len(matrix) // (n_tasks * 512)) * 512
        own, *others = (slice(start, start + size) for start in range(0, len(matrix), size))
        pending = [self._pool.submit(self.kernel.fill, matrix[part], scores[part]) for part in others]
        self.kernel.fill(matrix[own], scores[own])
        for task in pending:
            task.result()
        return scores


def every_engine(proto: ModelProto) -> dict[str, Callable[[Rows], Outputs]]:
    """Each path that a row can take through the file, whatever the size of the batch that it is given."""
    signature = Signature.of(proto)
    stock, engines = StockEngine(proto, signature, 1), dict[str, Callable[[Rows], Outputs]]()
    if signature.tensor_from is None:
        engines["onnxruntime tree operator"] = stock
    else:
        engines["onnxruntime tree operator"] = partial(_in_batches, stock, signature.tensor_from - 1)
        engines["onnxruntime tensor form"] = partial(_repeated, stock, signature.tensor_from)
    if parts := split_at_operator(proto, signature):
        kernel = KernelEngine(parts, signature, 1)
        engines |= {
            f"kernel {name}": kernel.with_tables(forcing(parts.tables, name)) for name in engines_of(parts.tables)
        }
    return engines


def _in_batches(engine: StockEngine, size: int, rows: Rows) -> Outputs:
    batches = [engine(rows[start : start + size]) for start in range(0, max(len(rows), 1), size)]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _repeated(engine: StockEngine, size: int, rows: Rows) -> Outputs:
    if not 0 < len(rows) < size:
        return engine(rows)
    return {name: output[: len(rows)] for name, output in engine(rows[np.arange(size) % len(rows)]).items()}
