"""A hint to the processor, for kernels that jump about in arrays larger than its cache."""

from typing import Any

from smokyquartz.text.kernel import intrinsic


@intrinsic
def prefetch(_: object, array: Any, index: Any) -> Any:
    """`prefetch(array, index)` starts to load that element, counted flat. Any index is safe."""
    from numba import types
    from numba.core import cgutils

    def generate(context: Any, builder: Any, _: object, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        place = context.cast(builder, arguments[1], index, types.intp)
        address = builder.bitcast(builder.gep(data, [place]), cgutils.voidptr_t)
        hints = [cgutils.int32_t(value) for value in (0, 3, 1)]  # to read, to keep, as data
        shape = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [address.type, *[hints[0].type] * 3])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(function, [address, *hints])
        return context.get_dummy_value()

    return types.void(array, index), generate
