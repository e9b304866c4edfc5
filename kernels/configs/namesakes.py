"""Whose entry it is, where a user's op or kernel has the name of a built-in that came later.

A file outlives any one program's imports, so the name alone can't say. The built-in's entries may stand under either of
its names, and the user's may be read where their owner isn't defined. Their forms tell them apart.
"""

from dataclasses import replace

from foretune.kernels.configs.entry import Entry
from foretune.kernels.ops import Op
from foretune.kernels.ops.registry import ASIDE, find_op, yielding_op


def op_of(entry: Entry) -> Op | None:
    """The op that `entry` is for, if it is an op's and that is defined."""
    name = entry.problem.op
    holder, yielding = find_op(name), yielding_op(name)
    if yielding is None or name.startswith(ASIDE):
        return yielding or holder
    if holder is not yielding and holder and holder.family == yielding.family:
        return holder
    # A user's op of 0.1.0 is elementwise, and has one axis. A Triton kernel's config has Triton's options.
    is_elementwise = len(entry.problem.shape) == 1 != len(yielding.axes)
    if "strategy" in entry.config and "num_warps" not in entry.config and not is_elementwise:
        return yielding
    return None if holder is yielding else holder


def is_built_ins(entry: Entry) -> bool:
    """Whether `entry` is that of an op that yields its name."""
    op = op_of(entry)
    return op is not None and op.yields_name


def is_anothers(entry: Entry, op: Op | None) -> bool:
    """Whether `entry` only shares its name with `op`, or with a Triton kernel if that is None."""
    return yielding_op(entry.problem.op) is not None and is_built_ins(entry) != bool(op and op.yields_name)


def other_name(op: Op) -> str:
    """For an op that yields its name, the one that it doesn't have now."""
    return op.name.removeprefix(ASIDE) if op.name.startswith(ASIDE) else ASIDE + op.name


def side_by_side(old: Entry, new: Entry) -> list[Entry]:
    """What to file for one problem. Where the two have different owners, the built-in's moves to its other name."""
    if is_built_ins(old) == is_built_ins(new):
        return [replace(new, extra=old.extra | new.extra)]
    built_ins, users = (old, new) if is_built_ins(old) else (new, old)
    return [users, replace(built_ins, problem=built_ins.problem._replace(op=ASIDE + built_ins.problem.op))]
