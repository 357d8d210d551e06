"""The models that the speed benchmarks run. Training and the peers' compiling are cached in a work folder."""

import argparse
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd

from benchmarks import datasets
from treelr_export.graph.build import build_model
from treelr_export.kernel import runtime
from treelr_export.kernel.jit import host_isas
from treelr_export.readers.read import read_model

SHAPES = {  # trees, depth, leaves
    "100 x depth 3": (100, 3, 8),
    "100 x depth 6": (100, 6, 64),
    "500 x 12 leaves": (500, -1, 12),
    "300 x 31 leaves": (300, -1, 31),
    "500 x depth 8": (500, 8, 256),
}


@dataclass
class Case:
    name: str
    model: Any  # anything that the exporter reads
    rows: Any  # shuffled
    y: Any
    folder: Path  # for this case's own files
    dtype: str = "float32"

    @cached_property
    def source(self) -> Any:
        return read_model(self.model)

    def graph(self, **options: bool) -> Any:
        return build_model(self.source.scorer, dtype=self.dtype, source={}, named=self.source.named, **options)


def parser(description: str | None, data_sets: str = "credit,higgs,bank") -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("data", type=Path, help="the folder of data files")
    arguments.add_argument("--sets", default=data_sets, type=lambda text: text.split(","))
    arguments.add_argument("--seconds", type=float, default=0.2, help="for each measurement")
    arguments.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="where to cache models")
    arguments.add_argument("--isa", type=use_isa, help="limit our kernel to a set that the CPU has, such as avx2")
    return arguments


def use_isa(name: str) -> None:
    """Limit the kernels that this process opens to one instruction set."""
    runtime.host_isas = lambda: tuple(isa for isa in host_isas() if isa.name == name)


def numeric(name: str, data: Path) -> tuple[Any, Any]:
    """A data set as shuffled float32 rows, with text as codes."""
    frame, y = datasets.load(name, data)
    columns = [
        column if pd.api.types.is_numeric_dtype(column) else pd.factorize(column)[0] for _, column in frame.items()
    ]
    order = np.random.default_rng(0).permutation(len(y))
    return np.column_stack(columns).astype(np.float32)[order], y[order]


def boosted(name: str, x: Any, y: Any, shape: tuple[int, int, int], work: Path, **settings: Any) -> Case:
    """LightGBM trees. Folding a head into them would change their leaf values and nothing that is timed."""
    folder = work / name.replace(" ", "_")
    if not (folder / "model.txt").exists():
        folder.mkdir(parents=True, exist_ok=True)
        params = {"objective": "binary", "max_depth": shape[1], "num_leaves": shape[2], "min_data_in_leaf": 5}
        data = lightgbm.Dataset(x, y, categorical_feature=settings.pop("categories", "auto"))
        lightgbm.train(params | {"verbose": -1} | settings, data, shape[0]).save_model(folder / "model.txt")
    return Case(name, lightgbm.Booster(model_file=folder / "model.txt"), x, y, folder)


def shape_cases(data_set: str, data: Path, work: Path) -> dict[str, Case]:
    x, y = numeric(data_set, data)
    return {name: boosted(f"{data_set} {name}", x, y, shape, work, use_missing=False) for name, shape in SHAPES.items()}
