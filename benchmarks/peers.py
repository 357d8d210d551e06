"""`Predictor.predict_proba` beside other tree engines, on one thread, with each one's answers checked."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.clock import batches, geometric_mean, markdown, us_a_call
from benchmarks.rivals import Rival, catboost_rival, rivals
from benchmarks.shapes import SHAPES, Case, parser, shape_cases
from treelr_export import Predictor
from treelr_export.data.frames import to_rows
from treelr_export.graph.partition import split_at_operator
from treelr_export.kernel.isa import AVX2
from treelr_export.kernel.runtime import Kernel

OURS, OURS_AVX2 = "treelr", "treelr AVX2"
Times = dict[str, float]  # nanoseconds a row, by engine


def race(
    case: Case, others: Sequence[Rival], sizes: Sequence[int], seconds: float, *, avx2: bool = False
) -> dict[int, Times]:
    proto = case.graph()
    predictor = Predictor(proto)
    engines = [Rival(OURS, predictor.predict_proba)]
    if avx2:
        engines.append(
            Rival(OURS_AVX2, Kernel(split_at_operator(proto, predictor.signature).tables, case.dtype, AVX2).try_scores)
        )
    sample = case.rows[:2000]
    truth = case.source.reference(
        to_rows(sample, names=predictor.signature.names, text=predictor.signature.text)
    ).scores
    for engine in [*engines, *others]:
        scores = np.asarray(engine.scores(engine.prepare(sample)))
        expected = engine.expected(sample) if engine.expected else truth
        error = np.abs(scores.reshape(len(sample), -1)[:, -1] - expected[:, -1]).max()
        if error < 1e-4:
            if engine in others:
                engines.append(engine)
        elif engine in others:
            print(f"{case.name}: {engine.name} is left out, as it is off by {error:.2g}", file=sys.stderr)
        else:
            raise SystemExit(f"{case.name}: {engine.name} is off by {error:.2g}")
    results = {}
    for size in sizes:
        inputs = batches(case.rows, size)
        calls = {e.name: (e.scores, [e.prepare(rows) for rows in inputs]) for e in engines if not e.builtin_timer}
        micros = us_a_call(calls, seconds) | {
            e.name: e.builtin_timer(size, seconds) for e in engines if e.builtin_timer
        }
        results[size] = {name: time * 1e3 / size for name, time in micros.items()}
    return results


def fastest_peer(times: Times) -> str:
    return min((name for name in times if name not in (OURS, OURS_AVX2)), key=times.__getitem__)


def lead(times: Times, ours: str = OURS) -> float:
    return times[fastest_peer(times)] / times[ours]


def report(results: dict[str, dict[str, dict[int, Times]]], sizes: Sequence[int]) -> None:
    rows: list[list[object]] = []
    for data_set, shapes in results.items():
        for shape, by_size in shapes.items():
            rows.append([f"{data_set}, {shape}", *(f"{lead(t):.1f} {fastest_peer(t)}" for t in by_size.values())])
    print(markdown(["Times the fastest peer's speed, at batch", *(f"{size:,}" for size in sizes)], rows))

    def mean_lead(data_set: str, size: int, ours: str, left_out: str) -> str:
        by_shape = ({n: t for n, t in by_size[size].items() if n != left_out} for by_size in results[data_set].values())
        return f"{geometric_mean(lead(times, ours) for times in by_shape):.1f}"

    rows = [
        [
            f"{title}: {', '.join(results)}",
            *(", ".join(mean_lead(d, size, ours, out) for d in results) for size in sizes),
        ]
        for ours, path in ((OURS, ""), (OURS_AVX2, "AVX2 path, "))
        for out, title in (("", f"{path}all peers"), ("CatBoost", f"{path}peers on the same trees"))
    ]
    print(markdown(["Geometric mean over the shapes, at batch", *(f"{size:,}" for size in sizes)], rows))
    data_set, shapes = next(iter(results.items()))
    for size in sizes:
        names = dict.fromkeys(name for by_size in shapes.values() for name in by_size[size])
        rows = [[name, *(by_size[size].get(name, "not run") for by_size in shapes.values())] for name in names]
        print(markdown([f"ns a row, {data_set}, batch {size:,}", *shapes], rows))


def plot(shapes: dict[str, dict[int, Times]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 4), layout="constrained")
    names = [name for name in next(iter(next(iter(shapes.values())).values())) if name != OURS_AVX2]
    for axes, (shape, by_size) in zip(figure.subplots(1, len(shapes), sharey=True), shapes.items(), strict=True):
        for index, name in enumerate(names):
            style: dict[str, Any] = {"color": "black", "linewidth": 2.5} if name == OURS else {"color": f"C{index - 1}"}
            axes.loglog(
                list(by_size), [times.get(name, np.nan) for times in by_size.values()], ".-", label=name, **style
            )
        axes.set(title=shape, xlabel="rows in a batch")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel(f"nanoseconds a row, {title} data")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument(
        "--batch", default="1,16,128,1024,65536", type=lambda text: [int(n) for n in text.split(",")]
    )
    arguments.add_argument("--lleaves-python", help="the Python of an environment with lleaves and llvmlite 0.43")
    arguments.add_argument("--plot", type=Path)
    options = arguments.parse_args()
    results: dict[str, dict[str, dict[int, Times]]] = {name: {} for name in options.sets}
    for data_set in options.sets:
        cases = shape_cases(data_set, options.data, options.work)
        for shape in SHAPES:
            others = [*rivals(cases[shape], options.lleaves_python), catboost_rival(cases[shape], shape)]
            results[data_set][shape] = race(cases[shape], others, options.batch, options.seconds, avx2=True)
    (options.work / "peers.json").write_text(json.dumps(results))
    report(results, options.batch)
    if options.plot:
        plot(results[options.sets[0]], options.sets[0], options.plot)


if __name__ == "__main__":
    main()
