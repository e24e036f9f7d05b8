"""Writes vector loops as Python functions that emit LLVM IR when they run, as a traced function emits ops.

LLVM's vectorizer takes seconds to compile a kernel with many short loops, and keeps no sum in a register
across them. A vector here has `VECTOR_LENGTH` lanes on every host, and LLVM splits it into registers.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from fusetape.kernels.native import vector_math
from fusetape.kernels.native.builtin.launch import VECTOR_LENGTH
from fusetape.kernels.native.builtin.vectors import FLOAT_SIZE, INDEX, WORD, call_llvm, get_pointer
from fusetape.kernels.native.ffi import WORD_SIZE
from fusetape.kernels.native.intrinsics import Numba

FLOAT = ir.FloatType()
UINT32 = INDEX
BYTE = ir.IntType(8)
_INDICES = ir.VectorType(INDEX, VECTOR_LENGTH)
_MIN_EXP_INPUT = -87.3  # below this, exp is subnormal
# A sum with this is rounded to an integer, and has that plus the exponent bias in its low bits.
_ROUNDING_OFFSET = 1.5 * 2**vector_math.MANTISSA_BITS + vector_math.EXPONENT_BIAS

# A field of a named tuple, which is a number in a kernel and a `Value` in a `vector_function`.
Field: TypeAlias = Any
Operand: TypeAlias = "Value | float | np.number"
_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def _create_operator(integer_instruction: str, float_instruction: str = "") -> Callable[..., "Value"]:
    def emit_operator(x: "Value", y: Operand) -> "Value":
        operands = _unify(x, y)
        if x.element_type == FLOAT:
            return Value(getattr(_builder.get(), float_instruction)(*operands, flags=["contract"]))
        return Value(getattr(_builder.get(), integer_instruction)(*operands))

    return emit_operator


def _create_comparison(operator: str) -> Callable[..., Any]:
    def emit_comparison(x: "Value", y: Operand) -> "Value":
        builder = _builder.get()
        if x.element_type == FLOAT:
            return Value(builder.fcmp_ordered(operator, *_unify(x, y)))
        compare = builder.icmp_signed if x.element_type == WORD else builder.icmp_unsigned
        return Value(compare(operator, *_unify(x, y)))

    return emit_comparison


class Value:
    """A scalar or vector of float32, int64, or a narrower unsigned integer. Scalars are broadcast."""

    def __init__(self, ir_value: ir.Value) -> None:
        self.ir = ir_value
        self.is_vector = isinstance(ir_value.type, ir.VectorType)
        self.element_type = ir_value.type.element if self.is_vector else ir_value.type

    __add__ = _create_operator("add", "fadd")
    __sub__ = _create_operator("sub", "fsub")
    __mul__ = _create_operator("mul", "fmul")
    __truediv__ = _create_operator("", "fdiv")
    __and__ = _create_operator("and_")
    __or__ = _create_operator("or_")
    __xor__ = _create_operator("xor")
    __lshift__ = _create_operator("shl")
    __rshift__ = _create_operator("lshr")
    __lt__ = _create_comparison("<")
    __gt__ = _create_comparison(">")
    __ge__ = _create_comparison(">=")
    equals = _create_comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("A Value is known only when the kernel runs. Use `select` or `run_if`.")

    def __divmod__(self, divisor: "Value") -> tuple["Value", "Value"]:
        """For nonnegative integers."""
        quotient = Value(_builder.get().udiv(self.ir, divisor.ir))
        return quotient, self - quotient * divisor

    def __neg__(self) -> "Value":
        return Value(_builder.get().fneg(self.ir))

    def __invert__(self) -> "Value":
        return Value(_builder.get().not_(self.ir))

    def __abs__(self) -> "Value":
        return self.call_intrinsic("fabs")

    def call_intrinsic(self, name: str) -> "Value":
        """Applies one of LLVM's elementwise float functions, such as "sqrt"."""
        suffix = f"v{VECTOR_LENGTH}f32" if self.is_vector else "f32"
        return Value(call_llvm(_builder.get(), f"{name}.{suffix}", self.ir.type, [self.ir]))

    def bitcast(self, element_type: ir.Type) -> "Value":
        """Reinterprets the bits of a vector."""
        return Value(_builder.get().bitcast(self.ir, ir.VectorType(element_type, VECTOR_LENGTH)))

    def to_uint32(self) -> "Value":
        """Returns the low bits of a scalar int64."""
        return Value(_builder.get().trunc(self.ir, UINT32))

    def to_float(self) -> "Value":
        """Converts a scalar int64."""
        return Value(_builder.get().sitofp(self.ir, FLOAT))

    def sum_lanes(self) -> "Value":
        """Returns the sum of a float vector, added in halves."""
        builder = _builder.get()
        total = self
        for power in range(1, VECTOR_LENGTH.bit_length()):
            lanes = _INDICES([lane ^ (VECTOR_LENGTH >> power) for lane in range(VECTOR_LENGTH)])
            total += Value(builder.shuffle_vector(total.ir, total.ir, lanes))
        return Value(builder.extract_element(total.ir, INDEX(0)))

    def has_true_lane(self) -> "Value":
        """Reduces a boolean vector."""
        return Value(_builder.get().bitcast(self.ir, ir.IntType(VECTOR_LENGTH))) > 0


class Variable:
    """A value that a loop or branch can replace."""

    def __init__(self, initial_value: Value) -> None:
        self._pointer = cgutils.alloca_once(_builder.get(), initial_value.ir.type)
        self.value = initial_value

    @property
    def value(self) -> Value:
        """The current value."""
        return Value(_builder.get().load(self._pointer))

    @value.setter
    def value(self, new_value: Value) -> None:
        _builder.get().store(new_value.ir, self._pointer)


class Array(NamedTuple):
    """An array argument of a `vector_function`. Its strides are in bytes."""

    address: Value
    shape: list[Value]
    strides: list[Value]

    def get_row_address(self, row: Value) -> Value:
        """Returns the address of index `row` of the first axis."""
        return self.address + row * self.strides[0]


def vector_function(function: Callable[..., Value | None]) -> Any:
    """Makes `function` callable from a kernel, on scalars, arrays and named tuples of them.

    It returns an int64, unless its result is annotated as None.
    """
    result_type = types.void if inspect.signature(function).return_annotation is None else types.int64

    def emit_body(context: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        token = _builder.set(builder)
        try:
            result = function(*_wrap_argument(context, signature.args[0], args[0]))
        finally:
            _builder.reset(token)
        return context.get_dummy_value() if result is None else result.ir

    def type_call(_: Numba, *argument_types: Numba) -> Numba:
        argument_types = tuple(map(types.unliteral, argument_types))
        return result_type(types.StarArgTuple.from_types(argument_types)), emit_body

    type_call.__name__ = function.__name__  # which identifies it in a kernel's fingerprint
    return intrinsic(type_call)


@intrinsic
def view_matrix(_: Numba, address: Numba, row_count: Numba, column_count: Numba, row_stride: Numba) -> Numba:
    """Returns the float32 matrix at `address`. All views have one type, so a callee is compiled once."""
    matrix_type = types.Array(types.float32, 2, "A")

    def emit_view(context: Numba, builder: ir.IRBuilder, _: Numba, args: Numba) -> ir.Value:
        matrix = context.make_array(matrix_type)(context, builder)
        pointer = builder.inttoptr(args[0], matrix.data.type)
        item_size = WORD(FLOAT_SIZE)
        populate_array(matrix, pointer, list(args[1:3]), [args[3], item_size], item_size, meminfo=None)
        return matrix._getvalue()

    return matrix_type(*[types.int64] * 4), emit_view


def iterate(start: "Value | int", stop: Value, step: int = 1) -> Iterator[Value]:
    """Emits a loop over a range: `for index in iterate(...)` runs its body once, to emit it."""
    with cgutils.for_range_slice(_builder.get(), _unify(stop, start)[1], stop.ir, WORD(step)) as (index, _):
        yield Value(index)


def iterate_vectors(length: Value) -> Iterator[tuple[Value, Value | None]]:
    """Emits a loop over a row of `length` floats, and yields each vector's byte offset and mask.

    The body is emitted twice: for the whole vectors with no mask, and for a partial last one.
    """
    whole_length = length & -VECTOR_LENGTH
    for column in iterate(0, whole_length, VECTOR_LENGTH):
        yield column * FLOAT_SIZE, None
    with run_if(whole_length < length):
        yield whole_length * FLOAT_SIZE, mask_first_lanes(length - whole_length)


def run_if(condition: Value) -> contextlib.AbstractContextManager[object]:
    """Returns a context whose code runs only if the scalar `condition` holds."""
    return _builder.get().if_then(condition.ir)


def select(condition: Value, if_true: Value, if_false: Operand) -> Value:
    """Returns `if_true` in the lanes where `condition` holds, and `if_false` in the others."""
    if condition.is_vector:
        if_true = broadcast(if_true)
    return Value(_builder.get().select(condition.ir, *_unify(if_true, if_false)))


def broadcast(x: Operand) -> Value:
    """Returns a vector with `x` in every lane. A Python number becomes a float32."""
    if not isinstance(x, Value):
        x = Value(FLOAT(float(x)))
    if x.is_vector:
        return x
    builder = _builder.get()
    vector = builder.insert_element(ir.VectorType(x.element_type, VECTOR_LENGTH)(None), x.ir, INDEX(0))
    return Value(builder.shuffle_vector(vector, vector, _INDICES(None)))


def mask_first_lanes(count: Value) -> Value:
    """Returns the mask of the first `count` lanes, for any int64 `count`."""
    count = select(count < VECTOR_LENGTH, select(count > 0, count, 0), VECTOR_LENGTH)
    return Value(_INDICES(list(range(VECTOR_LENGTH)))) < count.to_uint32()


def load(address: Value, mask: Value | None = None, element_type: ir.Type = FLOAT) -> Value:
    """Returns the vector at `address`. The floats outside `mask` are zero, and are not read."""
    builder = _builder.get()
    vector_type = ir.VectorType(element_type, VECTOR_LENGTH)
    pointer = get_pointer(builder, vector_type, address.ir, WORD(0))
    if mask is None:
        return Value(builder.load(pointer, align=1))
    arguments = [pointer, INDEX(FLOAT_SIZE), mask.ir, vector_type(None)]
    return Value(call_llvm(builder, f"masked.load.v{VECTOR_LENGTH}f32.p0", vector_type, arguments))


def load_integer(address: Value, index: "Value | int") -> Value:
    """Returns element `index` of the int64s at `address`."""
    builder = _builder.get()
    return Value(builder.load(get_pointer(builder, WORD, (address + index * WORD_SIZE).ir, WORD(0))))


def load_float(address: Value) -> Value:
    """Returns the scalar at `address`."""
    builder = _builder.get()
    return Value(builder.load(get_pointer(builder, FLOAT, address.ir, WORD(0))))


def store(address: Value, vector: Value, mask: Value | None = None) -> None:
    """Stores a vector of floats, or only its lanes inside `mask`."""
    builder = _builder.get()
    pointer = get_pointer(builder, vector.ir.type, address.ir, WORD(0))
    if mask is None:
        builder.store(vector.ir, pointer, align=1)
        return
    arguments = [vector.ir, pointer, INDEX(FLOAT_SIZE), mask.ir]
    call_llvm(builder, f"masked.store.v{VECTOR_LENGTH}f32.p0", ir.VoidType(), arguments)


def split_exponential(x: Value) -> tuple[Value, Value]:
    """Returns `power`, a power of two, and `excess`, for which eˣ = power · (1 + excess)."""
    rounded = x * vector_math.LOG2_E + _ROUNDING_OFFSET
    exponent = rounded - _ROUNDING_OFFSET
    remainder = x - exponent * vector_math.LN2_HIGH - exponent * vector_math.LN2_LOW
    series = broadcast(vector_math.EXP_COEFFICIENTS[0])
    for coefficient in vector_math.EXP_COEFFICIENTS[1:-1]:
        series = series * remainder + coefficient
    power = rounded.bitcast(UINT32) << vector_math.MANTISSA_BITS
    return power.bitcast(FLOAT), series * remainder


def exp_nonpositive(x: Value) -> Value:
    """Returns eˣ for a vector of x ≤ 0 or NaN, like `vector_math.exp`. A subnormal result is 0."""
    power, excess = split_exponential(x)
    return select(x < _MIN_EXP_INPUT, broadcast(0), (excess + 1) * power)


def _wrap_argument(context: Numba, numba_type: Numba, value: ir.Value) -> Any:
    builder = _builder.get()
    if isinstance(numba_type, types.Array):
        array = context.make_array(numba_type)(context, builder, value)
        sizes = [list(map(Value, cgutils.unpack_tuple(builder, x))) for x in (array.shape, array.strides)]
        return Array(Value(builder.ptrtoint(array.data, WORD)), *sizes)
    if not isinstance(numba_type, types.BaseTuple):
        return Value(value)
    pairs = zip(numba_type, cgutils.unpack_tuple(builder, value), strict=True)
    items = [_wrap_argument(context, *pair) for pair in pairs]
    return numba_type.instance_class(*items) if isinstance(numba_type, types.BaseNamedTuple) else items


def _unify(x: Value, y: Operand) -> tuple[ir.Value, ir.Value]:
    """Gives a number the type of `x`, and broadcasts a scalar that is paired with a vector."""
    if not isinstance(y, Value):
        y = Value(x.element_type(float(y) if x.element_type == FLOAT else int(y)))
    if x.is_vector or y.is_vector:
        return broadcast(x).ir, broadcast(y).ir
    return x.ir, y.ir
