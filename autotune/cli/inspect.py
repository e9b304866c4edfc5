"""`foretune inspect`."""

import argparse
from typing import Any

import torch

from foretune.autotune.arguments import (
    add_options,
    import_modules,
    parse_dtypes,
    parse_ops,
    whole_number,
)
from foretune.kernels import backends
from foretune.kernels.backends.base import Template
from foretune.kernels.config import STRATEGIES, Config, DeviceModel
from foretune.kernels.errors import UsageError, unknown
from foretune.kernels.ops import Op

_TARGETS = ("cpu", "sm_80", "sm_90", "sm_100", "gfx942")
_FORMS = ("source", "asm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op", action="append", required=True, help="the op")
    parser.add_argument("--dtype", action="append", help="float16 (the default), bfloat16 or float32")
    parser.add_argument(
        "--target",
        help=f"{', '.join(_TARGETS)} (default: the GPU if there is one, else cpu)",
    )
    parser.add_argument("--strategy", help=f"{', '.join(STRATEGIES)} (default: as in the default config)")
    parser.add_argument("--threads", type=whole_number(1), help="per block on a GPU")
    parser.add_argument("--elements-per-thread", type=whole_number(1), metavar="COUNT")
    parser.add_argument("--emit", default="source", help="source (the default) or asm")
    add_options(parser, "import")


def run(args: argparse.Namespace) -> int:
    if args.emit not in _FORMS:
        raise UsageError(unknown("form", args.emit, _FORMS))
    import_modules(args.imports)
    ops, dtypes = parse_ops(args.op), parse_dtypes(args.dtype or ["float16"])
    model = _model(args.target)
    backend = backends.backend_named(model.backend)
    for op in ops:
        template = backend.template(op)
        for dtype in dtypes:
            config = _config(args, template, op, dtype, model)
            template.validate(op, dtype, config, model)
            print(template.emit(op, dtype, config, model, args.emit).rstrip())
    return 0


def _model(target: str | None) -> DeviceModel:
    name = None if target is None else target.strip().lower()
    if name is None or name == "cpu":
        device = backends.parse_device(name)
        return backends.require_backend(device).identify(device)
    # Triton answers an architecture that it doesn't know with pages of its own output.
    if name not in _TARGETS:
        raise UsageError(unknown("target", str(target), _TARGETS))
    # The number of units decides how work is shared out, and never what is compiled.
    return DeviceModel("hip" if name.startswith("gfx") else "cuda", name, name, units=1)


def _config(
    args: argparse.Namespace, template: Template[Any, Any], op: Op, dtype: torch.dtype, model: DeviceModel
) -> Config:
    """What the flags say, completed from the config in the search space that is most like it."""
    asked = {name: getattr(args, name) for name in ("strategy", "threads", "elements_per_thread")}
    asked = {name: value for name, value in asked.items() if value is not None}
    shape = max(op.default_shapes, key=op.traffic)
    default = template.default(op, dtype, shape, model)

    def likeness(config: Config) -> tuple[bool, int, int]:
        fields = config.as_dict().items()
        same_strategy = config.strategy == asked.get("strategy", default.strategy)
        return same_strategy, len(fields & asked.items()), len(fields & default.as_dict().items())

    nearest = max([default, *template.space(op, dtype, shape, model)], key=likeness)
    # A knob suits the sizes that it came with. Without it, the template picks one that suits these.
    fits = asked.items() <= nearest.as_dict().items()
    base = nearest if fits else Config(nearest.strategy, nearest.threads, nearest.elements_per_thread)
    return Config(**base.as_dict() | asked)
