"""ONNX's message types without its package, whose import takes longer than all else before a first score."""

import importlib.util
import runpy
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto
else:
    # protobuf keeps one class for each message, so these are the classes that `import onnx` gives.
    _types = runpy.run_path(str(Path(importlib.util.find_spec("onnx").origin).with_name("onnx_ml_pb2.py")))
    GraphProto, ModelProto, NodeProto = _types["GraphProto"], _types["ModelProto"], _types["NodeProto"]
    TensorProto, ValueInfoProto = _types["TensorProto"], _types["ValueInfoProto"]

__all__ = ["GraphProto", "ModelProto", "NodeProto", "TensorProto", "ValueInfoProto"]
