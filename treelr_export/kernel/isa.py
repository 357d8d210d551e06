"""The instruction sets that the kernel is compiled for."""

from dataclasses import dataclass

CPU_CACHE_BYTES = 2**20  # what the engines' cost estimates assume


@dataclass(frozen=True)
class Isa:
    name: str
    vector_bytes: int
    features: tuple[str, ...]  # LLVM's names for what it needs beyond the architecture's baseline
    byte_lookup_sizes: tuple[int, ...]  # sizes of weight table that are quicker to look up a byte at a time

    @property
    def block_rows(self) -> int:
        """Rows in a block of the block engine: one for each bit of a vector."""
        return 8 * self.vector_bytes


_AVX2_FEATURES = ("avx2", "fma", "bmi", "bmi2", "popcnt")
AVX512 = Isa(
    "avx512", 64, (*_AVX2_FEATURES, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vbmi"), (64, 128, 256)
)
AVX2 = Isa("avx2", 32, _AVX2_FEATURES, (16, 32, 64))
NEON = Isa("neon", 16, (), (8, 16, 32, 64))
PORTABLE = Isa("portable", 16, (), ())
ISAS = (AVX512, AVX2, NEON, PORTABLE)  # the order of the per-CPU fields in the tables' header


def isas_for(triple: str) -> tuple[Isa, ...]:
    """The sets of an architecture, best first. The last runs on every CPU of it."""
    if triple.startswith("x86_64"):
        return AVX512, AVX2, PORTABLE
    return (NEON,) if triple.startswith(("aarch64", "arm64")) else (PORTABLE,)
