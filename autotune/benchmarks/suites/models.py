"""The suite that times whole models."""

import contextlib
import copy
import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foretune.autotune.benchmarks.compare import compiled
from foretune.autotune.benchmarks.harness import Bench, Case, Function
from foretune.autotune.benchmarks.networks import PRETRAINED, RANDOM, Arguments, Prefill, SentenceEncoder
from foretune.autotune.benchmarks.results import Chart, Row, Summary, mean_and_worst, suite, title, versus
from foretune.autotune.benchmarks.steps import Step, time_steps
from foretune.autotune.tables import say
from foretune.kernels.configs.workload import read_workload
from foretune.kernels.dtypes import dtype_name
from foretune.kernels.errors import ForetuneError, UsageError, unknown
from foretune.kernels.modes import current_mode, mode
from foretune.kernels.nn.patching import patch
from foretune.kernels.observe.recording import record

NAMES = (*RANDOM, *PRETRAINED, "pretrained")
GREEDY_TOKENS = 32


@suite(
    Chart("vs_torch", "A patched model's speed over eager torch", "{model} {tokens}", logarithmic=True),
    Summary("{model} {dtype} over eager torch, geometric mean", "vs_torch"),
    Summary("lowest ratio to eager torch", "vs_torch", min),
    *mean_and_worst("untuned over eager torch,", "vs_torch_untuned"),
    *mean_and_worst("over the best alternative,", "vs_best"),
)
def models(bench: Bench) -> Iterator[Row]:
    """How much faster is a whole model for being patched, with the configs that are in force?"""
    lacks_entries = False
    for name in _chosen(bench.models):
        torch.manual_seed(0)
        built: Any = (RANDOM | PRETRAINED)[name]().eval()
        for dtype in bench.dtypes or (torch.float32, torch.bfloat16):
            eager = copy.deepcopy(built).to(bench.device, dtype)
            # The two share their weights, so that neither has luckier addresses.
            patched = copy.deepcopy(eager, {id(weight): weight for weight in eager.parameters()})
            patch(patched)
            for tokens in list(map(math.prod, bench.shapes)) or built.token_counts:
                labels = {"model": name, "dtype": dtype_name(dtype), "tokens": str(tokens)}
                yield (row := _compare(bench, labels, patched, eager, tokens))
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
def _compare(bench: Bench, labels: Row, patched: Any, eager: Any, tokens: int) -> Row:
    arguments, is_float32 = eager.feed(tokens), labels["dtype"] == "float32"
    facts = _shares_of_calls(bench, _step(patched, arguments))
    sides: dict[str, Function] = {"ours": patched, "torch": eager}
    if labels["model"] in PRETRAINED:
        sides["untuned"] = mode("default")(patched.__call__)
        if bench.compiles:
            sides |= {"compiled": _frozen(eager, arguments()), "time_compiled": _frozen(patched, arguments())}
    if bench.compiles and isinstance(eager, SentenceEncoder) and is_float32 and bench.device.type == "cpu":
        sides |= _in_onnx_runtime(eager, arguments())
    steps = {name: _step(model, arguments) for name, model in sides.items()}
    results = {name: step() for name, step in steps.items()}
    expected = results["torch"].double()
    differences = {name: ((result - expected).norm() / expected.norm()).item() for name, result in results.items()}
    for name, difference in differences.items():
        # Both sides round at every layer, so this only catches a model that is broken. Kernels have finer tests.
        if not difference < max(1e-4, 8 * torch.finfo(results[name].dtype).eps):
            raise ForetuneError(f"{title(labels)}: the output ({name}) is {difference:.1%} away from torch's")
    if isinstance(patched, Prefill) and is_float32:
        facts["greedy_tokens"] = patched.greedy_tokens(tokens, GREEDY_TOKENS)
        is_next_alike = all(torch.equal(result.argmax(-1), expected.argmax(-1)) for result in results.values())
        if facts["greedy_tokens"] != eager.greedy_tokens(tokens, GREEDY_TOKENS) or not is_next_alike:
            raise ForetuneError(f"{title(labels)}: the greedy tokens are not torch's")
    times = time_steps(steps, bench.rounds)
    row = labels | versus(times["ours"], times["torch"])
    if "untuned" in times:
        row["vs_torch_untuned"] = times["torch"].over(times["untuned"]).median
    if "compiled" in times:
        row |= {f"{name}_us": times[name].median for name in ("compiled", "onnx", "time_compiled") if name in times}
        row["vs_compiled"] = times["compiled"].over(times["time_compiled"]).median
        rivals = [times[name] for name in ("torch", "compiled", "onnx") if name in times]
        row["vs_best"] = max(
            min(rival.over(times[own]).median for rival in rivals) for own in ("ours", "time_compiled")
        )
    return row | facts | {"relative_difference": differences["ours"]}


def _step(model: Function, arguments: Arguments) -> Step:
    return lambda: model(*arguments())


def _frozen(model: Function, arguments: Sequence[Any]) -> Function:
    """Compiled with its weights as constants, which Inductor may then merge and pack."""
    from torch._inductor import config

    with config.patch(freezing=True):
        return compiled(model, *arguments)


def _in_onnx_runtime(model: torch.nn.Module, tensors: Sequence[Tensor]) -> dict[str, Function]:
    """`model` exported for these shapes, with all graph optimisations on, and as many threads as torch has."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        say("ONNX Runtime is left out: it needs the `bench` extra, or `pip install onnxruntime onnxscript`")
        return {}
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a run as usual. After it, they would take the cores from the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, tuple(tensors), path, dynamo=True, external_data=False, verbose=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]

    def run(*tensors: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {name: x.numpy() for name, x in zip(names, tensors, strict=True)})[0])

    return {"onnx": run}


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
