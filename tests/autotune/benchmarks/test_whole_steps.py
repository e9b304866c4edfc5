import json
import traceback

import pytest
import torch

import foretune
from foretune.autotune.benchmarks import networks, runtimes, steps
from foretune.autotune.benchmarks.suites import models, training
from foretune.autotune.cli import main


@pytest.fixture
def rows_of(timer, capsys, monkeypatch):
    """A suite's rows, where a step takes 10 us if it launches a kernel of ours and otherwise 30."""

    def timed(step):
        timer.launches.clear()
        result = step()
        return (10 if timer.launches else 30), result

    monkeypatch.setattr(steps, "_MOST_REPEATS", 1)
    for module in (steps, training):
        monkeypatch.setattr(module, "timed", timed)
    monkeypatch.setattr(networks, "DISTILGPT2", {"n_layer": 1, "n_embd": 24})
    monkeypatch.setattr(networks, "MLP_HIDDEN", 64)

    def run(*argv, status=0):
        assert main(["bench", *argv, "--iters", "1", "--json"]) == status
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out)["rows"]

    return run


def test_each_round_runs_at_its_own_depth_of_the_stack_which_all_steps_share(monkeypatch):
    monkeypatch.setattr(steps, "timed", lambda step: (1e3 * len(traceback.extract_stack()), step()))
    monkeypatch.setattr(steps, "_MOST_REPEATS", 1)
    timings = steps.time_steps({"ours": list, "torch": list}, 21)
    assert timings["ours"].samples == timings["torch"].samples
    assert len(set(timings["ours"].samples)) > 15


@pytest.mark.parametrize(("seconds", "rounds"), [(1, 21), (3, 10), (60, 5)])
def test_slow_steps_get_fewer_rounds(seconds, rounds, monkeypatch):
    monkeypatch.setattr(steps, "timed", lambda step: (seconds * 1e6, step()))
    assert len(steps.time_steps({"ours": list}, 21)["ours"].samples) == rounds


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


@pytest.fixture
def small_pretrained(monkeypatch):
    """Small random models in place of the Hub's, and a `torch.compile` that changes nothing."""
    transformers = pytest.importorskip("transformers")

    def tokenize(text, max_length=None, **options):
        if isinstance(text, str):
            return transformers.BatchEncoding({"input_ids": [len(word) for word in text.split()]})
        mask = torch.arange(max_length) < torch.arange(1, len(text) + 1)[:, None]
        return {"input_ids": mask * 5, "attention_mask": mask.long()}

    def load(kind, name, **options):
        sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        family = "llama" if name == networks.SMOLLM2 else "bert"
        config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, initializer_range=0.2, **sizes)
        return tokenize if kind == "AutoTokenizer" else getattr(transformers, kind).from_config(config)

    monkeypatch.setattr(networks, "_load", load)
    monkeypatch.setattr(models, "GREEDY_TOKENS", 4)
    monkeypatch.setattr(models, "_frozen", lambda model, arguments, **options: model)
    monkeypatch.setattr(models, "in_onnx_runtime", lambda model, tensors: {})
    monkeypatch.setattr(
        models, "in_llama_cpp", lambda model, count: {"llama.cpp": models._step(model, model.feed(count))}
    )


def test_pretrained_models_are_set_beside_every_alternative(rows_of, small_pretrained):
    rows = rows_of("models", "--model", "pretrained", "--shape", "3", "--dtype", "float32")
    assert [row["model"] for row in rows] == ["smollm2-decode", "smollm2-prefill", "minilm"]
    assert {(row["vs_torch_untuned"], row["vs_compiled"], row["vs_best"]) for row in rows} == {(3, 3, 3)}
    assert [len(row.get("greedy_tokens", ())) for row in rows] == [4, 4, 0]


def test_a_long_context_meets_llama_cpp_and_compiles_nothing_more(rows_of, small_pretrained, monkeypatch):
    graphs = []
    monkeypatch.setattr(models, "_frozen", lambda model, arguments, **options: graphs.append(options) or model)
    monkeypatch.setattr(models, "LONG_CONTEXT", 5)
    rows = rows_of("models", "--model", "smollm2-decode,smollm2-prefill", "--shape=3", "--shape=5", "--dtype=float32")
    assert [(row["vs_llama.cpp"], row.get("vs_best")) for row in rows] == [(3, 3), (3, None)] * 2
    assert ["time_compiled_us" in row for row in rows] == [True, True, True, False]
    assert len(graphs) == 4
    assert graphs[0] == graphs[1] != graphs[2] == graphs[3], "both sides of a case must get the same options"


@torch.no_grad()
def test_decode_steps_grow_one_cache_and_then_start_again(small_pretrained):
    model = networks.Decode().eval()
    arguments = model.feed(5)
    logits = torch.cat([model(*arguments()) for _ in range(networks.GENERATED + 2)], 1)
    torch.testing.assert_close(logits[:, :-2], model.model(model.prose(5 + networks.GENERATED)).logits[:, 5:])
    assert torch.equal(logits[:, -2:], logits[:, :2])


@torch.no_grad()
@pytest.mark.parametrize("kind", [networks.Decode, networks.Prefill])
def test_llama_cpp_takes_the_same_steps_with_the_same_weights(kind, small_pretrained):
    pytest.importorskip("llama_cpp"), pytest.importorskip("gguf")
    torch.manual_seed(0)
    model = kind().eval()
    arguments, step = model.feed(5), runtimes.in_llama_cpp(model, 5)["llama.cpp"]
    for _ in range(networks.GENERATED + 2):
        torch.testing.assert_close(step(), model(*arguments()), rtol=0, atol=0.02)


def test_models_fails_if_llama_cpp_computes_something_else(rows_of, small_pretrained, monkeypatch):
    monkeypatch.setattr(models, "in_llama_cpp", lambda *_: {"llama.cpp": lambda: torch.zeros(1, 1, 64)})
    assert "(llama.cpp) is 100.0% away" in rows_of("models", "--model", "smollm2-prefill", "--shape", "3", status=1)


def test_models_fails_if_the_greedy_tokens_differ(rows_of, small_pretrained, monkeypatch):
    tokens = iter([[1], [2]])
    monkeypatch.setattr(networks.Prefill, "greedy_tokens", lambda *_: next(tokens))
    assert "greedy tokens are not torch's" in rows_of("models", "--model", "smollm2-decode", "--shape", "3", status=1)


def test_unknown_model_is_refused_with_a_suggestion(rows_of):
    assert 'did you mean "minilm"' in rows_of("models", "--model", "minilmm", status=2)
