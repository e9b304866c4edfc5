"""Seeded random programs compute the same under Triton's autotuner, under `patch_triton`, and with `tunable`.

Each program is right under Triton, whichever config wins and however often it is timed. Its kernel is a sum of one
tile, so a config that its rules exclude gives another result, and it accumulates, so a missed or an extra reset does.
"""

import collections
import dataclasses
import math
import random
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.runtime.autotuner import Autotuner  # noqa: E402

import foretune  # noqa: E402
from foretune.kernels.configs.lookup import ConfigChooser  # noqa: E402
from foretune.kernels.triton_kernels.definition import name_of  # noqa: E402
from foretune.kernels.triton_kernels.source import source_hash  # noqa: E402
from support import user_kernels as user  # noqa: E402
from support.problems import problem_of  # noqa: E402
from support.recording_driver import interpreting  # noqa: E402

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::foretune.ForetuneWarning")]

SIZES, BLOCKS, REFUSED = (3, 8, 20, 50), (4, 16, 64, 128), 256
CLEANING = ["reset_to_zero", "restore_value", "both", "pre_hook", "post_hook", "saving hooks", "config hook"]
RULES = [None, "prune", "prune to one", "prune by keyword", "new configs", "perf_model", "perf_model share"]


@triton.jit
def tile_sum(x, out, launches, n, SCALE: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + i, i < n, 0)) * SCALE)
    if launches is not None:
        tl.atomic_add(launches, 1)


def on_a_device(kernel, *args, grid, warmup, **kwargs):
    """What `tile_sum` does, a hundred times faster than in the interpreter."""
    given = dict(zip(kernel.arg_names, args, strict=False), **kwargs)
    if given["BLOCK"] == REFUSED:
        raise triton.OutOfResources(2, 1, "shared memory")
    if not warmup:
        given["out"] += given["x"][: min(given["n"], given["BLOCK"])].sum() * given["SCALE"]
        if given["launches"] is not None:
            given["launches"] += 1


class Delegating(Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs)


class OwnBench(Autotuner):
    """Passes over the tiles that are too small."""

    def _bench(self, *args, config, **kwargs):
        fits = config.kwargs["BLOCK"] >= {**self.nargs, **kwargs}["n"]
        return super()._bench(*args, config=config, **kwargs) if fits else [math.inf] * 3


class OwnRun(Autotuner):
    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        given = self.nargs | kwargs
        key = (*(given[name] for name in self.keys), str(given["x"].dtype))
        if key not in self.cache:
            times = {config: self._bench(*args, config=config, **kwargs) for config in self.prune_configs(kwargs)}
            self.cache[key] = min(times, key=times.get)
            self.pre_hook(given, reset_only=True)
        if self.cache[key].pre_hook:
            self.cache[key].pre_hook(given)
        return self.fn.run(*args, **kwargs, **self.cache[key].all_kwargs())


@dataclasses.dataclass
class Program:
    seed: int
    kind: type
    blocks: list
    key: list
    cleaning: str
    rule: str | None
    heuristics: str | None
    entries: dict
    steps: list

    @classmethod
    def random(cls, seed):
        draw = random.Random(seed)
        kind = draw.choice([Autotuner] * 4 + [Delegating, OwnBench, OwnRun])
        rule = draw.choice(RULES)
        if rule or kind is OwnBench:
            blocks, key = [64, 128, *draw.sample(BLOCKS[:2], draw.randint(0, 2))], ["n"]
        else:
            blocks, key = [64, 128][: draw.randint(1, 2)], draw.choice([[], ["n"]])
        if rule in (None, "prune") and draw.random() < 0.3:
            blocks.append(REFUSED)
        draw.shuffle(blocks)
        heuristics = draw.choice([None, "above", "below"])
        key += ["SCALE"] * (heuristics != "below" and draw.random() < 0.5)
        entries = {n: draw.choice(blocks) for n in SIZES if key == ["n"] and draw.random() < 0.6}
        steps = [_random_step(draw, rule) for _ in range(draw.randint(4, 12))]
        steps.insert(draw.choice([0, 0, 1, 2]), ("patch",))
        return cls(seed, kind, blocks, key, draw.choice(CLEANING), rule, heuristics, entries, steps)


def _random_step(draw, rule):
    what = draw.choices(["launch", "patch", "unpatch", "clear", "pin", "reorder", "option"], [20, 2, 1, 1, 1, 1, 0.5])[
        0
    ]
    if what not in ("launch", "option"):
        return (what,)
    positional = draw.randint(0, 3 if rule == "prune by keyword" else 4)
    option = draw.choice([{"maxnreg": 64}, {"num_warps": 2}, {"BLOCK": 64}]) if what == "option" else {}
    return "launch", draw.choice(SIZES), draw.choice([torch.float32] * 4 + [torch.float64]), positional, option


def _pruning(rule):
    def fitting(configs, named, **kwargs):
        n = dict(**named, **kwargs)["n"]  # Fails if an argument is in both.
        return [config for config in configs if config.kwargs["BLOCK"] >= n]

    def by_keyword(configs, named, **kwargs):
        return [config for config in configs if "n" not in named and config.kwargs["BLOCK"] >= kwargs["n"]]

    def new(configs, named, **kwargs):
        return [
            triton.Config(c.kwargs, warps, pre_hook=c.pre_hook)
            for c in fitting(configs, named, **kwargs)
            for warps in (2, 4)
        ]

    def model(n, BLOCK, **others):
        return BLOCK if n <= BLOCK else math.inf

    return {
        None: None,
        "prune": {"early_config_prune": fitting},
        "prune to one": {"early_config_prune": lambda *args, **kwargs: fitting(*args, **kwargs)[:1]},
        "prune by keyword": {"early_config_prune": by_keyword},
        "new configs": {"early_config_prune": new},
        "perf_model": {"perf_model": model, "top_k": 2},
        "perf_model share": {"perf_model": model, "top_k": 0.5},
    }[rule]


def _cleaning(cleaning):
    saved = []

    def save(args, reset_only=False):
        if not reset_only:
            saved.append((args["out"].clone(), args["launches"].clone()))

    def put_back(args, exception):
        for name, value in zip(("out", "launches"), saved.pop(), strict=True):
            args[name].copy_(value)

    return {
        "reset_to_zero": {"reset_to_zero": ["out"]},
        "restore_value": {"restore_value": ["out", "launches"]},
        "both": {"reset_to_zero": ["out"], "restore_value": ["launches"]},
        "pre_hook": {"pre_hook": lambda args, reset_only=False: args["out"].fill_(100)},
        "post_hook": {"post_hook": lambda args, exception: args["out"].zero_()},
        "saving hooks": {"pre_hook": save, "post_hook": put_back},
        "config hook": {},
    }[cleaning]


def define(program, way):
    """The kernel to launch, and its autotuner."""
    draw = random.Random(program.seed)

    def do_bench(call, quantiles):
        for _ in range(draw.randint(1, 3)):
            call()
        return [draw.random()] * 3

    scaled = triton.heuristics({"SCALE": lambda args: 1 + args["n"] % 2})
    inner = scaled(tile_sum) if program.heuristics == "below" else tile_sum
    hook = (lambda args: args["out"].zero_()) if program.cleaning == "config hook" else None
    options = {"reset_to_zero": None, "restore_value": None, **_cleaning(program.cleaning), "do_bench": do_bench}
    options |= {"configs": user.blocks(*program.blocks, pre_hook=hook), "key": program.key}
    options["prune_configs_by"] = _pruning(program.rule)
    tuner = foretune.tunable(**options)(inner) if way == "renamed" else program.kind(inner, inner.arg_names, **options)
    return scaled(tuner) if program.heuristics == "above" else tuner, tuner


def save_entries(program, name, folder):
    dtype = f"float32{'' if _counts_launches(program) else ':launches=None'}:+numel+grid"
    entries = {problem_of(name, dtype, (n, 64, 1)): user.stored(block) for n, block in program.entries.items()}
    user.save(folder, entries, kernel_hash=source_hash(tile_sum))


def _counts_launches(program):
    return program.cleaning in ("restore_value", "both", "saving hooks")


def run(program, way, folder):
    """All that the program can see of its tensors, after each launch."""
    kernel, tuner = define(program, way)
    if program.entries and way != "triton":
        save_entries(program, "tile_sum" if way == "renamed" else name_of(tuner), folder)
    tensors = {dtype: torch.tensor([777.0, 0.0], dtype=dtype) for dtype in (torch.float32, torch.float64)}
    seen, is_patched, served = [], False, set()
    for what, *details in program.steps:
        if what == "launch":
            n, dtype, positional, option = details
            out, launches = tensors[dtype][:1], tensors[dtype][1:] if _counts_launches(program) else None
            arguments = [("x", torch.arange(64, dtype=dtype)), ("out", out), ("launches", launches), ("n", n)]
            keywords = dict(arguments[positional:], **option, **{} if program.heuristics else {"SCALE": 3})
            before = set(tuner.cache)
            try:
                kernel[(1,)](*(value for _, value in arguments[:positional]), **keywords)
            except (TypeError, ValueError):
                assert option
                return [*seen, "refuses the option"]
            served = served | set(tuner.cache) - before if is_patched else served
            seen.append((tensors[dtype].tolist(), list(tuner.cache)))
        elif what == "patch":
            is_patched = True
            if way == "patched":
                foretune.patch_triton()
        elif what == "unpatch":
            if way == "patched":
                foretune.unpatch_triton()
            else:  # Triton then tunes the keys that it never timed.
                for key in served:
                    del tuner.cache[key]
            is_patched, served = False, set()
        elif what == "clear":
            tuner.cache.clear()
            served = set()
        elif what == "reorder":
            tuner.configs = tuner.configs[::-1]
        elif tuner.cache and is_patched:
            # A tile that may be too small, so that the result shows whether it is used.
            key = next(iter(tuner.cache))
            tuner.cache[key] = triton.Config({"BLOCK": 2}, pre_hook=tuner.configs[0].pre_hook)
            served.discard(key)
    return seen


def test_random_programs_compute_what_they_do_under_tritons_autotuner(tmp_path, monkeypatch):
    with (
        user.own_registry(),
        interpreting(),
        mock.patch.object(triton.JITFunction, "run", on_a_device),
        mock.patch.object(ConfigChooser, "choice_of", autospec=True, side_effect=ConfigChooser.choice_of) as by_entry,
    ):
        served = collections.Counter()
        for seed in range(200):
            program = Program.random(seed)
            expected = run(program, "triton", None)
            for way in ["patched", "renamed"] if program.kind is Autotuner else ["patched"]:
                (folder := tmp_path / f"{way}{seed}").mkdir()
                monkeypatch.setenv("FORETUNE_CONFIG_DIR", str(folder))
                by_entry.reset_mock()
                try:
                    assert run(program, way, folder) == expected, (way, program)
                finally:
                    foretune.unpatch_triton()
                served[way] += by_entry.call_count
    assert min(served["patched"], served["renamed"]) > 20
