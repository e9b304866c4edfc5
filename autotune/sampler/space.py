"""A space of knobs, and the translation between configs and points."""

import math
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

from foretune.kernels.errors import UsageError, quote

Point = tuple[int, ...]
"""A config as the position of each knob's value."""


@dataclass(frozen=True)
class Knob:
    """A name and its distinct values."""

    name: str
    values: tuple[Any, ...]
    positions: Mapping[Hashable, int]

    @cached_property
    def labels(self) -> tuple[Any, ...]:
        """The values as Optuna's params, which must be JSON scalars that differ under `==`."""
        is_plain = all(map(_is_plain, self.values))
        labels = self.values if is_plain and len(set(self.values)) == len(self.values) else map(repr, self.values)
        distinct = tuple(dict.fromkeys(labels))
        return distinct if len(distinct) == len(self.values) else tuple(range(len(self.values)))

    @cached_property
    def label_positions(self) -> dict[Any, int]:
        return {label: position for position, label in enumerate(self.labels)}

    def position(self, value: Any) -> int | None:
        """Find `value`, or else one that equals it, as 2.0 does 2."""
        exact = self.positions.get(_identity(value))
        if exact is not None or not isinstance(value, Real):
            return exact
        equal = (i for i, own in enumerate(self.values) if isinstance(own, Real) and own == value)
        return next(equal, None)


class Space:
    """Every combination of the knobs' values, valid or not."""

    def __init__(self, knobs: Mapping[str, Iterable[Any]]) -> None:
        if not isinstance(knobs, Mapping):
            raise UsageError(
                f'space is a {type(knobs).__name__}; give a dict of each knob\'s values, such as {{"block": [64, 128]}}'
            )
        self.knobs = tuple(_knob(name, values) for name, values in knobs.items())
        self.shape = tuple(len(knob.values) for knob in self.knobs)
        self.size = math.prod(self.shape)

    def config(self, point: Point) -> dict[str, Any]:
        """Build a new dict, which the caller may keep or change."""
        return {knob.name: knob.values[i] for knob, i in zip(self.knobs, point, strict=True)}

    def params(self, point: Point) -> dict[str, Any]:
        """The params of an Optuna trial at `point`."""
        return {knob.name: knob.labels[i] for knob, i in zip(self.knobs, point, strict=True)}

    def point_of_params(self, params: Mapping[str, Any]) -> Point:
        return tuple(knob.label_positions[params[knob.name]] for knob in self.knobs)

    def locate(self, config: Mapping[str, Any]) -> dict[int, int] | None:
        """Give the position, by axis, of each knob that `config` sets, or None if one is out of the space."""
        located = {}
        for axis, knob in enumerate(self.knobs):
            if knob.name in config:
                position = knob.position(config[knob.name])
                if position is None:
                    return None
                located[axis] = position
        return located

    def point(self, config: Mapping[str, Any]) -> Point | None:
        """Give the point of `config`, in which a missing knob counts as None, or None if there is none."""
        located = self.locate({knob.name: config.get(knob.name) for knob in self.knobs})
        return None if located is None else tuple(located.values())


class OneOf:
    """A validity rule that allows only the listed configs. A knob that a config lacks counts as None.

    The search reads the list, where it would have to hunt through the whole product for any other rule.
    """

    def __init__(self, configs: Iterable[Mapping[str, Any]]) -> None:
        self.configs = tuple(configs)
        self._members = {_settings(config) for config in self.configs}

    def __call__(self, config: Mapping[str, Any]) -> bool:
        return _settings(config) in self._members

    @property
    def space(self) -> dict[str, tuple[Any, ...]]:
        """The smallest space that holds every listed config."""
        names = dict.fromkeys(name for config in self.configs for name in config)
        return {name: _knob(name, [config.get(name) for config in self.configs]).values for name in names}


def _is_plain(value: Any) -> bool:
    # Optuna takes every number through a float.
    return type(value) in (type(None), bool, str) or (type(value) in (int, float) and abs(value) < 2**53)


def _settings(config: Mapping[str, Any]) -> Hashable:
    return frozenset((name, _identity(value)) for name, value in config.items() if value is not None)


def _knob(name: str, values: Iterable[Any]) -> Knob:
    if not isinstance(name, str):
        raise UsageError(f"a knob's name must be a string, not {quote(repr(name))}")
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise UsageError(f"knob {quote(name)} is {quote(repr(values))}; give a list of its values")
    if isinstance(values, Set):
        # A set's order changes between processes, and the result must not.
        values = sorted(values, key=repr)
    distinct: dict[Hashable, Any] = {}
    for value in values:
        distinct.setdefault(_identity(value), value)
    if not distinct:
        raise UsageError(f"knob {quote(name)} has no values; give it at least one")
    return Knob(name, tuple(distinct.values()), {key: i for i, key in enumerate(distinct)})


def _identity(value: Any) -> Hashable:
    """Tell 1, 1.0 and True apart, as a compiler does, but not a tuple from the list that JSON makes of it."""
    if isinstance(value, tuple | list):
        return tuple(map(_identity, value))
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return _identity(value.tolist())
    kind: object = type(value)
    return kind, value if isinstance(value, Hashable) and value == value else repr(value)
