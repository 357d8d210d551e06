"""Whether memory grows over a million calls with the default Criteo model. Linux only."""

import os
from itertools import cycle, islice
from pathlib import Path

import polars as pl
import pyarrow as pa

from benchmarks.click_models import default_model
from benchmarks.clock import markdown
from benchmarks.shapes import parser
from treelr_export import Predictor, to_onnx
from treelr_export.data.frames import to_rows
from treelr_export.predictor.engines import open_session


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--calls", type=int, default=1_000_000)
    options, lines = arguments.parse_args(), []
    model, frame, _ = default_model("criteo", options.data, options.work)
    proto = to_onnx(model)
    predictor, session = Predictor(proto), open_session(proto, plugin=True)
    signature, parts = predictor.signature, [frame[start : start + 2] for start in range(0, 400, 2)]
    feeds = [signature.feed(to_rows(part, names=signature.names, text=signature.text)) for part in parts]
    for name, call, inputs in (
        ("One dict", predictor.predict_proba, frame.to_dict("records")),
        ("Arrow", predictor.predict_proba, list(map(pa.table, parts))),
        ("polars", predictor.predict_proba, list(map(pl.from_pandas, parts))),
        ("pandas", predictor.predict_proba, parts),
        ("onnxruntime with the kernel library", lambda feed: session.run(None, feed), feeds),
    ):
        readings = []
        for n_calls in (10_000, options.calls):
            for rows in islice(cycle(inputs), n_calls):
                call(rows)
            readings.append(resident_mb())
        lines.append([name, readings[1] - readings[0]])
    print(markdown(["Input", f"MB gained over {options.calls:,} calls"], lines))


if __name__ == "__main__":
    main()
