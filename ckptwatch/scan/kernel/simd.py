"""Vectors and raw memory for Numba, in portable LLVM IR.

Counting by pattern cannot be vectorised, and LLVM gives up on any loop that does it. With the rest of
that loop written in vectors, the processor does both at once.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic, models, overload, register_model

_OPTIONS = {"_nrt": False, "forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inline = njit(error_model="numpy", boundscheck=False, fastmath=False, **_OPTIONS)
summing = njit(error_model="numpy", boundscheck=False, fastmath={"reassoc", "contract", "nsz"}, **_OPTIONS)
"""Like `inline`, but sums may be regrouped, and so vectorised."""

_INDEX = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


def _pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any, target: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), target.as_pointer())


def _spread(context: Any, builder: Any, value: Any, given: Any, kind: Vector) -> Any:
    """`value` as a vector. A scalar goes into every lane."""
    if isinstance(given, Vector):
        return value
    blank = context.get_value_type(kind)(None)
    first = builder.insert_element(blank, context.cast(builder, value, given, kind.element), _INDEX(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(_INDEX, kind.lanes)(None))


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    kind = Vector(array.dtype, lanes.literal_value)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(
            _pointer(context, builder, array, values[0], values[1], context.get_value_type(kind)), align=1
        )

    return kind(array, types.intp, lanes), generate


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        builder.store(
            values[2], _pointer(context, builder, array, values[0], values[1], values[2].type), align=1
        )

    return types.void(array, types.intp, vector), generate


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """Widen each lane, from unsigned to unsigned or from float to float."""
    kind = Vector(dtype.dtype, vector.lanes)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        if kind == vector:
            return values[0]
        widen = builder.fpext if isinstance(kind.element, types.Float) else builder.zext
        return widen(values[0], context.get_value_type(kind))

    return kind(vector, dtype), generate


@intrinsic
def view(_: Any, vector: Any, dtype: Any) -> Any:
    """The same bits as lanes of another type."""
    kind = Vector(dtype.dtype, vector.lanes * vector.element.bitwidth // dtype.dtype.bitwidth)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(kind))

    return kind(vector, dtype), generate


@intrinsic
def from_halves(_: Any, vector: Any) -> Any:
    """The values of float16 bits. Only for processors that have an instruction for it."""
    kind = Vector(types.float32, vector.lanes)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        halves = builder.bitcast(values[0], ir.VectorType(ir.HalfType(), kind.lanes))
        return builder.fpext(halves, context.get_value_type(kind))

    return kind(vector), generate


@intrinsic
def zero_where_above(_: Any, vector: Any, key: Any, limit: Any) -> Any:
    """`vector`, with zero in the lanes in which the signed `key` exceeds `limit`."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        above = builder.icmp_signed(">", values[1], _spread(context, builder, values[2], limit, key))
        return builder.select(above, values[0].type(None), values[0])

    return vector(vector, key, limit), generate


@intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        total = values[0].type.element(0)
        for lane in range(vector.lanes):
            total = builder.add(total, builder.extract_element(values[0], _INDEX(lane)))
        return total

    return vector.element(vector), generate


def _define(symbol: Callable[..., Any], for_integers: str, for_floats: str = "") -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            instruction = getattr(builder, for_floats if isinstance(a.element, types.Float) else for_integers)
            return instruction(values[0], _spread(context, builder, values[1], b, a))

        return a(a, b), generate

    overload(symbol, jit_options=_OPTIONS)(
        lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Vector) else None
    )


_define(operator.add, "add", "fadd")
_define(operator.mul, "mul", "fmul")
_define(operator.and_, "and_")
_define(operator.xor, "xor")
_define(operator.lshift, "shl")
_define(operator.rshift, "lshr")


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """A hint, which is harmless at any address."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        pointer = builder.inttoptr(values[0], ir.IntType(8).as_pointer())
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, _INDEX, _INDEX, _INDEX])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], signature)
        builder.call(function, [pointer, _INDEX(0), _INDEX(3), _INDEX(1)])

    return types.void(types.int64), generate


@intrinsic
def square_root(_: Any, value: Any) -> Any:
    """The processor's own instruction. Numba's `sqrt` would call the C library."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = values[0].type
        root = builder.module.declare_intrinsic("llvm.sqrt", [kind], ir.FunctionType(kind, [kind]))
        return builder.call(root, values)

    return value(value), generate


@intrinsic
def array_at(_: Any, address: Any, count: Any, dtype: Any) -> Any:
    """An array over memory that someone else owns."""
    kind = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        array, element = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
        size = context.get_constant(types.intp, context.get_abi_sizeof(element))
        data = builder.inttoptr(values[0], element.as_pointer())
        context.populate_array(
            array, data=data, shape=[values[1]], strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return kind(types.int64, types.intp, dtype), generate
