"""The program that the sample GPU file of release 0.2.0 was tuned for. Editing a kernel makes its entries stale."""

import torch
import triton
import triton.language as tl

import foretune

CONFIGS = [triton.Config({"BLOCK": block}) for block in (32, 64, 128)]


@triton.autotune(CONFIGS, key=["H", "NEGATE"])
@triton.jit
def copy_rows(x, index, bias, out, T, A, H: tl.constexpr, NEGATE: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + tl.load(index + i, i < T, 0), i < A, 0.0) * H
    tl.store(out + i, -value if NEGATE else value, i < T)


def inputs(key, dtype, device):
    x = torch.randn(key["n"], device=device).to(dtype)
    return {"grid": grid_over(key["n"]), "x": x, "out": torch.empty_like(x), "n": key["n"], "WAY": key["WAY"]}


@foretune.tunable(CONFIGS, key=["n", "WAY"], inputs=inputs)
@triton.jit
def scale(x, out, n, WAY: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * (2 if WAY == "a b" else 3), i < n)


def grid_over(size):
    return lambda meta: (triton.cdiv(size, meta["BLOCK"]),)


def launch_all():
    """The block that each launch ran with."""
    blocks = []
    for size in (20, 300):
        x, out = torch.ones(2 * size), torch.zeros(size)
        copy_rows[grid_over(size)](x, torch.arange(size, dtype=torch.int32), None, out, size, 2 * size, 2, True)
        assert out.tolist() == [-2] * size
        blocks.append(copy_rows.best_config.kwargs["BLOCK"])
    scale[grid_over(100)](torch.ones(100), torch.zeros(100), 100, "a b")
    return [*blocks, scale.best_config.kwargs["BLOCK"]]


if __name__ == "__main__":
    print(launch_all())
