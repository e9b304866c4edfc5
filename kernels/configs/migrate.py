"""What earlier releases stored, as this one reads it. No other module knows an old format.

Each line is migrated by its own look, whatever the header says, since a merge may bring lines of both formats together.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from foretune.kernels.configs.document import Document, Item
from foretune.kernels.configs.fields import kind_fields
from foretune.kernels.errors import UsageError
from foretune.kernels.problem import Kind, Problem, in_order

_BUILT_IN = "foretune."
# A user's op could once have one of these names, and the built-in was then stored with the prefix.
_ONCE_SHARED = re.compile(
    r"(softmax|log_softmax|layer_norm|rms_norm|add_rms_norm|cross_entropy)(_backward)?"
    r"|(silu|gelu|gelu_tanh)_and_mul_backward|linear_(no_bias|transposed|transposed_no_bias)"
)
_NEW_FIELDS = ("dtypes", "flags", "key", "unkeyed", "example", "table", "torch_wins")
_RETIRED = re.compile(r"(\w+_and_mul_backward)_(gate|up)")


def migrated(document: Document) -> Document:
    """`document` with its lines in today's format. A malformed line is left for its parser to report."""
    lists = {name: list(_with_todays_names(items)) for name, items in document.lists.items()}
    if document.format == 1:
        lists = {name: list(map(_with_users_fields_apart, items)) for name, items in lists.items()}
    if "rejected_configs" in lists:
        lists["size_rules"] = list(map(_without_weights, lists["size_rules"]))
        lists["rejected_configs"] += (each for rule in lists["size_rules"] for each in _take_rejections(rule))
    return document._replace(lists={name: list(map(_with_typed_key, items)) for name, items in lists.items()})


def users_name(op: str) -> str:
    """What a user's op is called now, if it had the name `op` when a built-in could have it too."""
    return f"my_{op}" if _ONCE_SHARED.fullmatch(op) else op


def op_in_pickle(name: str) -> str:
    """Today's name of the op that an old pickle calls `name`."""
    return name.removeprefix(_BUILT_IN) if name.startswith(_BUILT_IN) else users_name(name)


def successor(op: str) -> str | None:
    """The op that does the work of `op`, if that is one of ours that is gone."""
    return retired[1] if (retired := _RETIRED.fullmatch(op)) else None


def as_called_now(calls: Mapping[Problem, int]) -> dict[Problem, int]:
    """A gated op's backward pass was recorded as two flat problems. Today's has the shape of the forward call."""
    now = {problem: count for problem, count in calls.items() if not successor(problem.op)}
    flat = {(successor(p.op), p.dtype, math.prod(p.shape)): count for p, count in calls.items() if p not in now}
    for forward, count in calls.items():
        backward = Problem(f"{forward.op}_backward", forward.dtype, forward.shape)
        if recorded := flat.get((backward.op, backward.dtype, math.prod(backward.shape))):
            now[backward] = now.get(backward, 0) + min(count, recorded)
    return now


def _with_todays_names(items: list[Item]) -> Iterator[Item]:
    """A built-in's line loses its prefix. Where a line without one is in its way, that is the user's."""

    def place(item: Item, prefix: str = "") -> str | None:
        line = item.value if isinstance(item.value, dict) else {}
        return f"{prefix}{line['op']} {line.get('dtype')} {line.get('shape')}" if "op" in line else None

    places = set(map(place, items))
    for item in items:
        op = item.value.get("op") if isinstance(item.value, dict) else None
        if isinstance(op, str) and _ONCE_SHARED.fullmatch(op.removeprefix(_BUILT_IN)):
            is_renamed = op.startswith(_BUILT_IN) or place(item, _BUILT_IN) in places
            item = item._replace(value=item.value | {"op": op_in_pickle(op)}) if is_renamed else item
        yield item


def _with_users_fields_apart(item: Item) -> Item:
    """A user could add any field to a line, and some of those names now have a meaning."""
    if not isinstance(item.value, dict) or _is_of_format_2(item.value):
        return item
    return item._replace(value={f"my_{name}" if name in _NEW_FIELDS else name: x for name, x in item.value.items()})


def _is_of_format_2(line: dict[str, Any]) -> bool:
    """Whether a line has named sizes, a rule's table, or flags where format 2 puts them: right after the dtype."""
    follower = dict(itertools.pairwise(line)).get("dtype")
    has_settings = follower in ("dtypes", "flags") and isinstance(line[follower], dict)
    has_table = "times" in line and isinstance(line.get("table"), list)
    return has_settings or has_table or isinstance(line.get("shape"), dict)


def _without_weights(rule: Item) -> Item:
    """A rule had no table, and was interpolated at each call with weights that follow from its times."""
    if not isinstance(rule.value, dict):
        return rule
    return rule._replace(value={name: x for name, x in rule.value.items() if name not in ("weights", "noise")})


def _take_rejections(rule: Item) -> list[Item]:
    """A rule listed configs as `unsafe`, by size, without saying how they failed."""
    with contextlib.suppress(AttributeError, TypeError, KeyError, ValueError):
        line = {name: rule.value[name] for name in ("op", "dtype")}
        line |= {"kind": "unsafe", "kernel_hash": rule.value.get("kernel_hash", "")}
        rejections = [
            rule._replace(value=line | {"shape": list(map(int, size.split("x"))), "config": dict(config)}, flaw=None)
            for size, configs in rule.value["unsafe"].items()
            for config in configs
        ]
        del rule.value["unsafe"]
        return rejections
    return []


def _with_typed_key(item: Item) -> Item:
    """The dtype held the flags, and the names of the unkeyed sizes: `float32:REVERSE=False:+T+numel+grid`."""
    line = item.value
    if not (isinstance(line, dict) and ":" in str(line.get("dtype"))):
        return item
    with contextlib.suppress(UsageError, AttributeError, TypeError, LookupError, ValueError, StopIteration):
        typed, _, names = line["dtype"].partition(":+")
        kind = Kind.parse(line["op"], typed)
        if names:
            shape = line["shape"] if "shape" in line else next(iter(line["times"])).split("x")
            unkeyed = names.split("+")
            # The file didn't say what the kernel calls the sizes in its key.
            key = [f"size{number + 1}" for number in range(len(shape) - len(unkeyed))]
            line = _with_named_sizes(line, key, unkeyed)
        return item._replace(value=line | {name: value for name, value in kind_fields(kind).items() if name != "op"})
    return item


def _with_named_sizes(line: dict[str, Any], key: list[str], unkeyed: list[str]) -> dict[str, Any]:
    if "shape" in line:
        return line | {"shape": dict(zip(key + unkeyed, line["shape"], strict=True)), "key": key}

    def reordered(sizes: str) -> str:
        named = dict(zip(key + unkeyed, sizes.split("x"), strict=True))
        return "x".join(named[name] for name in key + in_order(unkeyed))

    lists = {name: list(map(reordered, line[name])) for name in ("ranges", "outdated") if name in line}
    times = {reordered(sizes): row for sizes, row in line["times"].items()}
    return line | lists | {"times": times, "key": key, "unkeyed": in_order(unkeyed)}
