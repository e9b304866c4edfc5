"""Tuning at a launch, with this process as the program."""

import contextlib
import itertools
import json
import mmap
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

import foretune  # noqa: E402
from foretune.autotune.cli import main  # noqa: E402
from foretune.autotune.drivers.program.outcomes import Outcomes  # noqa: E402
from foretune.autotune.drivers.program.session import Session  # noqa: E402
from foretune.autotune.drivers.program.tuner import ProgramTuner  # noqa: E402
from foretune.autotune.targets.base import DeviceProblem  # noqa: E402
from foretune.kernels.configs import lookup  # noqa: E402
from foretune.kernels.configs.config_file import read_config_file, save_entries  # noqa: E402
from support import user_kernels as user  # noqa: E402
from support.in_a_program import tuning_into  # noqa: E402
from support.recording_driver import H100, recording  # noqa: E402
from support.sums import one_tile_sum, total  # noqa: E402
from support.tuning import saved  # noqa: E402
from support.user_kernels import autotuned, blocks, grid, launch  # noqa: E402

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("error::foretune.ForetuneWarning")]

TRITONS_RUN = triton.JITFunction.run


def cost(knobs):
    """A block of 64 and 8 warps are fastest, except that any faulty config is faster still."""
    return 1 if knobs.get("FAULT") else 10 + abs(knobs["BLOCK"] - 64) + (knobs.get("num_warps") != 8)


@pytest.fixture
def tuning(tmp_path_factory, config_dir, monkeypatch, capsys):
    """A block in which launches are tuned. Afterwards, `said` has all that the command would print."""
    monkeypatch.setattr(DeviceProblem, "timer", lambda subject: user.ScriptedTimer(cost))

    with user.patched():
        yield tuning_into(config_dir, tmp_path_factory, capsys)


def winners(folder):
    return [entry.config["BLOCK"] for entry in saved(folder)]


@pytest.mark.parametrize("make", [autotuned, user.define, lambda: user.define(inputs=None, reference=None)])
def test_first_launch_is_tuned_and_then_runs_once_with_the_winner(tuning, config_dir, make):
    kernel = make()
    with tuning():
        assert [launch(kernel, n) for n in (100, 100, 1000)] == [64] * 3
    assert "2 3.91x 0 0" in tuning.said
    with foretune.mode("strict"):
        assert launch(kernel, 100) == 64
        with pytest.raises(foretune.NotTunedError, match="no config was checked for this size"):
            launch(kernel, 120)


def test_programs_tensors_modes_and_random_state_are_untouched(tuning, config_dir):
    kernel = autotuned(blocks(32, 64, pre_hook=lambda args: torch.rand(1)), user.accumulate)
    with tuning(), torch.inference_mode(), torch.device("meta"):
        x, out, state = torch.ones(100, device="cpu"), torch.ones(100, device="cpu"), torch.get_rng_state()
        kernel[grid](x, out, 100)
    assert (set(x.tolist()), set(out.tolist()), winners(config_dir)) == ({1}, {2}, [64])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("fault", [user.IDLE, user.OFF_BY_ONE, user.OVERRUNS, user.EDITS_INPUT, user.SKIPS_TAIL])
def test_differing_config_is_found_though_the_output_already_holds_the_answer(tuning, config_dir, fault):
    x = torch.arange(1.0, 201)
    out = torch.cat([2 * x, x])
    with tuning():
        autotuned([*blocks(32, 64), triton.Config({"BLOCK": 128, "FAULT": fault})])[grid](x, out[:200], 200)
    assert (winners(config_dir), x.tolist(), out[200:].tolist()) == ([], [*range(1, 201)], [*range(1, 201)])
    assert "its configs disagree" in tuning.said


@pytest.mark.parametrize(("unsteady", "winner"), [((64,), 32), ((32, 64), 64)])
def test_config_whose_bits_vary_is_rejected_unless_the_defaults_do_too(tuning, config_dir, unsteady, winner):
    runs = itertools.count()

    def nudge(args):
        args["out"].fill_(next(runs) * 1e-6 * (args["BLOCK"] in unsteady))

    with tuning():
        autotuned(blocks(32, 64, pre_hook=nudge), user.accumulate)[grid](torch.ones(9), torch.zeros(9), 9)
    assert (winners(config_dir), "differ from run to run" in tuning.said) == ([winner], winner == 32), tuning.said


@triton.jit
def partial_sums(x, out, sums, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * 2, i < n)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + i, i < n, other=0)))


def test_warning_names_the_exemption_that_keeps_configs_whose_layouts_differ(tuning, config_dir):
    kernel, x = autotuned(blocks(32, 64), partial_sums), torch.ones(128)
    with tuning():
        kernel[grid](x, torch.empty(128), torch.zeros(4), 128)
    assert winners(config_dir) == [32]
    exemption = tuning.said.partition("give --exempt ")[2].split()[0]
    with tuning(exempt=[exemption.rsplit(":", 1)]):
        kernel[grid](x, torch.empty(128), torch.zeros(4), 128)
    assert (exemption.endswith(":sums"), winners(config_dir), "warning" in tuning.said) == (True, [64], False)


@pytest.mark.parametrize("foreseen", [True, False])
@pytest.mark.any_triton
def test_problem_whose_copies_do_not_fit_is_reported_and_the_program_goes_on(tuning, config_dir, monkeypatch, foreseen):
    def no_room(self):
        raise torch.OutOfMemoryError("CUDA out of memory")

    kernel = autotuned()
    with tuning():
        with monkeypatch.context() as patch:
            if foreseen:
                patch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 1000))
            else:
                patch.setattr("foretune.autotune.verify.guarded.Guarded.copy", no_room)
            assert launch(kernel, 1000) == 32
        assert launch(kernel, 10) == 64
    assert "was not tuned: its copies don't fit" in tuning.said


@triton.jit
def through_table(table, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    out = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(out + i, tl.load(out + i, i < n) + 1, i < n)


def test_kernel_that_reaches_tensors_by_their_addresses_is_not_tried_on_them(tuning):
    # A mapping has a high address, as a GPU's memory has. Some builds of Python have their heap at a low one.
    out = torch.frombuffer(mmap.mmap(-1, 9 * 4), dtype=torch.float32)
    with tuning():
        autotuned(kernel=through_table)[grid](torch.tensor([out.data_ptr()]), 9)
    assert (out.tolist(), "table seems to hold the address" in tuning.said) == ([1] * 9, True)


def test_our_own_op_is_tuned_once_for_near_sizes(tmp_path, config_dir, monkeypatch):
    session = Session(run=tmp_path.name, path=str(tmp_path), steps=str(tmp_path), out=str(config_dir), trials=1)
    monkeypatch.setattr(lookup, "tuner", ProgramTuner(session))
    with foretune.mode("strict"):
        assert [foretune.relu(torch.ones(n)).sum() for n in (64, 70)] == [64, 70]
    Outcomes(session).save()
    assert [str(entry.problem) for entry in saved(config_dir)] == ["relu float32 64"]


def test_op_narrows_the_run_and_reaches_a_plain_kernel(tuning, config_dir):
    with tuning(ops=["accum*", "nothing"]):
        assert launch(autotuned(), 9) == 32
        user.accumulate[(1,)](torch.ones(9), out := torch.ones(9), 9, BLOCK=16, num_warps=2)
    assert saved(config_dir), tuning.said
    [entry] = saved(config_dir)
    assert (entry.problem.op, entry.config["num_warps"]) == ("support.user_kernels.accumulate", 8)
    assert (out.tolist(), entry.default_us) == ([2] * 9, 59)
    assert "--op nothing matches no kernel" in tuning.said


@pytest.mark.any_triton
def test_missing_leaves_current_entries_alone(tuning):
    kernel = autotuned()
    with tuning():
        launch(kernel, 9)
    with tuning(missing=True):
        launch(kernel, 9)
    assert "nothing is missing" in tuning.said


def test_review_commands_read_the_entries_and_judge_only_what_they_can(
    tuning, config_dir, tmp_path, capsys, monkeypatch
):
    def run(*words):
        return main([*map(str, words)]), "".join(capsys.readouterr())

    monkeypatch.setattr(user, "in_a_library", kernel := autotuned(), raising=False)
    with tuning():
        launch(kernel, 9)
    path, name = config_dir / H100.file_name, "support.user_kernels.in_a_library"
    [shown] = json.loads(run("show", "--op", "in_a_*", "--json")[1])["entries"]
    assert (shown["op"], shown["state"]) == (name, "current")
    assert run("merge", path, "--out", tmp_path)[0] == 0
    user.save(tmp_path, {(problem := saved(config_dir)[0].problem): user.stored(128)})
    assert name in run("diff", path, tmp_path / path.name)[1]
    assert run("report", path, "--out", tmp_path / "report")[0] == 0
    assert "in_a_library" in next(Path(tmp_path, "report").glob("*.md")).read_text()
    warnings.simplefilter("default", foretune.ForetuneWarning)
    # Where the library sees another device, it has other configs.
    kernel.configs = blocks(16, 32)
    with user.own_registry():
        status, said = run("check")
        assert (status, "not among the kernel's configs" in said, "-- COMMAND" in said) == (1, True, True)
        monkeypatch.setattr("foretune.kernels.backends.gpu.targets.identify", lambda device: replace(H100, units=1))
        status, said = run("check")
    assert (status, f'"{problem.op}" can\'t be judged' in said, "faults: 0" in said) == (0, True, True)


def test_configs_are_compiled_together_before_any_but_the_default_runs(tuning, config_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, compiled_at = autotuned(kernel=triton.jit(user.double.fn)), []
    with recording(run=True) as gpu, tuning(), monkeypatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", TRITONS_RUN)
        patch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **_: compiled_at.append(len(gpu.launches)))
        assert launch(kernel, 100) == 64
    ran_before = [{each.arguments["BLOCK"] for each in gpu.launches[:count]} for count in compiled_at]
    assert ran_before == [set(), {32}, {32}]


@pytest.mark.parametrize("make", [autotuned, user.define])
def test_sizes_that_the_key_leaves_out_follow_the_rule(tuning, config_dir, monkeypatch, make):
    times = {32: {32: 30, 64: 10.5, 128: 10}, 1024: {32: 10, 64: 10.5, 128: 30}}
    timer = lambda subject: user.ScriptedTimer(lambda knobs: times[subject.problem.shape[0]][knobs["BLOCK"]])  # noqa: E731
    monkeypatch.setattr(DeviceProblem, "timer", timer)
    kernel = make(key=[])
    with tuning():
        assert [launch(kernel, n) for n in times] == [128, 32]
    with foretune.mode("strict"):
        assert [launch(kernel, n) for n in (6, 60, 400, 5000)] == [128, 128, 32, 32]


@pytest.mark.any_triton
def test_show_explains_the_choice_for_a_kernel_that_is_known_only_by_its_entries(tuning, capsys, monkeypatch):
    times = {32: {32: 30, 64: 20, 128: 10}, 1024: {32: 10, 64: 20, 128: 30}}
    timer = lambda subject: user.ScriptedTimer(lambda knobs: times[subject.problem.shape[0]][knobs["BLOCK"]])  # noqa: E731
    monkeypatch.setattr(DeviceProblem, "timer", timer)
    with user.own_registry():
        kernel = autotuned(key=[])
        with tuning():
            assert [launch(kernel, n) for n in times] == [128, 32]
        served = [launch(kernel, n) for n in (20, 60, 400)]
    shapes = ("--shape=32x32x1", "--shape=64x64x1", "--shape=512x512x1")
    assert main(["show", "--op", "double*", "--dtype", "fp32", *shapes, "--json"]) == 0
    choices = json.loads(capsys.readouterr().out)["choices"]
    assert [choice["config"]["BLOCK"] for choice in choices] == served
    assert [choice["source"] for choice in choices] == ["exact", "nearest", "nearest"]
    assert main(["show", "--op", "double*", "--shape", "90"]) == 2
    assert 'such as "n<=32 numel<=32 grid<=1"' in capsys.readouterr().err


@pytest.mark.parametrize("runs", [[(20, 800), (90,)], [(20, 800), (20, 90, 800)]])
@pytest.mark.any_triton
def test_config_that_failed_at_one_size_stays_out_of_the_rule(tuning, config_dir, runs):
    def fail(args):
        assert args["n"] != 800

    kernel = autotuned([*blocks(32, 128), triton.Config({"BLOCK": 64}, pre_hook=fail)])
    for sizes in runs:
        with tuning(missing=True):
            for n in sizes:
                launch(kernel, n)
    assert winners(config_dir) == [64, 64, 32]
    (rule,) = read_config_file(config_dir / H100.file_name).rules.values()
    assert [config["BLOCK"] for config in rule.configs] == [32]


@pytest.mark.any_triton
def test_config_leaves_the_rule_when_tuning_again_finds_it_failing_and_returns_when_it_passes(
    tuning, config_dir, monkeypatch
):
    def fail(args):
        assert args["n"] not in failing

    times = {20: {32: 30, 64: 10}, 800: {32: 10, 64: 30}}
    timer = lambda subject: user.ScriptedTimer(lambda knobs: times[subject.problem.shape[0]][knobs["BLOCK"]])  # noqa: E731
    monkeypatch.setattr(DeviceProblem, "timer", timer)
    kernel, failing, kept = autotuned([*blocks(32), triton.Config({"BLOCK": 64}, pre_hook=fail)]), [], []
    for failing[:] in ([], [800], []):
        with tuning():
            assert [launch(kernel, n) for n in times] == [64, 32]
        (rule,) = read_config_file(config_dir / H100.file_name).rules.values()
        kept.append({config["BLOCK"] for config in rule.configs})
    assert kept == [{32, 64}, {32}, {32, 64}]


@pytest.mark.any_triton
def test_after_the_deadline_the_program_runs_on_untuned_and_is_told_what_was_left(tuning, config_dir):
    kernel = autotuned()
    with tuning(deadline=0.0):
        assert launch(kernel, 100) == 32
    assert (winners(config_dir), "the budget is spent" in tuning.said) == ([], True)


@pytest.mark.parametrize("key", [["n"], []])
@pytest.mark.any_triton
def test_config_that_one_run_found_wrong_is_not_served_after_another_tunes_a_new_size(tuning, key):
    reference = lambda args: {"out": args["x"].sum(0, keepdim=True)}  # noqa: E731
    kernel = foretune.tunable(blocks(64, 256, 1024), key=key, reference=reference)(one_tile_sum)
    for n in (200, 30):
        with tuning():
            assert total(kernel, n) == n
    with pytest.warns(foretune.ForetuneWarning) if key else contextlib.nullcontext():
        assert [total(kernel, n) for n in (30, 65, 100, 200)] == [30, 65, 100, 200]


@pytest.mark.any_triton
def test_dispute_keeps_the_keys_other_entries_to_their_own_sizes(tuning):
    kernel = autotuned(blocks(1024, 256, 64), one_tile_sum, key=[])
    with tuning():
        assert [total(kernel, n) for n in (30, 200)] == [30, 200]
    with pytest.warns(foretune.ForetuneWarning, match="default config"):
        assert [total(kernel, n) for n in (30, 100, 200)] == [30, 100, 200]
    with foretune.mode("strict"), pytest.raises(foretune.NotTunedError, match="the configs disagree"):
        total(kernel, 100)


def test_plain_kernel_that_was_edited_runs_with_its_callers_options(tuning, config_dir):
    def warps():
        with user.patched() as launches:
            user.accumulate[(1,)](torch.ones(9), torch.ones(9), 9, BLOCK=16, num_warps=1)
        return launches[-1]["num_warps"]

    with tuning(ops=["accumulate"]):
        user.accumulate[(1,)](torch.ones(9), torch.ones(9), 9, BLOCK=16, num_warps=1)
    assert warps() == 8
    save_entries(config_dir, H100, [replace(saved(config_dir)[0], kernel_hash="older")])
    with pytest.warns(foretune.ForetuneWarning, match="code has changed"):
        assert warps() == 1


@pytest.mark.any_triton
def test_new_problem_neither_reads_nor_writes_the_file_whose_size_would_set_its_cost(tuning, config_dir, monkeypatch):
    kernel, work = autotuned(), []
    for count in (1, 200):
        user.save(config_dir, {user.sized(kernel, 10**6 + n): user.stored(32) for n in range(count)})
        with tuning():
            launch(kernel, 10 + count % 7)
            with monkeypatch.context() as patch:
                for module in ("config_file", "in_force"):
                    reader = f"foretune.kernels.configs.{module}.read_config_file"
                    patch.setattr(reader, lambda path: work.append(path))
                assert [launch(kernel, n + count % 7) for n in (20, 30)] == [64, 64]
    assert (work, len(saved(config_dir))) == ([], 206)


@pytest.mark.any_triton
def test_partial_sums_that_are_all_zero_are_no_dispute(tuning, config_dir):
    with tuning():
        autotuned(blocks(32, 64), partial_sums)[grid](torch.zeros(128), torch.empty(128), torch.ones(4), 128)
    assert (winners(config_dir), "rejected (layout)" in tuning.said) == ([32], True)


@pytest.mark.any_triton
def test_partial_sums_with_other_totals_are_a_dispute(tuning, config_dir):
    def spoil(args):
        args["x"][0] += 5 * (args["BLOCK"] == 64)

    kernel = autotuned(blocks(32, 64, pre_hook=spoil), partial_sums)
    with tuning(exempt=[("partial_sums*", "out")]):
        kernel[grid](torch.ones(128), torch.empty(128), torch.zeros(4), 128)
    assert (winners(config_dir), "its configs disagree" in tuning.said) == ([], True)
