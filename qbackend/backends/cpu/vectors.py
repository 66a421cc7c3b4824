"""A small language of explicit vectors over LLVM IR, in which the CPU tasks are written.

No fast-math flag is ever set, so each sum is rounded in the order written. That is what makes a row's
result independent of the batch and of the thread count.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from qbackend.backends.cpu.isa import InstructionSet

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()


class Value:
    """A scalar or vector in generated code. Numbers and scalars are broadcast to match a vector."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.ir = builder, value
        self.lanes: int | None = getattr(value.type, "count", None)
        self.element = value.type.element if self.lanes else value.type

    def _typed(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def like(self, other: "Value | float") -> "Value":
        if isinstance(other, Value):
            return other.splat(self.lanes) if self.lanes and not other.lanes else other
        return Value(self.builder, self.ir.type([other] * self.lanes if self.lanes else other))

    def _apply(self, on_integers: str, on_floats: str, other: "Value | float") -> "Value":
        instruction = getattr(self.builder, on_floats if self.element == F32 else on_integers)
        return Value(self.builder, instruction(self.ir, self.like(other).ir))

    def __add__(self, other: "Value | float") -> "Value":
        return self._apply("add", "fadd", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._apply("sub", "fsub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._apply("mul", "fmul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._apply("", "fdiv", other)

    def __floordiv__(self, other: "Value | int") -> "Value":
        return self._apply("udiv", "", other)

    def __mod__(self, other: "Value | int") -> "Value":
        return self._apply("urem", "", other)

    def __and__(self, other: "Value | int") -> "Value":
        return self._apply("and_", "", other)

    def __or__(self, other: "Value | int") -> "Value":
        return self._apply("or_", "", other)

    def __xor__(self, other: "Value | int") -> "Value":
        return self._apply("xor", "", other)

    def __lshift__(self, other: "Value | int") -> "Value":
        return self._apply("shl", "", other)

    def __rshift__(self, other: "Value | int") -> "Value":
        return self._apply("lshr", "", other)

    def compare(self, operator: str, other: "Value | float") -> "Value":
        instruction = self.builder.fcmp_ordered if self.element == F32 else self.builder.icmp_signed
        return Value(self.builder, instruction(operator, self.ir, self.like(other).ir))

    def where(self, condition: "Value", otherwise: "Value | float") -> "Value":
        return Value(self.builder, self.builder.select(condition.ir, self.ir, self.like(otherwise).ir))

    def at_most(self, limit: "Value | float") -> "Value":
        return self.like(limit).where(self.compare(">", limit), self)

    def at_least(self, limit: "Value | float") -> "Value":
        return self.like(limit).where(self.compare("<", limit), self)

    def convert(self, instruction: str, element: ir.Type) -> "Value":
        """Change each lane's type by the named LLVM instruction."""
        return Value(self.builder, getattr(self.builder, instruction)(self.ir, self._typed(element)))

    def view(self, element: ir.Type, lanes: int | None = None) -> "Value":
        target = ir.VectorType(element, lanes) if lanes else self._typed(element)
        return Value(self.builder, self.builder.bitcast(self.ir, target))

    def shuffle(self, picks: Sequence[int], other: "Value | None" = None) -> "Value":
        mask = ir.VectorType(I32, len(picks))(list(picks))
        return Value(self.builder, self.builder.shuffle_vector(self.ir, (other or self).ir, mask))

    def splat(self, lanes: int) -> "Value":
        single = self.builder.insert_element(ir.VectorType(self.element, 1)(None), self.ir, I32(0))
        return Value(self.builder, single).shuffle([0] * lanes)

    def lane(self, index: "Value | int") -> "Value":
        position = index.ir if isinstance(index, Value) else I32(index)
        return Value(self.builder, self.builder.extract_element(self.ir, position))

    def call(self, name: str, *others: "Value", returns: ir.Type | None = None) -> "Value":
        """Call an LLVM intrinsic with this value first. `{}` in the name stands for its float type."""
        arguments = [value.ir for value in (self, *others)]
        signature = ir.FunctionType(returns or self.ir.type, [argument.type for argument in arguments])
        name = name.format(f"v{self.lanes}f32" if self.lanes else "f32")
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Value(self.builder, self.builder.call(function, arguments))

    def fma(self, factor: "Value | float", addend: "Value | float") -> "Value":
        return self.call("llvm.fmuladd.{}", self.like(factor), self.like(addend))

    def fold(self, combine: Any = __add__) -> "Value":
        """Reduce a vector to a scalar by halves."""
        if not self.lanes or self.lanes == 1:
            return self.lane(0)
        half = self.lanes // 2
        return combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).fold(combine)

    def exp(self) -> "Value":
        """e**x to float32 precision; zero where it would underflow."""
        x = self.at_least(-87.0).at_most(88.0)
        rounder = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits
        shifted = x.fma(math.log2(math.e), rounder)
        power = shifted - rounder
        rest = power.fma(0.693359375 - math.log(2), power.fma(-0.693359375, x))
        series = rest.like(1 / math.factorial(7))
        for term in range(6, -1, -1):
            series = series.fma(rest, 1 / math.factorial(term))
        result = series * ((shifted.view(I32) + 127) << 23).view(F32)
        return result.like(0.0).where(self.compare("<", -87.0), result)


class Variable:
    """A value that a loop may change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once(self._builder, initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.ir, self._slot)


class Emitter:
    """Writes one task's code. Addresses are 64-bit integers, and `dtype` is the activations' type in memory."""

    def __init__(self, builder: ir.IRBuilder, isa: InstructionSet, dtype: torch.dtype) -> None:
        self.builder, self.isa, self.dtype = builder, isa, dtype
        self.itemsize = dtype.itemsize
        self.multiplies_pairs = isa.has_bf16_dot and dtype == torch.bfloat16

    def integer(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else Value(self.builder, I64(number))

    def vector(self, element: ir.Type, numbers: Sequence[float]) -> Value:
        return Value(self.builder, ir.VectorType(element, len(numbers))(list(numbers)))

    def zeros(self, lanes: int) -> Value:
        return self.vector(F32, [0.0] * lanes)

    def load(self, address: Value, element: ir.Type, lanes: int | None = None) -> Value:
        kind = ir.VectorType(element, lanes) if lanes else element
        return Value(self.builder, self.builder.load(self.builder.inttoptr(address.ir, kind.as_pointer()), align=1))

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.ir, self.builder.inttoptr(address.ir, value.ir.type.as_pointer()), align=1)

    def read(self, base: Value, index: Value | int, lanes: int | None = None) -> Value:
        """Activations from `base[index]` on, as float32."""
        address = base + self.integer(index) * self.itemsize
        if self.dtype == torch.float32:
            return self.load(address, F32, lanes)
        return (self.load(address, I16, lanes).convert("zext", I32) << 16).view(F32)

    def write(self, base: Value, index: Value | int, value: Value) -> None:
        if self.dtype == torch.bfloat16:
            bits = value.view(I32)
            to_even = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
            value = to_even.where(value.compare("==", value), 0x7FC0).convert("trunc", I16)
        self.store(base + self.integer(index) * self.itemsize, value)

    def add_products(self, total: Value, left: Value, right: Value) -> Value:
        """`total + left * right`, where an integer lane holds two bfloat16 factors."""
        if left.element == F32:
            return left.fma(right, total)
        return total.call("llvm.x86.avx512bf16.dpbf16ps.512", left, left.like(right))

    def prefetch(self, address: Value) -> None:
        pointer = Value(self.builder, self.builder.inttoptr(address.ir, I8.as_pointer()))
        read, keep, data = (Value(self.builder, I32(flag)) for flag in (0, 3, 1))
        pointer.call("llvm.prefetch.p0", read, keep, data, returns=ir.VoidType())

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        bounds = (self.integer(bound).ir for bound in (start, stop, step))
        with cgutils.for_range_slice(self.builder, *bounds) as (index, _):
            yield Value(self.builder, index)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, end = (self.builder.append_basic_block(name) for name in ("test", "body", "end"))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(condition.ir)
