"""`treelr-export verify`"""

from pathlib import Path

from .options import Expect, Header, Ignore, Layout, Missing, Models, Rounds, SampleRows, Threshold, Trust
from .render import Json, progress, show
from .table_options import Encoding, FirstIndex


def verify(
    models: Models,
    /,
    *,
    onnx: Path,
    data: SampleRows = None,
    expect: Expect = None,
    layout: Layout = None,
    missing: Missing = None,
    rounds: Rounds = None,
    threshold: Threshold = None,
    ignore: Ignore = (),
    trust: Trust = False,
    header: Header = None,
    encoding: Encoding = None,
    first_index: FirstIndex = None,
    json: Json = False,
) -> None:
    """Check that an exported file scores as a model does.

    Parameters
    ----------
    onnx
        The exported file.
    """
    with progress("Loading") as update:
        from treelr_export.export.api import verify

        parity = verify(
            models,
            onnx,
            data,
            expect=expect,
            layout=layout,
            missing=missing,
            rounds=rounds,
            threshold=threshold,
            ignore=ignore,
            trust=trust,
            header=header,
            encoding=encoding,
            first_index=first_index,
            progress=update,
        )
    show(parity, json)
