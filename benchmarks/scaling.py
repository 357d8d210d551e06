"""Two threads against one, the time to a first answer, and where the kernel spends a row (this needs Linux `perf`)."""

import re
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx

from benchmarks.clock import batches, markdown, us_a_call
from benchmarks.shapes import Case, parser, shape_cases
from benchmarks.stock import runner
from treelr_export import Predictor, kernel_library

FIRST_ROW = """
import sys, numpy, treelr_export
treelr_export.Predictor(sys.argv[1]).predict_proba(numpy.zeros((1, int(sys.argv[2]))))
"""
SPIN = """
import sys, time, numpy, onnxruntime
options = onnxruntime.SessionOptions(); options.intra_op_num_threads = 1
options.register_custom_ops_library(sys.argv[2])
session, rows, size = onnxruntime.InferenceSession(sys.argv[1], options), numpy.load(sys.argv[3]), int(sys.argv[4])
end = time.time() + 1
while time.time() < end:
    for start in range(0, 16384, size): session.run(["probabilities"], {"X": rows[start : start + size]})
"""
STAGES = {"masks4": "Bin and test", "route": "Route", "add_weights": "Add weights", "finish": "Link and write"}


def two_threads(case: Case, seconds: float) -> list[float]:
    proto, inputs = case.graph(), batches(case.rows, 65_536)

    def gain(make: object) -> float:
        one, two = (us_a_call({"": (make(threads), inputs)}, seconds)[""] for threads in (1, 2))
        return one / two

    return [gain(lambda n: Predictor(proto, n).predict_proba), gain(lambda n: runner(proto, threads=n, plugin=True))]


def first_answer(case: Case) -> float:
    command = [sys.executable, "-c", FIRST_ROW, case.folder / "model.onnx", str(case.rows.shape[1])]
    return us_a_call({"": (lambda _: subprocess.run(command, check=True), [None])}, 1)[""] / 1e6


def stages(case: Case, seconds: float) -> list[float]:
    """The time a row at batch 1024, divided among the stages by `perf`'s samples."""
    np.save(case.folder / "rows.npy", np.resize(case.rows, (16_384, case.rows.shape[1])))
    samples = case.folder / "perf.data"
    spin = [sys.executable, "-c", SPIN, case.folder / "model.onnx", kernel_library(), case.folder / "rows.npy", "1024"]
    subprocess.run(["perf", "record", "-q", "-e", "cpu-clock", "-o", samples, *spin], check=True)
    report = ["perf", "report", "-i", samples, "--stdio", "--dsos", kernel_library().name, "--sort", "symbol"]
    percentages: Counter[str] = Counter()
    for percentage, symbol in re.findall(
        r"([\d.]+)%\s+\[.\] (\w+)", subprocess.run(report, capture_output=True, text=True).stdout
    ):
        percentages[symbol] += float(percentage)
    total = us_a_call({"": (Predictor(case.graph()).predict_proba, batches(case.rows, 1024))}, seconds)[""] / 1.024
    return [total * percentages[symbol] / sum(percentages[stage] for stage in STAGES) for symbol in STAGES]


def main() -> None:
    options = parser(__doc__, "credit").parse_args()
    cases = shape_cases(options.sets[0], options.data, options.work)
    for case in cases.values():
        onnx.save(case.graph(), case.folder / "model.onnx")
    rows = [[shape, *two_threads(case, options.seconds), first_answer(case)] for shape, case in cases.items()]
    print(markdown(["", "Two threads, Predictor", "Two threads, plugin", "First answer, s"], rows))
    if shutil.which("perf"):
        print(
            markdown(["ns a row", *STAGES.values()], [[s, *stages(case, options.seconds)] for s, case in cases.items()])
        )


if __name__ == "__main__":
    main()
