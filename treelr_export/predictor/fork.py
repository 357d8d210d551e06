"""Thread pools that survive a fork. A child has none of its parent's threads, so it makes the pool again."""

import ctypes
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

# Importing onnxruntime 1.32 starts a telemetry thread, and a forked child hangs or aborts at exit as it waits for it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

Pool = TypeVar("Pool")


class PerProcess(Generic[Pool]):
    """An object that has threads. It is made now, and again on its first use in each forked child."""

    def __init__(self, make: Callable[[], Pool]) -> None:
        self._make = make
        self.value: Pool | None = make()
        _instances.add(self)

    def get(self) -> Pool:
        if self.value is None:
            self.value = self._make()
        return self.value


_instances: WeakSet[PerProcess[Any]] = WeakSet()


def _abandon_inherited() -> None:
    for instance in _instances:
        if instance.value is not None:
            # It is never freed, not even at exit: onnxruntime would wait for ever for the threads to end.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance.value))
            instance.value = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_inherited)
