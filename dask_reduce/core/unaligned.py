"""Words of eight bytes at any position in an array of bytes, for kernels."""

from typing import Any

import numba
from llvmlite.ir import IntType
from numba.extending import intrinsic


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), IntType(64).as_pointer())


def _loader(finish: Any) -> Any:
    @intrinsic
    def load(context: Any, data: Any, at: Any) -> Any:
        def generate(context: Any, builder: Any, *call: Any) -> Any:
            word = builder.load(_address(context, builder, *call), align=1, typ=IntType(64))
            return finish(builder, word)

        return numba.int64(data, numba.int64), generate

    return load


def _store(context: Any, data: Any, at: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _address(context, builder, signature, values), align=1)
        return context.get_dummy_value()

    return numba.void(data, numba.int64, numba.int64), generate


load = _loader(lambda builder, word: word)
load_big_endian = _loader(lambda builder, word: builder.bswap(word))
store: Any = intrinsic(_store)
