"""`Variant`: all that one compile depends on, as plain data."""

import functools
import importlib.resources
import re
from dataclasses import dataclass
from typing import NamedTuple

import torch

_DEVICE_CODE = f"{__name__.rpartition('.')[0]}.device_code"
_ELEMENTS = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.int64: "i64"}


class Parameter(NamedTuple):
    """A run-time argument, with Triton's name for its type."""

    name: str
    type: str
    aligned: bool = False
    """The launcher vouches that this address is a multiple of 16."""


def pointer(name: str, dtype: torch.dtype, aligned: bool = False) -> Parameter:
    return Parameter(name, f"*{_ELEMENTS[dtype]}", aligned)


def sizes(*names: str) -> list[Parameter]:
    return [Parameter(name, "i64") for name in names]


@dataclass(frozen=True)
class Variant:
    """A kernel whose entry point makes one `call`.

    Constants are written into the source, so a launch passes only numbers, and Triton's cache key covers them all.
    So is the op's math: two functions of one name that are passed as `tl.constexpr` can share an entry in that cache.
    """

    title: str
    parameters: tuple[Parameter, ...]
    call: str
    threads: int
    functions: str = ""
    """The source of the Triton functions that `call` names, unless they are in the `module`."""
    module: str = ""
    """A module in `device_code`, which the source imports."""
    stages: int = 1
    contracts: bool = False
    """Whether the compiler may turn a product and a sum into one instruction."""

    @functools.cached_property
    def takes_scalars(self) -> bool:
        return any(parameter.type == "fp32" for parameter in self.parameters)

    @functools.cached_property
    def is_batched(self) -> bool:
        """Whether a grid that is too large can be launched in parts."""
        return any(parameter.name == "first_block" for parameter in self.parameters)

    @property
    def name(self) -> str:
        """The entry point, as a profiler shows it. A user's op may be called anything."""
        return "foretune_" + re.sub(r"[^0-9A-Za-z]+", "_", self.title)[:80]

    @property
    def source(self) -> str:
        """A module that defines the entry point."""
        imports = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
        if self.module:
            imports += f"\nfrom {_DEVICE_CODE} import {self.module}\n"
        entry = jit_function(self.name, [parameter.name for parameter in self.parameters], [self.call])
        return "\n\n".join(filter(None, (imports, self.functions, entry)))


def jit_function(name: str, parameters: list[str], lines: list[str]) -> str:
    """The source of a Triton function."""
    return f"@triton.jit\ndef {name}({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)


@functools.cache
def device_code(module: str) -> str:
    """The text of a module in `device_code`, read without importing Triton. It is empty if there is no such module."""
    file = importlib.resources.files(_DEVICE_CODE) / f"{module}.py"
    return file.read_text(encoding="utf-8") if file.is_file() else ""
