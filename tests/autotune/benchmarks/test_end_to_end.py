import json

import pytest
import torch

import foretune
from foretune.autotune.benchmarks import end_to_end
from foretune.autotune.benchmarks.suites import models, training
from foretune.autotune.cli import main


@pytest.fixture
def rows_of(timer, capsys, monkeypatch):
    """A suite's rows, where a step takes 10 us if it launches a kernel of ours and otherwise 30."""

    def timed(step):
        timer.launches.clear()
        result = step()
        return (10 if timer.launches else 30), result

    monkeypatch.setattr(end_to_end, "_MOST_REPEATS", 1)
    for module in (end_to_end, training):
        monkeypatch.setattr(module, "timed", timed)
    monkeypatch.setattr(models, "DISTILGPT2", {"n_layer": 1, "n_embd": 24})
    monkeypatch.setattr(models, "MLP_HIDDEN", 64)

    def run(*argv, status=0):
        assert main(["bench", *argv, "--iters", "1", "--json"]) == status
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out)["rows"]

    return run


def test_training_runs_our_kernels_for_a_first_step_and_five_replays_with_torchs_losses(rows_of):
    rows = rows_of("training")
    assert [row["step"] for row in rows[:7]] == ["first", *(f"replay {n}" for n in range(1, 6)), "steady"]
    assert {row["vs_torch"] for row in rows[:7]} == {3}
    losses = [row["loss"] for row in rows[:6]]
    assert losses == pytest.approx([row["torch_loss"] for row in rows[:6]], rel=1e-6)
    assert losses == sorted(set(losses), reverse=True)


def test_training_fails_if_a_gradient_is_lost(rows_of, monkeypatch):
    monkeypatch.setattr(training, "_our_kernel", lambda *_: lambda x, bias: (x + bias.detach()).relu())
    assert "replay 1: the loss is" in rows_of("training", status=1)


def test_models_sets_each_patched_model_beside_an_unpatched_one(rows_of):
    pytest.importorskip("transformers")
    rows = rows_of("models", "--shape", "3")
    assert [(row["model"], row["dtype"], row["tokens"]) for row in rows] == [
        (model, dtype, "3") for model in ("llama-mlp", "distilgpt2") for dtype in ("float32", "bfloat16")
    ]
    assert {(row["vs_torch"], row["of_calls_tuned"]) for row in rows} == {(3, 0)}


def test_models_fails_if_the_patched_output_is_wrong(rows_of, monkeypatch):
    monkeypatch.setattr(foretune.nn.SiLU, "forward", lambda self, x: torch.relu(x))
    assert "away from torch's" in rows_of("models", "--shape", "3", status=1)
