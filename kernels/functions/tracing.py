"""A `tunable` function under `torch.compile`, where its knobs become constants of the graph.

The choice goes by the sizes that are being traced. Guards hold each dynamic size to the range in which the files give
the same config, and have the graph compiled again if the mode or the files give another.
"""

import enum
import functools
import types
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels import backends, compiler_internals, torch_internals
from foretune.kernels.compiler_internals import always_holds, as_constant, is_exporting
from foretune.kernels.configs import lookup
from foretune.kernels.configs.lookup import Choice
from foretune.kernels.configs.stretches import LARGEST, stretches
from foretune.kernels.errors import NotTunedError
from foretune.kernels.functions.keys import Facts
from foretune.kernels.functions.spec import FunctionSpec
from foretune.kernels.modes import current_mode
from foretune.kernels.problem import Problem
from foretune.kernels.spec import Arguments, Knobs
from foretune.kernels.torch_internals import constant_when_compiled
from foretune.kernels.triton_kernels.keys import Kwargs


class Answer(NamedTuple):
    """`config` holds within `ranges`: each dynamic size's name, least and greatest. `refusal` is an error to raise."""

    config: tuple[tuple[str, Any], ...]
    ranges: tuple[tuple[str, int, int], ...]
    refusal: str
    is_strict: bool


specs: "weakref.WeakValueDictionary[str, FunctionSpec]" = weakref.WeakValueDictionary()
_questions: list[tuple[FunctionSpec, Problem, torch.device, tuple[str, ...]]] = []
_answers: dict[tuple[str, str], Answer] = {}
_calls: list[tuple[Any, ...]] = []


def forget_answers() -> None:
    """While tuning, a dynamic graph keeps its own, or it would be compiled again after each new size."""
    for key, answer in list(_answers.items()):
        if not (lookup.tuner and answer.ranges):
            _answers.pop(key, None)


def traced_knobs(token: str, spec: FunctionSpec, arguments: Arguments) -> Kwargs:
    """The values of the knobs that a call leaves out. Dynamo traces this, but for the functions marked constant."""
    (dtypes, flags), sizes, device = spec.key.describe(arguments)
    # No guard would notice a change within an object, so a call that has one in its key matches no entry.
    opaque = [name for name, value in flags if is_dynamo_compiling() and not _is_guardable(value)]
    facts = dtypes, tuple([(name, "untraceable" if name in opaque else as_constant(value)) for name, value in flags])
    if lookup.tuner is not None and is_dynamo_compiling() and not (is_exporting() or opaque):
        _tune_when_run(token, facts, arguments)
    hints = tuple([(name, *torch_internals.traced_size(size)) for name, size in sizes.items()])
    question = _question(token, facts, hints, device)
    config, ranges, refusal, is_strict, settings = _constants(question, getattr(_guarded, question))
    if refusal:
        raise NotTunedError(refusal)
    knobs = {name: as_constant(value) for name, value in spec.knobs.settings(dict(config)).items()}
    limits = [(sizes[name] >= low, high == LARGEST or sizes[name] <= high) for name, low, high in ranges]
    holds = all(always_holds(above) and always_holds(below) for above, below in limits)
    if holds and ranges and knobs and spec.valid is not None:  # It gets the symbols, and so adds its own guards.
        holds = bool(spec.valid({**spec.key.with_sizes(dict(settings), sizes), **knobs}))
    if is_strict and not holds:
        raise NotTunedError(f"no one entry of {spec.name} holds for all sizes of this graph, and the mode is strict")
    return knobs if holds else {}


def _is_guardable(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(_is_guardable(item) for item in value)
    kinds = (int, float, str, enum.Enum, torch.dtype, torch.device, types.FunctionType, types.BuiltinFunctionType)
    return value is None or isinstance(value, kinds)


@constant_when_compiled
def _question(token: str, facts: Facts, hints: tuple[tuple[str, int, bool], ...], device: torch.device) -> str:
    spec = specs[token]
    problem = spec.key.kind_of(facts).with_sizes({name: size for name, size, _ in hints})
    if (asked := (spec, problem, device, tuple(name for name, _, is_dynamic in hints if is_dynamic))) not in _questions:
        _questions.append(asked)
    return f"({_questions.index(asked)})"


@constant_when_compiled
def _constants(question: str, guarded: str) -> tuple[Any, ...]:
    """The answer, and the problem's settings. Passing its text here is what makes that a guard."""
    spec, problem, *_ = _questions[int(question[1:-1])]
    return *_answer(question), tuple(spec.key.values_of(problem).items())


def _answer(question: str) -> Answer:
    """Runs before each call of a graph that has asked."""
    spec, problem, device, dynamic = _questions[int(question[1:-1])]
    if known := _answers.get((question, mode := current_mode())):
        return known
    is_strict = mode == "strict" and lookup.tuner is None

    def choose(problem: Problem) -> tuple[Choice[Knobs] | None, str]:
        try:
            return spec.choose(problem, device, "tuned" if mode == "strict" and not is_strict else mode), ""
        except NotTunedError as error:
            return None, str(error)

    def config_at(problem: Problem) -> Knobs | None:
        return choice.config if (choice := choose(problem)[0]) else None

    choice, refusal = choose(problem)
    ranges = []
    for name in dynamic if choice else ():
        axis, model = problem.axes.index(name), backends.require_backend(device).identify(device)
        low, high, _ = next(s for s in stretches(problem, axis, model, config_at) if s[1] >= problem.shape[axis])
        if choice and choice.entry and dynamic[1:]:  # Stretches cross at the traced sizes, and say nothing of corners.
            lows, highs = choice.entry.checked or (problem.shape, problem.shape)
            low, high = max(low, lows[axis]), min(high, highs[axis])
        ranges.append((name, low, high))
    config = choice.config if choice and choice.entry else {}
    return _answers.setdefault((question, mode), Answer(tuple(config.items()), tuple(ranges), refusal, is_strict))


_guarded = torch_internals.guarded_answers(lambda question: repr(_answer(question)))


def _tune_when_run(token: str, facts: Facts, arguments: Arguments) -> None:
    """Add an op to the graph that hands the call's real arguments to the tuner."""
    leaves, outline = compiler_internals.flattened_tree(arguments)
    tensors, numbers, roles = [torch.ones((), dtype=torch.bool, device="cpu")], [], []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            tensors.append(leaf.detach())
            roles.append("trained" if leaf.requires_grad and torch.is_grad_enabled() else "tensor")
        elif type(leaf) is int:
            numbers.append(leaf)
            roles.append("number")
        else:
            compiler_internals.take_out(as_constant(leaf))
            roles.append("other")
    call = _note_call(token, facts, outline, roles)
    compiler_internals.keep_in_graph(torch.ops.foretune_functions.tune(tensors, numbers, call))


@constant_when_compiled
def _note_call(token: str, facts: Facts, outline: Any, roles: list[str]) -> int:
    _define_op()
    compiler_internals.allow_another_compile()  # The graph is traced again once it has a winner.
    others = [compiler_internals.taken_out.pop() for role in roles if role == "other"]
    _calls.append((specs[token], facts, outline, roles, *reversed(others)))
    return len(_calls) - 1


@functools.cache
def _define_op() -> None:
    @torch.library.custom_op("foretune_functions::tune", mutates_args=())
    def tune(tensors: list[Tensor], numbers: list[int], call: int) -> Tensor:
        spec, facts, outline, roles, *others = _calls[call]
        given, sources = iter(tensors[1:]), {"number": iter(numbers), "other": iter(others)}
        leaves = [
            next(sources[role]) if role in sources else next(given).detach().requires_grad_(role == "trained")
            for role in roles
        ]
        arguments = compiler_internals.rebuilt_tree(leaves, outline)
        _, sizes, device = spec.key.describe(arguments)
        spec.choose(spec.key.kind_of(facts).with_sizes(sizes), device, current_mode(), arguments)
        return tensors[0].clone()

    tune.register_fake(lambda tensors, numbers, call: torch.empty_like(tensors[0]))
