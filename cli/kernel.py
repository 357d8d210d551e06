"""`treelr-export kernel`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from .render import Json, print_json, print_text, progress


def kernel(
    *,
    output: Annotated[Path, Parameter(name=("--output", "-o"))] = Path(),
    target: str | None = None,
    json: Json = False,
) -> None:
    """Write the kernel library, which a service registers with onnxruntime. One library serves every model.

    Parameters
    ----------
    output
        The folder to write it to.
    target
        x86_64-linux, aarch64-linux, x86_64-macos, aarch64-macos or x86_64-windows; this machine by default.
    """
    from treelr_export.data.atomic import write_bytes
    from treelr_export.data.overwrite import Kind, check_output
    from treelr_export.kernel.library import kernel_library, library_name

    path = output / library_name(target)
    check_output(path, Kind.LIBRARY)
    with progress("Building the kernel library"):
        built = kernel_library(target)
    write_bytes(path, built.read_bytes())
    if json:
        print_json({"path": str(path), "target": built.parent.name, "size_bytes": path.stat().st_size})
    else:
        print_text(f"Wrote {path} for {built.parent.name}. Pass it to SessionOptions as a custom-operator library.")
