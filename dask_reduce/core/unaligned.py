"""Words of eight bytes at any position in an array of bytes, for kernels."""

from typing import Any

import numba
from llvmlite.ir import IntType
from numba.extending import intrinsic


def _load_big_endian(context: Any, data: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = context.make_array(signature.args[0])(context, builder, values[0]).data
        address = builder.bitcast(builder.gep(start, [values[1]]), IntType(64).as_pointer())
        return builder.bswap(builder.load(address, align=1, typ=IntType(64)))

    return numba.int64(data, numba.int64), generate


load_big_endian: Any = intrinsic(_load_big_endian)
