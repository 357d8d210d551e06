"""A hash of what a model computes, whichever file or process it came from."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from treelr_export.model.columns import Column
from treelr_export.model.scorer import Scorer

# Thresholds and labels count exactly. Weights come out of arithmetic whose last bit may depend on the machine.
EXACT = frozenset({"cuts", "labels"})


def model_hash(scorer: Scorer) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(scorer, ""):
        digest.update(len(piece).to_bytes(8, "little"))
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any, name: str) -> Iterator[bytes]:
    if isinstance(value, Column):
        yield json.dumps([value.name, value.labels]).encode()
    elif is_dataclass(value):
        yield type(value).__name__.encode()
        for field in fields(value):
            yield from _pieces(getattr(value, field.name), field.name)
    elif isinstance(value, tuple):
        yield f"({len(value)}".encode()
        for item in value:
            yield from _pieces(item, name)
    elif isinstance(value, np.ndarray):
        stored = "<i8" if value.dtype.kind != "f" else "<f8" if name in EXACT else "<f4"
        yield repr(value.shape).encode()
        yield np.nan_to_num(value.astype(stored) + 0, nan=np.pi, posinf=np.inf, neginf=-np.inf).tobytes()
    else:
        yield str(value).encode()
