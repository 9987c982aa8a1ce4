"""SIMD values for numba: sixteen scalars, or sixteen 3-vectors, with arithmetic operators.

LLVM's loop vectorizer fails on sums that update both points of a pair, so the loops are
vectorized explicitly. LLVM splits a value into as many registers as the processor needs.

In memory, sixteen 3-vectors are 48 numbers: the x of each, then the y, then the z. Offsets count
the numbers of a contiguous array, and are not checked.
"""

# mypy: allow-untyped-defs
# An intrinsic's arguments are numba types, and those of its `generate_code` are LLVM values.

import functools
import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

# Callers leave out an intrinsic's first argument, which type checkers cannot know.
intrinsic: Any = extending.intrinsic

LANE_COUNT = 16
VECTOR_SIZE = 3 * LANE_COUNT

_INT = ir.IntType(32)
_FUSED = ("contract", "nsz")
# By bits: the mantissa's length, and the degree of exp2's polynomial.
_PRECISION = {32: (23, 5), 64: (52, 11)}


class SimdVector(types.Type):
    """`LANE_COUNT` values of `size` components each."""

    def __init__(self, dtype, size):
        self.dtype, self.size = dtype, size
        super().__init__(f"SimdVector({dtype}, {size})")


@register_model(SimdVector)
class _SimdModel(models.PrimitiveModel):
    def __init__(self, manager, simd_type):
        register = ir.VectorType(manager.lookup(simd_type.dtype).get_value_type(), LANE_COUNT)
        super().__init__(manager, simd_type, ir.ArrayType(register, simd_type.size))


def _broadcast_scalar(builder, scalar):
    register = ir.VectorType(scalar.type, LANE_COUNT)(ir.Undefined)
    first = builder.insert_element(register, scalar, _INT(0))
    return builder.shuffle_vector(first, register, ir.VectorType(_INT, LANE_COUNT)(None))


def _unpack_registers(context, builder, value, value_type, result_type):
    """Return the components of `value`, broadcast to the type `result_type`."""
    if not isinstance(value_type, SimdVector):
        return [
            _broadcast_scalar(builder, context.cast(builder, value, value_type, result_type.dtype))
        ] * result_type.size
    return cgutils.unpack_tuple(builder, value, value_type.size) * (
        result_type.size // value_type.size
    )


def _compute_address(context, builder, signature, arguments, extra_offset):
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    offset = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.gep(array.data, [builder.add(offset, offset.type(extra_offset))])


def _register_binary_operator(function, combine, *, summed=False):
    @intrinsic
    def apply(_, left, right):
        result_type = max(
            (x for x in (left, right) if isinstance(x, SimdVector)), key=lambda x: x.size
        )

        def generate_code(context, builder, signature, arguments):
            operands = zip(arguments, signature.args, strict=True)
            pairs = zip(
                *(
                    _unpack_registers(context, builder, *operand, result_type)
                    for operand in operands
                ),
                strict=True,
            )
            parts = [combine(builder, *pair) for pair in pairs]
            if summed:
                parts = [functools.reduce(functools.partial(builder.fadd, flags=_FUSED), parts)]
            return cgutils.pack_array(builder, parts)

        return (SimdVector(result_type.dtype, 1) if summed else result_type)(
            left, right
        ), generate_code

    @overload(function, jit_options={"forceinline": True})
    def _(left, right):
        if isinstance(left, SimdVector) or isinstance(right, SimdVector):
            return lambda left, right: apply(left, right)
        return None


def maximum(left, right):
    """Return the larger value in each lane and component."""
    raise NotImplementedError("for compiled code only")


_register_binary_operator(operator.add, lambda builder, x, y: builder.fadd(x, y, flags=_FUSED))
_register_binary_operator(operator.sub, lambda builder, x, y: builder.fsub(x, y, flags=_FUSED))
_register_binary_operator(operator.mul, lambda builder, x, y: builder.fmul(x, y, flags=_FUSED))
_register_binary_operator(
    operator.or_, lambda builder, x, y: builder.fmul(x, y, flags=_FUSED), summed=True
)
_register_binary_operator(
    maximum, lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y)
)


@overload(operator.neg, jit_options={"forceinline": True})
def _overload_negation(value):
    return (lambda value: 0 - value) if isinstance(value, SimdVector) else None


def _build_reader(read):
    @intrinsic(prefer_literal=True)
    def read_vectors(_, array, offset, vector_count):
        def generate_code(context, builder, signature, arguments):
            def read_component(index):
                return read(
                    builder, _compute_address(context, builder, signature, arguments, index)
                )

            vectors = [
                cgutils.pack_array(
                    builder, [read_component((3 * v + c) * LANE_COUNT) for c in range(3)]
                )
                for v in range(vector_count.literal_value)
            ]
            return context.make_tuple(builder, signature.return_type, vectors)

        result = types.UniTuple(SimdVector(array.dtype, 3), vector_count.literal_value)
        return result(array, offset, vector_count), generate_code

    return read_vectors


def _cast_to_vector_pointer(builder, address):
    return builder.bitcast(address, ir.VectorType(address.type.pointee, LANE_COUNT).as_pointer())


# load(array, offset, n) is a tuple of n consecutive 3-vectors; n is a constant.
load = _build_reader(
    lambda builder, address: builder.load(_cast_to_vector_pointer(builder, address), align=4)
)
# broadcast(...) is the same, but with the one lane at `offset` in every lane.
broadcast = _build_reader(
    lambda builder, address: _broadcast_scalar(builder, builder.load(address))
)


@intrinsic
def load_lanes(_, array, offset):
    """Read sixteen consecutive scalars."""

    def generate_code(context, builder, signature, arguments):
        address = _compute_address(context, builder, signature, arguments, 0)
        register = builder.load(_cast_to_vector_pointer(builder, address), align=4)
        return cgutils.pack_array(builder, [register])

    return SimdVector(array.dtype, 1)(array, offset), generate_code


@intrinsic
def store(_, array, offset, value):
    """Write `value` at `offset`."""

    def generate_code(context, builder, signature, arguments):
        for index, part in enumerate(cgutils.unpack_tuple(builder, arguments[2], value.size)):
            address = _compute_address(context, builder, signature, arguments, index * LANE_COUNT)
            builder.store(part, _cast_to_vector_pointer(builder, address), align=4)

    return types.none(array, offset, value), generate_code


@intrinsic
def sum_lanes(_, value):
    """Return the tuple of each component's sum over the lanes."""

    def generate_code(context, builder, signature, arguments):
        sums = []
        for part in cgutils.unpack_tuple(builder, arguments[0], value.size):
            for shift in (8, 4, 2, 1):
                swap = ir.VectorType(_INT, LANE_COUNT)([lane ^ shift for lane in range(LANE_COUNT)])
                part = builder.fadd(part, builder.shuffle_vector(part, part, swap))
            sums.append(builder.extract_element(part, _INT(0)))
        return context.make_tuple(builder, signature.return_type, sums)

    return types.UniTuple(value.dtype, value.size)(value), generate_code


@intrinsic
def compare_less(_, value, limit):
    """Return a bit mask of the lanes of the scalars `value` that are below `limit`."""

    def generate_code(context, builder, signature, arguments):
        (bound,) = _unpack_registers(context, builder, arguments[1], limit, value)
        flags = builder.fcmp_ordered("<", builder.extract_value(arguments[0], 0), bound)
        return builder.zext(builder.bitcast(flags, ir.IntType(LANE_COUNT)), ir.IntType(64))

    return types.int64(value, limit), generate_code


@intrinsic
def exp2(_, value):
    """Return 2**value for scalars that are at most 0, and exactly 0 where it is negligible.

    Any floor above 0 would be magnified by the derivatives of narrow Gaussians.
    """
    bits = value.dtype.bitwidth
    mantissa, degree = _PRECISION[bits]
    fit = np.polynomial.Chebyshev.interpolate(np.exp2, degree, domain=(-0.5, 0.5))
    coefficients = fit.convert(kind=np.polynomial.Polynomial).coef.tolist()

    def generate_code(context, builder, signature, arguments):
        x = builder.extract_value(arguments[0], 0)
        integers = ir.VectorType(ir.IntType(bits), LANE_COUNT)

        def build_constant(number, value_type=x.type):
            return value_type([number] * LANE_COUNT)

        # Adding 1.5 * 2^mantissa rounds x, and leaves the result in the lowest bits.
        magic = build_constant(math.ldexp(1.5, mantissa))
        rounded = builder.fadd(x, magic, flags=("contract",))
        fraction = builder.fsub(x, builder.fsub(rounded, magic), flags=("contract",))
        power = build_constant(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            power = builder.fmul(power, fraction, flags=_FUSED)
            power = builder.fadd(power, build_constant(coefficient), flags=_FUSED)
        exponent = builder.shl(
            builder.bitcast(rounded, integers), build_constant(mantissa, integers)
        )
        result = builder.bitcast(builder.add(builder.bitcast(power, integers), exponent), x.type)
        is_significant = builder.fcmp_ordered(">", x, build_constant(-mantissa - 5.0))
        return cgutils.pack_array(
            builder, [builder.select(is_significant, result, build_constant(0.0))]
        )

    return value(value), generate_code


@intrinsic
def split_components(_, value):
    """Return the tuple of a 3-vector's components."""

    def generate_code(context, builder, signature, arguments):
        parts = cgutils.unpack_tuple(builder, arguments[0], 3)
        scalars = [cgutils.pack_array(builder, [part]) for part in parts]
        return context.make_tuple(builder, signature.return_type, scalars)

    return types.UniTuple(SimdVector(value.dtype, 1), 3)(value), generate_code
