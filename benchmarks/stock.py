"""An exported file through onnxruntime, with and without the plugin, beside the tree operator alone."""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxmltools
from onnx import TensorProto, helper
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx as skl_to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from benchmarks.clock import batches, geometric_mean, markdown, us_a_call
from benchmarks.shapes import Case, boosted, parser, shape_cases
from treelr_export.predictor.engines import open_session

MEMORY = """
import resource, sys, numpy, onnxruntime
options = onnxruntime.SessionOptions(); options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
session.run(None, {"X": numpy.ones((1, session.get_inputs()[0].shape[1]), "f4")})
rows = numpy.empty((1_000_000, session.get_inputs()[0].shape[1]), "f4"); rows[:] = 1
open("/proc/self/clear_refs", "w").write("5")
def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
before = peak()
outputs = session.run(None, {"X": rows})
print((peak() - before) / 1e6)
"""


def runner(proto: onnx.ModelProto, **options: Any) -> Callable[[Any], Any]:
    session = open_session(proto, **options)
    return lambda rows: session.run(None, {"X": rows})


def converted(case: Case) -> onnx.ModelProto:
    """onnxmltools' export of the trees."""
    types = [("X", FloatTensorType([None, case.rows.shape[1]]))]
    return onnxmltools.convert_lightgbm(case.model, initial_types=types, zipmap=False)


def textbook(case: Case) -> onnx.ModelProto:
    """Leaf ids from onnxmltools' trees, which have no such output of their own; then skl2onnx's one-hot and LR."""
    trees = next(node for node in converted(case).graph.node if node.op_type == "TreeEnsembleClassifier")
    old = {attribute.name: helper.get_attribute_value(attribute) for attribute in trees.attribute}
    targets = {"target_treeids": old["class_treeids"], "target_nodeids": old["class_nodeids"]}
    targets |= {"target_ids": old["class_treeids"], "target_weights": [float(node) for node in old["class_nodeids"]]}
    nodes = {name: value for name, value in old.items() if name.startswith("nodes_")}
    n_trees = case.model.num_trees()
    node = helper.make_node(
        "TreeEnsembleRegressor", ["X"], ["leaves"], domain="ai.onnx.ml", n_targets=n_trees, **nodes, **targets
    )
    x, out = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, n])
        for name, n in (("X", case.rows.shape[1]), ("leaves", n_trees))
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    first = helper.make_model(helper.make_graph([node], "trees", [x], [out]), ir_version=8, opset_imports=opsets)
    leaves = runner(first)(case.rows[:5000])[0]
    head = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression(C=0.01, max_iter=10))
    second = skl_to_onnx(head.fit(leaves, case.y[:5000]), leaves[:1], options={"zipmap": False}, target_opset=17)
    second.graph.node.insert(0, node)
    for later in second.graph.node[1:]:
        later.input[:] = ["leaves" if name == "X" else name for name in later.input]
    second.graph.input[0].CopyFrom(x)
    return second


def load_seconds(proto: onnx.ModelProto, **options: Any) -> float:
    def once() -> float:
        start = time.perf_counter()
        open_session(proto, **options)
        return time.perf_counter() - start

    return min(once() for _ in range(3))


def at_1024(data_set: str, cases: dict[str, Case], seconds: float, with_textbook: bool) -> None:
    rows, gains = [], []
    for shape, case in cases.items():
        proto, inputs = case.graph(), batches(case.rows, 1024)
        calls = {"operator": runner(case.graph(plain=True)), "onnxmltools": runner(converted(case))}
        calls |= {"stock": runner(proto), "plugin": runner(proto, plugin=True)}
        calls |= {"textbook": runner(textbook(case))} if with_textbook else {}
        ns = {
            name: us / 1.024
            for name, us in us_a_call({n: (call, inputs) for n, call in calls.items()}, seconds).items()
        }
        best = min(ns["operator"], ns["onnxmltools"])
        gains.append((best / ns["stock"], best / ns["plugin"]))
        rows.append([shape, ns.get("textbook", "not run"), *(ns[name] for name in list(calls)[:4]), *gains[-1]])
    rows.append(["**geometric mean**", *[""] * 5, *map(geometric_mean, zip(*gains, strict=True))])
    header = "Textbook", "Tree operator", "onnxmltools", "Stock", "Plugin", "Stock gain", "Plugin gain"
    print(markdown([f"{data_set}, ns a row", *header], rows), flush=True)


def by_batch(cases: dict[str, Case], sizes: list[int], threads: int, seconds: float) -> None:
    rows = []
    for shape, case in cases.items():
        ours = runner(case.graph(), threads=threads)
        operator = runner(case.graph(plain=True), threads=threads)
        cells = []
        for size in sizes:
            inputs = batches(case.rows, size)  # one after the other, as an idle pool spins on the second core
            us = {
                name: us_a_call({name: (call, inputs)}, seconds)[name]
                for name, call in (("ours", ours), ("operator", operator))
            }
            more = us["ours"] - us["operator"]
            cells.append(f"{more:+.1f} us" if us["operator"] < 30 else f"{us['operator'] / us['ours']:.2f}x")
        rows.append([shape, *cells])
    print(
        markdown([f"Stock against the operator, {threads} threads", *(f"{size:,}" for size in sizes)], rows), flush=True
    )


def costs(cases: dict[str, Case]) -> None:
    rows = []
    for shape, case in cases.items():
        proto = case.graph()
        plain = case.graph(plain=True)
        path = case.folder / "model.onnx"
        onnx.save(proto, path)
        extra = float(subprocess.run([sys.executable, "-c", MEMORY, path], capture_output=True, check=True).stdout)
        loads = load_seconds(plain), load_seconds(proto), load_seconds(proto, plugin=True)
        rows.append(
            [shape, proto.ByteSize() / 1e6, proto.ByteSize() / plain.ByteSize(), *(s * 1e3 for s in loads), extra]
        )
    header = (
        "File, MB",
        "Over --plain",
        "Load --plain, ms",
        "Load stock",
        "Load plugin",
        "MB for 1M rows, output included",
    )
    print(markdown(["", *header], rows), flush=True)


def large_sets(work: Any, seconds: float) -> None:
    rng = np.random.default_rng(0)
    x = np.c_[rng.integers(400, size=(100_000, 3)), rng.normal(size=(100_000, 5))].astype(np.float32)
    y = rng.normal(size=(400, 3))[x[:, :3].astype(int), [0, 1, 2]].sum(axis=1) + x[:, 3] + rng.normal(size=len(x)) > 0
    settings = {
        "categories": [0, 1, 2],
        "max_cat_threshold": 200,
        "max_bin": 511,
        "min_data_per_group": 5,
        "cat_smooth": 1,
    }
    case = boosted("sets of 200", x, y, (100, -1, 31), work, **settings)
    rows = []
    for name, proto in (("Stock", case.graph()), ("onnxmltools", converted(case))):
        call = runner(proto)
        times = (us_a_call({name: (call, batches(x, size))}, seconds)[name] for size in (1, 16, 1024))
        rows.append([name, load_seconds(proto) * 1e3, *times])
    print(markdown(["Sets of up to 200 members", "Load, ms", "Batch 1, us", "Batch 16", "Batch 1,024"], rows))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument(
        "--batch", default="1,16,64,128,256,1024,65536", type=lambda text: [int(n) for n in text.split(",")]
    )
    arguments.add_argument("--parts", default="gain,textbook,batch,costs,sets")
    options = arguments.parse_args()
    for index, data_set in enumerate(options.sets):
        cases = shape_cases(data_set, options.data, options.work)
        if "gain" in options.parts:
            at_1024(data_set, cases, options.seconds, index == 0 and "textbook" in options.parts)
        for threads in (1, 2) if "batch" in options.parts else ():
            by_batch(cases, options.batch, threads, options.seconds)
        if "costs" in options.parts and index == 0:
            costs(cases)
    if "sets" in options.parts:
        large_sets(options.work, options.seconds)


if __name__ == "__main__":
    main()
