"""`reset_to_zero` in a compiled graph. Inductor zeroes those tensors after timing configs, and we hand it only one."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import SymInt, Tensor

from foretune.kernels.triton_kernels.definition import Tunable
from foretune.kernels.triton_kernels.pruning import LaunchArguments

_ZEROS = ("zeros", "zeros_like", "new_zeros")

_launched: set[tuple[Any, ...]] = set()


@functools.cache
def define_op() -> Any:
    """Call this before anything is traced, since a graph from torch's cache may hold the op."""

    @torch.library.custom_op("foretune_triton::zero_at_first_launch", mutates_args=["tensor"])
    def zero_at_first_launch(tensor: Tensor, name: str, sizes: list[int]) -> None:
        if (key := (name, tensor.device, *sizes)) not in _launched:
            _launched.add(key)
            tensor.zero_()

    return torch.ops.foretune_triton.zero_at_first_launch.default


def trace_reset(tunable: Tunable, examples: LaunchArguments, traced: Mapping[str, Any], frame: Any) -> None:
    """Add the op to the graph for each tensor that needs it. `traced` has Dynamo's variables if there is a `frame`."""
    is_size = {name: type(examples.get(name)) in (int, SymInt) for name in tunable.layout.key if name in traced}
    sizes = [traced[name] for name in is_size if is_size[name]]
    dtype = tunable.layout.problem_of({**examples, **{name: 1 for name in is_size if is_size[name]}}).typed
    for name in tunable.reset_to_zero:
        if not isinstance(examples.get(name), Tensor):
            continue
        label = f"{tunable.name}:{name}:{dtype}"
        if frame is None:
            define_op()(traced[name], label, sizes)
        elif not _is_new_zeros(traced[name]):
            from torch._dynamo.variables import ConstantVariable, ListVariable, TorchInGraphFunctionVariable

            arguments = [traced[name], ConstantVariable.create(label), ListVariable(sizes)]
            TorchInGraphFunctionVariable(define_op()).call_function(frame, arguments, {})


def _is_new_zeros(variable: Any) -> bool:
    node = variable.realize().as_proxy().node
    return node.op != "placeholder" and getattr(node.target, "__name__", node.target) in _ZEROS and not node.users
