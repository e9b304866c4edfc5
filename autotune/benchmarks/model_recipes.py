"""The models that the `models` suite times, and the step that each of them takes."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foretune.kernels.errors import ForetuneError

MLP_WIDTH, MLP_HIDDEN = 1024, 2816
# With GPT-2's other defaults, this is distilbert/distilgpt2. Speed doesn't depend on the weights' values.
DISTILGPT2 = {"n_layer": 6}
SMOLLM2, MINILM = "HuggingFaceTB/SmolLM2-135M", "sentence-transformers/all-MiniLM-L6-v2"

_SENTENCES = (
    "The ferry leaves at noon.",
    "How long should bread dough rest before it is shaped?",
    "A cold front will bring rain to the coast on Tuesday, and snow to the hills by the evening.",
    "Turn left after the bridge.",
    "The library closes early in summer, so return your books in the morning or use the box by the side door.",
    "Which train goes to the airport?",
    "Bees find their way home by the angle of the sun, and they tell each other where the flowers are by dancing on "
    "the comb in the dark of the hive.",
    "The second edition corrects the maps and adds an index of place names.",
)

Arguments = Callable[[], tuple[Any, ...]]
"""Gives the arguments of one step. Every step gets equal ones."""


class Recipe(NamedTuple):
    """A model, and how to feed it: `arguments(model, tokens)`."""

    build: Callable[[], nn.Module]
    arguments: Callable[[Any, int], Arguments]
    token_counts: Sequence[int]
    needs_transformers: bool = True
    is_pretrained: bool = False
    """Such a model is downloaded, runs only when it is asked for, and is set beside `torch.compile` too."""
    exports: bool = False
    """Whether ONNX Runtime is a rival in float32."""


class GatedMLP(nn.Module):
    """The feed-forward block of a LLaMA."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(MLP_WIDTH, MLP_HIDDEN, bias=False)
        self.up = nn.Linear(MLP_WIDTH, MLP_HIDDEN, bias=False)
        self.down = nn.Linear(MLP_HIDDEN, MLP_WIDTH, bias=False)
        self.activation = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down(self.activation(self.gate(x)) * self.up(x))
        return result


class LanguageModel(nn.Module):
    """From tokens, which follow those in `cache`, to the logits of the next one."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # Transformers has renamed it.
        self.keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def forward(self, tokens: Tensor, cache: Any = None) -> Tensor:
        logits: Tensor = self.model(
            tokens, use_cache=cache is not None, logits_to_keep=1, **{self.keyword: cache}
        ).logits
        return logits

    def text(self, count: int) -> Tensor:
        """The first `count` tokens of some prose."""
        tokens = _load("AutoTokenizer", SMOLLM2)(" ".join(_SENTENCES)).input_ids
        return torch.tensor([(tokens * math.ceil(count / len(tokens)))[:count]], device=self.model.device)

    def empty_cache(self) -> Any:
        from transformers import DynamicCache

        return DynamicCache(config=self.model.config)

    def greedy_tokens(self, prompt: Tensor, count: int) -> list[int]:
        cache, tokens = self.empty_cache(), [prompt]
        for _ in range(count):
            tokens.append(self(tokens[-1], cache).argmax(-1))
        return [int(token) for token in tokens[1:]]


class SentenceEncoder(nn.Module):
    """From padded sentences to the mean of each one's token states."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        states: Tensor = self.model(tokens, attention_mask=mask).last_hidden_state
        weights = mask.unsqueeze(-1).to(states.dtype)
        return (states * weights).sum(1) / weights.sum(1)


def _load(kind: str, name: str, **options: Any) -> Any:
    import transformers

    try:
        return getattr(transformers, kind).from_pretrained(name, **options)
    except OSError as error:
        raise ForetuneError(f"can't get {name} from the Hugging Face Hub or its cache: {error}") from None


def _distilgpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    return LanguageModel(GPT2LMHeadModel(GPT2Config(**DISTILGPT2)))


def _smollm2() -> nn.Module:
    return LanguageModel(_load("AutoModelForCausalLM", SMOLLM2, dtype=torch.float32))


def _minilm() -> nn.Module:
    model = _load("AutoModel", MINILM, dtype=torch.float32)
    model.pooler = None  # The sentence's vector is a mean.
    return SentenceEncoder(model)


def _random_states(model: GatedMLP, count: int) -> Arguments:
    return functools.partial(tuple, [torch.randn(1, count, MLP_WIDTH).to(model.up.weight)])


def _random_tokens(model: LanguageModel, count: int) -> Arguments:
    # As sequences of at most 1024, which is all that GPT-2 has positions for.
    tokens = torch.randint(100, (math.ceil(count / 1024), min(count, 1024)), device=model.model.device)
    return lambda: (tokens,)


def _prompt(model: LanguageModel, count: int) -> Arguments:
    tokens = model.text(count)
    return lambda: (tokens, model.empty_cache())


def _token_after_prompt(model: LanguageModel, count: int) -> Arguments:
    cache = model.empty_cache()
    token = model(model.text(count), cache).argmax(-1)

    def arguments() -> tuple[Any, ...]:
        # A step gives each layer longer tensors, and changes none of those that it had.
        own = copy.copy(cache)
        own.layers = [copy.copy(layer) for layer in cache.layers]
        return token, own

    return arguments


def _sentences(model: SentenceEncoder, count: int) -> Arguments:
    """Padded to the longest, which is cut to `count` tokens."""
    tokenizer = _load("AutoTokenizer", MINILM)
    batch = tokenizer(list(_SENTENCES), padding=True, truncation=True, max_length=count, return_tensors="pt")
    return functools.partial(tuple, [batch[name].to(model.model.device) for name in ("input_ids", "attention_mask")])


RECIPES = {
    "llama-mlp": Recipe(GatedMLP, _random_states, (1, 16, 128), needs_transformers=False),
    "distilgpt2": Recipe(_distilgpt2, _random_tokens, (1, 16)),
    "smollm2-decode": Recipe(_smollm2, _token_after_prompt, (64,), is_pretrained=True),
    "smollm2-prefill": Recipe(_smollm2, _prompt, (64,), is_pretrained=True),
    "minilm": Recipe(_minilm, _sentences, (32,), is_pretrained=True, exports=True),
}
