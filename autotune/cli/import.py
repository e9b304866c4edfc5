"""`foretune import`: vLLM's or SGLang's files, as configs for a search to try first."""

import argparse
from pathlib import Path

from foretune.autotune.arguments import add_options
from foretune.autotune.review import moe_files
from foretune.autotune.tables import counted, print_json, print_line, print_warning
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.errors import FileError, UsageError
from foretune.kernels.folders import IMPORTED, output_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", type=Path, help="the server's folder of configs, or one file of it")
    add("--format", required=True, choices=moe_files.FORMATS, help="the server that the files are from")
    add("--op", metavar="NAME", required=True, help="the tunable function whose searches start from them")
    add("--out", metavar="DIR", type=Path, help="the folder that tuning will save in (default: as for tune)")
    add_options(parser, "json")


def run(args: argparse.Namespace) -> int:
    if not args.folder.exists():
        raise UsageError(f"there is no {args.folder}; name the folder that holds the server's JSON files")
    found: dict[DeviceModel, list[Entry]] = {}
    paths, skipped = sorted(args.folder.absolute().rglob("*.json")) if args.folder.is_dir() else [args.folder], []
    for path in paths:
        try:
            model, entries = moe_files.read_file(args.format, args.op, path.absolute())
            found.setdefault(model, []).extend(entries)
        except FileError as error:
            skipped.append(str(error))
    if not found:
        raise FileError(
            skipped[0] if skipped else f"{args.folder} holds no JSON file; name the server's folder of configs"
        )
    out = (args.out or output_folder()) / IMPORTED
    saved = [save_entries(out, model, entries) for model, entries in found.items()]
    if skipped:
        print_warning(f"{skipped[0]}; it is skipped" + f" (and {len(skipped) - 1} more)" * bool(skipped[1:]))
    count = sum(map(len, found.values()))
    if args.json:
        print_json({"paths": saved, "configs": count, "skipped": skipped})
    else:
        files = f"{counted(len(paths) - len(skipped), 'file')} for {counted(len(found), 'GPU')}"
        print_line(f"{out}: {counted(count, 'config')} from {files}; tuning {args.op} starts from them")
    return 0
