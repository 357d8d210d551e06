"""onnxruntime sessions, with or without the plugin."""

from typing import Any

from treelr_export.errors import TreeLRError
from treelr_export.graph.protos import ModelProto


def open_session(proto: ModelProto, *, threads: int = 1, plugin: bool = False) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if plugin:
        from treelr_export.kernel.library import kernel_library

        options.register_custom_ops_library(str(kernel_library()))
    try:
        return onnxruntime.InferenceSession(
            proto.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
        )
    except Exception as error:  # onnxruntime's errors share no other base class
        raise TreeLRError(
            f"onnxruntime {onnxruntime.__version__} cannot load the model: {str(error)[:300]}. Export it again."
        ) from error
