"""From an op's expression to IR, on scalars or on vectors of any length."""

import functools
import operator
from collections.abc import Callable, Mapping

from foretune.kernels.backends import approximations
from foretune.kernels.backends.approximations import Precision
from foretune.kernels.backends.cpu import exponentials
from foretune.kernels.backends.cpu.ir import Function, Reg, vector
from foretune.kernels.expression import Program, Step, Value
from foretune.kernels.expression.rows import uses_rows

_ROOT_HALF_BITS = 0x3F3504F3


def _above_root_half(x: Reg) -> Reg:
    return x.cast("bitcast", "i32") - _ROOT_HALF_BITS


PRIMITIVES: dict[str, Callable[..., Reg]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": lambda x: x.function.emit(x.type, f"fneg {x}"),
    "shift": lambda x: x,
    "abs": lambda x: x.intrinsic("fabs"),
    "copysign": lambda x, sign: x.intrinsic("copysign", sign),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "fma": lambda a, b, c: a.intrinsic("fmuladd", b, c),
    "at_least": lambda x, bound: (x < bound).select(bound, x),
    "at_most": lambda x, bound: (x > bound).select(bound, x),
    "lt": operator.lt,
    "le": operator.le,
    "eq": lambda a, b: a.compare("eq", b),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": Reg.select,
    "power_of_two": lambda t: (t.cast("bitcast", "i32") << 23).cast("bitcast", "float"),
    "exponent": lambda x: _above_root_half(x).binary("ashr", 23).cast("sitofp", "float"),
    "mantissa": lambda x: ((_above_root_half(x) & 0x7FFFFF) + _ROOT_HALF_BITS).cast("bitcast", "float"),
}


def decompose(program: Program, precision: Precision) -> Program:
    """`program` in primitives alone."""
    # The first group may yield an `exp`, or find its argument's range from one that is still whole.
    for functions in (
        (approximations.erf, approximations.tanh, approximations.normal_cdf, exponentials.log1p),
        (exponentials.exp, exponentials.expm1, exponentials.log, exponentials.sigmoid),
    ):
        program = program.rewrite({f.__name__: functools.partial(f, precision=precision) for f in functions})
    # A user's expression is rounded step by step, as torch would round it.
    if precision is Precision.FULL:
        return program
    # In a row, a reciprocal is worked out once and used for every element.
    return program.rewrite({"add": _sum} if uses_rows(program) else {"mul": _product, "add": _sum})


def _product(a: Value, b: Value) -> Value:
    is_reciprocal = b.kind == "div" and b.args[0].kind == "constant" and b.args[0].number == 1
    return a / b.args[1] if is_reciprocal and b.args[1].kind != "scalar" else a * b


def _sum(a: Value, b: Value) -> Value:
    return approximations.fma(a.args[0], a.args[1], b) if a.kind == "mul" else a + b


def work_out(f: Function, program: Program, lanes: int, known: dict[int, Reg], given: Mapping[Step, Reg]) -> None:
    """Write each step of a decomposed program that is `given` or whose arguments are `known`, and add it to those."""
    for position, step in enumerate(program.steps):
        if position in known:
            continue
        if step.kind == "constant":
            known[position] = f.constant(vector(lanes, "float"), step.number)
        elif step in given:
            known[position] = given[step]
        elif step.args and all(arg in known for arg in step.args):
            known[position] = PRIMITIVES[step.kind](*(known[arg] for arg in step.args))
