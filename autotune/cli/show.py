"""`foretune show`."""

import argparse
import json
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any

from foretune.autotune.arguments import add_options, import_modules
from foretune.autotune.review.figures import (
    ENTRY_HEADERS,
    RULE_HEADERS,
    entry_row,
    format_config,
    format_time,
    rule_row,
)
from foretune.autotune.review.files import warn_of_typos
from foretune.autotune.review.rules import rule_standing
from foretune.autotune.selection import Selection, resized
from foretune.autotune.tables import print_line, print_table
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, "op", "dtype", "shape", "device", "import", "json")


def run(args: argparse.Namespace) -> int:
    import_modules(args.imports)
    device, mode = parse_device(args.device), current_mode()
    model = require_backend(device).identify(device)
    tuned = [entry.problem for entry, _ in entries_in_force(model)]
    selection = Selection.parse(args.op, args.dtype, args.shape, dict.fromkeys(problem.op for problem in tuned))
    if not args.json:
        print_line(f"device: {model}" + ("" if mode == "tuned" else f", in mode {mode}"))
    if selection.ops and selection.shapes:
        problems = dict.fromkeys(problem for op in selection.ops for problem in _problems(selection, op, tuned))
        found = {"choices": [_explain(problem, model, mode, args.json) for problem in problems]}
    else:
        found = {"entries": _list_entries(selection, model, args.json)}
    if args.json:
        print(json.dumps({"device": asdict(model), "mode": mode, **found}, indent=2, default=str))
    return 0


def _problems(selection: Selection, op: str, tuned: list[Problem]) -> list[Problem]:
    """A kernel that only its program can call has the kinds that its entries have."""
    known = [problem for problem in tuned if Selection([op], selection.dtypes).admits(problem)]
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


def _state(entry: Entry, model: DeviceModel) -> dict[str, str]:
    kind, cause = state_of(entry, model, in_space=not isinstance(entry, RuleEntry))
    return {"state": kind, "cause": cause}


def _list_entries(selection: Selection, model: DeviceModel, quiet: bool) -> list[dict[str, Any]]:
    entries = entries_in_force(model)
    warn_of_typos(entries)
    in_force(model).misses.warn_of_unread_files()
    found = [(entry, path) for entry, path in entries if selection.admits(entry.problem)]
    states = {entry.problem: _state(entry, model) for entry, _ in found}
    if not quiet:
        for path, group in groupby(sorted(found, key=lambda pair: pair[1]), lambda pair: pair[1]):
            rows = [_row(entry, model, states[entry.problem]["state"]) for entry, _ in group]
            print_table((*ENTRY_HEADERS, "state"), rows, title=f"from {path}")
        keys = {entry.problem.kind for entry, _ in found}
        rules = [group.rule.as_used() for key, group in in_force(model).groups.items() if group.rule and key in keys]
        if rules:
            rows = [[*map(str, rule_row(rule)), rule_standing(rule, model).kind] for rule in rules]
            print_table((*RULE_HEADERS, "state"), sorted(rows), title="rules for other sizes")
        if any(state["state"] not in ("current", "foreign", "unjudged") for state in states.values()):
            print_line("`foretune check` says why entries aren't current; `foretune tune --missing` renews them")
        if not found:
            outcome = (
                "; add --op to see which config a call of this shape gets"
                if selection.shapes
                else ", so calls get the default config"
            )
            print_line(f"no entry matches in {model.file_name}{outcome}")
            print_line(f"searched: {', '.join(map(str, config_folders()))}")
    return [{**entry_fields(entry), "path": path, **states[entry.problem]} for entry, path in found]


def _row(entry: Entry, model: DeviceModel, state: str) -> list[str]:
    target = find_spec(entry.problem.op) if state in ("current", "stale") else None
    return [*entry_row(entry, target.bytes_moved(entry.problem) if target else None), state]


def _explain(problem: Problem, model: DeviceModel, mode: str, quiet: bool) -> dict[str, Any]:
    try:
        chosen = explain_choice(problem, model, mode)
    except NotTunedError as error:
        chosen = Choice({}, "none", reason=str(error))
    entry = chosen.entry
    state = _state(entry, model) if entry else {}
    ruling = _ruling(entry) if isinstance(entry, RuleEntry) else {}
    if not quiet:
        print()
        print_line(problem)
        print_line(f"  config: {format_config(Entry(problem, chosen.config)) or '-'}")
        print_line(f"  source: {chosen.source} ({chosen.reason})")
        if chosen.source != "none":
            print_line(f"  runs:   {'torch' if chosen.uses_torch else 'our kernel'}")
        if entry:
            times = map(format_time, (entry.time_us, entry.default_us, entry.torch_us))
            print_line(f"  file:   {chosen.path}, line {entry.line}")
            if ruling:
                print_line(f"  order:  {'; '.join(ruling['order']) or 'none is predicted this far away'}")
                print_line(f"  range:  {ruling['range'] or 'this size is in none that was tuned'}")
            else:
                print_line("  us:     {} (default {}, torch {})".format(*times))
            if entry.checked:
                print_line(f"  span:   {entry.checked} was checked")
            print_line(f"  state:  {state['cause'] or state['state']}")
    return {**problem_fields(problem), **vars(chosen), "entry": entry and entry_fields(entry), **state, **ruling}


def _ruling(entry: RuleEntry) -> dict[str, Any]:
    """How the rule ranks the kept configs and torch at this size, and the tuned range that holds it."""
    order = ["torch" if config is None else format_config(Entry(entry.problem, config)) for config in entry.order]
    return {"order": order, "range": entry.tuned_range and str(entry.tuned_range)}
