"""One set of arguments for a `tunable` function, and the judging of what a config does with them."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import logging
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foretune.autotune.failures import WrongResultError, first_line
from foretune.autotune.targets.base import DeviceProblem, Timed
from foretune.autotune.targets.call import timed_on_copies
from foretune.autotune.verify.agreement import Results, Tolerances, nudge
from foretune.autotune.verify.guarded import Effects, Guarded, without_repeats
from foretune.autotune.verify.tolerance import poison, usual_tolerance
from foretune.kernels import torch_internals
from foretune.kernels.dtypes import torch_dtype
from foretune.kernels.errors import DefinitionError, UsageError
from foretune.kernels.functions.keys import AUTOCAST, BACKWARD, tensors_of
from foretune.kernels.functions.spec import FunctionSpec
from foretune.kernels.modes import call_in_mode
from foretune.kernels.spec import Arguments, Knobs
from foretune.kernels.torch_overrides import on_trial, own_random_stream
from foretune.kernels.triton_kernels.spelling import SCALARS, plain_value

Call = Callable[[Arguments], Any]
_RESULT, _GRADIENT, _DRAWS = "its result", "the gradient of ", "its draws"


class FunctionCase:
    """Each run gets a deep copy of `arguments` with guarded tensors, and the same random numbers as every other.

    Its outputs are its result, the arguments afterwards, and their gradients. They go by paths, such as `self.bias`.
    The reference gives their values, and the default all else. `alter` gives other values for the tensors.
    `programs` are the storages of a running program, which no run may write to.
    """

    def __init__(
        self,
        spec: FunctionSpec,
        subject: DeviceProblem,
        arguments: Arguments,
        exempt: Collection[str],
        programs: Mapping[int, Any],
        has_grad: bool = False,
        alter: Callable[[Arguments], Arguments] = dict,
    ) -> None:
        settings = subject.problem.settings
        self._spec, self._arguments, self._default = spec, arguments, subject.default()
        is_trained = settings.get(BACKWARD, "False") != "False"
        self._has_grad = has_grad or is_trained
        self._autocast = subject.device.type, torch_dtype(settings[AUTOCAST]) if AUTOCAST in settings else None
        self._tensors = {path: x for path, x in _leaves_by_name(arguments) if isinstance(x, Tensor)}
        if odd := next((path for path, x in self._tensors.items() if not torch_internals.is_strided(x)), None):
            raise UsageError(f"{odd} is not a plain, dense tensor, so it can't be copied")
        # The problem says nothing of tensors within other objects, so the entry also serves calls that train those.
        modules = (x for x in arguments.values() if isinstance(x, torch.nn.Module))
        known = (*tensors_of(arguments), *(x for module in modules for _, x in _leaves(module, "")))
        self._trained = {id(x) for x in self._tensors.values() if self._has_grad and x.requires_grad}
        self._trained -= set() if is_trained else set(map(id, known))
        self._memory, self._programs = Guarded(alter(self._tensors)), programs
        self._cotangents: dict[object, Tensor] = {}
        self._draws = self._edits = False

        ran, self._forms = self._run(functools.partial(spec.run, self._default))
        self._written = [path for path, index in ran.changed if index == 0]
        self._outputs = {slot: (x.shape, x.dtype) for slot, x in ran.after.items()}
        self._reference = functools.partial(spec.run_reference, subject.problem, subject.model)
        dtypes = (self._autocast[1], *(x.dtype for x in self._tensors.values()))
        rounding = max((usual_tolerance(dtype) for dtype in dtypes if dtype and dtype.itemsize > 1), default=0.0)
        ignored = {slot for slot in ran.after if slot[0].replace("[", ".").split(".")[0] in exempt}
        tolerances = Tolerances(spec.tolerance, 0.0, rounding if spec.tolerance is None else 0.0)
        # With no reference, the default runs twice on the problem's own values, to see that it agrees with itself.
        expected, forms = self._run_reference(1.0) if spec.reference or alter is dict else (ran, self._forms)
        self._results = Results(lambda scale: self._run_reference(scale)[0], expected, tolerances, ignored)
        if spec.reference is None and (cause := self._difference(self._default, ran, forms)):
            raise DefinitionError(f"the default differs from run to run ({cause}), so no config can be checked")

    def _run_reference(self, scale: float) -> tuple[Effects, dict[str, Any]]:
        """Its values come in the default's dtypes."""
        what = f"the reference of {self._spec.name}" if self._spec.reference else "a second run of the default"
        try:
            ran, forms = self._run(self._reference, scale)
        except Exception as error:
            raise DefinitionError(f"{what} failed: {first_line(error)}") from error
        shapes = {(slot, shape) for slot, (shape, _) in self._outputs.items()}
        if odd := dict(shapes ^ {(slot, x.shape) for slot, x in ran.after.items()}):
            raise DefinitionError(f"{what} and the default disagree on the shape of {min(odd)[0]}")
        return ran._replace(after={slot: x.to(self._outputs[slot][1]) for slot, x in ran.after.items()}), forms

    def check(self, config: Knobs) -> None:
        """Raise a `WrongResultError` unless `config` does what the reference does."""
        if config == self._default and self._spec.reference is None:
            return
        if cause := self._difference(config, *self._run(functools.partial(self._spec.run, config))):
            raise WrongResultError(cause)

    def _difference(self, config: Knobs, ran: Effects, forms: Mapping[str, Any]) -> str | None:
        for path in (path for path in {**self._forms, **forms} if path != _DRAWS):
            found, wanted = forms.get(path, "missing"), self._forms.get(path, "missing")
            # Code that can take the default's strides can take contiguous ones.
            if found != wanted and not (isinstance(wanted, str) and found == wanted.removesuffix(", not contiguous")):
                return f"{path} is {found!s:.80}, not {wanted!s:.80}"
        call = functools.partial(self._spec.run, config)
        causes = [*self._results.differences(lambda scale: self._run(call, scale)[0], ran).values()]
        causes += ["it draws more or fewer random numbers than the default"] * (forms[_DRAWS] != self._forms[_DRAWS])
        return next(iter(causes), None)

    def _run(self, call: Call, scale: float = 1.0) -> tuple[Effects, dict[str, Any]]:
        """The values of the outputs, on inputs that are nudged with `scale`, and all else that a caller could see."""
        views = self._memory.bind(arenas := self._memory.copy())
        for view in views.values():
            nudge(without_repeats(view), scale)
        snapshot, (arguments, trained) = self._memory.snapshot(arenas), self._bind(arenas)
        before = [(path, x, getattr(x, "grad_fn", None)) for path, x in _leaves_by_name(arguments)]
        with own_random_stream() as draws, on_trial(self._programs, poison):
            outputs = self._step(call, arguments, trained, reads_arguments=True)
        self._draws |= draws.has_drawn
        kept = {path: x for path, x, node in before if outputs.get(path) is x and getattr(x, "grad_fn", None) is node}
        self._edits |= kept.keys() != {path for path, *_ in (*before, *_leaves_by_name(arguments))}
        ran, forms = self._memory.effects(arenas, snapshot), dict[str, Any]({_DRAWS: draws.ends})
        owners = {view.untyped_storage().data_ptr(): path for path, view in views.items()}
        for path, value in outputs.items():
            is_state = not path.startswith((_RESULT, _GRADIENT))
            owner = owners.get(value.untyped_storage().data_ptr()) if torch_internals.is_strided(value) else None
            if not path.startswith(_GRADIENT):
                forms[path] = _form(value, owner, is_state)
            # What the arguments' own tensors hold is in `ran` already.
            if not (is_state and owner) and (tensor := _as_tensor(value)) is not None:
                ran.after[path, 1] = tensor
                ran.changed.append((path, 1))
        return ran, forms

    def _bind(self, arenas: Sequence[Tensor]) -> tuple[Arguments, dict[str, Tensor]]:
        """A copy of the arguments with its tensors in `arenas`, and the leaves that get those tensors' gradients."""
        copies, trained = {}, {}
        for path, view in self._memory.bind(arenas).items():
            if id(original := self._tensors[path]) not in copies:
                is_trained, tensor = id(original) in self._trained, view.data
                if isinstance(original, torch.nn.Parameter):
                    tensor = torch.nn.Parameter(tensor, is_trained)
                if is_trained:
                    trained[path] = tensor.requires_grad_()
                    with torch.enable_grad():
                        tensor = tensor if isinstance(tensor, torch.nn.Parameter) else _computed(tensor)
                vars(tensor).update(vars(original))
                copies[id(original)] = tensor
        for path, original in self._tensors.items():
            if (gradient := self._tensors.get(f"{path}.grad")) is not None:
                copies[id(original)].grad = copies[id(gradient)]
        try:
            return copy.deepcopy(dict(self._arguments), copies), trained
        except Exception as error:
            raise UsageError(f"its arguments can't be copied ({first_line(error)}); pass only what it reads") from None

    def _step(
        self, call: Call, arguments: Arguments, trained: Mapping[str, Tensor], reads_arguments: bool
    ) -> Arguments:
        """The call, and the backward pass through all that it computed."""
        kind, dtype = self._autocast
        with torch.set_grad_enabled(self._has_grad), torch.autocast(kind, dtype) if dtype else contextlib.nullcontext():
            # Strict mode would refuse the kernels that it launches, which are tuned after it.
            outputs = dict(_leaves(call_in_mode("tuned", call, arguments), _RESULT))
        roots = [x for x in outputs.values() if isinstance(x, Tensor) and x.requires_grad]
        for path, x in _leaves_by_name(arguments) if reads_arguments else ():
            outputs[path] = x
            if isinstance(x, Tensor) and x.grad_fn and not x.grad_fn.name().startswith(_Computed.__name__):
                roots.append(x)
        if roots and trained:
            backward = functools.partial(torch.autograd.grad, allow_unused=True, materialize_grads=True)
            cotangents = [self._cotangent(place, x) for place, x in enumerate(roots)]
            gradients = call_in_mode("tuned", backward, roots, [*trained.values()], cotangents)
            outputs |= {_GRADIENT + path: x for path, x in zip(trained, gradients, strict=True)}
        return outputs

    def _cotangent(self, place: int, x: Tensor) -> Tensor:
        """The sines of squares are as good as random, and don't count among the call's draws."""
        if (key := (place, x.shape, x.dtype)) not in self._cotangents:
            squares = torch.arange(x.numel(), dtype=torch.float64, device=x.device).add_(1 + 1000 * place).square_()
            self._cotangents[key] = squares.sin_().view(x.shape).to(x.dtype)
        return self._cotangents[key]

    def timed(self, config: Knobs) -> Timed:
        """Each call starts from the same arguments, so the time includes putting back what the last one changed."""
        call = functools.partial(self._spec.run, config)
        stream = own_random_stream if self._draws and self._programs else contextlib.nullcontext

        def make(arenas: Sequence[Tensor]) -> Callable[[], None]:
            views, bound = self._memory.bind(arenas), self._bind(arenas)
            pairs = [[without_repeats(x[path].detach()) for x in (views, self._tensors)] for path in self._written]

            def step() -> None:
                for view, original in pairs:
                    view.copy_(original)
                with stream():
                    self._step(call, *(self._bind(arenas) if self._edits else bound), reads_arguments=self._edits)

            return step

        return timed_on_copies(make, self._memory.to_time)


class _Computed(torch.autograd.Function):
    """A tensor in its leaf's memory. Unlike the leaf, it may be changed in place."""

    @staticmethod
    def forward(context: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


_computed: Callable[[Tensor], Tensor] = _Computed.apply


def _leaves_by_name(arguments: Arguments) -> Iterator[tuple[str, Any]]:
    seen: dict[int, object] = {}
    return (leaf for name, value in arguments.items() for leaf in _leaves(value, name, seen))


def _leaves(value: Any, path: str, seen: dict[int, object] | None = None) -> Iterator[tuple[str, Any]]:
    """All that `value` holds in containers and attributes, by path."""
    seen = {} if seen is None else seen
    items: dict[str, Any] = {}
    if isinstance(value, Mapping):
        items = {f"[{key!r}]": item for key, item in value.items()}
    elif isinstance(value, tuple | list | deque):
        items = {f"[{index}]": item for index, item in enumerate(value)}
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = {f".{field.name}": getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif not (isinstance(value, Tensor | type | logging.Logger) or inspect.ismodule(value) or inspect.isroutine(value)):
        items = {f".{name}": item for name, item in getattr(value, "__dict__", {}).items()}
    if not items:
        yield path, value
        if isinstance(value, Tensor) and value.is_leaf and value.grad is not None:
            yield f"{path}.grad", value.grad
    elif isinstance(value, tuple) or id(value) not in seen:
        seen[id(value)] = value
        for step, item in items.items():
            yield from _leaves(item, path + step, seen)


def _as_tensor(value: Any) -> Tensor | None:
    """What is compared within a tolerance. A Python float may have come from a float32."""
    if isinstance(value, float | complex | np.floating | np.ndarray):
        value = torch.tensor(value.copy() if isinstance(value, np.ndarray) else value)
    if not isinstance(value, Tensor):
        return None
    dense = value.detach().to_dense().resolve_conj()
    return torch.view_as_real(dense) if dense.is_complex() else dense


def _form(value: Any, owner: str | None, is_state: bool) -> object:
    """What must match exactly. Each run has its own copies of the arguments' objects, so those go by their type."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        words = [f"{value.dtype} {list(value.shape)} on {value.device}"]
        words += ["with a gradient"] * value.requires_grad + [f"a view of {owner}"] * bool(owner)
        return ", ".join(words + ["not contiguous"] * (not value.is_contiguous()))
    if (tensor := _as_tensor(value)) is not None:
        return f"a {type(value).__name__} of {tensor.dtype} {list(tensor.shape)}"
    is_plain = type(value := plain_value(value)) in SCALARS or isinstance(value, set | bytes | bytearray | torch.dtype)
    return value if is_plain or not is_state else type(value)
