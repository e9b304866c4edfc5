"""The files in which vLLM and SGLang keep the configs of their fused MoE kernel, one for each layer's shape and GPU.

A file maps numbers of tokens to configs, and a server takes the one that is nearest to its batch's.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from foretune.autotune.review.rules import version_of
from foretune.kernels.catalog import find_spec
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import Objections
from foretune.kernels.configs.fields import is_config
from foretune.kernels.configs.in_force import in_force
from foretune.kernels.configs.lookup import explain_choice
from foretune.kernels.configs.stretches import LARGEST, stretches
from foretune.kernels.configs.text import read_json_text
from foretune.kernels.errors import FileError, quote
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import Knobs
from foretune.kernels.triton_kernels.spelling import read, text_of

VLLM, SGLANG = FORMATS = ("vllm-moe", "sglang-moe")

_NEEDED = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")
# All that their files hold, in that order.
_KNOBS = (
    *(*_NEEDED, "SPLIT_K", "num_warps", "num_ctas", "num_stages"),
    *("waves_per_eu", "matrix_instr_nonkdim", "kpack", "grf_mode", "USE_TMA"),
)
# vLLM overwrites `SPLIT_K`, and takes `USE_TMA` only from a `_down.json`. SGLang's kernel has no `SPLIT_K`.
_NOT_TAKEN = {VLLM: ("SPLIT_K", "USE_TMA"), SGLANG: ("SPLIT_K",)}
_NAME = re.compile(
    r"E=(?P<E>\d{1,9}),N=(?P<N>\d{1,9}),device_name=(?P<device>[^,]+?)(,dtype=(?P<quant>\w+?))?"
    r"(,block_shape=\[(?P<block_shape>\d{1,9}, ?\d{1,9})\])?(,per_channel_quant=(?P<per_channel_quant>True))?"
    r"(?P<down>_down)?\.json"
)


def path_of(form: str, device: str, problem: Problem, triton: str) -> Path:
    """Where the server looks for the file of this problem, within the folder that it is given."""
    sizes = dict(zip(problem.axes, problem.shape, strict=True))
    flags = {name: read(text) for name, text in problem.settings.items()}
    device = re.sub(r"[\s/]+" if form == VLLM else "[ /]", "_", device)
    if form == VLLM and "H200" in device.split("_") and "source" not in flags:
        device = "NVIDIA_H200"
    # vLLM counts the two values that are packed into each element.
    is_packed = form == VLLM and flags.get("quant") == "int4_w4a16" and "source" not in flags
    name = f"E={sizes['E']},N={sizes['N'] * (1 + is_packed)},device_name={device}"
    if quant := flags.get("quant") or (problem.dtype == "float32" and problem.dtype):
        name += f",dtype={quant}"
    if (block := flags.get("block_shape")) and all(block):
        name += f",block_shape={list(block)}".replace(" ", "" if form == VLLM else " ")
    name += ",per_channel_quant=True" * bool(form == SGLANG and flags.get("per_channel_quant"))
    name += "_down" * bool("source" in flags and flags.get("down")) + ".json"
    if "/" in name or not _NAME.fullmatch(name):
        raise FileError(f"{problem} can't be exported: no server would look for {quote(name)}")
    # SGLang falls back to any other release's folder, and raises if one isn't named by numbers.
    release = "_".join(re.findall("[0-9]+", triton)) or "0_0_0"
    return Path(name) if form == VLLM else Path("configs", f"triton_{release}", name)


def render(configs: Mapping[int, Knobs], triton: str | None = None) -> bytes:
    body: dict[str, Any] = {"triton_version": triton} if triton else {}
    for tokens, config in sorted(configs.items()):
        body[str(tokens)] = {name: config[name] for name in _KNOBS if config.get(name) is not None}
    return (json.dumps(body, indent=4) + "\n").encode()


def read_file(form: str, op: str, path: Path) -> tuple[DeviceModel, list[Entry]]:
    """Entries with no hash, for a model that no device has, so lookup never serves them. Else a `FileError`."""
    if not (name := _NAME.fullmatch(path.name)):
        raise FileError(f"{path}: its name is not that of a fused MoE file, such as E=8,N=14336,device_name=NAME.json")
    body = json.loads(read_json_text(path))
    triton = body.pop("triton_version", None) if isinstance(body, dict) and form == VLLM else None
    if not (isinstance(body, dict) and body and all(re.fullmatch("[0-9]{1,18}", tokens) for tokens in body)):
        raise FileError(f"{path}: it must map numbers of tokens to configs")
    if not all(is_config(config) and config.keys() <= set(_KNOBS) for config in body.values()):
        raise FileError(f"{path}: its configs are not those of the fused MoE kernel")
    if form == SGLANG:
        triton = folder[1].replace("_", ".") if (folder := re.fullmatch(r"triton_([\d_]+)", path.parent.name)) else None
    flags = {
        "source": form,
        "triton": triton and str(triton),
        "quant": name["quant"],
        "block_shape": name["block_shape"] and tuple(map(int, name["block_shape"].split(","))),
        **{flag: bool(name[flag]) for flag in ("per_channel_quant", "down")},
    }
    kind = Kind.of(op, "none", {flag: text_of(value) for flag, value in flags.items() if value})
    layer = {"E": int(name["E"]), "N": int(name["N"])}
    entries = [Entry(kind.with_sizes({"M": int(tokens), **layer}), config) for tokens, config in body.items()]
    return DeviceModel("gpu", name["device"], "imported", 0), entries


def layers_of(entries: Iterable[Entry]) -> dict[Problem, list[Entry]]:
    """The entries that differ only in their number of tokens, by the problem of one token."""
    layers: dict[Problem, list[Entry]] = {}
    for entry in entries:
        problem = entry.problem
        if missing := [name for name in ("M", "E", "N") if name not in problem.axes]:
            way_out = 'name the tokens, experts and width in its key, as in key=["x[M, K]", "w2[E, K, N]"]'
            raise FileError(f"{problem} can't be exported: it has no size {missing[0]}; {way_out}")
        shape = tuple(1 if name == "M" else size for name, size in zip(problem.axes, problem.shape, strict=True))
        layers.setdefault(replace(problem, shape=shape), []).append(entry)
    return layers


def served(form: str, layer: Problem, entries: list[Entry], model: DeviceModel) -> tuple[dict[int, Knobs], int]:
    """Keys with which the nearest one has our config at any number of tokens, and the most that were checked.

    Each stretch of one config gets a key at both ends, so the servers change over exactly where we do. They have no
    greatest batch, so past the evidence they get what we run there: the function's default.
    """
    what, axis = f"{layer.op} {layer.types} {re.sub(r'(^| )M=1( |$)', ' ', layer.sizes).strip()}", layer.axes.index("M")
    example = next((entry.example for entry in entries if isinstance(entry.example, dict)), {})
    if not (isinstance(default := example.get("default"), dict) and is_config(default)):
        raise FileError(f"{what} can't be exported: it is not a tunable function")
    if cause := _why_unfit(form, layer, entries, default):
        raise FileError(f"{what} can't be exported: {cause}")
    spec = find_spec(layer.op)
    if spec is None and (example.get("valid") or len({entry.kernel_hash for entry in entries}) > 1):
        cause = "it has a rule, valid=" if example.get("valid") else "its entries are for several versions of its code"
        raise FileError(f"{what} can't be exported unless its module is named with --import: {cause}")

    def config_at(problem: Problem) -> Knobs | None:
        return choice.config if (choice := explain_choice(problem, model, "tuned")).entry else None

    most = max(entry.checked.highs[axis] if entry.checked else entry.problem.shape[axis] for entry in entries)
    *checked, (beyond, _, _) = stretches(layer, axis, model, config_at, range(1, most) if example.get("valid") else ())
    gaps = [(low, high) for low, high, config in checked if config is None] if checked else [(1, most)]
    if gaps:
        low, high = gaps[0]
        cause = f"no config was checked for M={low}..{high}, where the server would use one"
        raise FileError(f"{what} can't be exported: {cause}; tune that range with its inputs=, and --shape")
    objections = Objections(in_force(model).rejections.get(layer.op, ()), entries[0].kernel_hash)
    largest = replace(layer, shape=(*layer.shape[:axis], LARGEST, *layer.shape[axis + 1 :]))
    if objections.to_default(default, largest):
        raise FileError(f"{what} can't be exported: its default, which serves M={beyond} and above, failed in tuning")
    keys = {tokens: config for low, high, config in checked for tokens in (low, high) if config}
    return keys | {beyond: default}, beyond - 1


def _why_unfit(form: str, layer: Problem, entries: list[Entry], default: Knobs) -> str | None:
    names = {name for config in (default, *(entry.config for entry in entries)) for name in config}
    if missing := [name for name in _NEEDED if name not in default]:
        return f"the servers need the knob {missing[0]}, and it has none, or its caller gives that"
    if extra := sorted(names - set(_KNOBS).difference(_NOT_TAKEN[form])):
        return f"the servers' kernel has no knob {extra[0]}, and its configs were checked only with it"
    is_narrow = any(re.search(r"float[48]|int8", word) for word in (layer.dtype, *dict(layer.dtypes).values()))
    if is_narrow and not read(layer.settings.get("quant", "None")):
        return 'its tensors are quantized, and its key has no flag quant, such as "fp8_w8a8", for the file\'s name'
    return None


def triton_of(entries: Iterable[Entry]) -> str:
    """The latest release that any of them was tuned with, as in `3.6.0`."""
    return max((entry.compiler for entry in entries), key=version_of).removeprefix("triton ").partition("+")[0]
