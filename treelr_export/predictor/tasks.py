"""Split a large batch between threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

from treelr_export.predictor.fork import PerProcess

Result = TypeVar("Result")
TASK_ROWS = 2048  # the fewest rows for which waking another thread pays


class Tasks:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = PerProcess(partial(ThreadPoolExecutor, threads - 1)) if threads > 1 else None

    def map(self, task: Callable[[slice], Result], n_rows: int) -> list[Result]:
        """The results for slices that cover the rows. The calling thread takes the first."""
        n_tasks = min(self.threads, n_rows // TASK_ROWS)
        if self._pool is None or n_tasks < 2:
            return [task(slice(0, n_rows))]
        size = -(-n_rows // (n_tasks * 512)) * 512
        first, *others = (slice(start, start + size) for start in range(0, n_rows, size))
        pending = [self._pool.get().submit(task, part) for part in others]
        try:
            results = [task(first)]
        finally:  # the others read the caller's memory
            wait(pending)
        return results + [future.result() for future in pending]
