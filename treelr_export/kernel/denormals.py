"""Keep denormal numbers, whatever the thread's floating-point mode.

Any library in the process may turn on denormals-are-zero and flush-to-zero, as onnxruntime's
`session.set_denormal_as_zero` does. The threshold just below 0 is a denormal, so 0 would then go the wrong way.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from llvmlite import ir

from treelr_export.kernel.builder import I32, I64, Builder, Value
from treelr_export.kernel.jit import compile_module, host_triple

(_DENORMAL,) = struct.unpack("<d", struct.pack("<q", 1))  # a literal would be parsed as 0 in that mode


class ModeRegister:
    """The thread's floating-point control register: MXCSR on x86-64, FPCR on ARM."""

    def __init__(self, b: Builder, triple: str) -> None:
        self._b, self._is_x86 = b, triple.startswith("x86_64")
        self.bits = 0  # those that change a result. All are 0 by default
        if self._is_x86:
            self.bits = 1 << 6 | 3 << 13 | 1 << 15  # DAZ, the rounding mode, FTZ
        elif triple.startswith(("aarch64", "arm64")):
            self.bits = 3 | 3 << 22 | 1 << 24  # FIZ and AH, the rounding mode, FZ

    def read(self) -> Value:
        b = self._b
        if not self._is_x86:
            return b.call("llvm.aarch64.get.fpcr", result=I64) if self.bits else b.value(0)
        slot = b.stack(I32)
        b.call("llvm.x86.sse.stmxcsr", slot)
        return slot.get("u4")

    def write(self, value: Value) -> None:
        b = self._b
        if self._is_x86:
            slot = b.stack(I32)
            slot.put("u4", 0, value)
            b.call("llvm.x86.sse.ldmxcsr", slot)
        elif self.bits:
            b.call("llvm.aarch64.set.fpcr", value)


def emit_in_default_mode(b: Builder, triple: str) -> None:
    """Start a function so that, in any other mode, it calls itself in the default mode and then restores the caller's.

    LLVM may move arithmetic across a write of the register, but not out of a call.
    """
    register = ModeRegister(b, triple)
    saved = register.read()
    with b.when((saved & register.bits).differs(0)):
        register.write(saved & ~register.bits)
        result = b.call(b, *b.args)
        register.write(saved)
        b.ret(result)


def flushes_denormals() -> bool:
    """Whether this thread reads or writes denormals as zero."""
    return bool(_DENORMAL + _DENORMAL == 0)


@contextmanager
def keeping_denormals() -> Iterator[None]:
    """Turn off denormals-are-zero and flush-to-zero on this thread, and restore them afterwards. Also a decorator."""
    if not flushes_denormals():
        yield
        return
    saved = swap_mode(0)
    try:
        yield
    finally:
        swap_mode(saved)


def swap_mode(mode: int) -> int:
    """Set this thread's `ModeRegister.bits` to those of `mode`, and return what they were."""
    return int(_compiled_swap()[0](mode))


@cache
def _compiled_swap() -> tuple[Callable[[int], int], object]:
    """The function, and what keeps its code loaded."""
    module = ir.Module("treelr_mode")
    b = Builder(module, "swap_mode", [I64], I64, public=True)
    register = ModeRegister(b, host_triple())
    saved = register.read()
    register.write(saved & ~register.bits | b.args[0] & register.bits)
    b.ret(saved & register.bits)
    address = compile_module(module)
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address("swap_mode")), address
