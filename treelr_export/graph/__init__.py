"""A scorer as an ONNX graph."""
