"""Explicit float32 vectors for numba kernels.

numba vectorises simple loops, but keeps no accumulators in registers across them and gives up on
exponentials. These intrinsics emit LLVM's portable vector types instead, which become AVX-512, AVX2
or NEON. Offsets count elements from the start of a C-contiguous array, whatever its shape, and are
not checked. Arithmetic takes a scalar in place of any vector but the first. numpy has no bfloat16, so `load` and
`store` take an int16 array for one, and convert.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

from asrkit.core.kernels import inline


def _native_lanes() -> int:
    features = numba.config.CPU_FEATURES
    if features is None:
        try:
            features = binding.get_host_cpu_features().flatten()
        except RuntimeError:
            features = ""
    return 16 if "+avx512f" in features else 8


LANES = _native_lanes()
IMPOSSIBLE = -1e12
"""A log probability below this counts as -inf."""
ZERO_EXPONENT = -1e30
"""The binary exponent that stands for probability zero."""

_F32 = ir.FloatType()
_I16 = ir.IntType(16)
_I32 = ir.IntType(32)


class _Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"float32x{width}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_F32, vector.width))


def _filled(like: Any, element: Any, value: float) -> Any:
    return ir.Constant(ir.VectorType(element, like.type.count), [value] * like.type.count)


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_I32, len(order)), order))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, width: int) -> Any:
    if isinstance(kind, _Vector):
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    single = builder.insert_element(ir.VectorType(_F32, width)(ir.Undefined), scalar, _I32(0))
    return _shuffle(builder, single, [0] * width)


def _address(context: Any, builder: Any, signature: Any, values: Any, array: int) -> Any:
    """Return the address of an element: argument number `array` at the offset that follows it."""
    data = context.make_array(signature.args[array])(context, builder, values[array]).data
    return builder.gep(
        data, [context.cast(builder, values[array + 1], signature.args[array + 1], types.intp)]
    )


def _is_float32(array: Any) -> bool:
    return array.dtype == types.float32 and array.layout == "C"


def _is_bfloat16(array: Any) -> bool:
    return array.dtype == types.int16 and array.layout == "C"


def _from_bfloat16(builder: Any, halves: Any) -> Any:
    bits = builder.zext(halves, ir.VectorType(_I32, halves.type.count))
    return builder.bitcast(builder.shl(bits, _filled(bits, _I32, 16)), ir.VectorType(_F32, halves.type.count))


def _to_bfloat16(builder: Any, vector: Any) -> Any:
    """Round to the nearest, and ties to even."""
    bits = _bits(builder, vector)
    is_odd = builder.and_(builder.lshr(bits, _filled(bits, _I32, 16)), _filled(bits, _I32, 1))
    rounded = builder.add(builder.add(bits, _filled(bits, _I32, 0x7FFF)), is_odd)
    return builder.trunc(builder.lshr(rounded, _filled(bits, _I32, 16)), ir.VectorType(_I16, bits.type.count))


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values, 0)
        stored = ir.VectorType(_I16 if _is_bfloat16(array) else _F32, LANES)
        vector = builder.load(builder.bitcast(address, stored.as_pointer()), align=2)
        return _from_bfloat16(builder, vector) if _is_bfloat16(array) else vector

    return (_Vector(LANES)(array, offset), emit) if _is_float32(array) or _is_bfloat16(array) else None


@intrinsic
def splat(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _as_vector(context, builder, values[0], signature.args[0], LANES)

    return _Vector(LANES)(value), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature, values, 0)
        stored = _to_bfloat16(builder, values[2]) if _is_bfloat16(array) else values[2]
        builder.store(stored, builder.bitcast(address, stored.type.as_pointer()), align=2)

    return (types.void(array, offset, vector), emit) if _is_float32(array) or _is_bfloat16(array) else None


@intrinsic
def element(_: Any, array: Any, offset: Any) -> Any:
    """Return one element, without the test for a negative index that `array[offset]` pays."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, 0))

    return array.dtype(array, offset), emit


@intrinsic
def get_lane(_: Any, vector: Any, lane: Any) -> Any:
    return types.float32(vector, lane), lambda context, builder, signature, values: builder.extract_element(
        *values
    )


@intrinsic
def with_lane(_: Any, vector: Any, lane: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.insert_element(values[0], values[2], values[1])

    return vector(vector, lane, types.float32), emit


@intrinsic
def gather(_: Any, array: Any, offset: Any, indices: Any, first: Any) -> Any:
    """Return `array[offset + indices[first + lane]]` in each lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        row = _address(context, builder, signature, values, 0)
        index = _address(context, builder, signature, values, 2)
        vector = ir.VectorType(_F32, LANES)(ir.Undefined)
        for lane in map(_I32, range(LANES)):
            value = builder.load(builder.gep(row, [builder.load(builder.gep(index, [lane]))]))
            vector = builder.insert_element(vector, value, lane)
        return vector

    return (_Vector(LANES)(array, offset, indices, first), emit) if _is_float32(array) else None


@intrinsic
def transpose(_: Any, source: Any, start: Any, stride: Any, target: Any, at: Any, target_stride: Any) -> Any:
    """Transpose a square of `LANES` rows, from `start` in `source` to `at` in `target`. Strides are between rows."""
    vector = ir.VectorType(_F32, LANES)
    half = LANES // 2
    interleaved = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
    orders = [ir.VectorType(_I32, LANES)([lane + shift for lane in interleaved]) for shift in (0, half)]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def addresses(array: int) -> list[Any]:
            first = _address(context, builder, signature, values, array)
            step = values[array + 2]
            rows = [builder.gep(first, [builder.mul(step, step.type(row))]) for row in range(LANES)]
            return [builder.bitcast(row, vector.as_pointer()) for row in rows]

        rows = [builder.load(address, align=4) for address in addresses(0)]
        for _round in range(half.bit_length()):
            rows = [
                builder.shuffle_vector(*pair, order) for pair in zip(rows, rows[half:]) for order in orders
            ]
        for row, address in zip(rows, addresses(3)):
            builder.store(row, address, align=4)

    signature = types.void(source, start, stride, target, at, target_stride)
    return (signature, emit) if _is_float32(source) and _is_float32(target) else None


def _typed(operation: Callable[..., Any], result: Any, *kinds: Any) -> Any:
    """Return the signature and code of `operation(builder, *vectors)`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [
            _as_vector(context, builder, *pair, kinds[0].width) for pair in zip(values, signature.args)
        ]
        return operation(builder, *vectors)

    return result(*kinds), emit


def _unary(operation: Callable[..., Any], result: Any = None) -> Any:
    return intrinsic(lambda _, a: _typed(operation, result or a, a))


def _binary(operation: Callable[..., Any], result: Any = None) -> Any:
    return intrinsic(lambda _, a, b: _typed(operation, result or a, a, b))


def _llvm(builder: Any, name: str, *vectors: Any) -> Any:
    kind = vectors[0].type
    signature = ir.FunctionType(kind, [kind] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{kind.count}f32")
    return builder.call(function, vectors)


def _where_above(builder: Any, a: Any, threshold: Any, yes: Any, no: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, threshold), yes, no)


def _maximum(builder: Any, a: Any, b: Any) -> Any:
    return _where_above(builder, a, b, a, b)


def _reduce(builder: Any, vector: Any, combine: Callable[..., Any]) -> Any:
    while vector.type.count > 1:
        half = vector.type.count // 2
        low = _shuffle(builder, vector, list(range(half)))
        high = _shuffle(builder, vector, list(range(half, 2 * half)))
        vector = combine(builder, low, high)
    return builder.extract_element(vector, _I32(0))


def _any_above(builder: Any, a: Any, threshold: Any) -> Any:
    mask = builder.bitcast(builder.fcmp_ordered(">", a, threshold), ir.IntType(a.type.count))
    return builder.icmp_unsigned("!=", mask, mask.type(0))


def _bits(builder: Any, vector: Any) -> Any:
    return builder.bitcast(vector, ir.VectorType(_I32, vector.type.count))


def _power_of_two(builder: Any, exponent: Any) -> Any:
    # Adding 2^23 leaves the biased exponent in the lowest bits, from where it is shifted into place.
    biased = _bits(builder, builder.fadd(exponent, _filled(exponent, _F32, 2.0**23 + 127)))
    return builder.bitcast(builder.shl(biased, _filled(exponent, _I32, 23)), exponent.type)


def _mantissa(builder: Any, a: Any) -> Any:
    fraction = builder.and_(_bits(builder, a), _filled(a, _I32, 0x007FFFFF))
    return builder.bitcast(builder.or_(fraction, _filled(a, _I32, 0x3F800000)), a.type)


def _exponent(builder: Any, a: Any) -> Any:
    biased = builder.lshr(_bits(builder, a), _filled(a, _I32, 23))
    return builder.sitofp(builder.sub(biased, _filled(a, _I32, 127)), a.type)


def _define_operator(symbol: Any, operation: Callable[..., Any]) -> None:
    function = _binary(operation)
    overload(symbol, inline="always")(
        lambda a, b: (lambda a, b: function(a, b)) if isinstance(a, _Vector) else None
    )


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)

fma = intrinsic(
    lambda _, a, b, c: _typed(lambda builder, *all3: _llvm(builder, "fmuladd", *all3), a, a, b, c)
)
where_above = intrinsic(lambda _, a, threshold, yes, no: _typed(_where_above, a, a, threshold, yes, no))
maximum = _binary(_maximum)
any_above = _binary(_any_above, types.boolean)
lane_sum = _unary(lambda builder, a: _reduce(builder, a, ir.IRBuilder.fadd), types.float32)
lane_max = _unary(lambda builder, a: _reduce(builder, a, _maximum), types.float32)
mantissa = _unary(_mantissa)
exponent = _unary(_exponent)
power_of_two = _unary(_power_of_two)
_nearest_integer = _unary(lambda builder, a: _llvm(builder, "rint", a))


@inline
def split_exp(x: Any) -> Any:
    """Return m near 1 and a whole number e such that exp(x) = m·2^e, to 2e-7 and for any x."""
    e = _nearest_integer(x * 1.4426950408889634)
    # log 2 in two parts, so that x − e·log 2 keeps its low bits.
    r = fma(e, 2.1219444005469057e-4, fma(e, -0.693359375, x))
    r = where_above(r * r, 1.0, 0.0, where_above(x, IMPOSSIBLE, r, 0.0))
    series = fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24)
    series = fma(fma(fma(fma(series, r, 1 / 6), r, 1 / 2), r, 1.0), r, 1.0)
    return series, where_above(x, IMPOSSIBLE, e, ZERO_EXPONENT)


@inline
def exp(x: Any) -> Any:
    """Return exp(x) for x up to 88, and zero where the result would be near the subnormal range."""
    m, e = split_exp(x)
    return m * where_above(e, -124.0, power_of_two(e), 0.0)
