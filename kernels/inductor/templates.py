"""The choice among Inductor's templates and a vendor's kernel, for a product, a convolution or flex attention."""

import ast
import contextlib
import functools
import string
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foretune.kernels.config import DeviceModel
from foretune.kernels.configs import lookup
from foretune.kernels.dtypes import dtype_name
from foretune.kernels.errors import UsageError, quote
from foretune.kernels.inductor import launches
from foretune.kernels.inductor.internals import Launch, Operand, Selection
from foretune.kernels.inductor.spec import PREFIX, InductorSpec, digest, problem_of
from foretune.kernels.problem import Problem
from foretune.kernels.spec import Arguments, Knobs, knobs_key

# Making up arguments costs memory, and a model has many layers alike.
_met: weakref.WeakKeyDictionary[lookup.Tuner, set[object]] = weakref.WeakKeyDictionary()


def select(selection: Selection) -> int:
    """Which of the choices is compiled."""
    spec, needs_mask = _TemplateSpec(selection), selection.name.startswith("flex")
    if not needs_mask:
        spec.tune_on(())
    index = spec.index_of(spec.choose(spec.problem, selection.device))
    if needs_mask and lookup.tuner:  # Only a launch has it.
        selection.mark(index, launches.watch(lambda kernel, args: spec.tune_on(args)))
    return index


class _TemplateSpec(InductorSpec):
    def __init__(self, selection: Selection) -> None:
        super().__init__(PREFIX + selection.name)
        self._selection, self.model_ops = selection, selection.model_ops()
        self._settings = [{name: _value(text) for name, text in each.items()} for each in selection.settings()]
        for each in self._settings:  # Choices that nothing else tells apart are numbered.
            for number, twin in enumerate([other for other in self._settings if other == each][1:], 1):
                twin["variant"] = number
        self._opaque: dict[tuple[str, int], Tensor] = {}
        self.problem = _problem(self.name, selection.operands(), selection.computation())
        self.allow_tf32(self.problem, selection.device)

    def space(self, problem: Problem, model: DeviceModel) -> list[Knobs]:
        return self._configs

    def default(self, problem: Problem, model: DeviceModel) -> Knobs:
        return self._configs[self._selection.default]

    def check_config(self, problem: Problem, config: Knobs, model: DeviceModel) -> None:
        self.index_of(config)

    @functools.cached_property
    def _configs(self) -> list[Knobs]:
        """Of a choice's settings, its tiles and warps, and whatever else differs among those of its template."""

        def is_knob(name: str, of: Knobs) -> bool:
            others = (other for other in self._settings if other["kernel"] == of["kernel"])
            is_usual = name in ("kernel", "num_warps", "num_stages") or name.startswith("BLOCK_")
            return is_usual or any(other.get(name) != of[name] for other in others)

        return [{name: value for name, value in each.items() if is_knob(name, each)} for each in self._settings]

    def index_of(self, config: Knobs) -> int:
        """The first choice that has these knobs. Under another torch it may have more."""
        for index, settings in enumerate(self._settings):
            if "kernel" in config and config.items() <= settings.items():
                return index
        raise UsageError(f"this torch doesn't offer {quote(knobs_key(config))} for {self.name}")

    def tune_on(self, args: Sequence[Any]) -> bool:
        """Tune on made-up tensors, with the indices and masks among a launch's `args`, which its inputs lead."""
        if not lookup.tuner or (key := (self._selection.device, self.problem)) in _met.setdefault(lookup.tuner, set()):
            return False
        _met[lookup.tuner].add(key)
        made = self._selection.made_up_arguments()
        pairs = [(x, real) for x, real in zip(made["inputs"], args, strict=False) if not x.is_floating_point()]
        if all(isinstance(real, Tensor) and (real.shape, real.dtype) == (x.shape, x.dtype) for x, real in pairs):
            for x, real in pairs:
                x.copy_(real)
        for name in ("inputs", "vendors_inputs"):  # A weight in a vendor's own format can't be copied.
            self._opaque |= {(name, place): x for place, x in enumerate(made[name]) if x.is_mkldnn}
            made[name] = [None if x.is_mkldnn else x for x in made[name]]
        if made["out"].is_floating_point():
            made["out"].fill_(torch.nan)
        self.choose(self.problem, self._selection.device, made)
        return False

    def _bind(self, config: Knobs, arguments: Arguments) -> tuple[Launch, Launch]:
        tensors = {
            name: [self._opaque.get((name, place), x) for place, x in enumerate(arguments[name])]
            for name in ("inputs", "vendors_inputs")
        }
        return self._selection.bind(self.index_of(config), **tensors, out=arguments["out"])

    def run(self, config: Knobs, arguments: Arguments) -> None:
        self._bind(config, arguments)[1]()

    def timed(self, config: Knobs, arguments: Arguments) -> Callable[[], Any]:
        return self._bind(config, arguments)[0]


def _problem(name: str, operands: Sequence[Operand], computation: str) -> Problem:
    """The sizes are the result's, and those of each input that has others. A digest stands for all the rest."""
    sizes: dict[str, int] = {}
    symbols: dict[str, int] = {}
    settings, shown, forms = {}, list[list[int | None]](), []
    labels = ["out", *(letter * times for times in (1, 2, 3) for letter in string.ascii_lowercase)]
    for label, (dtype, shape, strides, is_symbol) in zip(labels, operands, strict=False):
        fixed = [None if is_symbol[axis] else size for axis, size in enumerate(shape)]
        order = sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: -strides[axis])
        forms.append((dtype, fixed, [(axis, strides[axis] > 0) for axis in order]))
        is_new = dtype.is_floating_point and len(shape) > 1 and all(other[: len(shape)] != fixed for other in shown)
        if label == "out" or is_new or (any(is_symbol) and label in "abc"):
            shown.append(fixed)
            for axis, size in enumerate(shape):
                (symbols if is_symbol[axis] else sizes)[f"{label}{axis}"] = size
            if dtype != operands[0].dtype:
                settings[label] = dtype_name(dtype)
    settings["form"] = digest(f"{forms} {computation}")
    return problem_of(name, dtype_name(operands[0].dtype), settings, sizes, symbols)


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        if isinstance(value := ast.literal_eval(text), int | str):
            return value
    return text
