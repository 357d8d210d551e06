"""Turn LLVM IR into machine code, for this process or for any target, and cache it in the user's cache folder."""

import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs
from llvmlite import ir

from treelr_export.data.atomic import write_bytes
from treelr_export.errors import TreeLRError
from treelr_export.kernel.isa import AVX512, Isa, isas_for

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from a thread that is compiling
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cache
def _start_llvm() -> None:
    """With no assembly parser: llvmlite has only the host's, so inline assembly aborts a build for another CPU."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def host_triple() -> str:
    return str(llvm.get_process_triple())


@cache
def host_isas() -> tuple[Isa, ...]:
    """The instruction sets that this CPU runs, best first."""
    isas = isas_for(host_triple())
    present = llvm.get_host_cpu_features() if len(isas) > 1 else {}
    return tuple(isa for isa in isas if all(present.get(feature) for feature in isa.features))


def _machine(isa: Isa, triple: str | None) -> llvm.TargetMachine:
    """With no triple, a machine for code that this process loads."""
    _start_llvm()
    features = [f"+{feature}" for feature in isa.features]
    if isa is AVX512:
        features.append("-prefer-256-bit")
    options = {"reloc": "pic", "codemodel": "small"} if triple else {"jit": True}
    try:
        target = llvm.Target.from_triple(triple or host_triple())
    except RuntimeError as error:
        raise TreeLRError(
            f"This build of llvmlite cannot compile for {triple}. Build the library on a machine of that kind."
        ) from error
    cpu = {"avx512": "x86-64-v4", "avx2": "x86-64-v3"}.get(isa.name, "")
    return target.create_target_machine(cpu=cpu, features=",".join(features), opt=2, **options)


def object_code(module: ir.Module, isa: Isa, triple: str | None = None) -> bytes:
    with _lock:
        machine = _machine(isa, triple)
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        parsed = llvm.parse_assembly(str(module), llvm.create_context())
        parsed.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        # The IR is already in vectors and unrolled where that pays.
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(parsed, passes)
        return bytes(machine.emit_object(parsed))


def load_object(code: bytes) -> Callable[[str], int]:
    """Load object code into this process. The result gives a function's address, valid while the result lives."""
    with _lock:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(host_isas()[0], None))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
    return lambda name: int(engine.get_function_address(name))


def compile_module(module: ir.Module) -> Callable[[str], int]:
    """Compile a module for this CPU and load it."""
    return load_object(object_code(module, host_isas()[0]))


@cache
def _fingerprint() -> str:
    """A hash of llvmlite's version and of every file in this folder and below: all that emits the kernel."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def cache_folder() -> Path:
    return Path(os.environ.get("TREELR_CACHE") or platformdirs.user_cache_path("treelr-export")) / _fingerprint()


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, from the cache if it is there and intact. A cache that cannot be written only costs time."""
    path = cache_folder() / name
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    built = build()
    with suppress(TreeLRError, OSError):
        write_bytes(path, hashlib.sha256(built).digest() + built)
    return built
