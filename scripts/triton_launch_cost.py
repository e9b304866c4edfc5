"""The host's time for a served launch of a Triton kernel, beside Triton's own cached launch. See docs/performance.md.

Run it with `--once` under `foretune tune`, and then by itself. Each figure is the least of interleaved rounds.
"""

import math
import sys
import timeit
from typing import Any

import torch
import triton
import triton.language as tl

import foretune

ROUNDS, LAUNCHES = 60, 200


@triton.jit  # type: ignore[untyped-decorator]
def add(x, y, out, n, stride, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i * stride, i < n) + tl.load(y + i, i < n), i < n)


def launch(kernel: Any, **knobs: int) -> Any:
    x, out = torch.ones(2, 1000, device="cuda" if torch.cuda.is_available() else "cpu")
    return lambda: kernel[(1,)](x, x, out, 1000, 1, **knobs)


if __name__ == "__main__":
    options: Any = {"configs": [triton.Config({"BLOCK": 2**power}) for power in range(10, 14)], "key": ["n"]}
    tritons, plain = launch(triton.autotune(**options)(add)), launch(add, BLOCK=1024)
    pairs = {
        "triton.autotune, patched": (tritons, launch(triton.autotune(**options)(add))),
        "foretune.tunable": (tritons, launch(foretune.tunable(**options, name="added")(add))),
        "plain, with no entries": (plain, plain),
    }
    for call in (call for pair in pairs.values() for call in pair):
        call()
    if "--once" in sys.argv:
        sys.exit()
    triton.JITFunction.run = lambda *args, **kwargs: None  # Every way ends in this.
    least = {name: [math.inf, math.inf] for name in pairs}
    with foretune.mode("strict"):
        for _ in range(ROUNDS):
            for side, change in enumerate((foretune.unpatch_triton, foretune.patch_triton)):
                change()
                for name, pair in pairs.items():
                    pair[side]()
                    least[name][side] = min(least[name][side], timeit.timeit(pair[side], number=LAUNCHES) / LAUNCHES)
    print(f"{'kernel':26}{'Triton, us':>12}{'served, us':>12}")
    for name, (own, served) in least.items():
        print(f"{name:26}{own * 1e6:12.2f}{served * 1e6:12.2f}")
