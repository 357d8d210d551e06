"""What an exported file takes and gives, where it came from, and what would run it here."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import onnx

from treelr_export._format import listing, size, titled
from treelr_export.graph.metadata import GOLDEN_KEY, Signature, load_model, read_golden
from treelr_export.predictor import Predictor


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int | str, ...]
    columns: tuple[Any, ...]  # the names of an input's columns, or the classes of `probabilities`

    def line(self, limit: int) -> str:
        text = f"{self.name} {self.dtype} [{', '.join(map(str, self.shape))}]"
        return f"{text}: {listing(self.columns, limit)}" if self.columns else text


@dataclass(frozen=True)
class Interface:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @classmethod
    def of(cls, proto: onnx.ModelProto) -> "Interface":
        columns = json.loads(metadata(proto)["treelr.inputs"]) | {"probabilities": Signature.of(proto).classes}

        def tensor(value: onnx.ValueInfoProto) -> Tensor:
            kind = value.type.tensor_type
            name = onnx.TensorProto.DataType.Name(kind.elem_type).lower()
            shape = tuple(dim.dim_value if dim.HasField("dim_value") else "N" for dim in kind.shape.dim)
            dtype = {"float": "float32", "double": "float64"}.get(name, name)
            return Tensor(value.name, dtype, shape, tuple(columns.get(value.name) or ()))

        return cls(tuple(map(tensor, proto.graph.input)), tuple(map(tensor, proto.graph.output)))

    def fields(self, limit: int = 6) -> list[tuple[str, list[str]]]:
        return [
            ("Inputs", [tensor.line(limit) for tensor in self.inputs]),
            ("Outputs", [tensor.line(limit) for tensor in self.outputs]),
        ]

    def to_dict(self) -> dict[str, Any]:
        return {"inputs": list(map(asdict, self.inputs)), "outputs": list(map(asdict, self.outputs))}


@dataclass(frozen=True)
class Inspection:
    interface: Interface
    source: dict[str, Any]
    size_bytes: int
    n_golden_rows: int
    engine: str  # what `Predictor` runs it on here
    plain: bool

    def __str__(self) -> str:
        if self.engine == "kernel":
            engine = [
                "the kernel in Predictor and `treelr-export predict`",
                "in a service, stock onnxruntime unless it registers the library from `treelr-export kernel`",
            ]
        else:
            engine = ["stock onnxruntime" + (": the file holds standard operators only" if self.plain else "")]
        libraries = ", ".join(f"{name} {release}" for name, release in self.source.get("libraries", {}).items())
        return titled(
            [
                ("Model", self.source.get("found", [])),
                *self.interface.fields(limit=100),
                ("Missing", [self.source.get("missing", "NaN")]),
                (
                    "Parity",
                    [f"checked at export against {self.source.get('checked_against', 'an unrecorded reference')}"],
                ),
                ("Made with", [libraries]),
                ("Hash", [self.source.get("hash", "")]),
                ("Golden", [f"{self.n_golden_rows:,} rows" if self.n_golden_rows else "no rows"]),
                ("Engine", engine),
                ("Size", [size(self.size_bytes)]),
            ]
        )

    def to_dict(self) -> dict[str, Any]:
        return self.interface.to_dict() | {name: value for name, value in vars(self).items() if name != "interface"}


def metadata(proto: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props}


def golden_entries(proto: onnx.ModelProto) -> list[dict[str, Any]]:
    text = metadata(proto).get(GOLDEN_KEY)
    return read_golden(text) if text else []


def inspect(onnx: Any) -> Inspection:
    """Describe an exported file, proto or bytes."""
    proto = load_model(onnx)
    source = dict(Signature.of(proto).source)
    engine = Predictor(proto).engine
    n_golden_rows = len(golden_entries(proto))
    return Inspection(Interface.of(proto), source, proto.ByteSize(), n_golden_rows, engine, not proto.functions)
