"""The trial load's child process, in the kinds of program that call `to_onnx(path)`."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import pytest

from treelr_export import TreeLRError
from treelr_export.readers.files import child_process
from treelr_export.readers.files.child_process import ChildFailedError, run_isolated

LIMITS = dict(cpu_seconds=10, memory_bytes=1 << 30)
LOCK = threading.Lock()
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


def report_pid(ballast=b""):
    print("noise")
    with LOCK:
        raise TreeLRError(f"{os.getpid()} {len(ballast)}")


def crash():
    ctypes.CFUNCTYPE(None)(8)() if os.name == "posix" else os.abort()


def runs_in_a_child(ballast=b""):
    with pytest.raises(TreeLRError, match=rf"^\d+ {len(ballast)}$") as raised:
        run_isolated(partial(report_pid, ballast), **LIMITS)
    return int(str(raised.value).split()[0]) != os.getpid()


def cannot_fork(*_):
    raise OSError("Cannot allocate memory")


@pytest.fixture
def spawned(monkeypatch):
    monkeypatch.setattr(os, "fork", cannot_fork, raising=False)


@pytest.fixture(params=[pytest.param("forked", marks=on_linux), "spawned"])
def either(request):
    if request.param == "spawned":
        request.getfixturevalue("spawned")


def test_a_large_task_runs_silently_in_a_child(either, capfd):
    assert runs_in_a_child(bytes(20 << 20))
    assert capfd.readouterr() == ("", "")


def test_a_crash_is_reported(either):
    with pytest.raises(ChildFailedError, match="crashes"):
        run_isolated(crash, **LIMITS)


def test_a_child_that_waits_for_ever_is_stopped(spawned, monkeypatch):
    monkeypatch.setattr(child_process, "_WALL_PER_CPU_SECOND", 0)
    monkeypatch.setattr(child_process, "_IMPORT_SECONDS", 1)
    with pytest.raises(ChildFailedError, match="does not finish"):
        run_isolated(partial(time.sleep, 600), **LIMITS)


@on_linux
def test_a_lock_that_another_thread_holds_does_not_fail_the_task(monkeypatch):
    monkeypatch.setattr(child_process, "_STALL_SECONDS", 0.1)
    with LOCK:
        assert runs_in_a_child()


@on_linux
def test_a_program_may_ignore_its_children(either):
    handler = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert runs_in_a_child()
    finally:
        signal.signal(signal.SIGCHLD, handler)


def test_startup_code_may_print_and_the_current_folder_is_not_imported(spawned, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('welcome', end='', flush=True)")
    (tmp_path / "pickle.py").write_text("raise SystemExit")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setattr(sys, "path", [os.path.abspath(folder) for folder in sys.path])
    monkeypatch.chdir(tmp_path)
    assert runs_in_a_child()


@pytest.mark.parametrize("frozen", [False, True], ids=["embedded", "frozen"])
def test_the_host_program_is_never_started(frozen, spawned, tmp_path, monkeypatch):
    host = tmp_path / "python-service"
    host.write_text(f"#!/bin/sh\ntouch '{tmp_path}/started'\n")
    host.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(host))
    monkeypatch.setattr(sys, "frozen", frozen, raising=False)
    assert runs_in_a_child() != frozen
    assert not (tmp_path / "started").exists()


def test_the_collector_is_left_as_it_was_where_no_child_starts(spawned, monkeypatch):
    monkeypatch.setenv("PYTHONHOME", os.devnull)
    gc.unfreeze()
    run_isolated(gc.freeze, **LIMITS)
    assert gc.get_freeze_count() == 0 and not runs_in_a_child()


SCRIPT = """
import multiprocessing, os, pickle, sys
from concurrent.futures import ThreadPoolExecutor
from treelr_export.readers.files.models import load_models

print("started", flush=True)
sys.path.append("library")
from elsewhere import Imported

class Local:
    pass

for model in (Imported(), Local()):
    model.ballast = "x" * 200_000
    with open(type(model).__name__, "wb") as file:
        pickle.dump(model, file)

def load(name):
    return type(load_models(name, trust=True)).__name__

if hasattr(os, "fork"):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(load, ["Local"]) == ["Local"]

def cannot_fork():
    raise OSError

os.fork = cannot_fork
with ThreadPoolExecutor(2) as threads:
    print(*threads.map(load, ["Imported", "Local"]))
"""


def test_a_script_without_a_main_guard_runs_once_and_loads_its_classes_in_workers(tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library" / "elsewhere.py").write_text("class Imported:\n    pass\n")
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines() == ["started", "Imported Local"], done.stderr
