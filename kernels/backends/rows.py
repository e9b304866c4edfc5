"""What both backends ask of a program that reduces along rows."""

from foretune.kernels.expression import Program


def reduction_kind(program: Program, position: int) -> str:
    """`sum` or `amax`, or `shift` for a maximum that may drop a NaN, since the NaN has its own way to the results."""
    kind = program.steps[position].kind
    users = {step.kind for step in program.steps if position in step.args}
    is_result = position in [result % len(program.steps) for result in program.results]
    return "shift" if kind == "amax" and users == {"shift"} and not is_result else kind
