"""Tables come from a file. Damage must give a clear error or a valid run, so a child process does the damage."""

import subprocess
import sys

import numpy as np
import pytest

from tests.forests import random_rows, random_scorer
from treelr_export.errors import TreeLRError
from treelr_export.kernel import format as fmt
from treelr_export.kernel.jit import host_isas
from treelr_export.kernel.packing import engines_of, forcing, pack
from treelr_export.kernel.runtime import Kernel

SHAPES = [dict(n_trees=5, n_leaves=9), dict(n_trees=3, n_leaves=300, sets=0.2), dict(n_trees=9, width=2, n_runs=2)]
EXTREMES = [0, 1, 2, 7, 8, 254, 255, 256, 257, 2048, 2**15, 2**16 - 1, 2**16, 2**28, 2**31 - 1, 2**31, 2**32 - 1]


def damaged(tables, rng):
    tables, header = tables.copy(), fmt.TREES.header_of(tables)
    if rng.random() < 0.03:
        return tables[: rng.integers(len(tables))]
    spans = [(int(header[f"at_{n}"]), int(header[f"n_{n}"]) * dtype.itemsize) for n, dtype in fmt.SECTIONS.items()]
    spans = [span for span in spans if span[1]] + [(0, fmt.TREES.header.itemsize)] * 5
    for _ in range(rng.integers(1, 4)):
        start, size = spans[rng.integers(len(spans))]
        word = tables[start + rng.integers(size) // 4 * 4 :][:4].view("<u4")
        old = int(word[0])
        changes = [
            int(rng.choice(EXTREMES)),
            old + int(rng.integers(-9, 10)),
            old ^ 1 << int(rng.integers(32)),
            2 * old,
        ]
        word[0] = changes[rng.integers(4)] % 2**32
    return tables


def survive(n_mutations):
    """Prints how many mutations were refused and how many ran."""
    rng, counts = np.random.default_rng(0), [0, 0]
    for seed, shape in enumerate(SHAPES * 2):
        scorer, dtype = random_scorer(seed, **shape), ("float32", "float64")[seed % 2]
        tables, rows = pack(scorer.forest, scorer.bias, n_columns=6, dtype=dtype), random_rows(scorer, 70, dtype)
        forced = [forcing(tables, engine) for engine in engines_of(tables)]
        for _ in range(n_mutations // (2 * len(SHAPES))):
            try:
                isa = host_isas()[rng.integers(len(host_isas()))]
                Kernel(damaged(forced[rng.integers(len(forced))], rng), dtype, isa).scores(rows)
                counts[1] += 1
            except TreeLRError as error:
                assert "kernel tables" in str(error)
                counts[0] += 1
    print(*counts)


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_damaged_tables_are_refused_or_run_and_never_crash():
    code = (
        "import resource; from tests.kernel.test_damage import survive;"
        "resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)); survive(12_000)"
    )
    # Python's debug allocator aborts if the kernel writes past either end of its memory.
    done = subprocess.run([sys.executable, "-X", "dev", "-c", code], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    refused, ran = map(int, done.stdout.split())
    assert refused + ran == 12_000 and min(refused, ran) > 2000


def test_the_error_names_the_damaged_part():
    scorer = random_scorer(0)
    tables = pack(scorer.forest, scorer.bias, n_columns=6, dtype="float32")
    with pytest.raises(TreeLRError, match=r"damaged \(format\). Export the model again"):
        Kernel(tables, "float64")
    tables[fmt.TREES.header_of(tables)["at_steps"] + 7] = 255
    with pytest.raises(TreeLRError, match=r"damaged \(steps\)"):
        Kernel(tables, "float32")
