"""Our kernels below autograd: for patched layers, and for a whole program."""

import collections
import contextlib
import copy
import functools
import re
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import foretune
from foretune.autotune.cli import main
from foretune.kernels.backends.cpu.families.matmul import MatmulTemplate
from foretune.kernels.configs.config_file import read_config_file
from support.programs import run_after_torch

_selective = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)
WAYS = {
    "plain": lambda model, x: model(x),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False, early_stop=False),
    "selective": functools.partial(checkpoint, use_reentrant=False, early_stop=False, context_fn=_selective),
}


class Adapted(nn.Module):
    """A frozen layer with a LoRA adapter, and a product that is no layer's."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(96, 80).requires_grad_(False)
        self.down, self.up = nn.Linear(96, 8, bias=False), nn.Linear(8, 80, bias=False)
        self.mix = nn.Parameter(torch.randn(80, 80) / 9)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))) @ self.mix


@pytest.fixture(autouse=True)
def _defaults_trusted(monkeypatch):
    monkeypatch.setattr(MatmulTemplate, "trusts_default", lambda *_: True)


@contextlib.contextmanager
def counting():
    """Gives the calls that ran our kernels, by module and stage."""
    counts = collections.Counter()
    foretune.profile.reset()
    foretune.profile.enable()
    try:
        yield counts
    finally:
        foretune.profile.disable()
    for row in foretune.profile.collect(reset=True):
        if "/" not in row["stage"] and (calls := row["calls"] - row["sources"].get("torch", 0)):
            counts[row["module"], row["stage"]] += calls


def pair():
    torch.manual_seed(0)
    ours = copy.deepcopy(torchs := Adapted())
    foretune.patch(ours)
    return ours, torchs, torch.randn(2, 20, 96)


def step(model, x, way, casts):
    x = x.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=casts):
        y = WAYS[way](model, x)
    y.backward(torch.linspace(-1, 1, y.numel()).view_as(y).to(y.dtype))
    return [y, x.grad, *(each.grad for each in model.parameters() if each.requires_grad)]


@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_every_product_of_a_layer_in_training_is_ours_with_torchs_results(way, casts):
    ours, torchs, x = pair()
    with counting() as counts:
        results = step(ours, x, way, casts)
    for result, expected in zip(results, step(torchs, x, way, casts), strict=True):
        assert (result.dtype, result.stride()) == (expected.dtype, expected.stride())
        assert (result - expected).norm() <= expected.norm() * (2**-8 if casts else 1e-6)
    again = way != "plain"
    assert counts == {
        **{(f"Adapted.{name}", "forward"): 1 for name in ("base", "down", "up")},
        ("Adapted.base", "backward"): 1 + again,
        **{(f"Adapted.{name}", "backward"): 2 + again for name in ("down", "up")},
    }


def test_autocast_casts_a_weight_once_for_many_calls():
    layer, x = foretune.nn.Linear(64, 64), torch.randn(4, 64)
    with torch.autocast("cpu", torch.bfloat16), counting() as counts:
        first, second = layer(x), layer(x)
    assert counts.total() == 2
    assert first.grad_fn._saved_mat1.dtype == torch.bfloat16
    casts = [y.grad_fn.next_functions[2][0].next_functions[0][0] for y in (first, second)]
    assert casts[0] is casts[1]


def test_products_of_others_stay_torchs_while_a_patched_layer_trains():
    ours, torchs, x = pair()
    other = threading.Thread(target=step, args=(torchs, x, "plain", False))
    ours.down.register_forward_hook(lambda *_: other.start() or other.join())
    with counting() as counts, foretune.mode("tuned"):
        ours(x)
    assert counts.total() == 3
    with foretune.mode("strict"):
        step(torchs, x, "non-reentrant", True)


def test_the_backward_pass_keeps_the_forward_calls_mode():
    ours, _, x = pair()
    with foretune.mode("default"):
        y = ours(x)
    with foretune.mode("strict"), counting() as counts:
        y.sum().backward()
    assert counts.total() == 3
    with foretune.mode("strict"), pytest.raises(foretune.NotTunedError):
        ours(x)


def test_a_checkpoint_may_run_again_under_another_mode(monkeypatch):
    ours, torchs, x = pair()
    y = checkpoint(ours, x, use_reentrant=False)
    monkeypatch.setenv("FORETUNE_MODE", "torch")
    y.sum().backward()
    torchs(x).sum().backward()
    torch.testing.assert_close(ours.down.weight.grad, torchs.down.weight.grad, rtol=1e-4, atol=1e-4)


def test_a_whole_program_is_patched_and_computes_what_it_did():
    program = Path(__file__).parents[2] / "programs" / "patched_everywhere.py"
    assert run_after_torch(f"import runpy; runpy.run_path({str(program)!r})") == "done"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [nn.RMSNorm, nn.LayerNorm, lambda _: nn.Softmax(-1), lambda _: nn.LogSoftmax(-1)])
def test_what_a_cpus_autocast_leaves_alone_stays_ours(kind, dtype):
    torchs, x = kind(96).to(dtype), torch.randn(4, 96).to(dtype)
    foretune.patch(ours := copy.deepcopy(torchs))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), counting() as counts:
        torch.testing.assert_close(ours(x), torchs(x))
    assert counts.total() == 1


def test_an_unedited_program_and_its_child_are_tuned_and_then_served(tmp_path, config_dir, capfd, monkeypatch):
    (program := tmp_path / "serve.py").write_text("""
import multiprocessing, torch, torch.nn.functional as F

child = multiprocessing.get_context("fork").Process(target=lambda: F.gelu(torch.ones(4096)))
child.start(), child.join()
with torch.no_grad():
    print(torch.nn.SiLU()(torch.full([4096], 32.0)).sum().item(), child.exitcode)
""")
    command = "--patch", "--", sys.executable, str(program)
    assert main(["tune", "--trials", "1", "--out", str(config_dir), *command]) == 0
    assert {problem.op for problem in read_config_file(next(config_dir.glob("*.json"))).entries} == {"gelu", "silu"}
    assert "expected gain" in capfd.readouterr().out
    monkeypatch.setenv("FORETUNE_MODE", "strict")
    assert main(["run", "--report", *command]) == 0
    out, err = capfd.readouterr()
    assert out == "131072.0 0\n"
    assert sorted(re.findall(r"^(\w+) +(?:an exact entry|torch: tuning found it faster) +1 ", err, re.M)) == [
        "gelu",
        "silu",
    ]
