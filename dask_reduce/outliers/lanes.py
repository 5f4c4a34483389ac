"""For kernels: a run of float32 values that stays in vector registers.

Numba vectorizes loops over memory, but cannot keep the sums of a matrix product in registers.
"""

from typing import Any

import numba
from llvmlite import binding, ir
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, register_model


def _has_wide_registers() -> bool:
    try:
        return bool(binding.get_host_cpu_features().get("avx512f"))
    except RuntimeError:  # LLVM cannot tell on this system
        return False


#: Six runs of this many values fit the processor's registers.
LANES = 64 if _has_wide_registers() else 16
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _Lanes(numba.types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, type_: Any) -> None:
        super().__init__(manager, type_, _VECTOR)


_LANES = _Lanes()


def _place(context: Any, builder: Any, array: Any, values: Any) -> Any:
    data = context.make_array(array)(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), _VECTOR.as_pointer())


def _load(context: Any, array: Any, start: Any) -> Any:
    """The values from position `start` of a contiguous array on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_place(context, builder, array, values), align=4, typ=_VECTOR)

    return _LANES(array, numba.int64), generate


def _store(context: Any, array: Any, start: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _place(context, builder, array, values), align=4)

    return numba.void(array, numba.int64, _LANES), generate


def _repeat(context: Any, number: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), values[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return _LANES(numba.float32), generate


def _multiply_add(context: Any, first: Any, second: Any, total: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        type_ = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        function = get_or_insert_function(builder.module, type_, f"llvm.fmuladd.v{LANES}f32")
        return builder.call(function, values)

    return _LANES(_LANES, _LANES, _LANES), generate


def _lesser(context: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *values), *values)

    return _LANES(_LANES, _LANES), generate


def _at_most(context: Any, first: Any, second: Any) -> Any:
    """Bit i tells whether `first[i] <= second[i]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<=", *values), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return numba.uint64(_LANES, _LANES), generate


load: Any = intrinsic(_load)
store: Any = intrinsic(_store)
repeat: Any = intrinsic(_repeat)
multiply_add: Any = intrinsic(_multiply_add)
lesser: Any = intrinsic(_lesser)
at_most: Any = intrinsic(_at_most)
