"""What tuning is for (a `DeviceModel`), and its answer for an op (a `Config`)."""

import functools
import glob
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foretune.kernels.errors import UsageError, quote, unknown

STRATEGIES = ("direct", "explicit_parallel", "register_copy")

Shape = tuple[int, ...]
Knob = bool | int | float | str | None

OP_KNOBS = ("strategy", "threads", "elements_per_thread")
"""What the config of every op has."""


@dataclass(frozen=True, init=False, repr=False)
class Config:
    """How a kernel does its work. A config decides speed, and never whether a result is right.

    It sets the order of additions, so the last bits of a sum or a product can depend on it.
    Further keywords are the knobs that a backend or family adds, such as tile sizes.
    """

    strategy: str
    threads: int
    elements_per_thread: int
    _knobs: tuple[tuple[str, Knob], ...]

    def __init__(self, /, strategy: str, threads: int, elements_per_thread: int = 1, **knobs: Knob) -> None:
        if strategy not in STRATEGIES:
            raise UsageError(unknown("strategy", str(strategy), STRATEGIES))
        for name, count in (("threads", threads), ("elements_per_thread", elements_per_thread)):
            if type(count) is not int or count < 1:
                raise UsageError(f"{name} must be a whole number of 1 or more, not {count!r:.40}")
        if strategy == "direct" and elements_per_thread != 1:
            raise UsageError(f'strategy "direct" has 1 element per thread, not {elements_per_thread}')
        for name, value in knobs.items():
            if not isinstance(value, Knob):
                raise UsageError(f"knob {quote(name)} must be a number, a string or a boolean")
        object.__setattr__(self, "strategy", strategy)
        object.__setattr__(self, "threads", threads)
        object.__setattr__(self, "elements_per_thread", elements_per_thread)
        object.__setattr__(self, "_knobs", tuple(sorted(knobs.items())))

    @property
    def knobs(self) -> dict[str, Any]:
        """The knobs beyond strategy, threads and elements per thread."""
        return dict(self._knobs)

    def as_dict(self) -> dict[str, Any]:
        """The config as it stands in a file. `Config(**d)` is the inverse."""
        return {name: getattr(self, name) for name in OP_KNOBS} | self.knobs

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self.as_dict().items())})"


def parse_config(fields: Mapping[str, Any]) -> Config:
    """The config that an entry's `config` object describes, or a `UsageError`."""
    for name in OP_KNOBS:
        if name not in fields:
            raise UsageError(f"the config has no {quote(name)}")
    return Config(**fields)


@dataclass(frozen=True, eq=False)
class DeviceModel:
    """Devices that share one config file.

    `backend` is `cpu`, `cuda` or `hip`. `arch` is an instruction set (`x86_64-avx2`, `sm_90`, `gfx942`).
    `units` counts usable cores, streaming multiprocessors or compute units.
    An AMD GPU's `name` is only for people to read: one chip reports several, depending on the machine's software.
    """

    backend: str
    name: str
    arch: str
    units: int

    @property
    def _identity(self) -> tuple[str, str, str, int]:
        return self.backend, "" if self.backend == "hip" else self.name, self.arch, self.units

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceModel) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def file_name(self) -> str:
        """A name that is safe on every file system, and differs wherever two models do."""
        return _file_name(*self._identity)

    def paths_in(self, folder: Path) -> list[Path]:
        """Where lookup reads this model's entries, in order. An AMD GPU's may also be filed under any of its names."""
        named = glob.glob(self.file_name.replace("-", "-*-", 1), root_dir=folder) if self.backend == "hip" else ()
        return [folder / name for name in (self.file_name, *sorted(named))]

    def __str__(self) -> str:
        return f"{self.name} ({self.arch}, {self.units} {'cores' if self.backend == 'cpu' else 'units'})"


@functools.lru_cache(maxsize=64)
def _file_name(backend: str, name: str, arch: str, units: int) -> str:
    model = f"{backend} {name} {arch} {units}"
    slug = "-".join(re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)", "", model.lower())))
    if len(slug) > 120 or not name.isascii():
        slug = f"{slug[:110]}-{hashlib.sha256(ascii(model).encode()).hexdigest()[:8]}"
    return f"{slug}.json"
