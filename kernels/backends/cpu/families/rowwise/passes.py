"""What each pass over a row computes, and which values it leaves for a later one."""

from typing import NamedTuple

from foretune.kernels.expression import Program, rows
from foretune.kernels.expression.value import CONDITIONS, REDUCTIONS
from foretune.kernels.ops.rowwise import Extent, RowProgram

# Storing a value and loading it again costs about as much as this many steps.
_STEPS_WORTH_KEEPING = 6


class Pass(NamedTuple):
    """One loop over a row. All but `results` are positions of steps."""

    reductions: list[int]
    results: list[int]
    """Which of the program's results it writes."""
    steps: list[int]
    """Those that vary along the row, in order."""
    restored: frozenset[int]
    """Those of the `steps` that an earlier pass has kept."""


def passes_of(code: RowProgram, program: Program, keeps: bool) -> list[Pass]:
    """The passes of `program`, which is that of `code` in primitives. The last writes what isn't per row."""
    varies, before = rows.varying_steps(program, code.per_row), rows.passes_before(program)
    reductions = [position for position, step in enumerate(program.steps) if step.kind in REDUCTIONS]
    passes: list[Pass] = []
    computed: set[int] = set()

    def needed_for(roots: list[int], restores: bool) -> tuple[set[int], set[int]]:
        found: set[int] = set()
        restored, pending = set(), list(roots)
        while pending:
            position = pending.pop()
            if varies[position] and position not in found:
                found.add(position)
                is_known = restores and position in computed and program.steps[position].kind not in CONDITIONS
                if is_known and len(needed_for([position], False)[0]) > _STEPS_WORTH_KEEPING:
                    restored.add(position)
                else:
                    pending += program.steps[position].args
        return found, restored

    written = [index for index, extent in enumerate(code.results) if extent is not Extent.ROW]
    for number in range(1, max(before) + 2):
        own = [position for position in reductions if before[position] == number]
        results = [] if own else written
        roots = [*(program.steps[position].args[0] for position in own), *(program.results[i] for i in results)]
        if roots:
            steps, restored = needed_for(roots, keeps)
            passes.append(Pass(own, results, sorted(steps), frozenset(restored)))
            computed |= steps
    return passes
