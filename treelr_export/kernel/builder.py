"""LLVM IR written as Python expressions.

`Value` overloads the operators: integers are unsigned, float comparisons are false on NaN, a Python number or a
scalar beside a vector is repeated in every lane, and adding to a pointer moves it by bytes.
Memory is described by NumPy dtypes, so the Python that writes a table and the IR that reads it share one layout.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

Type: TypeAlias = ir.Type
Operand: TypeAlias = "Value | int | float"

I8, I32, I64 = (ir.IntType(bits) for bits in (8, 32, 64))
F32, F64, PTR, VOID = ir.FloatType(), ir.DoubleType(), ir.PointerType(), ir.VoidType()
POINTER = np.dtype("V8")  # a pointer, as a field of a record


def vector(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes)


def _element(type_: Type) -> Type:
    return type_.element if isinstance(type_, ir.VectorType) else type_


def _arithmetic(on_ints: str, on_floats: str = "", *, swapped: bool = False) -> Callable[["Value", Operand], "Value"]:
    def operator(self: "Value", other: Operand) -> "Value":
        if self.type == PTR and on_ints == "add":
            return Value(self.b, self.b.ir.gep(self.raw, [self.b.value(other).raw], source_etype=I8))
        left, right = self.b.alike(self, other)
        if swapped:
            left, right = right, left
        return Value(self.b, getattr(self.b.ir, on_floats if self.is_float else on_ints)(left.raw, right.raw))

    return operator


def _comparison(sign: str) -> Callable[["Value", Operand], "Value"]:
    def operator(self: "Value", other: Operand) -> "Value":
        left, right = self.b.alike(self, other)
        compare = self.b.ir.fcmp_ordered if self.is_float else self.b.ir.icmp_unsigned
        return Value(self.b, compare(sign, left.raw, right.raw))

    return operator


class Value:
    def __init__(self, b: "Builder", raw: ir.Value) -> None:
        self.b, self.raw, self.type = b, raw, raw.type
        self.is_float = _element(raw.type) in (F32, F64)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rlshift__, __rshift__ = _arithmetic("shl"), _arithmetic("shl", swapped=True), _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(sign) for sign in ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("an emitted value is not known until the code runs")

    def to(self, element: Type, *, signed: bool = False) -> "Value":
        """Each lane converted to another width, or between integer and float. A float becomes a signed integer."""
        source = _element(self.type)
        if source == element:
            return self
        if self.is_float:
            name = "fpext" if element == F64 else "fptrunc" if element == F32 else "fptosi"
        elif source == PTR:
            name = "ptrtoint"
        elif element in (F32, F64):
            name = "sitofp" if signed else "uitofp"
        elif element == PTR:
            name = "inttoptr"
        else:
            name = "trunc" if element.width < source.width else "sext" if signed else "zext"
        target = element if source is self.type else vector(element, self.type.count)
        return Value(self.b, getattr(self.b.ir, name)(self.raw, target))

    def view(self, type_: Type) -> "Value":
        """The same bits as another type."""
        return Value(self.b, self.b.ir.bitcast(self.raw, type_))

    def lane(self, index: int) -> "Value":
        return Value(self.b, self.b.ir.extract_element(self.raw, I32(index)))

    def load(self, type_: Type) -> "Value":
        return Value(self.b, self.b.ir.load(self.raw, typ=type_, align=1))

    def store(self, value: "Value") -> None:
        self.b.ir.store(value.raw, self.raw, align=1)

    def prefetch(self) -> None:
        for_reading, in_every_cache, as_data = (self.b.value(option, I32) for option in (0, 3, 1))
        self.b.call("llvm.prefetch.p0", self, for_reading, in_every_cache, as_data)

    def get(self, dtype: DTypeLike, index: "Value | int" = 0) -> "Value":
        """Item `index` of an array of `dtype` that starts here. Integers come back as 64 bits."""
        value: Value = (self + index * np.dtype(dtype).itemsize).load(scalar_type(np.dtype(dtype)))
        return value.to(I64) if isinstance(value.type, ir.IntType) else value

    def put(self, dtype: DTypeLike, index: "Value | int", value: Operand) -> None:
        type_ = scalar_type(np.dtype(dtype))
        (self + index * np.dtype(dtype).itemsize).store(self.b.value(value, type_).to(type_))

    def record(self, dtype: np.dtype[Any], index: "Value | int" = 0) -> "Record":
        return Record(self + index * dtype.itemsize, dtype)


def scalar_type(dtype: np.dtype[Any]) -> Type:
    if dtype.kind == "f":
        return F32 if dtype.itemsize == 4 else F64
    return PTR if dtype == POINTER else ir.IntType(8 * dtype.itemsize)


class Record:
    """The fields of a structured dtype, in memory."""

    def __init__(self, start: Value, dtype: np.dtype[Any]) -> None:
        self.start, self.dtype = start, dtype

    def address(self, name: str) -> Value:
        assert self.dtype.fields is not None
        return self.start + int(self.dtype.fields[name][1])

    def __getitem__(self, name: str) -> Value:
        return self.address(name).get(self.dtype[name])

    def __setitem__(self, name: str, value: Operand) -> None:
        self.address(name).put(self.dtype[name], 0, value)


class Variable:
    """A value that changes in a loop or a branch. It lives in a register once optimised."""

    def __init__(self, initial: Value) -> None:
        self._type, self._slot = initial.type, initial.b.stack(initial.type)
        self._slot.store(initial)

    @property
    def value(self) -> Value:
        return self._slot.load(self._type)

    @value.setter
    def value(self, value: Value) -> None:
        self._slot.store(value)


class Builder:
    """One function being emitted into `module`. `result` is its return type."""

    def __init__(
        self, module: ir.Module, name: str, params: Sequence[Type], result: Type = VOID, *, public: bool = False
    ):
        self.function = ir.Function(module, ir.FunctionType(result, params), name)
        self.function.linkage = "" if public else "internal"
        # no-builtins keeps a loop from becoming a call of memset: the plugin links against no library.
        set.update(self.function.attributes, {"nounwind", "uwtable", '"no-builtins"'})
        self.ir = ir.IRBuilder(self.function.append_basic_block())
        self.args = [Value(self, argument) for argument in self.function.args]

    def value(self, operand: Operand, type_: Type = I64) -> Value:
        """A Python number as a constant of `type_`; a value stays as it is."""
        if isinstance(operand, Value):
            return operand
        element = _element(type_)
        if element == PTR:
            return Value(self, PTR(None))
        return Value(self, type_(float(operand) if element in (F32, F64) else int(operand)))

    def alike(self, first: Value, other: Operand) -> list[Value]:
        pair = [first, self.value(other, first.type)]
        lanes = max(getattr(value.type, "count", 0) for value in pair)
        return [value if getattr(value.type, "count", 0) == lanes else self.splat(value, lanes) for value in pair]

    def pack(self, lanes: Sequence[Value]) -> Value:
        packed = vector(lanes[0].type, len(lanes))(ir.Undefined)
        for index, lane in enumerate(lanes):
            packed = self.ir.insert_element(packed, lane.raw, I32(index))
        return Value(self, packed)

    def splat(self, scalar: Value, lanes: int) -> Value:
        one = self.pack([scalar])
        return self.shuffle(one, one, [0] * lanes)

    def shuffle(self, first: Value, second: Value, picks: Sequence[int]) -> Value:
        return Value(self, self.ir.shuffle_vector(first.raw, second.raw, vector(I32, len(picks))(list(picks))))

    def concat(self, parts: Sequence[Value]) -> Value:
        """A power of two of equal vectors, end to end."""
        if len(parts) == 1:
            return parts[0]
        first, second = self.concat(parts[: len(parts) // 2]), self.concat(parts[len(parts) // 2 :])
        return self.shuffle(first, second, range(2 * first.type.count))

    def select(self, condition: Value, if_true: Value, if_false: Operand) -> Value:
        return Value(self, self.ir.select(condition.raw, *(value.raw for value in self.alike(if_true, if_false))))

    def minimum(self, first: Value, second: Operand) -> Value:
        return self.select(first < second, first, second)

    def maximum(self, first: Value, second: Operand) -> Value:
        return self.select(first > second, first, second)

    def math(self, name: str, *args: Value) -> Value:
        """An LLVM intrinsic whose arguments and result share one type, such as sqrt, fabs, fmuladd or ctpop."""
        type_ = args[0].type
        lanes = f"v{type_.count}" if isinstance(type_, ir.VectorType) else ""
        return self.call(f"llvm.{name}.{lanes}{_element(type_).intrinsic_name}", *args, result=type_)

    def any(self, conditions: Value) -> Value:
        """Whether any lane holds."""
        return conditions.view(ir.IntType(conditions.type.count)).differs(0)

    def call(self, callee: "Builder | Value | str", *args: Operand, result: Type = VOID) -> Value:
        """Call an emitted function, a pointer to a function, or a name that is defined elsewhere."""
        raws = [self.value(argument).raw for argument in args]
        signature = ir.FunctionType(result, [raw.type for raw in raws])
        if isinstance(callee, Builder):
            function = callee.function
        elif isinstance(callee, str):
            function = self.declare(callee, signature.args, result)
        else:
            function = self.ir.inttoptr(callee.to(I64).raw, signature.as_pointer())
        return Value(self, self.ir.call(function, raws))

    def declare(self, name: str, params: Sequence[Type], result: Type) -> ir.Function:
        return self.ir.module.globals.get(name) or ir.Function(self.ir.module, ir.FunctionType(result, params), name)

    def address_of(self, target: "Builder | ir.GlobalValue") -> Value:
        """A pointer to an emitted function or a global variable."""
        raw = target.function if isinstance(target, Builder) else target
        return Value(self, ir.FormattedConstant(PTR, raw.get_reference()))

    def constant(self, data: str | Sequence[int]) -> Value:
        """A pointer to constant text, ended by a zero, or to constant 64-bit integers."""
        raw = bytearray(data.encode() + b"\0" if isinstance(data, str) else struct.pack(f"<{len(data)}q", *data))
        variable = ir.GlobalVariable(self.ir.module, ir.ArrayType(I8, len(raw)), self.ir.module.get_unique_name("c"))
        variable.linkage, variable.global_constant, variable.initializer = "private", True, variable.value_type(raw)
        return self.address_of(variable)

    def stack(self, type_: Type, count: int = 1) -> Value:
        current = self.ir.block
        self.ir.position_at_start(self.function.entry_basic_block)
        slot = self.ir.alloca(type_, count)
        slot.type = PTR
        self.ir.position_at_end(current)
        return Value(self, slot)

    def zeros(self, dtype: np.dtype[Any]) -> Record:
        """A record on the stack, whose fields have eight bytes each and are all 0."""
        start = self.stack(I8, dtype.itemsize)
        for at in range(0, dtype.itemsize, 8):
            (start + at).store(self.value(0))
        return start.record(dtype)

    def variable(self, initial: Operand, type_: Type = I64) -> Variable:
        return Variable(self.value(initial, type_))

    def ret(self, value: "Operand | None" = None) -> None:
        if value is None:
            self.ir.ret_void()
        else:
            self.ir.ret(self.value(value, self.function.ftype.return_type).raw)

    @contextmanager
    def when(self, condition: Value, *, rarely: bool = False) -> Iterator[None]:
        with self.ir.if_then(condition.raw, likely=False if rarely else None):
            yield

    def branches(self, condition: Value) -> Iterator[bool]:
        """`for holds in b.branches(condition)` emits the loop's body once for each outcome."""
        with self.ir.if_else(condition.raw) as arms:
            for holds, arm in zip((True, False), arms, strict=True):
                with arm:
                    yield holds

    def cases(self, value: Value, bounds: Sequence[int]) -> Iterator[int]:
        """Emit the loop's body once for each bound. The first that `value` does not exceed runs, or else the last."""
        if len(bounds) == 1:
            yield bounds[0]
            return
        for holds in self.branches(value <= bounds[0]):
            yield from bounds[:1] if holds else self.cases(value, bounds[1:])

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.repeat() as leave_if:
            index = counter.value
            leave_if(index >= stop)
            yield index
            counter.value = index + step

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. It yields a function that leaves the loop if a condition holds."""
        head, done = self.ir.append_basic_block(), self.ir.append_basic_block()

        def leave_if(condition: Value) -> None:
            rest = self.ir.append_basic_block()
            self.ir.cbranch(condition.raw, done, rest)
            self.ir.position_at_end(rest)

        self.ir.branch(head)
        self.ir.position_at_end(head)
        yield leave_if
        self.ir.branch(head)
        self.ir.position_at_end(done)
