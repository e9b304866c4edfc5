"""`foretune export`: a function's configs as the files that vLLM or SGLang loads."""

import argparse
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from foretune.autotune.arguments import add_options, import_modules
from foretune.autotune.review import moe_files
from foretune.autotune.review.files import expand, read_configs
from foretune.autotune.tables import print_json, print_line
from foretune.kernels.configs.atomic import update_file
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.lookup import entries_in_force
from foretune.kernels.errors import FileError, UsageError, quote
from foretune.kernels.folders import IMPORTED, config_folders
from foretune.kernels.problem import Problem
from foretune.kernels.triton_kernels.spelling import read, text_of


class _File(NamedTuple):
    path: Path
    layer: Problem
    content: bytes
    checked_to: int | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", required=True, choices=moe_files.FORMATS, help="the server that is to load the files")
    add("--op", metavar="NAME", required=True, help="the tunable function")
    add("--out", metavar="DIR", type=Path, required=True, help="the folder to point the server at")
    add("--where", metavar="NAME=VALUE", action="append", default=[], help="only with this size, flag or dtype")
    add_options(parser, "import", "json")


def run(args: argparse.Namespace) -> int:
    import_modules(args.imports)
    if not all("=" in pair for pair in args.where):
        raise UsageError("--where takes NAME=VALUE, such as K=4096 or dtype=bfloat16")
    wanted = dict(pair.split("=", 1) for pair in args.where)
    found = list(_tuned(args.format, args.op, wanted)) or list(_imported(args.format, args.op, wanted))
    if not found:
        raise FileError(
            f"no GPU has entries for {quote(args.op)}{' that match --where' * bool(wanted)}; "
            "tune it, and name the folder in FORETUNE_CONFIG_DIR"
        )
    files: dict[Path, _File] = {}
    for file in found:
        if (first := files.setdefault(file.path, file)).content != file.content:
            rivals = f"{first.layer} and {file.layer}"
            raise FileError(f"{rivals} would share {file.path.name}; choose one with --where NAME=VALUE")
    for file in found:
        update_file(args.out / file.path, lambda file=file: file.content)  # type: ignore[misc]
    if args.json:
        print_json({"files": [{"path": args.out / path, "checked_to": f.checked_to} for path, f in files.items()]})
    for path, file in () if args.json else files.items():
        tuned = f"checked for 1 to {file.checked_to or 0:,} tokens; larger batches get the function's default"
        print_line(f"{args.out / path}: {tuned if file.checked_to else 'as it was imported, and not checked'}")
    return 0


def _layers(entries: Sequence[Entry], op: str, wanted: Mapping[str, str]) -> dict[Problem, list[Entry]]:
    def matches(problem: Problem) -> bool:
        sizes = dict(zip(problem.axes, map(str, problem.shape), strict=False))
        return problem.op == op and wanted.items() <= {"dtype": problem.dtype, **problem.settings, **sizes}.items()

    return moe_files.layers_of(entry for entry in entries if matches(entry.problem))


def _tuned(form: str, op: str, wanted: Mapping[str, str]) -> Iterator[_File]:
    models = dict.fromkeys(file.device for file in read_configs(expand([], config_folders())))
    for model in (model for model in models if model.backend != "cpu"):
        for layer, entries in _layers([entry for entry, _ in entries_in_force(model)], op, wanted).items():
            configs, most = moe_files.served(form, layer, entries, model)
            path = moe_files.path_of(form, model.name, layer, moe_files.triton_of(entries))
            yield _File(path, layer, moe_files.render(configs), most)


def _imported(form: str, op: str, wanted: Mapping[str, str]) -> Iterator[_File]:
    """Nothing has checked these, so they go back only to the server that they came from."""
    folders = [path for folder in config_folders() if os.path.isdir(path := folder / IMPORTED)]
    for file in read_configs(expand(folders)):
        for layer, entries in _layers([*file.entries.values()], op, {**wanted, "source": text_of(form)}).items():
            triton = str(read(layer.settings.get("triton", "''")))
            configs = {entry.problem.shape[0]: entry.config for entry in entries}
            content = moe_files.render(configs, triton if form == moe_files.VLLM else None)
            yield _File(moe_files.path_of(form, file.device.name, layer, triton), layer, content, None)
