"""The suite that times whole models."""

import copy
import math
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from foretune.autotune.benchmarks.compare import compiled
from foretune.autotune.benchmarks.harness import Bench, Case, Function
from foretune.autotune.benchmarks.networks import LONG_CONTEXT, PRETRAINED, RANDOM, Arguments, Decode, Prefill
from foretune.autotune.benchmarks.results import Chart, Row, Summary, mean_and_worst, suite, title, versus
from foretune.autotune.benchmarks.runtimes import in_llama_cpp, in_onnx_runtime
from foretune.autotune.benchmarks.steps import Step, time_steps
from foretune.autotune.measure.timing import Timing
from foretune.autotune.tables import say
from foretune.kernels.configs.workload import read_workload
from foretune.kernels.dtypes import dtype_name
from foretune.kernels.errors import ForetuneError, UsageError, unknown
from foretune.kernels.modes import current_mode, mode
from foretune.kernels.nn.patching import patch
from foretune.kernels.observe.recording import record

NAMES = (*RANDOM, *PRETRAINED, "pretrained")
GREEDY_TOKENS = 32


def _decodes(row: Row) -> bool:
    return PRETRAINED.get(row["model"]) is Decode


@suite(
    Chart("vs_torch", "A patched model's speed over eager torch", "{model} {tokens}", logarithmic=True),
    Summary("{model} {dtype} over eager torch, geometric mean", "vs_torch"),
    Summary("lowest ratio to eager torch", "vs_torch", min),
    *mean_and_worst("untuned over eager torch,", "vs_torch_untuned"),
    *mean_and_worst("over the best alternative,", "vs_best"),
    Summary("decode over llama.cpp, worst case", "vs_llama.cpp", min, _decodes),
    Summary("uncompiled decode over llama.cpp, worst case", "vs_llama.cpp_uncompiled", min, _decodes),
    Summary("decode and prefill over llama.cpp, geometric mean", "vs_llama.cpp"),
)
def models(bench: Bench) -> Iterator[Row]:
    """How much faster is a whole model for being patched, with the configs that are in force?"""
    lacks_entries = False
    for name in _chosen(bench.models):
        torch.manual_seed(0)
        built: Any = (RANDOM | PRETRAINED)[name]().eval()
        for dtype in bench.dtypes or (torch.float32, torch.bfloat16):
            eager = copy.deepcopy(built).to(bench.device)
            # Not the buffers: a loaded model keeps its rotary frequencies in float32.
            for weight in eager.parameters():
                weight.data = weight.data.to(dtype)
            # The two share their weights, so that neither has luckier addresses.
            patched = copy.deepcopy(eager, {id(weight): weight for weight in eager.parameters()})
            patch(patched)
            graphs: dict[Function, Function] = {}
            for tokens in list(map(math.prod, bench.shapes)) or built.token_counts:
                labels = {"model": name, "dtype": dtype_name(dtype), "tokens": str(tokens)}
                yield (row := _compare(bench, labels, patched, eager, tokens, graphs))
                lacks_entries |= row.get("of_calls_tuned", 1) < 1
    if lacks_entries:
        say("some calls had no entry: run this with FORETUNE_RECORD=w.json, then `foretune tune --workload w.json`")


def _chosen(asked: Sequence[str]) -> list[str]:
    names = dict.fromkeys(each for name in asked or RANDOM for each in (PRETRAINED if name == "pretrained" else [name]))
    for name in names.keys() - NAMES:
        raise UsageError(unknown("model", name, NAMES))
    if lacking := [name for name in names if name != "llama-mlp" and not find_spec("transformers")]:
        say(f"left out until you `pip install transformers`: {', '.join(lacking)}")
    return [name for name in names if name not in lacking]


@torch.no_grad()
def _compare(bench: Bench, labels: Row, patched: Any, eager: Any, tokens: int, graphs: dict[Function, Function]) -> Row:
    """`graphs` keeps each model's compiled decode step, which serves every context."""
    arguments, is_float32 = eager.feed(tokens), labels["dtype"] == "float32"
    facts = _shares_of_calls(bench, _step(patched, arguments))
    sides: dict[str, Function] = {"ours": patched, "torch": eager}
    # A compile takes a minute, and a long prefill seconds. So a long context is for the comparison with llama.cpp.
    meets_all = labels["model"] in PRETRAINED and tokens < LONG_CONTEXT
    if meets_all:
        sides["untuned"] = mode("default")(patched.__call__)
    for name, model in {"time_compiled": patched, **({"compiled": eager} if meets_all else {})}.items():
        if bench.compiles and _decodes(labels):
            sides[name] = graphs[model] = graphs.get(model) or _for_decoding(model, copy.deepcopy(arguments)())
        elif bench.compiles and meets_all:
            sides[name] = _frozen(model, arguments())
    steps = {name: _step(model, arguments) for name, model in sides.items()}
    if bench.device.type == "cpu" and isinstance(eager, Prefill):
        steps |= in_llama_cpp(eager, tokens)
    elif bench.device.type == "cpu" and "compiled" in steps and is_float32:
        steps |= in_onnx_runtime(eager, arguments())
    # A second graph would not be frozen.
    with torch.compiler.set_stance("fail_on_recompile"):
        facts["relative_difference"] = _check(labels, steps)
        times = time_steps(steps, bench.rounds)
    if isinstance(patched, Prefill) and is_float32:
        facts["greedy_tokens"] = patched.greedy_tokens(tokens, GREEDY_TOKENS)
        if facts["greedy_tokens"] != eager.greedy_tokens(tokens, GREEDY_TOKENS):
            raise ForetuneError(f"{title(labels)}: the greedy tokens are not torch's")
    return labels | _figures(times) | facts


def _check(labels: Row, steps: dict[str, Step]) -> float:
    """Fail unless every step gives torch's output. Gives how far ours is from that."""
    # A second decode step shows that the first one wrote its cache.
    for _ in range(1 + _decodes(labels)):
        results = {name: step() for name, step in steps.items()}
    eps, is_logits = torch.finfo(results["torch"].dtype).eps, labels["model"].startswith("smollm2")
    is_greedy = is_logits and labels["dtype"] == "float32"
    if is_logits and not is_greedy:
        # Rounding shifts all of a token's logits alike, torch's too, by up to 5%. That changes no probability.
        results = {name: result.double() - result.double().mean() for name, result in results.items()}
    expected = results["torch"].double()
    differences = {name: ((result - expected).norm() / expected.norm()).item() for name, result in results.items()}
    for name, difference in differences.items():
        # Both sides round at every layer, so this only catches a model that is broken. Kernels have finer tests.
        least = 8 * torch.finfo(torch.float16).eps if name == "llama.cpp" else 1e-4  # The dtype of its cache.
        if not difference < max(least, 8 * eps):
            raise ForetuneError(f"{title(labels)}: the output ({name}) is {difference:.1%} away from torch's")
        if is_greedy and results[name].argmax() != expected.argmax():
            raise ForetuneError(f"{title(labels)}: the greedy tokens ({name}) are not torch's")
    return float(differences["ours"])


def _figures(times: dict[str, Timing]) -> Row:
    def over(rivals: Sequence[str], owns: Sequence[str] = ("ours", "time_compiled")) -> float:
        """The speed of the quickest of `owns` over that of the quickest rival."""
        theirs = [times[name] for name in rivals if name in times]
        return max(min(rival.over(times[own]).median for rival in theirs) for own in owns if own in times)

    row = versus(times["ours"], times["torch"])
    if "untuned" in times:
        row["vs_torch_untuned"] = over(["torch"], ["untuned"])
    others = ("compiled", "onnx", "llama.cpp", "time_compiled")
    row |= {f"{name}_us": times[name].median for name in others if name in times}
    if "compiled" in times:
        row |= {"vs_compiled": over(["compiled"], ["time_compiled"]), "vs_best": over(["torch", "compiled", "onnx"])}
    if "llama.cpp" in times:
        row |= {"vs_llama.cpp": over(["llama.cpp"]), "vs_llama.cpp_uncompiled": over(["llama.cpp"], ["ours"])}
    return row


def _step(model: Function, arguments: Arguments) -> Step:
    own = copy.deepcopy(arguments)
    return lambda: model(*own())


def _for_decoding(model: Function, arguments: Sequence[Any]) -> Function:
    """One graph for every length of the cache, with torch's options for a step that is mostly small ops."""
    for layer in arguments[1].layers:
        torch._dynamo.mark_dynamic(layer.keys, 2)
        torch._dynamo.mark_dynamic(layer.values, 2)
    # Frozen modules are constants, and checking all of them at each step takes over a millisecond.
    unguarded = torch.compiler.skip_guard_on_all_nn_modules_unsafe
    return _frozen(model, arguments, guard_filter_fn=unguarded, force_pointwise_cat=True, size_asserts=False)


def _frozen(model: Function, arguments: Sequence[Any], **options: Any) -> Function:
    """Compiled with its weights as constants, which Inductor may then merge and pack."""
    from torch._inductor import config

    with config.patch(freezing=True):
        return compiled(model, *arguments, **options)


def _shares_of_calls(bench: Bench, step: Step) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        with record(path := Path(folder, "workload.json")):
            step()
        workload = read_workload(path)
    tuned = in_torch = 0
    for problem, calls in workload.items():
        choice = bench.choice(Case.of(problem), current_mode())
        tuned, in_torch = tuned + calls * bool(choice.entry), in_torch + calls * choice.uses_torch
    total = sum(workload.values())
    return {"of_calls_tuned": tuned / total, "of_calls_in_torch": in_torch / total} if total else {}
