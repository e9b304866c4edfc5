"""A user's kernel through the command line: tune, file, lookup and launch."""

import gc
import json
import os
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

import foretune  # noqa: E402
from foretune.autotune.cli import main  # noqa: E402
from foretune.autotune.measure.measurer import Measurer  # noqa: E402
from foretune.autotune.selection import Selection  # noqa: E402
from foretune.autotune.targets.base import DeviceProblem  # noqa: E402
from foretune.kernels.factory import forget_plans  # noqa: E402
from foretune.kernels.triton_kernels.tunable_spec import all_objects  # noqa: E402
from support import user_kernels as user  # noqa: E402
from support.recording_driver import interpreting, recording  # noqa: E402
from support.tuning import saved, spawn, without_workers  # noqa: E402
from support.user_kernels import blocks, define, grid, launch  # noqa: E402

EXAMPLES = Path(__file__).parents[3] / "examples"
ONE = "--op double --dtype float32 --shape 256"


@pytest.fixture(autouse=True)
def timer(monkeypatch):
    """A block of 64 is fastest, except that any faulty config is faster still."""
    timer = user.ScriptedTimer(lambda knobs: 1 if knobs.get("FAULT") else 10 + abs(knobs["BLOCK"] - 64))
    monkeypatch.setattr(DeviceProblem, "timer", lambda subject: timer)
    with user.own_registry():
        yield timer


@pytest.fixture
def run(capsys, monkeypatch):
    """Run a command on a pretended GPU, and return its status and all that it printed, on one line."""

    def run(command, worker=False, probes=False):
        with interpreting(), monkeypatch.context() as patch:
            if not worker:
                without_workers(patch)
            if not probes:
                user.without_probes(patch)
            status = main(shlex.split(command))
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


def winners(folder):
    return {str(entry.problem): entry.config["BLOCK"] for entry in saved(folder)}


def with_fault(fault):
    return [*blocks(32, 64), triton.Config({"BLOCK": 128, "FAULT": fault})]


@pytest.mark.triton
def test_winner_goes_from_tuning_through_the_file_to_the_launch(run, config_dir, timer):
    kernel = define(configs=[*blocks(32, 128), *blocks(64, num_warps=2)], shapes=[256], dtypes=["float32"])
    status, said = run("tune --op double", probes=True)
    assert status == 0, said
    assert "no reference" not in said
    (entry,) = saved(config_dir)
    assert (entry.config, entry.time_us, entry.default_us) == (user.stored(64, num_warps=2), 10, 42)
    timer.timed.clear()
    with recording(run=True) as gpu:
        for n in (256, 300, 1025):
            launch(kernel, n)
    assert [(x.grid[0], x.warps, x.arguments["BLOCK"]) for x in gpu.launches] == [
        (4, 2, 64),
        (5, 2, 64),
        (33, 4, 32),
    ]
    assert timer.timed == []
    assert run("check") == (0, "files: 1, entries checked: 1, faults: 0")
    assert "nearest" in run("show --op double --dtype float32 --shape 300")[1]
    assert "BLOCK=64" in run("show")[1]


FAULTS = {
    user.IDLE: "out: element 0 of 256 was never written",
    user.OFF_BY_ONE: "out: element 0 of 256 is",
    user.OVERRUNS: "it wrote outside its tensors",
    user.EDITS_INPUT: "it changed its input x",
    user.SKIPS_TAIL: "on shape [255], out: element 128 of 255 was never written",
}


@pytest.mark.parametrize("reference", [user.doubled, None])
@pytest.mark.parametrize("fault", FAULTS)
def test_config_that_is_fast_but_wrong_is_rejected(run, config_dir, fault, reference):
    define(configs=with_fault(fault), reference=reference)
    status, said = run(f"tune {ONE} --json", probes=fault == user.SKIPS_TAIL)
    assert FAULTS[fault] in said or (fault, reference) == (user.EDITS_INPUT, None)
    if reference or fault == user.OVERRUNS:
        assert (status, winners(config_dir)) == (0, {"double float32 n=256": 64})
        assert ("only checked against each other" in said) == (reference is None)
    elif fault == user.SKIPS_TAIL:  # All agree at this size, and nothing says who is right at a ragged one.
        assert (status, str(saved(config_dir)[0].checked)) == (0, "256")
    else:
        assert (status, saved(config_dir), "configs disagree" in said) == (1, [], True)


def test_finals_build_no_second_set_of_inputs(run, monkeypatch):
    built, in_finals, finals = [], [], Measurer.finals

    def counted(key, dtype, device):
        built.append(device)
        return user.inputs(key, dtype, device)

    def watched(*arguments, **options):
        built.clear()
        timings = finals(*arguments, **options)
        in_finals.append(list(built))
        return timings

    monkeypatch.setattr(Measurer, "finals", watched)
    define(configs=blocks(32, 64), inputs=counted)
    assert run(f"tune {ONE}")[0] == 0
    assert in_finals == [[], []]


def test_output_that_already_holds_the_answer_hides_nothing(run, config_dir):
    def answered(key, dtype, device):
        arguments = user.inputs(key, dtype, device)
        return arguments | {"out": 2 * arguments["x"]}

    define(configs=with_fault(user.IDLE), inputs=answered)
    assert run(f"tune {ONE}")[0] == 0
    assert winners(config_dir) == {"double float32 n=256": 64}


@pytest.mark.parametrize("reference", [lambda args: {"out": args["out"] + args["x"]}, None])
@pytest.mark.parametrize("option", ["restore_value", "reset_to_zero"])
@pytest.mark.triton
def test_kernel_that_works_in_place_is_tuned_on_copies(run, config_dir, timer, option, reference):
    x, out = torch.ones(256), torch.full((256,), 5.0)
    timer.runs = True
    own = {"grid": grid, "x": x, "out": out, "n": 256}
    define(user.accumulate, name="double", inputs=lambda *_: own, reference=reference, **{option: ["out"]})
    status, said = run(f"tune {ONE}")
    assert (status, winners(config_dir)) == (0, {"double float32 n=256": 64}), said
    assert (set(x.tolist()), set(out.tolist())) == ({1}, {5})
    # After two timed runs, as after one.
    assert set(timer.timed[-1]["out"].tolist()) == {6 if option == "restore_value" else 1}


@triton.jit
def double_in_parts(x, out, n, BLOCK: tl.constexpr):
    """Like a split-k product, it adds to its output in some configs and overwrites it in others."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if BLOCK == 64:
        for _ in tl.static_range(2):
            tl.atomic_add(out + i, tl.load(x + i, i < n), i < n)
    else:
        tl.store(out + i, 2 * tl.load(x + i, i < n), i < n)


@pytest.mark.parametrize("reference", [user.doubled, None])
@pytest.mark.parametrize(
    ("make", "sizes", "winner"),
    [(torch.empty, (32, 64), 32), (torch.zeros, (32, 64), 64), (torch.empty, (64, 32), 64)],
)
def test_winner_needs_no_zeros_that_the_program_does_without(run, config_dir, reference, make, sizes, winner):
    def inputs(key, dtype, device):
        return user.inputs(key, dtype, device) | {"out": make(key["n"], device=device)}

    options = {"configs": blocks(*sizes), "reset_to_zero": ["out"], "inputs": inputs, "reference": reference}
    define(double_in_parts, name="double", **options)
    status, said = run(f"tune {ONE} --json")
    assert (status, winners(config_dir)) == (0, {"double float32 n=256": winner}), said
    assert ("a launch doesn't zero it" in said) == (winner == 32)


@pytest.mark.triton
def test_winner_that_triton_refuses_at_a_ragged_size_is_kept(run, config_dir):
    def fits(args):
        if args["BLOCK"] == 64 and args["n"] % 2:
            raise triton.OutOfResources(2, 1, "shared memory")
        return user.HONEST

    define(triton.heuristics({"FAULT": fits})(user.double))
    assert (run(f"tune {ONE}", probes=True)[0], winners(config_dir)) == (0, {"double float32 n=256": 64})


@pytest.mark.parametrize("is_still_set", [True, False])
@pytest.mark.triton
def test_interpreted_kernel_is_never_timed(run, config_dir, timer, monkeypatch, is_still_set):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    define(triton.jit(user.double.fn))
    if not is_still_set:
        monkeypatch.delenv("TRITON_INTERPRET")
    status, said = run(f"tune {ONE}")
    assert (status, saved(config_dir), timer.timed) == (1, [], [])
    assert "TRITON_INTERPRET" in said


@pytest.mark.triton
def test_heuristics_above_a_kernel_are_found_after_the_collector_was_frozen(run, config_dir):
    kernel = triton.heuristics({"n": lambda args: len(args["x"])})(define(inputs=changed(n=None)))
    gc.freeze()
    with mock.patch("foretune.kernels.triton_kernels.tunable_spec.all_objects", all_objects):  # The real one.
        assert (run(f"tune {ONE}")[0], winners(config_dir)) == (0, {"double float32 n=256": 64}), kernel
    assert gc.get_freeze_count()


def test_aliases_and_offsets_survive_copying(run, config_dir):
    def in_place(key, dtype, device):
        x = torch.randn(key["n"] + 3, dtype=dtype, device=device)[3:]
        return {"grid": grid, "x": x, "out": x, "n": key["n"]}

    define(inputs=in_place)
    assert (run(f"tune {ONE}")[0], winners(config_dir)) == (0, {"double float32 n=256": 64})


@pytest.mark.triton
def test_only_configs_that_survive_pruning_are_timed(run, timer):
    def edit(configs, named_args, **kwargs):
        for config in configs:
            config.num_stages = 2
        return [config for config in configs if config.kwargs["BLOCK"] < kwargs["n"]]

    pruning = {"early_config_prune": edit, "perf_model": lambda BLOCK, **others: -BLOCK, "top_k": 2}
    kernel = define(configs=blocks(32, 64, 128, 256), prune_configs_by=pruning)
    assert run(f"tune {ONE}")[0] == run("check")[0] == 0
    assert {(knobs["BLOCK"], knobs["num_stages"]) for knobs in timer.timed} == {(64, 2), (128, 2)}
    with interpreting():
        assert (launch(kernel, 256), kernel.best_config.num_stages, kernel.configs[1].num_stages) == (
            64,
            2,
            3,
        )


@pytest.mark.triton
def test_space_is_searched_within_its_rule_and_the_trials(run, config_dir, timer):
    space = {"BLOCK": [32, 64, 128, 256], "num_warps": [1, 2, 4, 8], "maxnreg": [None, 64]}
    kernel = define(space=space, valid=lambda meta: meta["BLOCK"] < meta["n"])
    assert run(f"tune {ONE} --trials 8")[0] == run("check")[0] == 0
    timed = {(knobs["BLOCK"], knobs["num_warps"], knobs.get("maxnreg")) for knobs in timer.timed}
    assert len(timed) == 8
    assert max(block for block, *_ in timed) < 256
    with interpreting():
        assert launch(kernel, 256) == 64


@triton.jit
def shifted(x, bias, out, n, SIGN: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i, i < n)
    if bias is not None:
        value += tl.load(bias + i, i < n)
    tl.store(out + i, -value if SIGN == "minus" else value, i < n)


def define_shifted():
    def inputs(key, dtype, device):
        bias = key.get("bias", dtype) and torch.ones(key["n"], dtype=key.get("bias", dtype), device=device)
        return user.inputs(key, dtype, device) | {"bias": bias, "SIGN": key["SIGN"]}

    return define(shifted, key=["SIGN", "n"], inputs=inputs, reference=None)


def test_recorded_workload_is_enough_to_rebuild_inputs(run, config_dir, tmp_path):
    kernel, x, workload = define_shifted(), torch.ones(100), tmp_path / "workload.json"
    launches = [(None, "minus"), (x.half(), "minus"), (x, "plus")]

    def blocks_used():
        with interpreting():
            for bias, sign in launches:
                kernel[grid](x, bias, x.clone(), 100, sign)
                yield kernel.best_config.kwargs["BLOCK"]

    with foretune.record(workload):
        assert list(blocks_used()) == [32] * 3
    assert run(f"tune --workload {workload}")[0] == run(f"check --workload {workload}")[0] == 0
    assert list(blocks_used()) == [64] * 3
    assert "shifted float32 SIGN=minus bias=None n=100" in winners(config_dir)


def test_mend_that_check_prints_renews_a_stale_entry(run, config_dir):
    define_shifted()
    assert run("tune --op shifted --dtype fp32:SIGN=minus --shape 100")[0] == 0
    (path,), (entry,) = config_dir.glob("*.json"), saved(config_dir)
    path.write_text(path.read_text().replace(entry.kernel_hash, "older"))
    status, said = run("check --json")
    (fault,) = json.loads(said)["faults"]
    assert (status, fault["kind"]) == (1, "stale")
    assert run(fault["mend"].removeprefix("foretune").replace("--device cuda", ""))[0] == run("check")[0] == 0


def test_missing_tunes_only_when_the_source_has_changed(run, config_dir, timer):
    define()
    run(f"tune {ONE}")
    timer.timed.clear()
    assert (run("tune --missing")[0], timer.timed) == (0, [])
    with user.own_registry():
        define(user.accumulate, name="double", reset_to_zero=["out"], reference=None)
        assert "stale" in run("show")[1]
        assert run("check")[0] == 1
        assert run("tune --missing")[0] == run("check")[0] == 0


def test_interrupted_run_resumes(run, config_dir, timer):
    def interrupt(knobs):
        if knobs["BLOCK"] == 128:
            raise KeyboardInterrupt
        return cost(knobs)

    launched = []
    define(configs=blocks(32, 64, 128, pre_hook=lambda args: launched.append(args["BLOCK"])))
    cost, timer.cost = timer.cost, interrupt
    assert run(f"tune {ONE}")[0] != 0
    assert (saved(config_dir), set(launched)) == ([], {32, 64, 128})
    timer.cost, timer.timed = cost, []
    assert run(f"tune {ONE}")[0] == 0
    # The one that was left, before the leader that it is compared with.
    assert (timer.timed[0]["BLOCK"], winners(config_dir)) == (128, {"double float32 n=256": 64})


def test_tuned_range_serves_all_its_sizes_in_strict_mode(run, config_dir):
    kernel = define(valid=lambda meta: meta["BLOCK"] <= max(meta["n"], 32))
    status, said = run("tune --op double --dtype float32 --shape 60..68", probes=True)
    assert status == 0, said
    assert list(winners(config_dir)) == [f"double float32 n={n}" for n in (60, 68)]
    with interpreting(), foretune.mode("strict"):
        assert [launch(kernel, n) for n in (61, 63, 67)] == [32, 32, 64]
    assert "span: n=64..272" in run("show --op double --dtype float32 --shape 67")[1]
    assert run(f"check {config_dir}") == (0, "files: 1, entries checked: 2, faults: 0")


def test_candidate_that_kills_its_worker_is_outlived(run, config_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    module = tmp_path / "kernels_that_crash.py"
    module.write_text(
        "import os\n"
        "from support.user_kernels import blocks, define, pretend_in_worker\n"
        f"pretend_in_worker({os.getpid()}, lambda knobs: 1000 / knobs['BLOCK'])\n"
        "define(configs=blocks(32) + blocks(128, pre_hook=lambda args: os._exit(7)) + blocks(64))\n"
    )
    status, said = run(f"tune --import {module} {ONE} --json", worker=True)
    assert (status, winners(config_dir)) == (0, {"double float32 n=256": 64}), said
    assert "exited with status 7" in said


def changed(**changes):
    return lambda *args: {k: v for k, v in (user.inputs(*args) | changes).items() if v is not None}


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"inputs": None}, 2, "without inputs="),
        ({"key": ["n", "FAULT"]}, 2, "is [n, FAULT]"),
        ({"inputs": changed(grid=None)}, 1, 'under "grid"'),
        ({"inputs": changed(out=None, ouput=1)}, 1, "lack out"),
        ({"inputs": changed(n=5)}, 1, "built double float32 n=5"),
        ({"inputs": lambda *_: 1 / 0}, 1, "ZeroDivisionError"),
        ({"valid": lambda meta: False}, 1, "no config is valid"),
        ({"reference": lambda args: args["x"]}, 1, "each output by name"),
        ({"reference": lambda args: {"out": args["x"][1:]}}, 1, "the shape [256], not [255]"),
        ({"reference": lambda args: {"out": args["x"]}}, 1, "every candidate failed"),
        ({"reference": None, "configs": with_fault(user.IDLE)[::-1]}, 1, "default config writes nothing"),
    ],
)
def test_kernel_that_cannot_be_tuned_says_why_and_saves_nothing(run, config_dir, options, status, words):
    define(**options)
    found, said = run(f"tune {ONE}")
    assert (found, saved(config_dir)) == (status, [])
    assert words in said


@pytest.mark.triton
def test_rule_that_reads_an_argument_by_position_or_by_keyword_gets_it_from_inputs(run, timer):
    def prune(configs, named, **keywords):
        return [config for config in configs if config.kwargs["BLOCK"] * 4 <= min(named.get("n", 0), keywords["n"])]

    define(prune_configs_by={"early_config_prune": prune})
    assert (run(f"tune {ONE}")[0], {knobs["BLOCK"] for knobs in timer.timed}) == (0, {32, 64})


def test_kernel_that_all_cannot_take_is_named():
    define(inputs=None)
    with pytest.warns(foretune.ForetuneWarning, match="is left out: .*inputs"):
        Selection(["all"]).problems()


def test_tuning_on_a_cpu_is_refused(config_dir, capsys, monkeypatch):
    without_workers(monkeypatch)
    define()
    assert (main(f"tune {ONE} --device cpu".split()), saved(config_dir)) == (1, [])
    assert "tuned on a GPU" in " ".join("".join(capsys.readouterr()).split())


@pytest.mark.parametrize(
    ("example", "op", "shape", "knob", "best"),
    [
        ("matmul", "tiled_matmul", "4x16x16", "TILE_K", 64),
        ("softmax", "row_softmax", "4x8", "ROWS_PER_PROGRAM", 4),
    ],
)
@pytest.mark.triton
def test_example_is_tuned_and_then_compiled_with_its_winner(run, timer, example, op, shape, knob, best):
    names = runpy.run_path(str(EXAMPLES / f"triton_{example}.py"))
    timer.cost = lambda knobs: 10 + abs(knobs[knob] - best)
    status, said = run(f"tune --op {op} --dtype float16 --shape {shape} --json", probes=True)
    assert status == 0, said
    assert "wrong" not in said
    forget_plans()
    a, b = torch.randn(7, 24).half(), torch.randn(24, 30).half()
    with recording(run=True) as gpu:
        if example == "matmul":
            torch.testing.assert_close(names["matmul"](a, b), (a.float() @ b.float()).half())
        else:
            torch.testing.assert_close(names["softmax"](b[:7]), b[:7].softmax(-1))
    assert [x.arguments[knob] for x in gpu.launches] == [best]


def test_examples_run_as_scripts():
    paths = [EXAMPLES / f"triton_{example}.py" for example in ("matmul", "softmax")]
    process = spawn("-c", "import runpy, sys; [runpy.run_path(p, run_name='__main__') for p in sys.argv[1:]]", *paths)
    out, errors = process.communicate()
    assert process.returncode == 0, errors
    assert out.count("matches torch's") == 2 or "Triton 3.6's interpreter can't" in out
