"""Models and inputs that could fall off the fast path, each beside the fastest peer that can run it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import joblib
import numpy as np
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder

from benchmarks import datasets
from benchmarks.clock import markdown
from benchmarks.peers import OURS, fastest_peer, lead, race
from benchmarks.rivals import Rival, rivals
from benchmarks.shapes import SHAPES, Case, boosted, numeric, parser

SIZES = (1, 16, 128, 1024)


def with_head(name: str, trees: object, x: object, y: object, work: Path) -> Case:
    folder = work / name.replace(" ", "_")
    if not (folder / "model.joblib").exists():
        folder.mkdir(parents=True, exist_ok=True)
        leaves = trees.fit(x, y).apply(x).reshape(len(y), -1)
        encoder = OneHotEncoder(handle_unknown="ignore").fit(leaves)
        head = LogisticRegression(C=0.001, max_iter=20).fit(encoder.transform(leaves), y)
        joblib.dump((trees, encoder, head), folder / "model.joblib")
    return Case(name, joblib.load(folder / "model.joblib"), x, y, folder)


def cases(data: Path, work: Path) -> Iterator[Case]:
    x, y = numeric("credit", data)
    rng = np.random.default_rng(0)
    usual = SHAPES["100 x depth 6"]
    yield replace(boosted("float64 input", x.astype(float), y, usual, work), dtype="float64")
    yield boosted("20% NaN", np.where(rng.random(x.shape) < 0.2, np.nan, x), y, usual, work)
    flights, late = (part[:60_000] for part in numeric("flights", data))
    yield boosted("category sets", flights, late, usual, work, categories=[6, 7, 8, 9, 10])
    frame, target = datasets.load("adult", data)
    yield boosted(
        "text columns",
        frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category")),
        target,
        usual,
        work,
    )
    yield boosted(
        "26 classes", *numeric("letter", data), (50, -1, 31), work, objective="multiclass", num_class=26, lambda_l2=1
    )
    wide = rng.normal(size=(8000, 1000)).astype(np.float32)
    yield boosted("1,000 features", wide, (wide @ rng.normal(size=1000) > 0).astype(int), usual, work, max_bin=63)
    higgs, signal = numeric("higgs", data)
    yield with_head(
        "exact splits", GradientBoostingClassifier(n_estimators=300, max_depth=6, max_features=6), higgs, signal, work
    )
    yield with_head("unbounded depth", RandomForestClassifier(100, random_state=0), x, y, work)
    yield boosted("5,000 trees", x, y, (5000, -1, 16), work, learning_rate=0.02, use_missing=False)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--only", default="", help="run the cases whose names hold this")
    options, rows = arguments.parse_args(), []

    def run(case: Case, others: list[Rival]) -> None:
        results = race(case, others, SIZES, options.seconds).values()
        rows.append([case.name, *(f"{t[OURS]:,.0f} ns, {lead(t):.1f}x {fastest_peer(t)}" for t in results)])

    for case in cases(options.data, options.work):
        if options.only in case.name:
            run(case, list(rivals(case)))
    print(markdown(["Time a row, at batch", *SIZES], rows))


if __name__ == "__main__":
    main()
