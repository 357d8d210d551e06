"""The ways to run an exported file in this process. Each takes rows and gives the file's outputs by name."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import copy, deepcopy
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.graph.metadata import CATEGORY_IDS, Signature
from treelr_export.graph.outputs import specs_of
from treelr_export.graph.partition import Partition, split_at_operator
from treelr_export.graph.protos import ModelProto
from treelr_export.kernel.denormals import flushes_denormals, keeping_denormals
from treelr_export.kernel.packing import engines_of, forcing
from treelr_export.kernel.runtime import Kernel
from treelr_export.model.arrays import Array
from treelr_export.model.columns import CategoryIds, Rows
from treelr_export.predictor.fork import PerProcess

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

Outputs: TypeAlias = dict[str, Array]
_TASK_ROWS = 2048  # the fewest rows for which waking another thread pays


@keeping_denormals()
def open_session(proto: ModelProto, *, threads: int = 1, plugin: bool = False) -> "InferenceSession":
    """An onnxruntime session on the CPU. `plugin` registers the kernel library."""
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


class _Session:
    def __init__(self, proto: ModelProto, threads: int) -> None:
        if threads > 1:
            self._session = PerProcess(partial(open_session, deepcopy(proto), threads=threads)).get
        else:  # it has no threads, so a forked child can share it
            session = open_session(proto)
            self._session = lambda: session
        self._inputs = [value.name for value in proto.graph.input]
        self._outputs = [value.name for value in proto.graph.output]

    def __call__(self, feed: Outputs) -> Outputs:
        session = self._session()
        try:
            results = session.run(self._outputs, {name: feed[name] for name in self._inputs})
        except Exception as error:  # onnxruntime's errors share no other base class
            raise TreeLRError(f"onnxruntime cannot run the model: {str(error)[:300]}. Export it again.") from error
        return dict(zip(self._outputs, results, strict=True))


class StockEngine:
    """onnxruntime without the kernel library, which runs the file's standard operators."""

    category_ids: tuple[CategoryIds, ...] = ()  # none: it takes the strings themselves

    def __init__(self, proto: ModelProto, signature: Signature, threads: int) -> None:
        self._signature, self._session = signature, _Session(proto, threads)

    def __call__(self, rows: Rows) -> Outputs:
        if flushes_denormals():
            with keeping_denormals():
                return self(rows)
        return self._session(self._signature.feed(rows))

    def scores(self, rows: Rows) -> Array:
        return self(rows)[self._signature.scores]


class KernelEngine:
    """The kernel, with onnxruntime for any nodes before and after it."""

    def __init__(self, partition: Partition, signature: Signature, threads: int) -> None:
        self._signature, self._sums, self._threads = signature, partition.sums, threads
        self._front = _Session(partition.front, threads) if partition.front else None
        self._tail = _Session(partition.tail, threads) if partition.tail else None
        self._from_scores = [(spec.name, spec.from_scores) for spec in specs_of(signature) if spec.from_scores]
        self._pool = PerProcess(partial(ThreadPoolExecutor, threads - 1)) if threads > 1 else None
        self.kernel = Kernel(partition.tables, signature.dtype)
        self.category_ids, self._read_text = partition.category_ids, partition.read_text
        self.is_whole_model = partition.front is None and partition.sums == signature.scores
        if partition.sums == signature.scores and signature.classes and self.kernel.n_outputs != len(signature.classes):
            raise TreeLRError("The kernel tables in this model are damaged (classes). Export the model again.")

    def with_tables(self, tables: Array) -> "KernelEngine":
        other = copy(self)
        other.kernel = Kernel(tables, self._signature.dtype)
        return other

    def __call__(self, rows: Rows) -> Outputs:
        outputs = self._run(rows, tail=True)
        for name, compute in self._from_scores:
            outputs[name] = compute(self._signature, outputs[self._signature.scores])
        return {name: outputs[name] for name in self._signature.outputs}

    def scores(self, rows: Rows) -> Array:
        return self._run(rows, tail=self._sums != self._signature.scores)[self._signature.scores]

    def try_scores(self, X: object) -> Array | None:
        """The kernel's fast path, for an array that is too small to split between threads."""
        return self.kernel.try_scores(X) if type(X) is np.ndarray and X.ndim and len(X) < 2 * _TASK_ROWS else None

    def _run(self, rows: Rows, *, tail: bool) -> Outputs:
        if flushes_denormals():  # the kernel guards itself, but casts and onnxruntime do not
            with keeping_denormals():
                return self._run(rows, tail=tail)
        feed = self._signature.feed(rows)
        if self._read_text:
            feed[CATEGORY_IDS] = self._ids_of(rows.text)
        (matrix,) = self._front(feed).values() if self._front else (feed["X"],)
        outputs = {self._sums: self._kernel_scores(matrix)}
        return outputs | self._tail(feed | outputs) if tail and self._tail else outputs

    def _ids_of(self, text: Array) -> Array:
        if text.dtype == object:
            return np.column_stack([self.category_ids[index](text[:, index].tolist()) for index in self._read_text])
        return text if len(self._read_text) == text.shape[1] else text[:, self._read_text]

    def _kernel_scores(self, matrix: Array) -> Array:
        n_tasks = min(self._threads, len(matrix) // _TASK_ROWS)
        if self._pool is None or n_tasks < 2:
            return self.kernel.scores(matrix)
        scores = np.empty((len(matrix), self.kernel.n_outputs), np.float32)
        size = -(-len(matrix) // (n_tasks * 512)) * 512
        first, *others = (slice(start, start + size) for start in range(0, len(matrix), size))
        pending = [self._pool.get().submit(self.kernel.fill, matrix[part], scores[part]) for part in others]
        self.kernel.fill(matrix[first], scores[first])
        for task in pending:
            task.result()
        return scores


def every_engine(proto: ModelProto) -> dict[str, Callable[[Rows], Outputs]]:
    """Each path that a row can take through the file, each forced whatever the batch size."""
    signature = Signature.of(proto)
    stock = StockEngine(proto, signature, 1)
    engines: dict[str, Callable[[Rows], Outputs]] = {}
    if signature.tensor_from is None:
        engines["onnxruntime tree operator"] = stock
    else:
        engines["onnxruntime tree operator"] = partial(_in_batches, stock, signature.tensor_from - 1)
        engines["onnxruntime tensor form"] = partial(_repeated, stock, signature.tensor_from)
    if partition := split_at_operator(proto, signature):
        kernel = KernelEngine(partition, signature, 1)
        engines |= {
            f"kernel {name}": kernel.with_tables(forcing(partition.tables, name))
            for name in engines_of(partition.tables)
        }
    return engines


def _in_batches(engine: StockEngine, size: int, rows: Rows) -> Outputs:
    batches = [engine(rows[start : start + size]) for start in range(0, max(len(rows), 1), size)]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _repeated(engine: StockEngine, size: int, rows: Rows) -> Outputs:
    """Score a batch of at least `size` rows, by repeating the rows."""
    if not 0 < len(rows) < size:
        return engine(rows)
    return {name: output[: len(rows)] for name, output in engine(rows[np.arange(size) % len(rows)]).items()}
