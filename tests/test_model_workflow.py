"""Patch, record, tune and run again, on a small language model with random weights."""

import pytest
import torch

import foretune
from foretune.autotune.cli import main
from foretune.kernels.backends import backend_named
from foretune.kernels.backends.base import Timer
from foretune.kernels.configs.workload import read_workload
from foretune.kernels.factory import forget_plans
from support.tuning import without_workers

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
# Large weights, or a random model only ever repeats its last token.
OTHER = {"initializer_range": 0.5, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}


class EvenTimer(Timer):
    """Torch never wins, so every tuned call runs our kernel."""

    def sampler(self, call, tensors):
        return lambda: 10.0


@pytest.mark.parametrize(
    ("kind", "ops"), [("gpt2", {"gelu_tanh", "layer_norm", "linear_transposed"}), ("llama", {"silu", "rms_norm"})]
)
def test_tuned_model_writes_the_same_greedy_tokens(kind, ops, tmp_path, monkeypatch):
    without_workers(monkeypatch)
    monkeypatch.setattr(backend_named("cpu"), "timer", lambda device: EvenTimer())
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, intermediate_size=32, **SIZES, **OTHER)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    workload = tmp_path / "workload.json"

    def generate():
        return model.generate(torch.tensor([[5]]), max_new_tokens=8, do_sample=False)[0].tolist()

    before = generate()
    assert len(set(before)) > 3
    foretune.patch(model)
    with foretune.record(workload):
        assert generate() == before
    assert {problem.op for problem in read_workload(workload)} == {
        *ops,
        "linear_no_bias",
        "scaled_dot_product_attention",
    }
    with foretune.mode("strict"), pytest.raises(foretune.NotTunedError):
        generate()

    assert main(["tune", "--workload", str(workload), "--trials", "2", "--device", "cpu"]) == 0
    # As a new process would.
    forget_plans()
    foretune.profile.enable()
    try:
        with foretune.mode("strict"):
            assert generate() == before
    finally:
        foretune.profile.disable()
    rows = foretune.profile.collect(reset=True)
    assert {source for row in rows for source in row["sources"]} - {"nearest"} == {"exact"}
    assert all(row["module"].startswith(f"{type(model).__name__}.") for row in rows)
    assert any(".mlp.act" in row["module"] for row in rows)
