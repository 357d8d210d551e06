"""`treelr-export MODEL...`"""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from treelr_export.data.atomic import refuse_overwriting_inputs
from treelr_export.errors import ParityError, TreeLRError

from .options import Data, Expect, Header, Ignore, Layout, Missing, Models, Rounds, Threshold, Trust
from .render import Flag, Json, progress, show

ENDINGS = frozenset(
    [".pkl", ".pickle", ".joblib", ".sav", ".skops", ".txt", ".json", ".ubj", ".cbm", ".model", ".gz", ".bz2", ".xz"]
)


def export(
    models: Models,
    /,
    *,
    output: Annotated[Path | None, Parameter(name=["--output", "-o"])] = None,
    data: Data = None,
    expect: Expect = None,
    dtype: Literal["float32", "float64"] | None = None,
    layout: Layout = None,
    missing: Missing = None,
    rounds: Rounds = None,
    threshold: Threshold = None,
    ignore: Ignore = (),
    leaves: Flag = False,
    margin: Flag = False,
    plain: Flag = False,
    golden: bool = True,
    trust: Trust = False,
    header: Header = None,
    json: Json = False,
) -> None:
    """Export a trained GBDT+LR model as one ONNX file, and prove that it scores as the model does.

    Parameters
    ----------
    output
        The file to write. The default is the first MODEL with the ending .onnx.
    dtype
        The type that your code gives the model, and so that of the input X. By default it is read from the model.
    leaves
        Add an output with each tree's leaf id.
    margin
        Add an output with the scores before the link function.
    plain
        Write standard operators only, for runtimes other than onnxruntime.
    golden
        Keep generated rows and their scores in the file, for a service to check at start-up.
    """
    for path in models:
        if not path.exists():
            raise TreeLRError(f"There is no file or command called {path}. See `treelr-export --help`.")
        if path.suffix.lower() == ".onnx":
            raise TreeLRError(f"{path} is already an ONNX file. Name the output with -o, or use `inspect` or `bench`.")
    output = output or default_output(models[0])
    check_output(output, [*models, data, expect])

    with progress("Loading") as update:
        from treelr_export.export.pipeline import GraphOptions, export_model, wanted_outputs
        from treelr_export.readers.options import read_options

        graph = GraphOptions(dtype, wanted_outputs(leaves=leaves, margin=margin), plain, golden)
        options = read_options(
            data,
            expect=expect,
            layout=layout,
            missing=missing,
            trust=trust,
            header=header,
            dtype=dtype,
            rounds=rounds,
            threshold=threshold,
            ignore=ignore,
        )
        try:
            result = export_model(models, options, graph, update)
        except ParityError as error:
            raise ParityError(f"{error}\nNo file was written.") from None
        update("Timing")
        result = result.timed().save(output)
    show(result, json)


def default_output(model: Path) -> Path:
    """Beside the model. Only endings that name a format go, so that `ctr.v1` and `ctr.v2` keep apart."""
    name = model.name
    while Path(name).suffix.lower() in ENDINGS:
        name = Path(name).stem
    return model.parent / f"{name}.onnx"


def check_output(output: Path, inputs: Iterable[Path | None]) -> None:
    if output.is_dir():
        raise TreeLRError(f"Cannot write {output}: it is a folder. Give the name of a file.")
    refuse_overwriting_inputs(output, inputs)
