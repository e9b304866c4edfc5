"""A language model's loss, computed a chunk of rows at a time so that the logits never leave the cache.

foretune tune --import examples/chunked_loss.py --op chunked_loss --shape 16..1024x64x8192 --budget 1m
python examples/chunked_loss.py
"""

import timeit

import torch
import torch.nn.functional as F

import foretune


def make_inputs(key, dtype, device):
    return {
        "x": torch.randn(key["rows"], key["width"], dtype=dtype, device=device),
        "weight": torch.randn(key["classes"], key["width"], dtype=dtype, device=device) / key["width"] ** 0.5,
        "targets": torch.randint(key["classes"], (key["rows"],), device=device),
    }


@foretune.tunable(
    space={"chunk": [16, 64, 256, 1024], "way": ["fused", "split"]},
    key=["x[rows, width]", "weight[classes, width]"],
    probe=["rows"],
    inputs=make_inputs,
    dtypes=["float32"],
)
def chunked_loss(x, weight, targets, *, chunk=1024, way="split"):
    """Each row's cross entropy."""
    losses = []
    for rows, wanted in zip(x.split(chunk), targets.split(chunk), strict=True):
        logits = rows @ weight.T
        if way == "fused":
            losses.append(F.cross_entropy(logits, wanted, reduction="none"))
        else:
            losses.append(logits.logsumexp(1) - logits.gather(1, wanted[:, None])[:, 0])
    return torch.cat(losses)


if __name__ == "__main__":
    arguments = make_inputs({"rows": 1024, "width": 64, "classes": 8192}, torch.float32, "cpu")
    for mode in ("default", "tuned"):
        with foretune.mode(mode):
            seconds = min(timeit.repeat(lambda: chunked_loss(**arguments), number=1, repeat=20))
        print(f"{mode}: {seconds * 1e3:.1f} ms")
