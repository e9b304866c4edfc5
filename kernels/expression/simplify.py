"""Dropping the steps that do nothing, such as those left by an absent weight or bias."""

from foretune.kernels.expression.program import Program
from foretune.kernels.expression.value import Value, apply, is_constant


def simplified(program: Program) -> Program:
    """`program` without them. Only the sign of a zero, and what `exp(log(x))` would round away, can differ."""
    return program.rewrite(
        {
            "add": lambda a, b: b if is_constant(a, 0) else a if is_constant(b, 0) else a + b,
            "sub": lambda a, b: a if is_constant(b, 0) else a - b,
            "mul": lambda a, b: b if is_constant(a, 1) else a if is_constant(b, 1) else a * b,
            "div": lambda a, b: a if is_constant(b, 1) else a / b,
            "exp": lambda x: x.args[0] if x.kind == "log" else apply("exp", x),
            "log": lambda x: Value("constant") if is_constant(x, 1) else apply("log", x),
        }
    )
