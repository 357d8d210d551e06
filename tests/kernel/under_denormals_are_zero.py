"""Scores files with onnxruntime's denormals-are-zero on: `under_denormals_are_zero.py FOLDER KERNEL`.

Each `NAME.onnx` has rows in `NAME.npy`. It needs only NumPy and onnxruntime, so that it also runs on the oldest.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

if __name__ == "__main__":
    denormal = np.array([1], np.int32).view(np.float32)
    for path in Path(sys.argv[1]).glob("*.onnx"):
        X, scores = np.load(path.with_suffix(".npy")), {}
        for route in ("stock", "plugin"):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 2
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            options.add_session_config_entry("session.set_denormal_as_zero", "1")
            if route == "plugin":
                options.register_custom_ops_library(sys.argv[2])
            session = onnxruntime.InferenceSession(str(path), options)
            for size in (20, len(X)):
                batches = [session.run(None, {"X": X[start : start + size]})[0] for start in range(0, len(X), size)]
                scores[f"{route}, {size} rows"] = np.concatenate(batches)
            assert denormal[0] == 0, "the mode is off"
        np.savez(path.with_suffix(".npz"), **scores)
