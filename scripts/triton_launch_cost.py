"""The host's time for a served launch of a Triton kernel, beside Triton's own cached launch. It needs no GPU.

    python scripts/triton_launch_cost.py

The rounds are interleaved, and each figure is the least of them. `JITFunction.run`, which every way ends in, is
replaced by a function that does nothing.
"""

import math
import os
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

import foretune
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.factory import forget_plans
from foretune.kernels.triton_kernels.adopted import define_autotuned

ROUNDS, LAUNCHES = 60, 200


@triton.jit  # type: ignore[untyped-decorator]
def add(x, y, out, n, stride, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i * stride, i < n) + tl.load(y + i, i < n), i < n)


def launcher_of(kernel: Any, **knobs: int) -> Callable[[], object]:
    x = torch.ones(1000)
    return lambda: kernel[(1,)](x, x, x, 1000, 1, **knobs)


def options(is_pruned: bool) -> dict[str, Any]:
    return {
        "configs": [triton.Config({"BLOCK": 2**power}) for power in range(10, 14)],
        "key": ["n"],
        "prune_configs_by": {"early_config_prune": lambda configs, named, **_: configs} if is_pruned else None,
        "do_bench": lambda call, quantiles: [1.0] * 3,
    }


def save_entry(folder: str, model: Any, tunable: Any) -> None:
    x = torch.ones(1000)
    arguments = tunable.named((x, x, x, 1000, 1), {"grid": (1,)})
    problem = tunable.layout.with_extra_sizes(tunable.layout.problem_of(arguments), arguments, tunable.bounds)
    knobs = tunable.candidates.knobs_of(triton.Config({"BLOCK": 2048}))
    save_entries(Path(folder), model, [Entry(problem, knobs, kernel_hash=tunable.kernel_hash)])
    forget_plans()


def measure(folder: str, model: Any) -> dict[str, list[float]]:
    """Microseconds for Triton's launch and for ours, by the kind of kernel."""
    pairs = {"plain, no entries": (launcher_of(add, BLOCK=1024), launcher_of(add, BLOCK=1024))}
    for is_pruned, suffix in ((False, ""), (True, ", pruned")):
        tritons, patched = (triton.autotune(**options(is_pruned))(add) for _ in range(2))
        renamed = foretune.tunable(**options(is_pruned), name="added")(add)
        save_entry(folder, model, define_autotuned(patched))
        save_entry(folder, model, renamed.launcher.tunable)
        pairs[f"patched{suffix}"] = launcher_of(tritons), launcher_of(patched)
        pairs[f"tunable{suffix}"] = launcher_of(tritons), launcher_of(renamed)
    least = {name: [math.inf, math.inf] for name in pairs}
    for _ in range(ROUNDS):
        for side, change in enumerate((foretune.unpatch_triton, foretune.patch_triton)):
            change()
            for name, pair in pairs.items():
                with foretune.mode("strict"):
                    pair[side]()
                    least[name][side] = min(least[name][side], timeit.timeit(pair[side], number=LAUNCHES))
    return {name: [seconds / LAUNCHES * 1e6 for seconds in both] for name, both in least.items()}


def main() -> None:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    from support.recording_driver import H100, interpreting  # type: ignore[import-not-found]

    with tempfile.TemporaryDirectory() as folder, interpreting():
        os.environ["FORETUNE_CONFIG_DIR"] = folder
        triton.JITFunction.run = lambda *args, **kwargs: None
        times = measure(folder, H100)
    print(f"{'kernel':20}{'Triton, us':>12}{'served, us':>12}")
    for name, (tritons, ours) in times.items():
        print(f"{name:20}{tritons:12.2f}{ours:12.2f}")


if __name__ == "__main__":
    main()
