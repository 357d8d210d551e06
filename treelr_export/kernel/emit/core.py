"""The kernel's three entry points for one instruction set. Python and the onnxruntime plugin both call them.

    message = open(tables, n_bytes, item_size, allocator, &state)   null on success
    done = score(state, job)                                        0 if there was no memory
    close(state)

An opened model is read-only but for its pool of scratch memory, so any number of threads may score at once.
"""

from typing import Any

from llvmlite import ir

from treelr_export.kernel.builder import I8, I64, PTR, Builder, Record, Value, vector
from treelr_export.kernel.emit.blocks import arrange_weights, emit_trees
from treelr_export.kernel.emit.finish import emit_finish
from treelr_export.kernel.emit.masks import emit_masks
from treelr_export.kernel.emit.rows import emit_rows
from treelr_export.kernel.emit.state import (
    ALLOCATOR,
    CACHE_LINE,
    JOB,
    POOL_AT,
    POOL_SLOTS,
    STATE,
    TABLES_AT,
    Tables,
    area_sizes,
)
from treelr_export.kernel.emit.validate import emit_validate
from treelr_export.kernel.isa import Isa

NO_MEMORY = "There is not enough memory to run this model."


def emit_core(isa: Isa) -> Any:
    module = ir.Module(f"treelr_{isa.name}")
    _emit_open(module, isa)
    _emit_score(module, isa)
    _emit_close(module, isa)
    return module


def slice_job(b: Builder, state: Value, job: Record, first: Value, count: Value) -> Record:
    """The job of `count` rows from `first`, or of as many as are left."""
    part = b.stack(I8, JOB.itemsize).record(JOB)
    part["x"], part["n_rows"] = job["x"] + first * job["row_stride"], b.minimum(job["n_rows"] - first, count)
    part["row_stride"], part["column_stride"] = job["row_stride"], job["column_stride"]
    part["scores"] = job["scores"] + first * Tables(state + TABLES_AT).n_outputs * 4
    part["best"] = b.select(job["best"].differs(0), job["best"] + first * 8, 0)
    return part


def _aligned(memory: Value) -> Value:
    return memory + ((0 - memory.to(I64)) & CACHE_LINE - 1)


def _emit_open(module: Any, isa: Isa) -> None:
    validate = emit_validate(module)
    b = Builder(module, f"open_{isa.name}", [PTR, I64, I64, PTR, PTR], PTR, public=True)
    source, n_bytes, item_size, allocator, out = b.args[0], b.args[1], b.args[2], b.args[3].record(ALLOCATOR), b.args[4]
    message = b.call(validate, source, n_bytes, item_size)
    with b.when(message.differs(0)):
        b.ret(message)
    memory = b.call(allocator["allocate"], allocator["context"], n_bytes + (TABLES_AT + CACHE_LINE), result=PTR)
    with b.when(memory.equals(0)):
        b.ret(b.constant(NO_MEMORY))
    state, tables = _aligned(memory).record(STATE), Tables(_aligned(memory) + TABLES_AT)
    with b.loop(0, n_bytes // 64 * 64, 64) as at:  # what is left over is slack
        (tables.start + at).store((source + at).load(vector(I64, 8)))
    arrange_weights(b, tables, isa)

    for name in ("allocate", "release", "context"):
        state[name] = allocator[name]
    state["memory"], end = memory, b.value(0)
    for area, size in area_sizes(tables, isa).items():
        state[area], end = end, (end + size + (CACHE_LINE - 1)) & -CACHE_LINE
    state["scratch_size"] = end + CACHE_LINE
    with b.loop(0, POOL_SLOTS) as slot:
        _pool_slot(state, slot).store(b.value(0))
    out.store(state.start)
    b.ret(0)


def _emit_close(module: Any, isa: Isa) -> None:
    b = Builder(module, f"close_{isa.name}", [PTR], public=True)
    state = b.args[0].record(STATE)
    with b.loop(0, POOL_SLOTS) as slot:
        _release(b, state, _pool_slot(state, slot).load(PTR))
    _release(b, state, state["memory"])
    b.ret()


def _emit_score(module: Any, isa: Isa) -> None:
    masks = {item: emit_masks(module, isa, item) for item in (4, 8)}
    trees, rows, finish = emit_trees(module, isa), emit_rows(module, isa), emit_finish(module, isa)
    b = Builder(module, f"score_{isa.name}", [PTR, PTR], I64, public=True)
    state, job, tables = b.args[0].record(STATE), b.args[1].record(JOB), Tables(b.args[0] + TABLES_AT)
    # Each thread has its own stack, so it starts at its own slot and keeps scratch memory that is in its own cache.
    home = (b.stack(I8).to(I64) >> 16) * 0x2545F4914F6CDD1D >> 40
    memory = _swap_with_pool(b, state, home, b.value(0, PTR))
    with b.when(memory.value.equals(0)):
        memory.value = b.call(state["allocate"], state["context"], state["scratch_size"], result=PTR)
        with b.when(memory.value.equals(0)):
            b.ret(0)

    with b.loop(0, job["n_rows"], isa.block_rows) as first:
        block = slice_job(b, state.start, job, first, b.value(isa.block_rows))
        arguments = state.start, _aligned(memory.value), block.start
        for by_blocks in b.branches(block["n_rows"] >= tables.for_isa("blocks_from", isa)):
            if by_blocks:
                for item in b.cases(tables["item_size"], (4, 8)):
                    b.call(masks[item], *arguments)
            b.call(trees if by_blocks else rows, *arguments)
        b.call(finish, *arguments)
    _release(b, state, _swap_with_pool(b, state, home, memory.value).value)
    b.ret(1)


def _pool_slot(state: Record, slot: Value) -> Value:
    return state.start + POOL_AT + slot % POOL_SLOTS * CACHE_LINE


def _swap_with_pool(b: Builder, state: Record, home: Value, held: Value) -> Any:
    """Take memory from the pool if `held` is null, or else put `held` back. Gives what is in hand afterwards."""
    hand, slot = b.variable(held), b.variable(home)
    with b.repeat() as leave_if:
        hand.value = Value(b, b.ir.atomic_rmw("xchg", _pool_slot(state, slot.value).raw, hand.value.raw, "acq_rel"))
        slot.value += 1
        leave_if((hand.value.equals(0) ^ held.equals(0)) | slot.value.equals(home + POOL_SLOTS))
    return hand


def _release(b: Builder, state: Record, memory: Value) -> None:
    with b.when(memory.differs(0)):
        b.call(state["release"], state["context"], memory)
