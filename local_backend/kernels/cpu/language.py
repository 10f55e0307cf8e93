"""The small language that the CPU kernels are written in: Python that emits LLVM IR as it runs.

As in Triton, a Python `for` or `if` acts while the kernel is being built, so it unrolls or specialises.
`code.range`, `code.loop` and `code.when` are the kernel's own control flow. Vectors may have any width, and
LLVM splits them into the processor's registers.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self, TypeAlias

with contextlib.suppress(ImportError):  # a GPU's host can do without it, and `compiler.host` reports it
    from llvmlite import ir

F16, F32, I8, I16, I32, I64 = "half", "float", "i8", "i16", "i32", "i64"

Type: TypeAlias = Any
"""One of those names, or one of llvmlite's types."""
Operand: TypeAlias = "Value | int | float"


class Processor(NamedTuple):
    """A processor, in LLVM's terms."""

    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def lanes(self) -> int:
        """The floats in a vector register: AVX-512, AVX2 or NEON."""
        if not self.is_x86:
            return 4
        return 16 if "+avx512bw" in self.features else 8

    @property
    def registers(self) -> int:
        return 16 if self.lanes == 8 else 32


def _binary(on_floats: str, on_integers: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = self.code.unify(self, other)
        name = on_floats if self.is_float else on_integers
        return Value(self.code, getattr(self.code.builder, name)(left, right))

    return apply


def _comparison(sign: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        builder = self.code.builder
        compare = builder.fcmp_ordered if self.is_float else builder.icmp_signed
        return Value(self.code, compare(sign, *self.code.unify(self, other)))

    return apply


class Value:
    """A number or a vector. Beside a vector, a number stands for one in each lane. Integers are signed."""

    __add__, __sub__, __mul__ = _binary("fadd", "add"), _binary("fsub", "sub"), _binary("fmul", "mul")
    __truediv__, __floordiv__, __mod__ = _binary("fdiv", ""), _binary("", "sdiv"), _binary("", "srem")
    __and__, __or__ = _binary("", "and_"), _binary("", "or_")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __init__(self, code: Code, value: Any) -> None:
        self.code, self._value, self.type = code, value, value.type

    @property
    def ir(self) -> Any:
        return self._value

    @property
    def width(self) -> int | None:
        return self.type.count if isinstance(self.type, ir.VectorType) else None

    @property
    def element(self) -> Type:
        return self.type.element if self.width else self.type

    @property
    def is_float(self) -> bool:
        return str(self.element) in (F16, F32)

    def __bool__(self) -> bool:
        raise TypeError("this is known only when the kernel runs, so use code.when")

    def __getitem__(self, lane: int) -> Value:
        return Value(self.code, self.code.builder.extract_element(self.ir, _i32(lane)))

    def __neg__(self) -> Value:
        return self * -1

    def ceil_div(self, divisor: Operand) -> Value:
        return (self + divisor - 1) // divisor

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        return Value(self.code, self.code.builder.select(self.ir, *self.code.unify(if_true, if_false)))

    def min(self, other: Operand) -> Value:
        """`self`, if either is NaN. So it is with `max`."""
        return (self > other).select(other, self)

    def max(self, other: Operand) -> Value:
        return (self < other).select(other, self)

    def to(self, element: Type) -> Value:
        """The same numbers in another type. Floats round to the nearest integer."""
        builder, kind = self.code.builder, vector(element, self.width)
        if element == F32:
            return Value(self.code, (builder.fpext if self.is_float else builder.sitofp)(self.ir, kind))
        if self.is_float:
            return Value(self.code, builder.fptosi(self.code.math("rint", self).ir, kind))
        resize = builder.sext if vector(element).width > self.element.width else builder.trunc
        return Value(self.code, resize(self.ir, kind))

    def view(self, element: Type) -> Value:
        """The same bits, in a type of the same size."""
        return Value(self.code, self.code.builder.bitcast(self.ir, vector(element, self.width)))

    def pick(self, lanes: Iterable[int], following: Value | None = None) -> Value:
        """A vector of these lanes. Those of `following` are numbered after its own."""
        indices, other = list(lanes), self if following is None else following
        mask = ir.Constant(vector(I32, len(indices)), indices)
        return Value(self.code, self.code.builder.shuffle_vector(self.ir, other.ir, mask))

    def splat(self, width: int) -> Value:
        one = self.code.builder.insert_element(vector(self.type, 1)(ir.Undefined), self.ir, _i32(0))
        return Value(self.code, one).pick([0] * width)

    def fold(self, combine: Callable[[Value, Value], Value], width: int = 1) -> Value:
        """Combine its halves until `width` lanes are left."""
        value = self
        while (size := value.width or 1) > width:
            value = combine(value.pick(range(size // 2)), value.pick(range(size // 2, size)))
        return value

    def sum(self) -> Value:
        return self.fold(Value.__add__)[0]

    def pointer(self, element: Type) -> Pointer:
        return Pointer(self.code, self.code.builder.inttoptr(self.ir, vector(element).as_pointer()), element)


class Variable(Value):
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._place = first.code.array(first.type, 1)
        self.code, self.type = first.code, first.type
        self.set(first)

    @property
    def ir(self) -> Any:
        return self._place[0].ir

    def set(self, value: Operand) -> None:
        self._place[0] = value

    def get(self) -> Value:
        """Its value now, which a later `set` leaves alone."""
        return self._place[0]

    def __iadd__(self, other: Operand) -> Self:
        self.set(self + other)
        return self


class Pointer:
    """The address of an array. Vectors need no alignment."""

    def __init__(self, code: Code, address: Any, element: Type) -> None:
        self.code, self.ir, self.element = code, address, element

    def __add__(self, count: Value | int) -> Pointer:
        offset = count.ir if isinstance(count, Value) else vector(I64)(count)
        return Pointer(self.code, self.code.builder.gep(self.ir, [offset]), self.element)

    def __getitem__(self, index: Value | int) -> Value:
        return Value(self.code, self.code.builder.load((self + index).ir, align=1))

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        self.code.builder.store(self.code.convert(value, self.element), (self + index).ir, align=1)

    def to(self, element: Type) -> Pointer:
        return Pointer(self.code, self.code.builder.bitcast(self.ir, vector(element).as_pointer()), element)

    def load(self, width: int) -> Value:
        return self.to(vector(self.element, width))[0]

    def store(self, value: Value) -> None:
        self.to(value.type)[0] = value

    def prefetch(self) -> None:
        """Start a read into the L1 cache. Any address is safe."""
        self.code.call("llvm.prefetch.p0", None, self.to(I8).ir, *map(_i32, (0, 3, 1)))

    def atomic_load(self) -> Value:
        return Value(self.code, self.code.builder.load_atomic(self.ir, "seq_cst", 8))

    def release(self, value: Operand) -> None:
        """A store that other threads see only after all earlier ones."""
        self.code.builder.store_atomic(self.code.convert(value, I64), self.ir, "release", 8)

    def atomic(self, operation: str, value: Operand) -> Value:
        """An "add" or an "xchg", which gives the old value."""
        operand = self.code.convert(value, I64)
        return Value(self.code, self.code.builder.atomic_rmw(operation, self.ir, operand, "seq_cst"))

    def compare_and_swap(self, expected: Value, value: Value) -> Value:
        result = self.code.builder.cmpxchg(self.ir, expected.ir, value.ir, "seq_cst")
        return Value(self.code, self.code.builder.extract_value(result, 1))


class Record:
    """A ctypes structure, as a kernel sees it. Its fields are floats, or integers that may be addresses."""

    def __init__(self, address: Value, layout: type[ctypes.Structure]) -> None:
        self.address, self._layout = address, layout

    def __getattr__(self, name: str) -> Value:
        return self.place(name)[0]

    def place(self, name: str) -> Pointer:
        field = getattr(self._layout, name)
        return (self.address + int(field.offset)).pointer(F32 if field.size == 4 else I64)


def structure(integers: str, floats: str = "") -> list[tuple[str, Any]]:
    """The `_fields_` of a structure that a `Record` can read."""
    return [(name, ctypes.c_int64) for name in integers.split()] + [
        (name, ctypes.c_float) for name in floats.split()
    ]


def vector(element: Type, width: int | None = None) -> Type:
    """llvmlite's type."""
    if element in (F16, F32):
        element = ir.HalfType() if element == F16 else ir.FloatType()
    elif isinstance(element, str):
        element = ir.IntType(int(element[1:]))
    return element if width is None else ir.VectorType(element, width)


def _i32(number: int) -> Any:
    return vector(I32)(number)


class Code:
    """The body of a function that takes 64-bit integers and returns nothing."""

    def __init__(self, module: Any, target: Processor, name: str, num_arguments: int) -> None:
        self.target = target
        self._function = ir.Function(
            module, ir.FunctionType(ir.VoidType(), [vector(I64)] * num_arguments), name
        )
        self._function.attributes.add("nounwind")
        entry, body = (self._function.append_basic_block() for _ in range(2))
        self._entry, self.builder = ir.IRBuilder(entry), ir.IRBuilder(body)
        self._entry.position_before(self._entry.branch(body))
        self.arguments = [Value(self, argument) for argument in self._function.args]

    def constant(self, value: Any, element: Type, width: int | None = None) -> Value:
        """`value` may be a list, with a number for each lane."""
        return Value(self, vector(element, width)(value))

    def zeros(self, element: Type, width: int | None = None) -> Variable:
        return Variable(self.constant(None, element, width))

    def array(self, element: Type, size: int) -> Pointer:
        """On the stack."""
        return Pointer(self, self._entry.alloca(vector(element), None if size == 1 else size), element)

    def convert(self, value: Operand, kind: Type) -> Any:
        kind = vector(kind)
        if not isinstance(value, Value):
            return kind(value)
        return value.ir if value.type == kind else value.splat(kind.count).ir

    def unify(self, *operands: Operand) -> list[Any]:
        values = [operand for operand in operands if isinstance(operand, Value)]
        kind = max(values, key=lambda value: value.width or 0).type
        return [self.convert(operand, kind) for operand in operands]

    def call(self, name: str, result: Type | None, *arguments: Any) -> Value:
        result = ir.VoidType() if result is None else result
        module, kind = self._function.module, ir.FunctionType(result, [one.type for one in arguments])
        function = module.globals.get(name) or ir.Function(module, kind, name)
        return Value(self, self.builder.call(function, arguments))

    def invoke(self, function: str | Value, *arguments: Value) -> None:
        """Call an earlier function of this module, or one at an address."""
        if isinstance(function, str):
            callee = self._function.module.globals[function]
        else:
            callee = function.pointer(ir.FunctionType(ir.VoidType(), [one.type for one in arguments])).ir
        self.builder.call(callee, [one.ir for one in arguments])

    def math(self, name: str, *operands: Operand) -> Value:
        """One of LLVM's functions of floats, such as "fma" or "sqrt"."""
        arguments = self.unify(*operands)
        kind = arguments[0].type
        suffix = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else "f32"
        return self.call(f"llvm.{name}.{suffix}", kind, *arguments)

    def exp(self, x: Value) -> Value:
        """To float32's precision. It gives 0 below -60, because subnormal numbers are slow."""
        clamped = x.max(-60.0).min(80.0)
        twos = self.math("rint", clamped * 1.4426950408889634)
        rest = self.math("fma", twos, 2.12194440e-4, self.math("fma", twos, -0.693359375, clamped))
        taylor = [1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0]
        series = functools.reduce(
            lambda total, term: self.math("fma", total, rest, term),
            taylor,
            self.constant(1 / 5040, F32, x.width),
        )
        # Adding 2**23 leaves an integer in the low bits. Unlike a conversion, that is defined for NaN.
        power = ((twos + (2.0**23 + 127)).view(I32) << 23).view(F32)
        return (x < -60.0).select(0.0, series * power)

    def forget_loads(self) -> None:
        """A compiler barrier: what was read before it is read again after it."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def pause(self) -> None:
        """Tell the processor that this thread is spinning."""
        if self.target.is_x86:
            self.call("llvm.x86.sse2.pause", None)
        else:
            self.call("llvm.aarch64.isb", None, _i32(15))

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield

    def leave(self) -> None:
        self.builder.ret_void()

    @contextlib.contextmanager
    def loop(self, condition: Callable[..., Value], *arguments: Operand) -> Iterator[None]:
        """While `condition(*arguments)`."""
        test, body, end = (self._function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition(*arguments).ir, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def range(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """Yields once, for the body of the loop."""
        index = Variable(self.constant(0, I64) + start)
        with self.loop(lambda: index < stop):
            yield index.get()
            index += step

    def cases(self, value: Value, options: Iterable[int]) -> Iterator[int]:
        """Yields each option, for a copy of the body that runs when `value` has it."""
        end = self._function.append_basic_block()
        switch = self.builder.switch(value.ir, end)
        for option in options:
            block = self._function.append_basic_block()
            switch.add_case(vector(I64)(option), block)
            self.builder.position_at_end(block)
            yield option
            self.builder.branch(end)
        self.builder.position_at_end(end)


class Module:
    """Functions that are compiled together."""

    def __init__(self, target: Processor) -> None:
        self.target = target
        self.ir = ir.Module()
        self.ir.triple = target.triple

    @contextlib.contextmanager
    def function(self, name: str, num_arguments: int) -> Iterator[Code]:
        code = Code(self.ir, self.target, name, num_arguments)
        yield code
        code.leave()
