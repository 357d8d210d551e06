"""The kernel library's choice of an instruction set on x86-64.

LLVM has no intrinsic for `cpuid`, and llvmlite parses inline assembly only for the host's CPU. So the linker's driver
assembles two small functions, which take the System V calling convention on every system.
"""

from collections.abc import Sequence

from treelr_export.kernel.builder import I32, PTR, VOID, Builder, Value
from treelr_export.kernel.isa import AVX2, AVX512, Isa

# Each is `void f(uint32 index, uint32 out[4])`, and writes eax, ebx, ecx and edx, or only eax.
_FUNCTIONS = {
    "treelr_cpuid": (
        *("mov %rbx, %r8", "mov %edi, %eax", "xor %ecx, %ecx", "cpuid"),
        *("mov %eax, (%rsi)", "mov %ebx, 4(%rsi)", "mov %ecx, 8(%rsi)", "mov %edx, 12(%rsi)", "mov %r8, %rbx"),
    ),
    "treelr_xgetbv": ("mov %edi, %ecx", "xgetbv", "mov %eax, (%rsi)"),
}


def cpuid_assembly(system: str) -> str:
    """The source that a library with `best_x86_isa` is linked with."""
    prefix, lines = "_" if system == "macos" else "", [".text"]
    for name, instructions in _FUNCTIONS.items():
        lines += [f".globl {prefix}{name}", f"{prefix}{name}:", *instructions, "ret"]
    return "\n".join(lines) + "\n"


def best_x86_isa(b: Builder, isas: Sequence[Isa]) -> Value:
    """The index in `isas` of the best set that both the CPU and the operating system support."""

    def registers(name: str, index: int) -> list[Value]:
        function, out = b.declare(name, [I32, PTR], VOID), b.stack(I32, 4)
        function.calling_convention = "x86_64_sysvcc"
        b.ir.call(function, [b.value(index, I32).raw, out.raw])
        return [out.get("u4", position) for position in range(4)]

    def cpuid(leaf: int) -> list[Value]:
        return registers("treelr_cpuid", leaf)

    def has(register: Value, *bits: int) -> Value:
        mask = sum(1 << bit for bit in bits)
        return (register & mask).equals(mask)

    choice = b.variable(len(isas) - 1)
    with b.when((cpuid(0)[0] >= 7) & has(cpuid(1)[2], 12, 22, 23, 27, 28, 29)):  # FMA MOVBE POPCNT OSXSAVE AVX F16C
        saved, extended = registers("treelr_xgetbv", 0)[0], cpuid(7)
        with b.when(has(saved, 1, 2) & has(extended[1], 3, 5, 8) & has(cpuid(0x80000001)[2], 5)):  # BMI1/2 AVX2 LZCNT
            # AVX-512 F, DQ, CD, BW, VL and VBMI
            has_avx512 = has(saved, 5, 6, 7) & has(extended[1], 16, 17, 28, 30, 31) & has(extended[2], 1)
            choice.value = b.select(has_avx512, b.value(isas.index(AVX512)), isas.index(AVX2))
    return choice.value
