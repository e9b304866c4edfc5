"""Why a call goes to torch, in the words of `foretune run --report`. Only an observed call asks."""

from foretune.kernels import backends
from foretune.kernels.configs.lookup import has_verdict
from foretune.kernels.dtypes import DTYPES
from foretune.kernels.expression import Value
from foretune.kernels.factory.plan import Plan
from foretune.kernels.modes import current_mode
from foretune.kernels.ops import Op, Scalars
from foretune.kernels.ops.geometry import Tensors
from foretune.kernels.torch_internals import PLAIN_TYPES, dispatch_modes, is_intercepted, replaces_torch

INTERCEPTED = "under a transform, tracer or dispatch mode"


def is_real(tensors: Tensors, scalars: Scalars) -> bool:
    """False for a probe of ours, a call inside another op's definition, and one on a compiler's fake tensors."""
    if replaces_torch.get() is False:
        return False
    types = {*map(type, tensors)}
    return Value not in (*types, *map(type, scalars)) and not (dispatch_modes() and types.difference(PLAIN_TYPES))


def why_no_plan(op: Op, tensors: Tensors) -> str:
    """For strided tensors that `make_form` or `make_plan` has refused."""
    dtype, device = tensors[0].dtype, tensors[0].device
    if is_intercepted():
        return INTERCEPTED
    if backends.backend_for(device) is None or any(x.device != device for x in tensors):
        return "device not covered"
    if op.is_cast(device):
        return "under autocast"
    if dtype not in DTYPES or not op.takes_dtypes(tensors):
        return "dtype not covered"
    return "shape or layout not covered"


def why_no_launch(plan: Plan) -> str:
    """Empty if the plan has a launch."""
    if not plan.choice.uses_torch:
        return "" if plan.launch else "our kernel didn't compile"
    if (entry := plan.choice.entry) is None and current_mode() == "torch":
        return "the mode is torch"
    # On a GPU an entry's times may decide against its `use`.
    is_measured = (
        entry and has_verdict(entry, plan.variant) and (entry.use == "torch" or plan.form.device.type != "cpu")
    )
    return "tuning found it faster" if is_measured else "untuned, and our default isn't trusted here"
