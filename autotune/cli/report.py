"""`foretune report`."""

import argparse
import importlib.util
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from foretune.autotune.arguments import add_options, matches, split_names
from foretune.autotune.review.files import expand, read_configs, warn_of_faults
from foretune.autotune.review.report import as_json, as_markdown
from foretune.autotune.tables import print_json, print_text, print_warning
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import ConfigFile
from foretune.kernels.configs.text import located
from foretune.kernels.errors import FileError, UsageError, quote
from foretune.kernels.folders import config_folders


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", metavar="PATH", nargs="*", type=Path, help="config files or folders (default: lookup's folders)")
    add("--out", metavar="DIR", type=Path, help="write pages and charts here (default: print the pages)")
    add("--op", action="append", help="only these kernels; patterns such as 'fla.*' work")
    add_options(parser, "json")


def run(args: argparse.Namespace) -> int:
    by_device: dict[DeviceModel, ConfigFile] = {}
    for file in read_configs(expand(args.paths, config_folders())):
        warn_of_faults(file, "left out")
        first = by_device.get(file.device, file)  # As in lookup, the earlier file's entry or rule counts.
        by_device[file.device] = replace(first, entries=file.entries | first.entries, rules=file.rules | first.rules)
    if not (files := list(by_device.values())):
        raise UsageError("there is no config file to report on; name one, or run `foretune tune` first")
    if patterns := [name for name in split_names(args.op, "op") if name != "all"]:
        files = [narrowed for file in files if (narrowed := _narrowed(file, patterns)).entries]
        if not files:
            raise UsageError(f"--op {quote(','.join(patterns))} matches no entry in these files")
    try:
        pages = _write_pages(files, args.out) if args.out else []
    except OSError as error:
        raise FileError(located(args.out, 0, f"the report can't be written: {error.strerror}")) from error
    if args.json:
        print_json({"devices": list(map(as_json, files)), "pages": pages})
    else:
        print_text("\n".join(map(str, pages)) or "\n\n".join(as_markdown(file, {}) for file in files))
    return 0


def _narrowed(file: ConfigFile, patterns: list[str]) -> ConfigFile:
    ops = {problem.op for problem in file.entries if any(matches(pattern, problem.op) for pattern in patterns)}
    entries = {problem: entry for problem, entry in file.entries.items() if problem.op in ops}
    return replace(file, entries=entries, rules={kind: rule for kind, rule in file.rules.items() if kind.op in ops})


def _write_pages(files: list[ConfigFile], folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    pages: list[Path] = []
    for file in files:
        # The device's file name is safe, whatever its own name holds.
        page = (folder / file.device.file_name).with_suffix(".md")
        pages.append(page.with_suffix(f".{len(pages)}.md") if page in pages else page)
        pages[-1].write_bytes(f"{as_markdown(file, _write_charts(file, pages[-1]))}\n".encode())
    return pages


def _write_charts(file: ConfigFile, page: Path) -> dict[str, list[str]]:
    if importlib.util.find_spec("matplotlib") is None:
        print_warning("the charts are left out: they need `pip install matplotlib`")
        return {}
    from foretune.autotune.review.charts import draw_charts

    by_topic, by_slug = defaultdict[str, list[str]](list), defaultdict[str, int](int)
    for topic, image in draw_charts(file):
        # A topic may hold a kernel's name, which comes from a file.
        slug = re.sub(r"[^a-z0-9]+", "-", topic.lower())[:80].strip("-")
        by_slug[slug] += 1
        path = page.with_suffix(f".{slug}-{by_slug[slug]}.png")
        path.write_bytes(image)
        by_topic[topic].append(path.name)
    return by_topic
