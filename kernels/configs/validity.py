"""Whether an entry fits the installed kernels and compiler. No device is needed to tell."""

import functools
from typing import Literal, NamedTuple

import torch

from foretune.kernels import backends
from foretune.kernels.catalog import find_spec
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import is_for_code
from foretune.kernels.configs.migrate import successor
from foretune.kernels.errors import UsageError, misspelt, quote, suggestion
from foretune.kernels.ops.registry import all_names
from foretune.kernels.problem import Problem
from foretune.kernels.spec import KernelSpec, UncoveredError


class EntryState(NamedTuple):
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


def state_of(entry: Entry, model: DeviceModel, in_space: bool = True) -> EntryState:
    """Judge `entry`. A `UsageError` means that the device's backend isn't available to ask.

    Without `in_space`, the config needn't be among those that are searched at the entry's size.
    """
    spec = find_spec(entry.problem.op)
    if spec is None and not entry.problem.unkeyed:
        return EntryState("foreign", why_undefined(entry.problem.op))
    compiler = (spec and spec.compiler()) or backends.backend_named(model.backend).compiler()
    if spec is None:
        state = EntryState("unjudged", "the kernel is not imported; name its module with --import")
    elif (state := _judge(spec, entry, model, in_space)).kind != "current" and spec.depends_on_device:
        why = f"the kernel's code and configs can depend on the device, and there is no {model.name} here"
        state = state if _is_present(model) else EntryState("unjudged", why)
    if state.kind in ("current", "unjudged") and entry.compiler != compiler:
        return EntryState("stale", f"stale: tuned with {quote(entry.compiler)}, not {quote(compiler)}")
    return state


def _judge(spec: KernelSpec, entry: Entry, model: DeviceModel, in_space: bool) -> EntryState:
    try:
        spec.check_device(model)
        spec.check_problem(entry.problem)
    except UsageError as error:
        return EntryState("unusable", str(error))
    fingerprint = spec.fingerprint(entry.problem, model)
    try:
        spec.check_config(entry.problem, entry.config, model)
    except UsageError as error:
        return EntryState("invalid", str(error))
    if in_space and not spec.allows(entry.problem, entry.config, model):
        knobs = " ".join(f"{name}={value}" for name, value in entry.config.items())
        return EntryState("outside", f"{quote(knobs)} is outside the device's search space")
    if not is_for_code(entry.kernel_hash, fingerprint):
        outcome = ", so the entry serves nothing" if spec.needs_evidence else ""
        return EntryState("stale", f"stale: the kernel's code is not the one that was tuned{outcome}")
    return EntryState("current")


def torch_version() -> str:
    """As an entry records it. The build, such as `+cpu`, is left out, so that any machine can check any file."""
    return torch.__version__.partition("+")[0]


def is_for_other_torch(entry: Entry) -> bool:
    """Whether its `use` was decided against another release of torch. A patch release counts as the same."""
    return bool(entry.torch_version) and str(entry.torch_version).split(".")[:2] != torch_version().split(".")[:2]


def _is_present(model: DeviceModel) -> bool:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = [torch.device("cuda", index) for index in range(count)] or [torch.device("cpu")]
    return any(backend.identify(device) == model for device in devices if (backend := backends.backend_for(device)))


def typo_in(problem: Problem) -> Typo | None:
    """The slip in `problem`, if it has one. An op that merely isn't defined is none."""
    if (spec := find_spec(problem.op)) is None:
        # Nobody typed the name of a kernel that was tuned inside a program.
        meant = None if problem.unkeyed else _op_meant(problem.op, all_names())
        return Typo(meant, why_undefined(problem.op)) if meant else None
    try:
        spec.check_problem(problem)
    except UncoveredError:
        pass
    except UsageError as error:
        return Typo(spec.name, str(error))
    return None


def why_undefined(op: str) -> str:
    return f"op {quote(op)} is not defined; {_advice_on(op, all_names())}"


# A file may have thousands of lines for one unknown op, and comparing names is slow.
_op_meant = functools.lru_cache(maxsize=256)(misspelt)


@functools.lru_cache(maxsize=256)
def _advice_on(op: str, known: tuple[str, ...]) -> str:
    if other := successor(op):
        return f"{quote(other)} does its work, so tune that and delete these lines"
    if meant := misspelt(op, known):
        return f"did you mean {quote(meant)}?"
    return f"if it is your own, name its module with --import{suggestion(op, known)}"
