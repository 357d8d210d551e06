"""Run a task in a child process, under limits on time and memory.

`multiprocessing.Process` is not used: it runs the user's script again wherever it spawns, and a pool's worker cannot
start one. `run_isolated` takes the first of three ways that works:

1. Fork, on Linux. The child needs no imports, and has every class that the parent has.
2. Start a new interpreter with the parent's `sys.path`.
3. Run the task in this process, with no limits. This is left for a frozen application, which has no interpreter to
   start, and for a task that needs something that cannot be imported, such as a class of a notebook.
"""

import contextlib
import ctypes
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO

from treelr_export.errors import TreeLRError

_Task = Callable[[], object]

_WALL_PER_CPU_SECOND = 12  # a busy machine must not make a good file look damaged
_STALL_SECONDS = 2
_IMPORT_SECONDS, _IMPORT_BYTES = 30, 2 << 30  # what a new interpreter may spend on importing the libraries
_STARTED = b"treelr-export child started\n"
_BOOTSTRAP = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as m; m._serve()"
_CRASHED = "reading it crashes or hangs the library that wrote it"
_TIMED_OUT = "reading it does not finish"


class ChildFailedError(Exception):
    """The child crashed or passed a limit. The message says which."""


class _NoVerdictError(Exception):
    """This kind of child cannot run the task, which says nothing about the task."""


def run_isolated(task: _Task, *, cpu_seconds: int, memory_bytes: int) -> None:
    """Run a picklable `task` in a child with its output hidden. A TreeLRError that it raises is raised here.

    Elapsed time is limited on every system, CPU time on Linux and macOS, and memory on Linux.
    """
    for run in (_run_forked, _run_spawned) if sys.platform == "linux" else (_run_spawned,):
        with contextlib.suppress(_NoVerdictError):
            return run(task, cpu_seconds, memory_bytes)
    was_frozen = gc.get_freeze_count() > 0
    try:
        task()
    finally:
        if not was_frozen:
            gc.unfreeze()  # a task that expects to end with its process may have frozen the collector


def _run_forked(task: _Task, cpu_seconds: int, memory_bytes: int) -> None:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with receiver, sender:
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking beside threads
                pid = os.fork()
        except (OSError, RuntimeError) as error:  # too little memory to copy this process, or a subinterpreter
            raise _NoVerdictError from error
        if pid == 0:
            try:
                _confine(cpu_seconds, memory_bytes)
                # OpenMP would wait for ever on the workers of the thread that forked. A new thread has none.
                thread = threading.Thread(target=lambda: sender.send(_refusal(task)[0]))
                thread.start()
                thread.join()
            finally:
                os._exit(0)
        try:
            sender.close()
            _wait_for_fork(pid, receiver.poll, cpu_seconds * _WALL_PER_CPU_SECOND)
            refusal = receiver.recv()
        except EOFError:
            raise ChildFailedError(_CRASHED) from None
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):  # where the program ignores SIGCHLD
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    if refusal is not None:
        raise refusal


def _wait_for_fork(pid: int, has_replied: Callable[[float], bool], wall_seconds: int) -> None:
    """A lock that another thread held at the fork, as on a module that it was importing, stays held in the child.

    Such a child stops using CPU time, and is given up.
    """
    deadline, last_ticks = time.monotonic() + wall_seconds, None
    while not has_replied(_STALL_SECONDS):
        if time.monotonic() > deadline:
            raise ChildFailedError(_TIMED_OUT)
        with contextlib.suppress(OSError):  # it has just ended
            ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[11:13]  # utime and stime
            if ticks == last_ticks:
                raise _NoVerdictError
            last_ticks = ticks


def _run_spawned(task: _Task, cpu_seconds: int, memory_bytes: int) -> None:
    wall_seconds = cpu_seconds * _WALL_PER_CPU_SECOND + _IMPORT_SECONDS
    request = task, cpu_seconds + _IMPORT_SECONDS, memory_bytes + _IMPORT_BYTES, wall_seconds
    try:
        child = subprocess.Popen(
            [_interpreter(), "-P", "-c", _BOOTSTRAP],  # -P: import nothing from the current folder meanwhile
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread's buffer would count against the limit
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except OSError as error:
        raise _NoVerdictError from error
    outcomes: list[Exception | None] = []
    # On Windows a pipe has no timeout, so another thread waits on it.
    thread = threading.Thread(target=lambda: outcomes.append(_ask(child.stdin, child.stdout, request)), daemon=True)
    try:
        thread.start()
        thread.join(wall_seconds)
        outcome = outcomes[0] if outcomes else ChildFailedError(_TIMED_OUT)
    finally:
        child.kill()
        child.wait()
    if outcome is not None:
        raise outcome


def _interpreter() -> Path:
    """In a frozen or embedded Python, `sys.executable` may be the user's program, which must not be started again."""
    if not getattr(sys, "frozen", False):
        prefix, (major, minor) = Path(sys.exec_prefix), sys.version_info[:2]
        installed = prefix / "bin" / f"python{major}.{minor}", prefix / "Scripts" / "python.exe", prefix / "python.exe"
        for path in (Path(sys.executable or ""), *installed):
            if path.name.lower().removesuffix(".exe").rstrip("0123456789.tw") == "python" and path.is_file():
                return path
    raise _NoVerdictError


def _ask(requests: IO[bytes] | None, replies: IO[bytes] | None, request: object) -> Exception | None:
    """Send the request to `_serve`, and return what should be raised."""
    assert requests and replies
    outcome: Exception | None = _NoVerdictError()
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), replies, requests:
        pickle.dump([os.fspath(folder) for folder in sys.path if isinstance(folder, str | os.PathLike)], requests)
        requests.flush()
        if any(line.endswith(_STARTED) for line in replies):  # a site's startup code may print first
            outcome = ChildFailedError(_CRASHED)
            pickle.dump(request, requests)
            requests.close()
            outcome = pickle.load(replies)
    return outcome


def _serve() -> None:
    """The main function of a new interpreter."""
    with open(os.dup(1), "wb") as replies:
        replies.write(_STARTED)
        replies.flush()
        outcome: Exception | None
        try:
            task, cpu_seconds, memory_bytes, wall_seconds = pickle.load(sys.stdin.buffer)
        except (ImportError, AttributeError):
            outcome = _NoVerdictError()
        else:
            _confine(cpu_seconds, memory_bytes)
            faulthandler.dump_traceback_later(2 * wall_seconds, exit=True)  # in case the parent is killed
            refusal, lacks_a_name = _refusal(task)
            outcome = _NoVerdictError() if lacks_a_name else refusal
        pickle.dump(outcome, replies)
    os._exit(0)


def _refusal(task: _Task) -> tuple[TreeLRError | None, bool]:
    """The error that the task raises, if any, and whether its cause is a module or attribute that is not there."""
    try:
        task()
    except TreeLRError as error:
        return type(error)(error.message), isinstance(error.__cause__, ImportError | AttributeError)
    return None, False


def _confine(cpu_seconds: int, memory_bytes: int) -> None:
    """Hide this process's output and crashes, and set the limits that the system has."""
    faulthandler.disable()
    sys.stdout = sys.stderr = devnull = open(os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: SIM115
    for stream in (1, 2):
        os.dup2(devnull.fileno(), stream)
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(0x8003)  # or a crash would wait for a click in a dialog
        return
    import resource

    limits = {resource.RLIMIT_CPU: cpu_seconds, resource.RLIMIT_CORE: 0}
    with contextlib.suppress(OSError):  # only Linux has this file
        inherited = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        limits[resource.RLIMIT_DATA] = inherited + memory_bytes
    for kind, limit in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)
