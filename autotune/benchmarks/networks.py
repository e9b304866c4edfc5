"""The models that the `models` suite times. Each one's `feed` says what a step of so many tokens takes."""

import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from foretune.kernels.errors import ForetuneError

MLP_WIDTH, MLP_HIDDEN = 1024, 2816
# With GPT-2's other defaults, this is distilbert/distilgpt2. Speed doesn't depend on the weights' values.
DISTILGPT2 = {"n_layer": 6}
SMOLLM2, MINILM = "HuggingFaceTB/SmolLM2-135M", "sentence-transformers/all-MiniLM-L6-v2"
LONG_CONTEXT, GENERATED = 1024, 32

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
"""Gives the arguments of the next step. A deep copy gives the same ones in the same order."""


class GatedMLP(nn.Module):
    """The feed-forward block of a LLaMA."""

    token_counts = (1, 16, 128)

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(MLP_WIDTH, MLP_HIDDEN, bias=False)
        self.up = nn.Linear(MLP_WIDTH, MLP_HIDDEN, bias=False)
        self.down = nn.Linear(MLP_HIDDEN, MLP_WIDTH, bias=False)
        self.activation = nn.SiLU()

    def forward(self, x: Tensor) -> Any:
        return self.down(self.activation(self.gate(x)) * self.up(x))

    def feed(self, count: int) -> Arguments:
        states = torch.randn(1, count, MLP_WIDTH).to(self.up.weight)
        return lambda: (states,)


class DistilGPT2(nn.Module):
    token_counts = (1, 16)

    def __init__(self) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.model = GPT2LMHeadModel(GPT2Config(**DISTILGPT2))

    def forward(self, tokens: Tensor) -> Any:
        return self.model(tokens, use_cache=False, logits_to_keep=1).logits

    def feed(self, count: int) -> Arguments:
        # As sequences of at most 1024, which is all that GPT-2 has positions for.
        tokens = torch.randint(100, (math.ceil(count / 1024), min(count, 1024)), device=self.model.device)
        return lambda: (tokens,)


class Prefill(nn.Module):
    """SmolLM2, from tokens that follow those in `cache` to the logits of the next one."""

    token_counts = (64, LONG_CONTEXT)

    def __init__(self) -> None:
        super().__init__()
        self.model = _load("AutoModelForCausalLM", SMOLLM2, dtype=torch.float32)
        # Transformers has renamed it.
        self.keyword = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"

    def forward(self, tokens: Tensor, cache: Any) -> Any:
        return self.model(tokens, use_cache=True, logits_to_keep=1, **{self.keyword: cache}).logits

    def prose(self, count: int) -> Tensor:
        tokens = itertools.cycle(_load("AutoTokenizer", SMOLLM2)(" ".join(_SENTENCES)).input_ids)
        return torch.tensor([list(itertools.islice(tokens, count))], device=self.model.device)

    def feed(self, count: int) -> Arguments:
        from transformers import DynamicCache

        tokens = self.prose(count)
        return lambda: (tokens, DynamicCache(config=self.model.config))

    def greedy_tokens(self, prompt_length: int, count: int) -> list[int]:
        (tokens, cache), written = Prefill.feed(self, prompt_length)(), []
        for _ in range(count):
            written.append(int(tokens := self(tokens, cache).argmax(-1)))
        return written


class Decode(Prefill):
    """Each of the tokens that follow a prompt."""

    def feed(self, count: int) -> Arguments:
        prompt, cache = super().feed(count)()
        self(prompt, cache)
        return _Generation(cache, [token.reshape(1, 1).clone() for token in self.prose(count + GENERATED)[0, count:]])


class _Generation:
    """As in `generate`, each step leaves the cache a token longer. After the last it is cut back to the prompt."""

    def __init__(self, cache: Any, tokens: list[Tensor]) -> None:
        self._cache, self._tokens, self._prompt_length = cache, tokens, cache.get_seq_length()

    def __call__(self) -> tuple[Any, ...]:
        written = self._cache.get_seq_length() - self._prompt_length
        for layer in self._cache.layers if written == len(self._tokens) else ():
            layer.keys, layer.values = (x[:, :, :-written].clone() for x in (layer.keys, layer.values))
        return self._tokens[written % len(self._tokens)], self._cache


class SentenceEncoder(nn.Module):
    """MiniLM, from padded sentences to the mean of each one's token states."""

    token_counts = (32,)

    def __init__(self) -> None:
        super().__init__()
        self.model = _load("AutoModel", MINILM, dtype=torch.float32)
        self.model.pooler = None

    def forward(self, tokens: Tensor, mask: Tensor) -> Any:
        states = self.model(tokens, attention_mask=mask).last_hidden_state
        weights = mask.unsqueeze(-1).to(states.dtype)
        return (states * weights).sum(1) / weights.sum(1)

    def feed(self, count: int) -> Arguments:
        tokenizer = _load("AutoTokenizer", MINILM)
        batch = tokenizer(list(_SENTENCES), padding=True, truncation=True, max_length=count, return_tensors="pt")
        tensors = tuple(batch[name].to(self.model.device) for name in ("input_ids", "attention_mask"))
        return lambda: tensors


def _load(kind: str, name: str, **options: Any) -> Any:
    import transformers

    try:
        return getattr(transformers, kind).from_pretrained(name, **options)
    except OSError as error:
        raise ForetuneError(f"can't get {name} from the Hugging Face Hub or its cache: {error}") from None


RANDOM = {"llama-mlp": GatedMLP, "distilgpt2": DistilGPT2}
PRETRAINED = {"smollm2-decode": Decode, "smollm2-prefill": Prefill, "minilm": SentenceEncoder}
"""These are downloaded, run only when asked for, and are set beside `torch.compile` too."""
