"""The whole job on a synthetic click log: write it, train, export, verify the files and time them."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treelr_export._format import titled
from treelr_export.data.atomic import write_bytes
from treelr_export.data.writer import writing_table
from treelr_export.errors import TreeLRError
from treelr_export.export.parity.report import Parity
from treelr_export.export.pipeline import verify
from treelr_export.predictor.benchmark import Benchmark, benchmark
from treelr_export.training.click_log import click_log
from treelr_export.training.dataset import TableOptions, read_prepared
from treelr_export.training.plan import Progress
from treelr_export.training.run import Saved, train_and_save

MARKER = ".treelr-demo"  # tells a folder that an earlier demo wrote from one that holds a user's own files


@dataclass(frozen=True, eq=False)
class Demo:
    rows: Path
    saved: Saved
    parity: Parity
    latency: Benchmark

    def __str__(self) -> str:
        rows, model, graph = (shlex.quote(str(path)) for path in (self.rows, self.saved.path, self.saved.export.path))
        steps = {
            f"train {rows} --target click -o {model}": self.saved,
            f"verify {model} --onnx {graph} --data {rows}": titled(self.parity.fields()),
            f"bench {graph} --data {rows}": self.latency,
        }
        shown = "".join(f"\n\n$ treelr-export {command}\n{result}" for command, result in steps.items())
        return f"Wrote a synthetic click log of {self.saved.training.n_rows:,} rows to {self.rows}.{shown}"

    def to_dict(self) -> dict[str, Any]:
        steps = {"train": self.saved.to_dict(), "verify": self.parity.to_dict(), "bench": self.latency.to_dict()}
        return {"rows": str(self.rows), **steps}


def run_demo(folder: Path, *, n_rows: int, progress: Progress) -> Demo:
    rows, model, graph = files = [folder / name for name in ("clicks.csv", "model.pkl", "model.onnx")]
    if not (folder / MARKER).exists() and (found := next((path for path in files if path.exists()), None)):
        raise TreeLRError(f"{found} exists, and the demo did not write it. Choose another folder with -o.")
    progress("Writing the click log")
    write_bytes(folder / MARKER, b"")
    with writing_table(rows) as write:
        write(click_log(n_rows))
    saved = train_and_save(read_prepared(rows, TableOptions("click")), model, graph, progress=progress)
    parity = verify([model], graph, rows, progress=progress)
    return Demo(rows, saved, parity, benchmark(graph, rows, seconds=0.15, progress=progress))
