"""Patched attention layers of transformers."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import foretune
from foretune.kernels.backends.cpu.families.attention import AttentionTemplate
from foretune.kernels.nn import foreign_attention

transformers = pytest.importorskip("transformers")
TOKENS = torch.arange(24).view(2, 12)
PADDING = (TOKENS > 2).long()


@pytest.fixture(autouse=True)
def _defaults_trusted(monkeypatch):
    monkeypatch.setattr(AttentionTemplate, "trusts_default", lambda *_: True)
    torch._dynamo.reset()


def llamas():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2)
    ours = copy.deepcopy(torchs := transformers.LlamaForCausalLM(config).eval())
    assert list(foretune.patch(ours).attending) == ["model.layers.0.self_attn"]
    return ours, torchs


def attended(call):
    """What `call` returns, and how often our attention ran in it."""
    foretune.profile.reset()
    foretune.profile.enable()
    try:
        result = call()
    finally:
        foretune.profile.disable()
    rows = [row for row in foretune.profile.collect(reset=True) if "attention" in row["op"] and "/" not in row["stage"]]
    return result, sum(row["calls"] - row["sources"].get("torch", 0) for row in rows)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("mask", [torch.ones_like(PADDING), PADDING])
def test_generation_runs_our_attention_in_the_patched_model_alone(mask, cache):
    def logits(model):
        options = {"output_logits": True, "return_dict_in_generate": True, "cache_implementation": cache}
        return model.generate(TOKENS, attention_mask=mask, min_new_tokens=3, max_new_tokens=3, **options).logits

    ours, torchs = llamas()
    (result, calls), (expected, others) = attended(lambda: logits(ours)), attended(lambda: logits(torchs))
    assert (calls, others) == (3, 0)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


def test_copies_stay_patched_until_they_are_unpatched():
    ours, _ = llamas()
    with torch.no_grad():
        for model in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
            assert attended(lambda model=model: model(TOKENS))[1] == 1
            assert foretune.unpatch(model).attending
            assert attended(lambda model=model: model(TOKENS))[1] == 0
            assert b"foretune" not in pickle.dumps(model)


def test_training_and_a_replaced_function_are_left_to_transformers(monkeypatch):
    ours, _ = llamas()
    assert attended(lambda: ours(TOKENS))[1] == 0
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda query, *_, **__: query * torch.nan)
    with torch.no_grad():
        assert ours(TOKENS).logits.isnan().all()


def test_a_keyword_that_transformers_acts_on_is_left_to_it():
    layer, x = llamas()[0].model.layers[0].self_attn, torch.randn(1, 4, 5, 16)
    attend = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]
    assert attended(lambda: attend(layer, x, x[:, :2], x[:, 2:], None, position_ids=TOKENS))[1] == 1
    assert attended(lambda: attend(layer, x, x[:, :2], x[:, 2:], None, output_attentions=True))[1] == 0
    assert attended(lambda: attend(layer, x, x[:, :2], x[:, 2:], None, dropout=0.5))[1] == 0


def test_a_release_whose_attention_is_another_function_is_not_replaced():
    llamas()
    theirs = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"].__wrapped__
    assert foreign_attention._computes_ours(theirs)
    assert not foreign_attention._computes_ours(lambda *args, is_causal, **rest: theirs(*args, is_causal=False, **rest))


def test_a_release_whose_table_is_a_plain_dict_is_patched_but_for_attention(monkeypatch):
    _, torchs = llamas()
    monkeypatch.setattr(transformers.modeling_utils, "ALL_ATTENTION_FUNCTIONS", {"sdpa": None})
    report = foretune.patch(torchs)
    assert report.swapped
    assert not report.attending


def test_a_mask_that_is_longer_than_the_keys_is_left_to_transformers():
    layer, x = llamas()[0].model.layers[0].self_attn, torch.randn(1, 4, 5, 16)
    masks = torch.ones(1, 1, 5, 5), torch.ones(1, 1, 5, 6)
    assert [foreign_attention._may_replace(layer, x, x[:, :2], x[:, 2:], mask) for mask in masks] == [True, False]


@pytest.mark.parametrize(("mode", "calls"), [("tuned", 1), ("torch", 0)])
def test_a_compiled_model_keeps_our_attention(mode, calls):
    ours, torchs = llamas()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    with torch.no_grad(), foretune.mode(mode):
        compiled(TOKENS, PADDING)
        result, count = attended(lambda: compiled(TOKENS, PADDING).logits)
        torch.testing.assert_close(result, torchs(TOKENS, PADDING).logits, rtol=1e-4, atol=1e-4)
    assert count == calls
