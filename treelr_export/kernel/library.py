"""Link the plugin into a shared library, for this machine or another."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from treelr_export.data.atomic import replacing
from treelr_export.errors import TreeLRError
from treelr_export.kernel.cache import cache_folder
from treelr_export.kernel.emit.core import emit_core
from treelr_export.kernel.emit.plugin import emit_plugin
from treelr_export.kernel.isa import isas_for
from treelr_export.kernel.jit import object_code


@dataclass(frozen=True)
class _System:
    triple: str  # LLVM's, after the architecture
    zig: str
    file_name: str
    flags: tuple[str, ...]


# nodelete is how the library stays loaded on Linux; see `emit.plugin._stay_loaded`.
_SYSTEMS = {
    "linux": _System(
        "unknown-linux-gnu",
        "linux-gnu",
        "libtreelr.so",
        ("-nostdlib", "-Wl,-z,nodelete", "-Wl,-z,defs", "-Wl,-Bsymbolic"),
    ),
    "macos": _System("apple-macosx11.0", "macos", "libtreelr.dylib", ()),
    "windows": _System(
        "pc-windows-gnu", "windows-gnu", "treelr.dll", ("-nostdlib", "-lkernel32", "-Wl,--entry=DllMain")
    ),
}
_SPELLINGS = {
    "amd64": "x86_64",
    "x64": "x86_64",
    "arm64": "aarch64",
    "darwin": "macos",
    "apple": "macos",
    "macosx": "macos",
}
TARGETS = ("x86_64-linux", "aarch64-linux", "x86_64-macos", "aarch64-macos", "x86_64-windows")


def kernel_library(target: str | None = None) -> Path:
    """The kernel as a library for `SessionOptions.register_custom_ops_library`, built once and cached.

    `target` is one of `TARGETS` or a longer triple; the default is this machine.
    """
    host = f"{platform.machine()}-{platform.system()}"
    arch, system = _parse(target or host)
    path = cache_folder() / f"{arch}-{system}" / _SYSTEMS[system].file_name
    if not path.exists():
        linker = _linker(arch, system, native=_words(host) == [arch, system])
        with TemporaryDirectory() as folder:
            built = _link(linker, arch, system, Path(folder))
            try:
                with replacing(path) as draft:
                    shutil.copy(built, draft)
            except TreeLRError as error:
                raise TreeLRError(f"{error} TREELR_CACHE names the folder for compiled code.") from error
    return path


def _words(triple: str) -> list[str]:
    return [_SPELLINGS.get(word, word) for word in triple.lower().replace("x86-64", "x86_64").split("-")]


def _parse(triple: str) -> tuple[str, str]:
    words = _words(triple)
    for target in TARGETS:
        arch, system = target.split("-")
        if arch in words and system in words:
            return arch, system
    raise TreeLRError(f"The kernel library cannot be built for {triple!r}. Choose one of {', '.join(TARGETS)}.")


def _linker(arch: str, system: str, *, native: bool) -> list[str]:
    if native and system != "windows" and (compiler := shutil.which("cc")):
        return [compiler]
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc", "-target", f"{arch}-{_SYSTEMS[system].zig}"]
    other = ", or install a C compiler" if native and system != "windows" else ""
    raise TreeLRError(
        f"Building the kernel library for {arch}-{system} needs a linker, and none was found. Run `pip install ziglang`"
        f"{other}. Export and Predictor work without it."
    )


def _link(linker: list[str], arch: str, system: str, folder: Path) -> Path:
    triple, library = f"{arch}-{_SYSTEMS[system].triple}", folder / _SYSTEMS[system].file_name
    isas = isas_for(triple)
    plugin = emit_plugin(isas, system)
    objects = []
    for name, module, isa in [("plugin", plugin, isas[-1]), *((isa.name, emit_core(isa), isa) for isa in isas)]:
        objects.append(folder / f"{name}.o")
        objects[-1].write_bytes(object_code(module, isa, triple))
    command = [*linker, "-shared", *_SYSTEMS[system].flags, "-o", library.name, *(path.name for path in objects)]
    environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": str(folder / "zig"), "ZIG_LOCAL_CACHE_DIR": str(folder / "zig")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise TreeLRError(f"Linking the kernel library with {linker[0]} failed: {done.stderr.strip()[-500:]}")
    return library
