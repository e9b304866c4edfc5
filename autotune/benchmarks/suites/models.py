"""How much faster is a whole model for being patched, with the configs that are in force?"""

import copy
import importlib.util
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from foretune.autotune.benchmarks import model_rivals
from foretune.autotune.benchmarks.end_to_end import Step, figures_of, time_steps
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.model_recipes import RECIPES, Arguments, LanguageModel, Recipe
from foretune.autotune.benchmarks.results import Chart, Row, SummaryFigure, average, by_labels, lowest
from foretune.autotune.measure.timing import Timing
from foretune.kernels.configs.lookup import choose
from foretune.kernels.configs.workload import read_workload
from foretune.kernels.dtypes import dtype_name, parse_dtype
from foretune.kernels.errors import ForetuneError, UsageError, unknown
from foretune.kernels.modes import current_mode, mode
from foretune.kernels.nn.patching import patch
from foretune.kernels.observe.recording import record
from foretune.kernels.ops import get_op

NAMES = (*RECIPES, "pretrained")
GREEDY_TOKENS = 32


def measure(bench: Bench) -> Iterator[Row]:
    lacks_entries = False
    for name in _chosen(bench):
        torch.manual_seed(0)
        recipe = RECIPES[name]
        built = recipe.build().eval()
        for dtype in bench.selection.dtypes or (torch.float32, torch.bfloat16):
            eager = copy.deepcopy(built).to(bench.device, dtype)
            # The two share their weights, so that neither has luckier addresses.
            patched = copy.deepcopy(eager, {id(weight): weight for weight in eager.parameters()})
            patch(patched)
            for tokens in list(map(math.prod, bench.selection.shapes)) or recipe.token_counts:
                labels = {"model": name, "dtype": dtype_name(dtype), "tokens": str(tokens)}
                row = _compare(bench, labels, recipe, patched, eager, tokens)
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
    for figure, subject in (("vs_torch_untuned", "untuned over eager torch"), ("vs_best", "over the best alternative")):
        yield from average(f"{subject}, geometric mean", rows, figure)
        yield from lowest(f"{subject}, lowest", rows, figure)


def chart(rows: Sequence[Row]) -> Chart:
    return Chart("vs_torch", "A patched model's speed over eager torch", ("model", "tokens"), logarithmic=True)


def _chosen(bench: Bench) -> list[str]:
    pretrained = [name for name, recipe in RECIPES.items() if recipe.is_pretrained]
    for name in bench.models:
        if name not in NAMES:
            raise UsageError(unknown("model", name, NAMES))
    names = [each for name in bench.models for each in (pretrained if name == "pretrained" else [name])]
    names = list(dict.fromkeys(names)) or [name for name in RECIPES if name not in pretrained]
    lacking = [name for name in names if RECIPES[name].needs_transformers]
    if lacking and importlib.util.find_spec("transformers") is None:
        bench.note(f"{', '.join(lacking)} {'are' if lacking[1:] else 'is'} left out: run `pip install transformers`")
        return [name for name in names if name not in lacking]
    return names


def _compare(bench: Bench, labels: dict[str, str], recipe: Recipe, patched: nn.Module, eager: Any, tokens: int) -> Row:
    subject, is_float32 = " ".join(labels.values()), labels["dtype"] == "float32"
    with torch.no_grad():
        arguments = recipe.arguments(eager, tokens)
        shares = _shares_of_calls(bench, _step(patched, arguments))
        models: dict[str, Callable[..., Tensor]] = {"ours": patched, "torch": eager}
        if recipe.is_pretrained:
            models |= {"untuned": mode("default")(patched.__call__)}
            models |= _rivals(bench, patched, eager, arguments, recipe.exports and is_float32)
        steps = {name: _step(model, arguments) for name, model in models.items()}
        expected = steps["torch"]()
        differences = {name: _difference(subject, name, step(), expected) for name, step in steps.items()}
        details: dict[str, object] = {"relative_difference": differences["ours"]}
        if recipe.is_pretrained and is_float32 and isinstance(patched, LanguageModel):
            prompt = eager.text(tokens)
            details["greedy_tokens"] = written = patched.greedy_tokens(prompt, GREEDY_TOKENS)
            is_next_alike = all(torch.equal(step().argmax(-1), expected.argmax(-1)) for step in steps.values())
            if written != eager.greedy_tokens(prompt, GREEDY_TOKENS) or not is_next_alike:
                raise ForetuneError(f"{subject}: the greedy tokens are not torch's")
        timings = time_steps(steps, bench.rounds)
    return Row(labels, _figures(timings) | shares, details)


def _rivals(bench: Bench, patched: nn.Module, eager: nn.Module, arguments: Arguments, exports: bool) -> dict[str, Any]:
    if not bench.rivals:
        return {}
    rivals = {
        "compiled": model_rivals.frozen(eager, arguments()),
        "time_compiled": model_rivals.frozen(patched, arguments()),
    }
    if exports and bench.device.type == "cpu":
        if model_rivals.has_onnx_runtime():
            rivals["onnx"] = model_rivals.in_onnx_runtime(eager, arguments())
        else:
            bench.note("ONNX Runtime is left out: it needs the `bench` extra, or `pip install onnxruntime onnxscript`")
    return rivals


def _step(model: Callable[..., Tensor], arguments: Arguments) -> Step:
    return lambda: model(*arguments())


def _difference(subject: str, name: str, result: Tensor, expected: Tensor) -> float:
    difference: float = ((result.double() - expected.double()).norm() / expected.double().norm()).item()
    # Both sides round at every layer, so this only catches a model that is broken. Kernels have finer tests.
    if not difference < max(1e-4, 8 * torch.finfo(result.dtype).eps):
        raise ForetuneError(f"{subject}: the output ({name}) is {difference:.1%} away from torch's")
    return difference


def _figures(timings: dict[str, Timing]) -> dict[str, float]:
    figures, torchs = figures_of(timings), timings["torch"]
    if "untuned" in timings:
        figures["vs_torch_untuned"] = torchs.over(timings["untuned"]).median
    if "compiled" in timings:
        ours, theirs = (
            [timings[name] for name in names if name in timings]
            for names in (("ours", "time_compiled"), ("torch", "compiled", "onnx"))
        )
        figures |= {
            f"{name}_us": timings[name].median for name in ("compiled", "onnx", "time_compiled") if name in timings
        }
        figures["vs_compiled"] = timings["compiled"].over(timings["time_compiled"]).median
        figures["vs_best"] = max(min(rival.over(own).median for rival in theirs) for own in ours)
    return figures


def _shares_of_calls(bench: Bench, step: Step) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        with record(path := Path(folder, "workload.json")):
            step()
        workload = read_workload(path)
    tuned = in_torch = 0
    for problem, calls in workload.items():
        choice = choose(get_op(problem.op), parse_dtype(problem.dtype), problem.shape, bench.model, current_mode())
        tuned, in_torch = tuned + calls * bool(choice.entry), in_torch + calls * choice.uses_torch
    total = sum(workload.values())
    return {"of_calls_tuned": tuned / total, "of_calls_in_torch": in_torch / total} if total else {}
