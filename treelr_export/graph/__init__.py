"""A `Scorer` as an ONNX graph, and what can be read back from that graph.

build          Start here: `build_model` assembles the file
outputs        One spec for each output that a file can have
front, links   The nodes before the trees (category look-ups, terms) and after them
body           The standard operators that stand in for the kernel, in one of two forms:
               tree_operator for small batches, and tensor_form (on bit_masks) for large ones
nodes          A small builder of ONNX nodes
metadata       Loading a file, and its `Signature`
partition      Splitting a loaded graph around the kernel's operator, for `Predictor`
protos         ONNX's message types. With it, outputs, metadata and partition need no `import onnx`
"""
