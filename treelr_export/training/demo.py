"""The whole job on a synthetic click log: write it, train, export, verify the files and time them."""

import filecmp
import shlex
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.special import expit

from treelr_export._format import titled
from treelr_export.data.atomic import write_bytes
from treelr_export.data.overwrite import Kind, check_output, kind_of
from treelr_export.data.stored import reading
from treelr_export.data.writer import writing_table
from treelr_export.errors import TreeLRError
from treelr_export.export.api import verify
from treelr_export.export.default_names import check_graph_beside
from treelr_export.export.parity.report import Parity
from treelr_export.model.arrays import Floats, Ints
from treelr_export.predictor.benchmark import Benchmark, benchmark
from treelr_export.training.dataset import TableOptions, read_prepared
from treelr_export.training.plan import StepCallback
from treelr_export.training.run import TrainingRun, check_default_pickle, train_and_save

MARKER = ".treelr-demo"  # tells a folder that an earlier demo wrote from one that holds a user's files
MAX_ROWS = 10_000_000
_DEVICES = np.array(["phone", "desktop", "tablet", "tv"])


@dataclass(frozen=True, eq=False)
class Demo:
    rows: Path
    training: TrainingRun
    parity: Parity
    latency: Benchmark

    def __str__(self) -> str:
        rows, model, graph = (
            shlex.quote(str(path)) for path in (self.rows, self.training.path, self.training.export.path)
        )
        steps = {
            f"train {rows} --target click -o {model}": self.training,
            f"verify {model} --onnx {graph} --data {rows}": titled(self.parity.fields()),
            f"bench {graph} --data {rows}": self.latency,
        }
        shown = "".join(f"\n\n$ treelr-export {command}\n{result}" for command, result in steps.items())
        return f"Wrote a synthetic click log of {self.training.n_rows:,} rows to {self.rows}.{shown}"

    def to_dict(self) -> dict[str, Any]:
        steps = {"train": self.training.to_dict(), "verify": self.parity.to_dict(), "bench": self.latency.to_dict()}
        return {"rows": str(self.rows), **steps}


def run_demo(folder: Path, *, n_rows: int, progress: StepCallback) -> Demo:
    if not 300 <= n_rows <= MAX_ROWS:
        raise TreeLRError(f"--rows is {n_rows:,}, but must be from 300 to {MAX_ROWS:,}.")
    rows, model, graph = files = [folder / name for name in ("clicks.csv", "model.pkl", "model.onnx")]
    for path, kind in zip(files, (Kind.TABLE, Kind.PICKLE, Kind.ONNX), strict=True):
        check_output(path, kind)
    advice, columns = "Choose another folder with -o.", click_log(1).column_names
    for path in filter(kind_of, files):
        if not (folder / MARKER).exists() or (path == rows and not _is_click_log(rows)):
            raise TreeLRError(f"{path} exists, and the demo did not write it. {advice}")
    check_default_pickle(model, "click", columns, advice)
    check_graph_beside(model, graph, advice)
    progress("Writing the click log")
    write_bytes(folder / MARKER, b"")
    with writing_table(rows) as write:
        write(click_log(n_rows))
    training = train_and_save(read_prepared(rows, TableOptions("click")), model, graph, progress=progress)
    parity = verify([model], graph, rows, progress=progress)
    return Demo(rows, training, parity, benchmark(graph, rows, seconds=0.15, progress=progress))


def _is_click_log(path: Path) -> bool:
    """Whether a file is, byte for byte, the log that the demo writes for its number of rows."""
    with reading(path), path.open("rb") as file, TemporaryDirectory() as folder:
        with writing_table(expected := Path(folder, path.name)) as write:
            write(click_log(min(max(sum(1 for _ in file) - 1, 1), MAX_ROWS)))
        return filecmp.cmp(path, expected, shallow=False)


def click_log(n_rows: int, seed: int = 0) -> pa.Table:
    """A seeded synthetic log of ad impressions, with rare clicks, skewed IDs and missing values.

    Clicks depend on interactions of the numbers, which suit trees, and on IDs, which suit a linear head.
    """
    rng = np.random.default_rng(seed)

    def draw(n_categories: int, std: float) -> tuple[Ints, Floats]:
        popularity = 1 / np.arange(5, n_categories + 5) ** 0.8
        codes = rng.choice(n_categories, n_rows, p=popularity / popularity.sum())
        return codes, rng.normal(0, std, n_categories)[codes]

    ad, ad_effect = draw(600, 0.6)
    site, site_effect = draw(400, 0.5)
    city, city_effect = draw(200, 0.3)
    device = rng.choice(len(_DEVICES), n_rows, p=[0.6, 0.27, 0.1, 0.03])
    hour = rng.integers(24, size=n_rows)
    position = rng.integers(1, 7, size=n_rows)
    price = rng.lognormal(3, 0.9, n_rows).round(2)
    user_ctr = rng.beta(2, 25, n_rows).round(4)
    times_seen = rng.poisson(2, n_rows)
    new_user = rng.random(n_rows) < 0.15
    margin = -2.6 + ad_effect + site_effect + city_effect - 0.45 * np.log(position) - 0.12 * times_seen
    margin += np.where(new_user, 0.2, 9 * (user_ctr - 0.07))
    margin += 1.3 * ((hour >= 18) == (device == 0)) - 1.1 * ((price > 25) == (position > 2))
    return pa.table(
        {
            "hour": hour,
            "position": position,
            "price": price,
            "user_ctr": pa.array(user_ctr, mask=new_user),
            "times_seen": times_seen,
            "device": _DEVICES[device],
            "ad": np.char.add("ad", ad.astype(str)),
            "site": np.char.add("site", site.astype(str)),
            "city": np.char.add("city", city.astype(str)),
            "click": (rng.random(n_rows) < expit(margin)).astype(np.int64),
        }
    )
