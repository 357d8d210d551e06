"""Run something that may crash, hang or take all memory in a child process, to learn whether it does."""

import faulthandler
import multiprocessing
import os
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treelr_export.errors import TreeLRError

_WALL_PER_CPU_SECOND = 12  # a busy machine must not make a good file look damaged


class ChildFailedError(Exception):
    """The child crashed or passed a limit. The message says which."""


def run_isolated(task: Callable[[], object], *, cpu_seconds: int, memory_bytes: int) -> None:
    """Run `task` in a child with its output hidden. A TreeLRError that it raises is raised here.

    On Linux the child is forked, which spares it the imports. Elsewhere `task` must be picklable, and only time is
    limited.
    """
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(task, sender, cpu_seconds, memory_bytes))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking beside threads
        child.start()
    sender.close()
    try:
        if not receiver.poll(cpu_seconds * _WALL_PER_CPU_SECOND):
            raise ChildFailedError("reading it does not finish")
        error = receiver.recv()
    except EOFError:
        raise ChildFailedError("reading it crashes or hangs the library that wrote it") from None
    finally:
        child.kill()
        child.join()
        receiver.close()
    if error is not None:
        raise error


def _child(task: Callable[[], object], sender: Any, cpu_seconds: int, memory_bytes: int) -> None:
    faulthandler.disable()
    sys.stdout = sys.stderr = nowhere = open(os.devnull, "w")  # noqa: SIM115
    for stream in (1, 2):
        os.dup2(nowhere.fileno(), stream)
    if sys.platform == "linux":
        _limit(cpu_seconds, memory_bytes)

    def run() -> None:
        try:
            task()
        except TreeLRError as error:
            sender.send(type(error)(str(error)))
        else:
            sender.send(None)

    # OpenMP would wait for ever on the workers of the thread that forked. A new thread has none.
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()


def _limit(cpu_seconds: int, memory_bytes: int) -> None:
    import resource

    inherited = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limits = {resource.RLIMIT_CPU: cpu_seconds, resource.RLIMIT_DATA: inherited + memory_bytes, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)
