import os

# Read when onnxruntime is imported, which some tests do before `Predictor`. The tests use no network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
