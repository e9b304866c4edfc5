"""A space of knobs, and the translation between configs and points."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from numbers import Real
from typing import Any

from foretune.kernels.errors import UsageError, quote

Point = tuple[int, ...]
"""A config as the position of each knob's value."""


class Space:
    """Every combination of the knobs' distinct `values`, valid or not. Optuna knows those by their `labels`."""

    listed: list[Point] | None = None
    """The only valid points, if they are known. The search would otherwise have to hunt through the product."""

    def __init__(self, knobs: Mapping[str, Iterable[Any]]) -> None:
        if not isinstance(knobs, Mapping):
            raise UsageError(
                f'space is a {type(knobs).__name__}; give a dict of each knob\'s values, such as {{"block": [64, 128]}}'
            )
        self.values = {name: _distinct(name, values) for name, values in knobs.items()}
        self.labels = {name: _labels(values) for name, values in self.values.items()}
        self.shape = tuple(map(len, self.values.values()))
        self.size = math.prod(self.shape)
        self._positions = {name: _index(map(_identity, values)) for name, values in self.values.items()}
        self._label_positions = {name: _index(labels) for name, labels in self.labels.items()}

    @classmethod
    def of(cls, configs: Sequence[Mapping[str, Any]]) -> "Space":
        """The space in which just these configs are valid. A knob that one lacks counts as None."""
        names = dict.fromkeys(name for config in configs for name in config)
        space = cls({name: [config.get(name) for config in configs] for name in names})
        space.listed = [point for point in map(space.point, configs) if point is not None]
        return space

    def config(self, point: Point) -> dict[str, Any]:
        """Build a new dict, which the caller may keep or change."""
        return {name: values[i] for (name, values), i in zip(self.values.items(), point, strict=True)}

    def params(self, point: Point) -> dict[str, Any]:
        """The params of an Optuna trial at `point`."""
        return {name: labels[i] for (name, labels), i in zip(self.labels.items(), point, strict=True)}

    def point_of_params(self, params: Mapping[str, Any]) -> Point:
        return tuple(positions[params[name]] for name, positions in self._label_positions.items())

    def point(self, config: Mapping[str, Any]) -> Point | None:
        """Give the point of `config`, in which a missing knob counts as None, or None if there is none."""
        point = tuple(self.position(name, config.get(name)) for name in self.values)
        return None if -1 in point else point

    def position(self, name: str, value: Any) -> int:
        """Find a knob's `value`, or else one that equals it, as 2.0 does 2. It is -1 if there is neither."""
        if (exact := self._positions[name].get(_identity(value), -1)) >= 0 or not isinstance(value, Real):
            return exact
        return next((i for i, own in enumerate(self.values[name]) if isinstance(own, Real) and own == value), -1)


def _distinct(name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    if not isinstance(name, str):
        raise UsageError(f"a knob's name must be a string, not {quote(repr(name))}")
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise UsageError(f"knob {quote(name)} is {quote(repr(values))}; give a list of its values")
    distinct: dict[Hashable, Any] = {}
    # A set's order changes between processes, and the result must not.
    for value in sorted(values, key=repr) if isinstance(values, Set) else values:
        distinct.setdefault(_identity(value), value)
    if not distinct:
        raise UsageError(f"knob {quote(name)} has no values; give it at least one")
    return tuple(distinct.values())


def _labels(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Optuna's params must be JSON scalars that differ under `==`, and it takes every number through a float."""
    is_plain = all(type(x) in (type(None), bool, str) or (type(x) in (int, float) and abs(x) < 2**53) for x in values)
    spellings = (values if is_plain else (), tuple(map(repr, values)), tuple(range(len(values))))
    return next(labels for labels in spellings if len(set(labels)) == len(values))


def _index(keys: Iterable[Hashable]) -> dict[Hashable, int]:
    return {key: position for position, key in enumerate(keys)}


def _identity(value: Any) -> Hashable:
    """Tell 1, 1.0 and True apart, as a compiler does, but not a tuple from the list that JSON makes of it."""
    if isinstance(value, tuple | list):
        return tuple(map(_identity, value))
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return _identity(value.tolist())
    kind: object = type(value)
    return kind, value if isinstance(value, Hashable) and value == value else repr(value)
