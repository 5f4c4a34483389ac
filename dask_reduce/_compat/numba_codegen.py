"""The undocumented parts of numba's compiler that kernels and intrinsics use."""

from typing import Any


def optional_flags() -> dict[str, bool]:
    """Options for `njit` that only save compile time. Numba refuses one that it does not know."""
    try:
        from numba.core.cpu import CPUTargetOptions
    except ImportError:
        return {}
    return {"no_cfunc_wrapper": True} if hasattr(CPUTargetOptions, "no_cfunc_wrapper") else {}


def element_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    """In an intrinsic: the address of `array[index]`, for a contiguous array."""
    if hasattr(context, "make_array"):
        structure = context.make_array(array_type)
    else:
        from numba.core.cgutils import create_struct_proxy

        structure = create_struct_proxy(array_type)
    return builder.gep(structure(context, builder, array).data, [index])
