"""How an entry stands with the installed kernels and compiler. No device is needed to tell."""

import contextlib
import functools
import math
from typing import Literal, NamedTuple

import torch

from foretune.kernels import backends
from foretune.kernels.config import Config, DeviceModel, Problem, Shape, extra_axes, parse_config
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import is_for_code
from foretune.kernels.dtypes import parse_dtype, torch_dtype
from foretune.kernels.errors import UsageError, misspelt, quote, suggestion
from foretune.kernels.ops import Op, find_op, get_op
from foretune.kernels.ops.registry import UserKernel, all_names, find, find_user_kernel


class Standing(NamedTuple):
    """`foreign` is an entry of an op that isn't defined here, and `unusable` one for no possible call.

    `unjudged` is one that was tuned inside a program, whose kernel or GPU isn't here to ask.
    """

    kind: Literal["current", "stale", "outside", "invalid", "unusable", "foreign", "unjudged"]
    cause: str = ""

    @property
    def is_skipped(self) -> bool:
        """Whether lookup passes over the entry."""
        return self.kind in ("invalid", "unusable")


class Typo(NamedTuple):
    """A slip that keeps a line of a file from naming a problem of `op`."""

    op: str
    cause: str


def typo_in(problem: Problem) -> Typo | None:
    """The slip in `problem`, if it has one. An op or a dtype that merely isn't ours is none."""
    if op := find_op(problem.op):
        cause = _shape_fault(op, problem.shape) if len(problem.shape) != len(op.axes) else None
        try:
            parse_dtype(problem.dtype)
        except UsageError as error:
            cause = None if torch_dtype(problem.dtype) else str(error)
        return Typo(op.name, cause) if cause else None
    kernel = find(problem.op)
    if not isinstance(kernel, UserKernel):
        # Nobody typed the name of a kernel that was tuned inside a program.
        meant = None if extra_axes(problem.dtype) else _op_meant(problem.op, all_names())
        return Typo(meant, why_undefined(problem.op)) if meant else None
    try:
        if not kernel.clash:  # Otherwise the line may be either kernel's.
            kernel.validate_problem(problem)
    except UsageError as error:
        return Typo(kernel.name, str(error))
    return None


def why_undefined(op: str) -> str:
    return f"op {quote(op)} is not defined; {advice_on(op)}"


def advice_on(op: str) -> str:
    """What to do about an op's name that nothing here has."""
    return _advice_on(op, all_names())


# A file may have thousands of lines for one unknown op, and comparing names is slow.
_op_meant = functools.lru_cache(maxsize=256)(misspelt)


@functools.lru_cache(maxsize=256)
def _advice_on(op: str, known: tuple[str, ...]) -> str:
    if meant := misspelt(op, known):
        return f"did you mean {quote(meant)}?"
    return f"if it is your own, name its module with --import{suggestion(op, known)}"


def config_of(entry: Entry, model: DeviceModel) -> Config:
    """The entry's config, or a `UsageError` that says why it can't run."""
    if cause := _unusable(entry):
        raise UsageError(cause)
    op, config = get_op(entry.problem.op), parse_config(entry.config)
    template = backends.backend_named(model.backend).template(op)
    template.validate(op, parse_dtype(entry.problem.dtype), config, model)
    return config


def todays_hash(entry: Entry, model: DeviceModel) -> str | None:
    """The hash of the code that a valid entry is for, as it is now. None if nothing here has that name."""
    if kernel := find_user_kernel(entry.problem.op):
        return kernel.kernel_hash
    if (op := find_op(entry.problem.op)) is None:
        return None
    return backends.backend_named(model.backend).template(op).kernel_hash(op, parse_dtype(entry.problem.dtype), model)


def staleness(entry: Entry, model: DeviceModel) -> str | None:
    """What has changed since a valid entry was tuned, if anything has."""
    if not is_for_code(entry.kernel_hash, todays_hash(entry, model) or ""):
        return "the kernel's code is not the one that was tuned" + ", so the entry serves nothing" * bool(
            find_user_kernel(entry.problem.op)
        )
    return _compiler_change(entry, model)


def standing_of(entry: Entry, model: DeviceModel, in_space: bool = True) -> Standing:
    """Judge `entry`. A `UsageError` means that the device's backend isn't available to ask.

    Without `in_space`, an op's config needn't be among those that are searched at the entry's size.
    """
    if kernel := find_user_kernel(entry.problem.op):
        standing = _fault_for(kernel, entry, model) or _freshness(entry, model)
        if kernel.is_adopted and standing.kind != "current" and not _is_present(model):
            why = f"the kernel's code and configs can depend on the device, and there is no {model.name} here"
            return _by_compiler(entry, model) or Standing("unjudged", why)
        return standing
    op = find_op(entry.problem.op)
    if op is None and extra_axes(entry.problem.dtype):
        why = "the kernel is not imported; name its module with --import"
        return _by_compiler(entry, model) or Standing("unjudged", why)
    if op is None:
        return Standing("foreign", why_undefined(entry.problem.op))
    template = backends.backend_named(model.backend).template(op)
    if cause := _unusable(entry):
        return Standing("unusable", cause)
    try:
        config = config_of(entry, model)
    except UsageError as error:
        return Standing("invalid", str(error))
    if in_space and config not in template.space(op, parse_dtype(entry.problem.dtype), entry.problem.shape, model):
        return Standing("outside", f"{config} is outside the device's search space")
    return _freshness(entry, model)


def _is_present(model: DeviceModel) -> bool:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = [torch.device("cuda", index) for index in range(count)] or [torch.device("cpu")]
    return any(backend.identify(device) == model for device in devices if (backend := backends.backend_for(device)))


def _by_compiler(entry: Entry, model: DeviceModel) -> Standing | None:
    change = _compiler_change(entry, model)
    return Standing("stale", f"stale: {change}") if change else None


def _compiler_change(entry: Entry, model: DeviceModel) -> str | None:
    compiler = backends.backend_named(model.backend).compiler()
    return None if entry.compiler == compiler else f"tuned with {quote(entry.compiler)}, not {quote(compiler)}"


def _fault_for(kernel: UserKernel, entry: Entry, model: DeviceModel) -> Standing | None:
    try:
        kernel.validate_device(model)
        kernel.validate_problem(entry.problem)
    except UsageError as error:
        return Standing("unusable", str(error))
    try:
        kernel.validate_config(entry.config)
    except UsageError as error:
        return Standing("invalid", str(error))
    return None


def _freshness(entry: Entry, model: DeviceModel) -> Standing:
    change = staleness(entry, model)
    return Standing("stale", f"stale: {change}") if change else Standing("current")


def _unusable(entry: Entry) -> str | None:
    op, shape = get_op(entry.problem.op), entry.problem.shape
    try:
        parse_dtype(entry.problem.dtype)
    except UsageError as error:
        return str(error)
    return _shape_fault(op, shape)


def _shape_fault(op: Op, shape: Shape) -> str | None:
    if len(shape) == len(op.axes) and 0 < math.prod(shape) < 2**63:
        return None
    cause = f"no call has this shape; a stored shape of {op.name} is [{', '.join(op.axes)}]"
    with contextlib.suppress(UsageError):
        if (stored := op.stored_shape(shape)) != shape:
            return f"{cause}; did you mean {list(stored)}?"
    return cause
