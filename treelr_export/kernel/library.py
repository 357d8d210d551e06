"""Link the plugin into a shared library, for this machine or another."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from treelr_export.data.atomic import write_bytes
from treelr_export.errors import TreeLRError
from treelr_export.kernel.cpuid import cpuid_assembly
from treelr_export.kernel.entry_points import emit_core
from treelr_export.kernel.isa import isas_for
from treelr_export.kernel.jit import cache_folder, cached, object_code
from treelr_export.kernel.plugin import emit_plugin


@dataclass(frozen=True)
class _System:
    triple: str  # LLVM's, after the architecture
    zig: str
    file_name: str
    flags: tuple[str, ...]


# nodelete is how the library stays loaded on Linux; see `plugin._stay_loaded`.
_SYSTEMS = {
    "linux": _System(
        "unknown-linux-gnu",
        "linux-gnu",
        "libtreelr.so",
        ("-nostdlib", "-Wl,-z,nodelete", "-Wl,-z,defs", "-Wl,-z,noexecstack", "-Wl,-Bsymbolic"),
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
    """Build the kernel as a custom-operator library for onnxruntime. One library serves every model.

    The library is built once and cached, in the user's cache folder or in `TREELR_CACHE`, and a damaged copy is
    replaced. Building it needs `cc` or `pip install ziglang`; for Windows or another platform, it needs `ziglang`.

    Parameters
    ----------
    target : str, optional
        "x86_64-linux", "aarch64-linux", "x86_64-macos", "aarch64-macos", "x86_64-windows", or a longer triple such as
        "aarch64-unknown-linux-gnu". The default is this machine.

    Returns
    -------
    pathlib.Path
        The library file, for `SessionOptions.register_custom_ops_library`.

    Raises
    ------
    TreeLRError
        If the target is unknown, no linker is installed, or the cache folder cannot be written.

    Examples
    --------
    >>> import onnxruntime
    >>> from treelr_export import kernel_library
    >>> options = onnxruntime.SessionOptions()
    >>> options.register_custom_ops_library(str(kernel_library()))  # doctest: +SKIP
    >>> kernel_library("riscv64-linux")
    Traceback (most recent call last):
    treelr_export.errors.TreeLRError: The kernel library cannot be built for 'riscv64-linux'. Choose one of ...
    """
    host = _host()
    arch, system = _parse(target or host)
    path = cache_folder() / f"{arch}-{system}" / _SYSTEMS[system].file_name

    def build() -> bytes:
        linker = _linker(arch, system, native=_triple_parts(host) == [arch, system])
        with TemporaryDirectory() as folder:
            return _link(linker, arch, system, Path(folder)).read_bytes()

    library = cached(f"{arch}-{system}.library", build)  # with a checksum, which the file that is loaded cannot hold
    with suppress(OSError):
        if path.read_bytes() == library:
            return path
    try:
        write_bytes(path, library)
    except TreeLRError as error:
        raise TreeLRError(f"{error.message} TREELR_CACHE names the folder for compiled code.") from error
    return path


def library_name(target: str | None = None) -> str:
    """The name of the file that `kernel_library` gives."""
    return _SYSTEMS[_parse(target or _host())[1]].file_name


def _host() -> str:
    return f"{platform.machine()}-{platform.system()}"


def _triple_parts(triple: str) -> list[str]:
    return [_SPELLINGS.get(word, word) for word in triple.lower().replace("x86-64", "x86_64").split("-")]


def _parse(triple: str) -> tuple[str, str]:
    parts = _triple_parts(triple)
    for target in TARGETS:
        arch, system = target.split("-")
        if arch in parts and system in parts:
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
    triple = f"{arch}-{_SYSTEMS[system].triple}"
    library = folder / _SYSTEMS[system].file_name
    isas = isas_for(triple)
    modules = [("plugin", emit_plugin(isas, system), isas[-1])]
    modules += [(isa.name, emit_core(isa, triple), isa) for isa in isas]
    objects = []
    for name, module, isa in modules:
        objects.append(folder / f"{name}.o")
        objects[-1].write_bytes(object_code(module, isa, triple))
    if arch == "x86_64":
        objects.append(folder / "cpuid.s")
        objects[-1].write_text(cpuid_assembly(system), "ascii")
    command = [*linker, "-shared", *_SYSTEMS[system].flags, "-o", library.name, *(path.name for path in objects)]
    environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": str(folder / "zig"), "ZIG_LOCAL_CACHE_DIR": str(folder / "zig")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise TreeLRError(f"Linking the kernel library with {linker[0]} failed: {done.stderr.strip()[-500:]}")
    return library
