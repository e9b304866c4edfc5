"""`foretune show`."""

import argparse
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from foretune.autotune.arguments import add_options, import_modules
from foretune.autotune.review import figures
from foretune.autotune.review.files import warn_of_typos
from foretune.autotune.review.rules import rule_standing
from foretune.autotune.selection import Selection, resized
from foretune.autotune.tables import print_json, print_line, print_table
from foretune.kernels.backends import parse_device, require_backend
from foretune.kernels.catalog import find_spec
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.entry import Entry, entry_fields
from foretune.kernels.configs.fields import problem_fields
from foretune.kernels.configs.in_force import in_force
from foretune.kernels.configs.lookup import Choice, entries_in_force, explain_choice
from foretune.kernels.configs.rule_in_force import RuleEntry
from foretune.kernels.configs.validity import state_of
from foretune.kernels.errors import NotTunedError, UsageError, quote
from foretune.kernels.folders import config_folders
from foretune.kernels.modes import current_mode
from foretune.kernels.problem import Problem
from foretune.kernels.spec import Knobs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, "op", "dtype", "shape", "device", "import", "json")


def run(args: argparse.Namespace) -> int:
    import_modules(args.imports)
    device, mode = parse_device(args.device), current_mode()
    model = require_backend(device).identify(device)
    filed = [(replace(each, problem=figures.with_names(each.problem)), path) for each, path in entries_in_force(model)]
    tuned = [entry.problem for entry, _ in filed]
    selection = Selection.parse(args.op, args.dtype, args.shape, dict.fromkeys(problem.op for problem in tuned))
    result: dict[str, Any] = {"device": asdict(model), "mode": mode}
    if not args.json:
        print_line(f"device: {model}" + ("" if mode == "tuned" else f", in mode {mode}"))
    if selection.ops and selection.shapes:
        problems = [problem for op in selection.ops for problem in _problems(selection, op, tuned)]
        choices = {problem: _choose(problem, model, mode) for problem in problems}
        result["choices"] = [_choice_fields(*pair, model) for pair in choices.items()]
        for problem, fields in () if args.json else zip(choices, result["choices"], strict=True):
            _print_choice(problem, choices[problem], fields)
    else:
        warn_of_typos(filed)
        in_force(model).misses.warn_of_unread_files()
        found = [(entry, path, _state(entry, model)) for entry, path in filed if selection.admits(entry.problem)]
        result["entries"] = [{**entry_fields(entry), "path": path, **state} for entry, path, state in found]
        if not args.json:
            _print_entries(found, selection, model)
    if args.json:
        print_json(result)
    return 0


def _state(entry: Entry, model: DeviceModel) -> dict[str, str]:
    kind, cause = state_of(entry, model, in_space=not isinstance(entry, RuleEntry))
    return {"state": kind, "cause": cause}


def _print_entries(found: list[tuple[Entry, Path, dict[str, str]]], selection: Selection, model: DeviceModel) -> None:
    for path in sorted({path for _, path, _ in found}):
        rows = [_row(entry, state["state"]) for entry, source, state in found if source == path]
        headers = (*figures.ENTRY_HEADERS, "state", *["stands for"] * any(row[-1] for row in rows))
        print_table(headers, [row[: len(headers)] for row in rows], title=f"from {path}")
    groups = (in_force(model).groups[kind] for kind in sorted({entry.problem.kind for entry, _, _ in found}))
    if rules := [group.rule.as_used() for group in groups if group.rule]:
        rule_rows = [[*figures.rule_row(rule), rule_standing(rule, model).kind] for rule in rules]
        print_table((*figures.RULE_HEADERS, "state"), rule_rows, title="rules for other sizes")
    if any(state["state"] not in ("current", "foreign", "unjudged") for _, _, state in found):
        print_line("`foretune check` says why entries aren't current; `foretune tune --missing` renews them")
    if not found:
        if selection.shapes:
            print_line(f"no entry matches in {model.file_name}; add --op to see which config a call of this shape gets")
        else:
            print_line(f"no entry matches in {model.file_name}, so calls get the default config")
        print_line(f"searched: {', '.join(map(str, config_folders()))}")


def _row(entry: Entry, state: str) -> list[str]:
    return [*figures.entry_row(entry, state in ("current", "stale")), state, _stands_for(entry)]


def _stands_for(entry: Entry) -> str:
    return spec.stands_for(entry.example) if (spec := find_spec(entry.problem.op)) else ""


def _problems(selection: Selection, op: str, tuned: list[Problem]) -> list[Problem]:
    """A kernel that only its program can call has the kinds that its entries have."""
    known = list(filter(Selection([op], selection.dtypes).admits, tuned))
    try:
        if op == "all" or find_spec(op):
            return replace(selection, ops=[op]).problems()
    except UsageError:
        if not known:
            raise
    if not known:
        raise UsageError(f"no entry of {op} has this dtype; leave out --dtype and --shape to list them")
    alike = [[found for each in known if (found := resized(each, sizes))] for sizes in selection.shapes]
    if not all(alike):
        raise UsageError(f"give a shape of {op} with the axes that its entries have, such as {quote(known[0].sizes)}")
    return [problem for problems in alike for problem in problems]


def _choose(problem: Problem, model: DeviceModel, mode: str) -> Choice[Knobs]:
    try:
        return explain_choice(problem, model, mode)
    except NotTunedError as error:
        return Choice({}, "none", reason=str(error))


def _choice_fields(problem: Problem, choice: Choice[Knobs], model: DeviceModel) -> dict[str, Any]:
    fields = problem_fields(problem) | vars(choice)
    if entry := choice.entry:
        fields |= {"entry": entry_fields(entry), **_state(entry, model)}
    if isinstance(entry, RuleEntry):
        order = ["torch" if config is None else figures.format_config(config) for config in entry.order]
        fields |= {"order": order, "range": entry.tuned_range and str(entry.tuned_range)}
    return fields


def _print_choice(problem: Problem, choice: Choice[Knobs], fields: dict[str, Any]) -> None:
    lines = {"config": figures.format_config(choice.config) or "-"}
    lines["source"] = f"{choice.source} ({choice.reason})"
    if choice.source != "none":
        lines["runs"] = "torch" if choice.uses_torch else "our kernel"
    if entry := choice.entry:
        lines["file"] = f"{choice.path}, line {entry.line}"
        if isinstance(entry, RuleEntry):
            lines["order"] = "; ".join(fields["order"]) or "none is predicted this far away"
            lines["range"] = fields["range"] or "this size is in none that was tuned"
        else:
            times = map(figures.format_time, (entry.time_us, entry.default_us, entry.torch_us))
            lines["us"] = "{} (default {}, torch {})".format(*times)
        if entry.checked:
            lines["span"] = f"{figures.format_range(problem, entry.checked)} was checked"
        lines["state"] = fields["cause"] or fields["state"]
    print()
    print_line(problem)
    for label, text in lines.items():
        print_line(f"  {label + ':':<8}{text}")
