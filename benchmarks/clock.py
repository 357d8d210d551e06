"""The one way that the speed benchmarks time a call. It needs only NumPy, so a peer's own environment can run it."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

POOL_ROWS = 16_384  # too many for a branch predictor to learn


def batches(rows: Any, size: int) -> list[Any]:
    """Consecutive batches of an array or a data frame, at least two, repeating the rows if there are too few."""
    n_rows = max(2 * size, min(len(rows), POOL_ROWS if isinstance(rows, np.ndarray) else 200 * size))
    pool = rows.take(np.arange(n_rows) % len(rows), axis=0)
    return [pool[start : start + size] for start in range(0, n_rows - size + 1, size)]


def us_a_call(calls: dict[str, tuple[Callable[[Any], Any], Sequence[Any]]], seconds: float) -> dict[str, float]:
    """The median of five rounds. Each round runs every contender in turn, on the next of its inputs each call."""
    rounds: dict[str, list[float]] = {name: [] for name in calls}
    position, counts = dict.fromkeys(calls, 0), dict.fromkeys(calls, 2)
    for _ in range(7):  # the first two warm up and set the number of calls
        for name, (call, inputs) in calls.items():
            if len(rounds[name]) > 1 and rounds[name][-1] > seconds:
                continue
            count = counts[name]
            turn = [inputs[index % len(inputs)] for index in range(position[name], position[name] + count)]
            if count > 2:
                call(inputs[position[name] % len(inputs) - 1])  # the others have pushed its model out of the cache
            start = time.perf_counter()
            for rows in turn:
                call(rows)
            rounds[name].append((time.perf_counter() - start) / count)
            position[name] += count
            counts[name] = max(1, int(seconds / 5 / rounds[name][-1]))
    return {name: float(np.median(times[2:] or times[-1:])) * 1e6 for name, times in rounds.items()}


def geometric_mean(values: Any) -> float:
    return float(np.exp(np.mean(np.log(list(values)))))


def markdown(header: Sequence[object], rows: Sequence[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        return (f"{value:,.0f}" if value >= 100 else f"{value:.3g}") if isinstance(value, float) else str(value)

    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(cell, line)) + " |" for line in lines) + "\n"
