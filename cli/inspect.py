"""`treelr-export inspect`"""

from pathlib import Path

from .render import Json, show


def inspect(file: Path, /, *, json: Json = False) -> None:
    """Show what an exported file takes and gives, and where it came from.

    Parameters
    ----------
    file
        The exported file.
    """
    from treelr_export.predictor.inspect import inspect

    show(inspect(file), json)
