"""How much faster is a whole model for being patched, with the configs that are in force?"""

import copy
import functools
import importlib.util
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from foretune.autotune.benchmarks.end_to_end import beside_torch
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure, average, by_labels, lowest
from foretune.kernels.configs.lookup import choose
from foretune.kernels.configs.workload import read_workload
from foretune.kernels.dtypes import dtype_name, parse_dtype
from foretune.kernels.errors import ForetuneError
from foretune.kernels.modes import current_mode
from foretune.kernels.nn.patching import patch
from foretune.kernels.observe.recording import record
from foretune.kernels.ops import get_op

MLP_WIDTH, MLP_HIDDEN = 1024, 2816
# With GPT-2's other defaults, this is distilbert/distilgpt2. Speed doesn't depend on the weights' values.
DISTILGPT2 = {"n_layer": 6}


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
    """GPT-2, from tokens to the logits of the next one."""

    def __init__(self) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.gpt2 = GPT2LMHeadModel(GPT2Config(**DISTILGPT2))

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.gpt2(tokens, use_cache=False, logits_to_keep=1).logits
        return logits


class _ModelRecipe(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    batch: Callable[[int, torch.dtype], Tensor]
    token_counts: Sequence[int]


_MLP = _ModelRecipe("llama-mlp", GatedMLP, lambda n, dtype: torch.randn(1, n, MLP_WIDTH, dtype=dtype), (1, 16, 128))
# As sequences of at most 1024, which is all that GPT-2 has positions for.
_GPT2 = _ModelRecipe(
    "distilgpt2", LanguageModel, lambda n, _: torch.randint(100, (math.ceil(n / 1024), min(n, 1024))), (1, 16)
)


def measure(bench: Bench) -> Iterator[Row]:
    recipes = [_MLP, _GPT2]
    if importlib.util.find_spec("transformers") is None:
        bench.note("distilgpt2 is left out: run `pip install transformers`")
        recipes.remove(_GPT2)
    lacks_entries = False
    for recipe in recipes:
        torch.manual_seed(0)
        built = recipe.build().eval()
        for dtype in bench.selection.dtypes or (torch.float32, torch.bfloat16):
            eager = copy.deepcopy(built).to(bench.device, dtype)
            # The two share their weights, so that neither has luckier addresses.
            patched = copy.deepcopy(eager, {id(weight): weight for weight in eager.parameters()})
            patch(patched)
            for tokens in list(map(math.prod, bench.selection.shapes)) or recipe.token_counts:
                labels = {"model": recipe.name, "dtype": dtype_name(dtype), "tokens": str(tokens)}
                row = _compare(bench, labels, patched, eager, recipe.batch(tokens, dtype).to(bench.device))
                lacks_entries |= row.figures.get("of_calls_tuned", 1) < 1
                yield row
    if lacks_entries:
        bench.note(
            "some calls had no entry: run this suite with FORETUNE_RECORD=models.json, "
            "then `foretune tune --workload models.json`, then the suite again"
        )


def summarise(rows: Sequence[Row]) -> Iterator[SummaryFigure]:
    for subject, group in by_labels(rows, "model", "dtype").items():
        yield from average(f"{subject} over eager torch, geometric mean", group, "vs_torch")
    yield from lowest("lowest ratio to eager torch", rows, "vs_torch")


def chart(rows: Sequence[Row]) -> Chart:
    return Chart("vs_torch", "A patched model's speed over eager torch", ("model", "tokens"), logarithmic=True)


@torch.inference_mode()
def _compare(bench: Bench, labels: dict[str, str], patched: nn.Module, eager: nn.Module, batch: Tensor) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        with record(path := Path(folder, "workload.json")):
            result = patched(batch)
        workload = read_workload(path)
    expected = eager(batch)
    difference = ((result.double() - expected.double()).norm() / expected.double().norm()).item()
    # Both sides round at every layer, so this only catches a model that is broken. Kernels have finer tests.
    if not difference < max(1e-4, 8 * torch.finfo(result.dtype).eps):
        raise ForetuneError(f"{' '.join(labels.values())}: the output is {difference:.1%} away from torch's")
    figures = beside_torch(functools.partial(patched, batch), functools.partial(eager, batch), bench.rounds)
    if workload:
        choices = {
            p: choose(get_op(p.op), parse_dtype(p.dtype), p.shape, bench.model, current_mode()) for p in workload
        }
        calls = sum(workload.values())
        figures["of_calls_tuned"] = sum(workload[p] for p in workload if choices[p].entry) / calls
        figures["of_calls_in_torch"] = sum(workload[p] for p in workload if choices[p].uses_torch) / calls
    return Row(labels, figures, {"relative_difference": difference})
