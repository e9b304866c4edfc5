"""How Inductor's Python code calls a product of ours: as it does torch's own, into a buffer that it has planned.

Left to itself it would go through the dispatcher, take a new result and check that twice. With the caches full of
weights, that costs a small model a tenth of its step. A torch whose private names have moved is left to do so.
"""

from typing import Any


def lower_product(overload: Any, table: str, weight_axis: int) -> None:
    """Have a call of `overload` written as `table[layouts](x, weight, [bias,] out=buffer)`."""
    try:
        from torch._inductor import ir, lowering
        from torch._inductor.virtualized import V

        extern, out_kernel, as_usual = ir.ExternKernel, ir.ExternKernelOut, lowering.fallback_handler(overload, False)
    except (ImportError, AttributeError, TypeError):
        return

    def lower(x: Any, weight: Any, bias: Any = None) -> Any:
        if V.graph.cpp_wrapper or getattr(V.graph, "fx_wrapper", False):
            return as_usual(x, weight, bias)
        inputs = [extern.require_contiguous(x), *(extern.realize_input(t) for t in (weight, bias) if t is not None)]
        layout = ir.FixedLayout(x.get_device(), x.get_dtype(), [*x.get_size()[:-1], weight.get_size()[weight_axis]])
        layouts = str([(each.get_dtype(), each.get_size(), each.get_stride()) for each in inputs])
        return ir.TensorBox.create(out_kernel(layout, inputs, python_kernel_name=f"{table}[{layouts!r}]"))

    lowering.register_lowering(overload, type_promotion_kind=None)(lower)
