"""What an exported file takes and gives, from its metadata."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from treelr_export.errors import TreeLRError
from treelr_export.graph.protos import ModelProto, TensorProto
from treelr_export.model.arrays import Array, Dtype
from treelr_export.model.columns import Column, Rows
from treelr_export.model.scorer import ClassLabel

FORMAT_VERSION = 1
GOLDEN_KEY, GOLDEN_VERSION = "treelr.golden", 1
N_ORDINARY_ROWS = 12  # the first golden rows
CATEGORIES_OF = "labels of "  # with a column's name, the name of the node that looks up its labels
CATEGORY_IDS = "label_ids"  # the value that holds those nodes' outputs side by side
ModelLike: TypeAlias = "str | os.PathLike[str] | bytes | ModelProto"


def load_model(model: ModelLike) -> ModelProto:
    """A file that this package exported, from a path, its bytes or its proto."""
    name = "The model" if isinstance(model, ModelProto | bytes) else os.fspath(model)
    try:
        if not isinstance(model, ModelProto):
            model = ModelProto.FromString(model if isinstance(model, bytes) else Path(model).read_bytes())
    except OSError as error:
        raise TreeLRError(f"Cannot read {name}: {error.strerror}. Check the path.") from error
    except DecodeError as error:
        raise TreeLRError(
            f"{name} is not an ONNX file, or is cut off. Pass the .onnx file that `treelr-export MODEL` wrote."
        ) from error
    Signature.of(model, name)
    return model


def read_golden(text: str) -> list[dict[str, Any]]:
    """The entries, each with all its cells under `cells`."""
    try:
        golden, cells = json.loads(text), dict[str, Any]()
        if golden["version"] > GOLDEN_VERSION:
            raise TreeLRError(f"The file's golden rows have format {golden['version']}. Upgrade treelr-export.")
        return [{**entry, "cells": (cells := cells | entry["set"])} for entry in golden["rows"]]
    except (ValueError, KeyError, TypeError) as error:
        raise TreeLRError("The file's golden rows are damaged. Export the model again.") from error


def label_encoders(proto: ModelProto) -> dict[str, tuple[tuple[str, ...], int]]:
    """For each text column that the graph reads, its labels and the id of an unseen one.

    The labels' own ids run up to that one, with the id of an empty cell between.
    """
    encoders = {}
    for node in proto.graph.node:
        if node.name.startswith(CATEGORIES_OF):
            keys = takewhile(bool, (key for attribute in node.attribute for key in attribute.strings))
            unseen = sum(attribute.i for attribute in node.attribute if attribute.name == "default_int64")
            encoders[node.name.removeprefix(CATEGORIES_OF)] = (
                tuple(key.decode(errors="replace") for key in keys),
                unseen,
            )
    return encoders


def columns_of(proto: ModelProto) -> tuple[Column, ...]:
    """The file's columns in the source model's order, each text column with the labels that the graph knows."""
    signature = Signature.of(proto)
    labels: dict[str, tuple[str, ...]] = dict.fromkeys(signature.text, ())
    labels |= {name: own for name, (own, _) in label_encoders(proto).items()}
    return tuple(Column(name, labels.get(name)) for name in signature.names)


@dataclass(frozen=True, eq=False)
class Signature:
    names: tuple[str, ...]  # every column, in the source model's order
    text: tuple[str, ...]  # the columns of X_text, in order; the others are in X
    dtype: Dtype
    classes: tuple[ClassLabel, ...] | None
    named: bool  # False where the source model recorded no column names
    outputs: tuple[str, ...]
    source: Mapping[str, Any]
    tensor_from: int | None  # the batch size from which stock onnxruntime runs the tensor form

    @classmethod
    def of(cls, proto: ModelProto, name: str = "The model") -> "Signature":
        try:
            found = {entry.key: entry.value for entry in proto.metadata_props}
            layout = json.loads(found["treelr.format"])
            if layout["version"] != FORMAT_VERSION:
                raise TreeLRError(
                    f"{name} has format version {layout['version']}, but this treelr-export reads version "
                    f"{FORMAT_VERSION}. Upgrade treelr-export."
                )
            classes = json.loads(found["treelr.classes"])
            return cls(
                names=tuple(map(str, layout["columns"])),
                text=tuple(json.loads(found["treelr.inputs"]).get("X_text", ())),
                dtype="float64" if proto.graph.input[0].type.tensor_type.elem_type == TensorProto.DOUBLE else "float32",
                classes=None if classes is None else tuple(classes),
                named=bool(layout["named"]),
                outputs=tuple(output.name for output in proto.graph.output),
                source=dict(json.loads(found["treelr.source"])),
                tensor_from=layout["tensor_from"],
            )
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            raise TreeLRError(
                f"{name} was not written by treelr-export, or its metadata is damaged. Export the model again."
            ) from error

    def metadata(self) -> dict[str, str]:
        inputs = {"X": self.numeric} | ({"X_text": self.text} if self.text else {})
        layout = {
            "version": FORMAT_VERSION,
            "columns": self.names,
            "named": self.named,
            "tensor_from": self.tensor_from,
        }
        entries = {"format": layout, "inputs": inputs, "classes": self.classes, "source": self.source}
        return {f"treelr.{key}": json.dumps(value, sort_keys=True) for key, value in entries.items()}

    @cached_property
    def numeric(self) -> tuple[str, ...]:
        """The columns of X, in order."""
        text = set(self.text)
        return tuple(name for name in self.names if name not in text)

    @property
    def scores(self) -> str:
        """The name of the main output."""
        return "prediction" if self.classes is None else "probabilities"

    @cached_property
    def labels(self) -> Array:
        """The classes, in the type of the `label` output."""
        classes = self.classes or ()
        if all(isinstance(label, int) and abs(label) < 2**63 for label in classes):
            return np.array(classes, np.int64)
        if all(isinstance(label, float) for label in classes):
            return np.array(classes, np.float64)
        return np.array([str(label) for label in classes], object)

    def feed(self, rows: Rows) -> dict[str, Array]:
        with np.errstate(over="ignore"):
            numbers = rows.numbers.astype(self.dtype, copy=False)
        return {"X": numbers, "X_text": rows.text} if self.text else {"X": numbers}
