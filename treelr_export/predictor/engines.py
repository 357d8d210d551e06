"""The ways to run an exported file in this process. Each takes rows and gives the file's outputs by name."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from treelr_export.data.frames import canonical_csr, is_sparse
from treelr_export.data.values import NUMERIC_KINDS
from treelr_export.errors import TreeLRError
from treelr_export.graph.metadata import Signature
from treelr_export.graph.outputs import specs_of
from treelr_export.graph.partition import Partition, split_at_operator
from treelr_export.graph.protos import ModelProto
from treelr_export.kernel.denormals import flushes_denormals, keeping_denormals
from treelr_export.kernel.packing import engines_of, forcing
from treelr_export.kernel.rows.row_packing import narrowed
from treelr_export.kernel.runtime import Kernel
from treelr_export.model.arrays import Array, Ints
from treelr_export.model.columns import Rows
from treelr_export.predictor.column_scorer import ColumnScorer, may_have_columns
from treelr_export.predictor.fork import PerProcess
from treelr_export.predictor.row_reader import RowReader
from treelr_export.predictor.sparse_rows import SparseScorer
from treelr_export.predictor.tasks import TASK_ROWS, Tasks

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

Outputs: TypeAlias = dict[str, Array]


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
        self.inputs = [value.name for value in proto.graph.input]
        self._outputs = [value.name for value in proto.graph.output]

    def __call__(self, feed: Outputs) -> Outputs:
        session = self._session()
        try:
            results = session.run(self._outputs, {name: feed[name] for name in self.inputs})
        except Exception as error:  # onnxruntime's errors share no other base class
            raise TreeLRError(f"onnxruntime cannot run the model: {str(error)[:300]}. Export it again.") from error
        return dict(zip(self._outputs, results, strict=True))


class StockEngine:
    """onnxruntime without the kernel library, which runs the file's standard operators."""

    def __init__(self, proto: ModelProto, reader: RowReader, threads: int) -> None:
        self.reader, self._session = reader, _Session(proto, threads)

    def __call__(self, X: object, first_row: int = 0) -> Outputs:
        if flushes_denormals():
            with keeping_denormals():
                return self(X, first_row)
        return self._session(self.reader.signature.feed(self.reader.rows(X, first_row)))

    def scores(self, X: object) -> Array:
        return self(X)[self.reader.signature.scores]


class KernelEngine:
    """The kernel, with onnxruntime for any nodes before and after it."""

    def __init__(self, partition: Partition, reader: RowReader, threads: int) -> None:
        self.reader, self._signature, self._partition = reader, reader.signature, partition
        self._front = _Session(partition.front, threads) if partition.front else None
        self._tail = _Session(partition.tail, threads) if partition.tail else None
        self._from_scores = [(spec.name, spec.from_scores) for spec in specs_of(self._signature) if spec.from_scores]
        self._tasks = Tasks(threads)
        self._sparse_scorers: dict[int, SparseScorer] = {}
        self._kernel = Kernel(partition.tables, self._signature.dtype)
        self._gives_scores = partition.sums == self._signature.scores
        self._check_tables()

    def _check_tables(self) -> None:
        signature, kernel = self._signature, self._kernel
        if self._gives_scores and signature.classes and kernel.n_outputs != len(signature.classes):
            raise TreeLRError("The kernel tables in this model are damaged (classes). Export the model again.")
        widths = {name: len(columns) for name, columns in signature.inputs.items()}
        if not self._front and any(width not in (0, widths.get(name)) for name, width in kernel.widths.items()):
            raise TreeLRError("The kernel tables in this model are damaged (inputs). Export the model again.")

    def fast_path(self) -> Callable[[object], Array | None] | None:
        """If there is one, a function that gives the scores of the input that callers with one row mostly pass, with
        the least work, and None for any other: a NumPy array, or for a model that reads text a dict."""
        if self._front or not self._gives_scores:
            return None
        if self._signature.text:
            _ = self._columns.template  # built now, so that the first call does not wait for it
            return self._columns.try_row if self._signature.named else None
        return self._kernel.try_scores if self._tasks.threads == 1 else self._try_small_array

    def _try_small_array(self, X: object) -> Array | None:
        return self._kernel.try_scores(X) if type(X) is np.ndarray and X.ndim and len(X) < 2 * TASK_ROWS else None

    def __call__(self, X: object, first_row: int = 0) -> Outputs:
        outputs = self._run(X, first_row, tail=True)
        for name, compute in self._from_scores:
            outputs[name] = compute(self._signature, outputs[self._signature.scores])
        return {name: outputs[name] for name in self._signature.outputs}

    def scores(self, X: object) -> Array:
        return self._run(X, 0, tail=not self._gives_scores)[self._signature.scores]

    def _run(self, X: object, first_row: int, *, tail: bool) -> Outputs:
        if flushes_denormals():  # the kernel guards itself, but casts and onnxruntime do not
            with keeping_denormals():
                return self._run(X, first_row, tail=tail)
        after, feed = self._tail if tail else None, {}
        if self._front or (after and after.inputs != [self._partition.sums]):
            X = self.reader.rows(X, first_row)
            feed = self._signature.feed(X)
        sums = self._matrix_sums(*self._front(feed).values()) if self._front else self._sums(X, first_row)
        outputs = {self._partition.sums: sums}
        return outputs | after(feed | outputs) if after else outputs

    def _sums(self, X: Any, first_row: int) -> Array:
        """The operator's first output."""
        signature = self._signature
        if is_sparse(X):
            fits = X.shape[1:] in ((len(signature.names),), (signature.n_model_columns,))
            if fits and not signature.text and X.dtype.kind in NUMERIC_KINDS:
                X = canonical_csr(X)
                return self._sparse_sums(X, self.reader.absent_value_in(X))
        elif may_have_columns(X) or (signature.text and isinstance(X, np.ndarray)):
            X = self.reader.kept_columns(X, first_row)
            sums = self._columns.try_row(X) if signature.named and not signature.text else None
            if sums is not None or (sums := self._columns.try_scores(X, first_row)) is not None:
                return sums
        rows = self.reader.rows(X, first_row)
        if signature.text:
            return self._columns.exact_scores(rows)
        return self._matrix_sums(rows.numbers)

    def _matrix_sums(self, matrix: Array) -> Array:
        if self._tasks.threads == 1:
            return self._kernel.scores(matrix)
        sums = np.empty((len(matrix), self._kernel.n_outputs), np.float32)
        self._tasks.map(lambda part: self._kernel.fill(matrix[part], sums[part]), len(matrix))
        return sums

    def _sparse_sums(self, X: Any, absent: float) -> Array:
        sums = np.empty((X.shape[0], self._kernel.n_outputs), np.float32)
        self._tasks.map(partial(self._sparse(X.shape[1]).fill, X, absent, sums), len(sums))
        return sums

    @cached_property
    def _narrow(self) -> tuple[Kernel, Ints]:
        """A kernel whose X has only the columns that are read, and their positions in the file's X."""
        tables, read = narrowed(self._partition.tables)
        return Kernel(tables, self._signature.dtype), read

    def _sparse(self, n_columns: int) -> SparseScorer:
        """A compact file takes matrices of two widths."""
        if n_columns not in self._sparse_scorers:
            kernel, read = self._narrow
            if n_columns != len(self._signature.names):
                read = np.array(self._signature.positions)[read]
            self._sparse_scorers[n_columns] = SparseScorer(kernel, read, n_columns)
        return self._sparse_scorers[n_columns]

    @cached_property
    def _columns(self) -> ColumnScorer:
        kernel, positions = self._kernel, self._kernel.columns["position"]
        if not len(positions):  # its trees read X itself
            kernel, positions = self._narrow
        return ColumnScorer(kernel, positions.tolist(), self.reader, self._tasks)


def every_engine(proto: ModelProto) -> dict[str, Callable[[Rows], Outputs]]:
    """Each path that a row can take through the file, each forced whatever the batch size."""
    signature = Signature.of(proto)
    reader = RowReader(proto, signature)
    stock = StockEngine(proto, reader, 1)
    engines: dict[str, Callable[[Rows], Outputs]] = {}
    if signature.tensor_from is None:
        engines["onnxruntime tree operator"] = stock
    else:
        engines["onnxruntime tree operator"] = partial(_in_batches, stock, signature.tensor_from - 1)
        engines["onnxruntime tensor form"] = partial(_repeated, stock, signature.tensor_from)
    if partition := split_at_operator(proto, signature):
        KernelEngine(partition, reader, 1)  # which checks the tables before they are read
        for name in engines_of(partition.tables):
            forced = replace(partition, tables=forcing(partition.tables, name))
            engines[f"kernel {name}"] = KernelEngine(forced, reader, 1)
    return engines


def _in_batches(engine: StockEngine, size: int, rows: Rows) -> Outputs:
    batches = [engine(rows[start : start + size]) for start in range(0, max(len(rows), 1), size)]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _repeated(engine: StockEngine, size: int, rows: Rows) -> Outputs:
    """Score a batch of at least `size` rows, by repeating the rows."""
    if not 0 < len(rows) < size:
        return engine(rows)
    return {name: output[: len(rows)] for name, output in engine(rows[np.arange(size) % len(rows)]).items()}
