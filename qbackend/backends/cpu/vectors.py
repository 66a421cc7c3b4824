"""A small language of explicit SIMD vectors over LLVM IR, in which the CPU tasks are written.

A task's Python function computes nothing. It runs once, at compile time, and each operation on a
`Value` appends an instruction to the LLVM function that is being built, much as tracing does in JAX:

    Python, run once                           what it emits, run on every call
    with e.loop(0, 4096, 16) as i:             for (i = 0; i < 4096; i += 16) {
        x = e.read(source, i, lanes=16)            x = load <16 x float> from source[i]
        e.write(target, i, x * 2.0)                store x * 2 to target[i]
                                               }

So there are two kinds of everything:

                   at compile time              at run time
    numbers        int, float                   Value, or Variable if a loop changes it
    loops          for, which is unrolled       e.loop, e.repeat_while, e.vectors
    branches       if, which emits one side     e.when, Value.where
    functions      def, which is inlined        Value.call

There are no pointer types. An address is a 64-bit integer, and offsets are added to it in bytes: the
`* 4` and `* 8` in the tasks are the sizes of float32 and int64. Only `read` and `write` count in elements.

No fast-math flag is ever set, so each sum is rounded in the order written. That is what makes a token's
result independent of the batch and of the thread count.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from llvmlite import ir
from numba.core import cgutils

from qbackend.backends.cpu.isa import InstructionSet

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F16 = ir.HalfType()
F32 = ir.FloatType()

CACHE_LINE = 64  # bytes
BFLOAT16_NAN = 0x7FC0


class Value:
    """A scalar or a vector in the generated code.

    Operators emit instructions, and broadcast their right side to match the left. `//`, `%` and `>>`
    treat integers as unsigned; comparisons treat them as signed.
    """

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.ir = value
        self.lanes: int | None = getattr(value.type, "count", None)  # None for a scalar
        self.element = value.type.element if self.lanes else value.type

    def _type_with(self, element: ir.Type) -> ir.Type:
        """The type that has this value's lanes and another element."""
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def like(self, other: "Value | float") -> "Value":
        """Broadcast `other` to this value's lanes. A Python number also takes this value's element type."""
        if not isinstance(other, Value):
            constant = [other] * self.lanes if self.lanes else other
            return Value(self.builder, self.ir.type(constant))
        if self.lanes and not other.lanes:
            return other.splat(self.lanes)
        return other

    def _binary(self, instruction: str, other: "Value | float") -> "Value":
        emit = getattr(self.builder, instruction)
        return Value(self.builder, emit(self.ir, self.like(other).ir))

    def __add__(self, other: "Value | float") -> "Value":
        return self._binary("fadd" if self.element == F32 else "add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._binary("fsub" if self.element == F32 else "sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._binary("fmul" if self.element == F32 else "mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._binary("fdiv", other)

    def __floordiv__(self, other: "Value | int") -> "Value":
        return self._binary("udiv", other)

    def __mod__(self, other: "Value | int") -> "Value":
        return self._binary("urem", other)

    def __and__(self, other: "Value | int") -> "Value":
        return self._binary("and_", other)

    def __or__(self, other: "Value | int") -> "Value":
        return self._binary("or_", other)

    def __invert__(self) -> "Value":
        return Value(self.builder, self.builder.not_(self.ir))

    def __lshift__(self, other: "Value | int") -> "Value":
        return self._binary("shl", other)

    def __rshift__(self, other: "Value | int") -> "Value":
        return self._binary("lshr", other)

    def ceil_div(self, divisor: int) -> "Value":
        """Divide, rounding up."""
        return (self + (divisor - 1)) // divisor

    def compare(self, operator: str, other: "Value | float") -> "Value":
        """Compare each lane by an operator such as "<" or "==". Any comparison with NaN is false."""
        emit = self.builder.fcmp_ordered if self.element == F32 else self.builder.icmp_signed
        return Value(self.builder, emit(operator, self.ir, self.like(other).ir))

    def where(self, condition: "Value", otherwise: "Value | float") -> "Value":
        """This value where `condition` holds and `otherwise` elsewhere, as in `torch.Tensor.where`."""
        return Value(self.builder, self.builder.select(condition.ir, self.ir, self.like(otherwise).ir))

    def at_most(self, limit: "Value | float") -> "Value":
        """`min(self, limit)` in each lane."""
        return self.like(limit).where(self.compare(">", limit), self)

    def at_least(self, limit: "Value | float") -> "Value":
        """`max(self, limit)` in each lane."""
        return self.like(limit).where(self.compare("<", limit), self)

    def convert(self, instruction: str, element: ir.Type) -> "Value":
        """Change each lane's type by the named LLVM instruction, such as "zext" or "sitofp"."""
        emit = getattr(self.builder, instruction)
        return Value(self.builder, emit(self.ir, self._type_with(element)))

    def view(self, element: ir.Type, lanes: int | None = None) -> "Value":
        """Read the same bits as another type. Give `lanes` if the element's size changes."""
        target = ir.VectorType(element, lanes) if lanes else self._type_with(element)
        return Value(self.builder, self.builder.bitcast(self.ir, target))

    def shuffle(self, indices: Sequence[int], other: "Value | None" = None) -> "Value":
        """Gather lanes by constant indices. Those past this vector's end continue into `other`."""
        mask = ir.VectorType(I32, len(indices))(list(indices))
        return Value(self.builder, self.builder.shuffle_vector(self.ir, (other or self).ir, mask))

    def splat(self, lanes: int) -> "Value":
        """A vector with this scalar in every lane."""
        empty = ir.VectorType(self.element, 1)(None)
        one_lane = Value(self.builder, self.builder.insert_element(empty, self.ir, I32(0)))
        return one_lane.shuffle([0] * lanes)

    def lane(self, index: "Value | int") -> "Value":
        """The scalar in one lane."""
        position = index.ir if isinstance(index, Value) else I32(index)
        return Value(self.builder, self.builder.extract_element(self.ir, position))

    def with_lane(self, index: int, scalar: "Value") -> "Value":
        """This vector with one lane replaced."""
        return Value(self.builder, self.builder.insert_element(self.ir, scalar.ir, I32(index)))

    def call(self, name: str, *others: "Value", returns: ir.Type | None = None) -> "Value":
        """Call an LLVM intrinsic with this value as its first argument and, by default, its return type.

        `{}` in the name stands for this value's float type, such as `v16f32`.
        """
        arguments = [value.ir for value in (self, *others)]
        signature = ir.FunctionType(returns or self.ir.type, [argument.type for argument in arguments])
        name = name.format(f"v{self.lanes}f32" if self.lanes else "f32")
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Value(self.builder, self.builder.call(function, arguments))

    def fma(self, factor: "Value | float", addend: "Value | float") -> "Value":
        """`self * factor + addend`, fused where the processor can."""
        return self.call("llvm.fmuladd.{}", self.like(factor), self.like(addend))

    def reduce(self, combine: Callable[["Value", "Value"], "Value"] = __add__) -> "Value":
        """Reduce a vector to a scalar by combining its halves again and again. The default is a sum."""
        if not self.lanes or self.lanes == 1:
            return self.lane(0)
        half = self.lanes // 2
        low = self.shuffle(range(half))
        high = self.shuffle(range(half, 2 * half))
        return combine(low, high).reduce(combine)

    def polynomial(self, coefficients: Sequence[float]) -> "Value":
        """Evaluate a polynomial by Horner's rule. The highest degree comes first."""
        result = self.like(coefficients[0])
        for coefficient in coefficients[1:]:
            result = result.fma(self, coefficient)
        return result

    def abs(self) -> "Value":
        """The size of each float."""
        return self.call("llvm.fabs.{}")

    def rsqrt(self) -> "Value":
        """`1 / sqrt(x)`, by exact instructions and not the processor's estimate."""
        return self.like(1.0) / self.call("llvm.sqrt.{}")

    def exp(self) -> "Value":
        """`e**x` to float32 precision, and zero where it would underflow.

        With `x = n * ln(2) + r` for the nearest integer `n`, it is `2**n` times a Taylor series of `e**r`.
        """
        x = self.at_least(-87.0).at_most(88.0)
        rounder = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits
        n_in_low_bits = x.fma(math.log2(math.e), rounder)
        n = n_in_low_bits - rounder

        # Subtract ln(2) in two pieces. The first has so few bits that multiplying it by n is exact.
        short_ln2 = 0.693359375
        r = n.fma(-short_ln2, x)
        r = n.fma(short_ln2 - math.log(2), r)

        series = r.polynomial([1 / math.factorial(degree) for degree in range(7, -1, -1)])
        two_to_the_n = ((n_in_low_bits.view(I32) + 127) << 23).view(F32)
        result = series * two_to_the_n
        return result.like(0.0).where(self.compare("<", -87.0), result)


def _widen_float16(bits: Value) -> Value:
    """The values of float16 bits, without float16 instructions."""
    extended = bits.convert("sext", I32)
    magnitude = extended & 0x7FFF
    normal = (magnitude << 13) + (112 << 23)  # the exponent's bias goes from 15 to 127
    subnormal = (magnitude.convert("sitofp", F32) * 2.0**-24).view(I32)
    finite = subnormal.where(magnitude.compare("<", 0x0400), normal)
    absolute = finite.where(magnitude.compare("<", 0x7C00), normal | 0x7F800000)
    sign = extended & -(2**31)
    return (absolute | sign).view(F32)


class Variable:
    """A value that a run-time loop or branch may change, through `.value`.

    It is emitted as a stack slot, which LLVM turns into a register.
    """

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once(self._builder, initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        """What the variable holds at this point of the generated code."""
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.ir, self._slot)


class Emitter:
    """Emits one task's constants, memory accesses and control flow. Tasks call it `e`.

    `dtype` is the activations' type in memory: bfloat16 or float32. Sums are always float32.
    """

    def __init__(self, builder: ir.IRBuilder, isa: InstructionSet, dtype: torch.dtype) -> None:
        self.builder = builder
        self.isa = isa
        self.dtype = dtype
        self.itemsize = dtype.itemsize
        self.uses_bf16_dot = isa.has_bf16_dot and dtype == torch.bfloat16

    def integer(self, number: Value | int) -> Value:
        """An int64 constant. A `Value` is returned as it is."""
        return number if isinstance(number, Value) else Value(self.builder, I64(number))

    def real(self, number: float) -> Value:
        """A float32 constant."""
        return Value(self.builder, F32(number))

    def vector(self, element: ir.Type, numbers: Sequence[float]) -> Value:
        """A constant vector."""
        return Value(self.builder, ir.VectorType(element, len(numbers))(list(numbers)))

    def table(self, numbers: Sequence[float]) -> Value:
        """The address of constant float32 numbers."""
        array = ir.ArrayType(F32, len(numbers))(list(numbers))
        constant = cgutils.global_constant(self.builder, self.builder.module.get_unique_name("table"), array)
        return Value(self.builder, self.builder.ptrtoint(constant, I64))

    def zeros(self, lanes: int) -> Value:
        """A float32 vector of zeros."""
        return self.vector(F32, [0.0] * lanes)

    def register_block(self, width: int, max_vectors: int) -> tuple[int, int]:
        """The lanes and the number of vectors of the largest block of features that divides `width`."""
        lanes = math.gcd(width, self.isa.lanes)
        num_vectors = max(count for count in range(1, max_vectors + 1) if width // lanes % count == 0)
        return lanes, num_vectors

    def load(self, address: Value, element: ir.Type, lanes: int | None = None) -> Value:
        """Load a vector, or without `lanes` a scalar. The address need not be aligned."""
        loaded_type = ir.VectorType(element, lanes) if lanes else element
        pointer = self.builder.inttoptr(address.ir, loaded_type.as_pointer())
        return Value(self.builder, self.builder.load(pointer, align=1))

    def store(self, address: Value, value: Value) -> None:
        """Store a vector or a scalar. The address need not be aligned."""
        pointer = self.builder.inttoptr(address.ir, value.ir.type.as_pointer())
        self.builder.store(value.ir, pointer, align=1)

    def read(
        self, base: Value, index: Value | int, lanes: int | None = None, dtype: torch.dtype | None = None
    ) -> Value:
        """Load activations, or numbers of another `dtype`, from `base[index]` on, as float32."""
        dtype = dtype or self.dtype
        address = base + self.integer(index) * dtype.itemsize
        if dtype == torch.float32:
            return self.load(address, F32, lanes)
        bits = self.load(address, I16, lanes)
        if dtype == torch.bfloat16:
            return (bits.convert("zext", I32) << 16).view(F32)  # a bfloat16 is the high half of a float32
        assert dtype == torch.float16
        return bits.view(F16).convert("fpext", F32) if self.isa.converts_float16 else _widen_float16(bits)

    def read_optional(self, base: Value, index: Value | int, default: float, lanes: int | None = None) -> Value:
        """As `read`, but `default` in every lane if `base` is null."""
        result = Variable(self.vector(F32, [default] * lanes) if lanes else self.real(default))
        with self.when(base.compare("!=", 0)):
            result.value = self.read(base, index, lanes)
        return result.value

    def write(self, base: Value, index: Value | int, value: Value) -> None:
        """Store float32 values as activations from `base[index]` on, rounding to nearest even."""
        if self.dtype == torch.bfloat16:
            bits = value.view(I32)
            is_odd = (bits >> 16) & 1
            rounded = (bits + is_odd + 0x7FFF) >> 16
            is_number = value.compare("==", value)
            value = rounded.where(is_number, BFLOAT16_NAN).convert("trunc", I16)
        self.store(base + self.integer(index) * self.itemsize, value)

    def multiply_add(self, total: Value, left: Value, right: Value) -> Value:
        """`total + left * right`.

        An int32 lane stands for a pair of bfloat16 numbers, and then the pairs' dot product is added.
        """
        if left.element == F32:
            return left.fma(right, total)
        return total.call("llvm.x86.avx512bf16.dpbf16ps.512", left, left.like(right))

    def prefetch(self, address: Value) -> None:
        """Start fetching a cache line. This never faults, so the address may lie past a tensor's end."""
        pointer = Value(self.builder, self.builder.inttoptr(address.ir, I8.as_pointer()))
        for_reading = Value(self.builder, I32(0))
        into_every_level = Value(self.builder, I32(3))
        of_the_data_cache = Value(self.builder, I32(1))
        pointer.call("llvm.prefetch.p0", for_reading, into_every_level, of_the_data_cache, returns=ir.VoidType())

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """Emit `for index in range(start, stop, step)` around the block, and give it the index."""
        bounds = [self.integer(bound).ir for bound in (start, stop, step)]
        with cgutils.for_range_slice(self.builder, *bounds) as (index, _):
            yield Value(self.builder, index)

    def vectors(self, start: Value | int, stop: Value | int) -> Iterator[tuple[Value, int]]:
        """Cover a range of any length: `for index, lanes in e.vectors(start, stop)` emits its body twice.

        The first copy is in a loop over whole vectors. The second takes what is left, one lane at a time.
        """
        return self.runs(start, stop, (self.isa.lanes, 1))

    def runs(self, start: Value | int, stop: Value | int, lengths: Sequence[int]) -> Iterator[tuple[Value, int]]:
        """As `vectors`, with a loop for each of `lengths` in turn. Each takes all the runs that fit in what is left."""
        end = self.integer(stop)
        for length in lengths:
            rest = end - (end - start) % length
            with self.loop(start, rest, length) as index:
                yield index, length
            start = rest

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Emit a `while` around the block. `condition` is a function, so that its code lands inside the loop."""
        test = self.builder.append_basic_block("test")
        body = self.builder.append_basic_block("body")
        end = self.builder.append_basic_block("end")
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        """Emit an `if` around the block."""
        return self.builder.if_then(condition.ir)
