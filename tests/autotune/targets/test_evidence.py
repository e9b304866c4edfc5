"""A config of another's kernel runs only where it was checked, and never after it was found wrong."""

import shlex
import warnings
from dataclasses import replace

import pytest
import torch

triton = pytest.importorskip("triton")

import foretune  # noqa: E402
from foretune.autotune.cli import main  # noqa: E402
from foretune.autotune.targets.base import DeviceProblem  # noqa: E402
from foretune.kernels import errors  # noqa: E402
from foretune.kernels.configs.config_file import read_config_file, save_entries  # noqa: E402
from foretune.kernels.configs.workload import add_to_workload  # noqa: E402
from foretune.kernels.factory import forget_plans  # noqa: E402
from foretune.kernels.problem import Problem  # noqa: E402
from support import sums  # noqa: E402
from support import user_kernels as user  # noqa: E402
from support.recording_driver import H100, interpreting  # noqa: E402
from support.sums import looping_sum, one_tile_sum, total, whole_tiles_sum  # noqa: E402
from support.tuning import saved, without_workers  # noqa: E402
from support.user_kernels import blocks  # noqa: E402


@pytest.fixture(autouse=True)
def timer(monkeypatch):
    """A block of 64 is fastest."""
    timer = user.ScriptedTimer(lambda knobs: 10 + abs(knobs["BLOCK"] - 64))
    monkeypatch.setattr(DeviceProblem, "timer", lambda subject: timer)
    without_workers(monkeypatch)
    monkeypatch.setattr(errors, "_warned", set())
    with user.own_registry(), interpreting():
        yield timer


@pytest.fixture
def run(capsys):
    def run(command):
        status = main(shlex.split(command))
        forget_plans()
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


def tune(*sizes):
    return "tune --op total --dtype float32" + "".join(f" --shape {size}" for size in sizes)


def inputs(key, dtype, device):
    x = torch.rand(key["n"], device=device) + 1
    return {"grid": (1,), "x": x, "out": torch.empty(1, device=device), "n": key["n"]}


def define(kernel, sizes=(1024, 256, 64), **options):
    foretune.kernels.ops.registry.unregister("total")
    usual = {"key": ["n"], "inputs": inputs, "reference": lambda args: {"out": args["x"].sum(0, keepdim=True)}}
    return foretune.tunable(blocks(*sizes), name="total", **usual | options)(kernel)


def served(kernel, n, mode="tuned"):
    """The block that gave the right sum."""
    with foretune.mode(mode):
        assert total(kernel, n) == n
    return kernel.best_config.kwargs["BLOCK"]


def refused(kernel, n):
    with foretune.mode("strict"), pytest.raises(foretune.NotTunedError) as error:
        total(kernel, n)
    return str(error.value)


def rejected(folder):
    (path,) = folder.glob("*.json")
    return {(each.kind, each.config.get("BLOCK")) for each in read_config_file(path).rejections}


@pytest.mark.filterwarnings("ignore::foretune.ForetuneWarning")
class TestSpans:
    @pytest.mark.triton
    def test_one_tile_config_serves_up_to_its_edge_and_no_further(self, run):
        kernel = define(one_tile_sum)
        status, said = run(tune(32, 64))
        assert (status, "serves only 1..64: on shape [65]" in said) == (0, True)
        assert [served(kernel, n, "strict") for n in (1, 32, 47, 64)] == [64] * 4
        refused(kernel, 65)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert [served(kernel, n) for n in (65, 66, 1000)] == [1024] * 3
        assert len(caught) == 1

    @pytest.mark.parametrize("reference", [{}, {"reference": None}])
    def test_kernel_that_needs_whole_tiles_lends_no_block_between_its_sizes(self, run, reference):
        kernel = define(whole_tiles_sum, (16, 32, 64), **reference)
        assert run(tune(128, 256))[0] == 0
        assert [served(kernel, n) for n in (128, 144, 160, 256)] == [64, 16, 16, 64]
        refused(kernel, 144)

    def test_without_a_reference_a_span_ends_where_the_configs_disagree(self, run, config_dir):
        kernel = define(one_tile_sum, (64, 256, 1024), reference=None)
        assert run(tune(40))[0] == 0
        assert (str(saved(config_dir)[0].checked), rejected(config_dir)) == ("1..64", set())
        refused(kernel, 65)

    def test_lost_tail_is_found_where_random_values_would_hide_it(self, run, config_dir):
        define(sums.one_tile_max, reference=lambda args: {"out": args["x"].amax(0, keepdim=True)})
        assert run(tune(32, 66))[0] == 0
        found = [(entry.config["BLOCK"], str(entry.checked)) for entry in saved(config_dir)]
        assert found == [(64, "1..64"), (256, "1..256")]

    def test_fault_that_needs_two_axes_to_differ_narrows_the_span(self, run, config_dir):
        define(sums.tile_a_row_sum, (256, 64), key=["m", "n"], inputs=lambda key, *rest: inputs(key, *rest) | key)
        assert run(tune("4x64"))[0] == 0
        assert str(saved(config_dir)[0].checked) == "1..4x1..64"

    def test_default_that_a_probe_outgrew_gives_way_only_from_that_size_on(self, run, config_dir):
        kernel = define(one_tile_sum, (64, 256, 1024))
        run(tune(32))
        assert [served(kernel, n, "default") for n in (64, 65, 200)] == [64, 256, 256]

    def test_well_written_kernel_is_tuned_between_below_and_near_its_sizes(self, run):
        kernel = define(looping_sum)
        assert run(tune(8, 512))[0] == 0
        assert {served(kernel, n, "strict") for n in (1, 9, 100, 333, 513, 2048)} == {64}
        refused(kernel, 2049)

    def test_probe_that_spoils_the_worker_only_ends_the_span(self, run, config_dir):
        def small_inputs(key, dtype, device):
            if key["n"] > 200:
                raise MemoryError
            return inputs(key, dtype, device)

        define(looping_sum, inputs=small_inputs)
        assert run(tune(100))[0] == 0
        assert (str(saved(config_dir)[0].checked), rejected(config_dir)) == ("1..100", set())

    def test_workload_gets_an_entry_for_each_size_that_no_span_holds(self, run, config_dir, tmp_path):
        define(whole_tiles_sum, (16, 32, 64))
        add_to_workload(tmp_path / "w.json", {Problem("total", "float32", (n,)): 1 for n in (128, 192)})
        assert run(tune(192))[0] == 0
        assert run(f"check --workload {tmp_path / 'w.json'}")[0] == 1
        assert run(f"tune --missing --workload {tmp_path / 'w.json'}")[0] == 0
        assert run(f"check --workload {tmp_path / 'w.json'}")[0] == 0

    def test_entry_without_a_span_serves_its_own_size_until_missing_probes_it(self, run, config_dir):
        kernel = define(looping_sum)
        run(tune(100))
        save_entries(config_dir, H100, [replace(saved(config_dir)[0], checked=None)])
        assert (served(kernel, 100, "strict"), served(kernel, 101), run("check")[0]) == (64, 1024, 0)
        assert (run("tune --missing")[0], served(kernel, 101, "strict")) == (0, 64)


@pytest.mark.filterwarnings("ignore::foretune.ForetuneWarning")
class TestRejections:
    def test_wrong_default_is_never_served_after_further_runs_and_merges(self, run, config_dir, tmp_path):
        kernel = define(one_tile_sum, (64, 256, 1024))
        assert run(f"{tune(200)} --out {tmp_path / 'first'}")[0] == 0
        assert run(f"merge {tmp_path / 'first'} --out {config_dir}")[0] == run(tune(10))[0] == run(tune(200))[0] == 0
        assert ("wrong", 64) in rejected(config_dir)
        assert [served(kernel, n, mode) for n, mode in ((150, "tuned"), (200, "default"), (900, "tuned"))] == [
            256,
            256,
            1024,
        ]

    def test_config_that_was_wrong_is_not_tried_again_at_that_size(self, run, timer):
        launched = []
        define(one_tile_sum, pre_hook=lambda args, **_: launched.append((args["BLOCK"], args["n"])))
        run(tune(200))
        launched.clear()
        run(tune(200))
        assert (256, 200) in launched
        assert (64, 200) not in launched

    def test_launch_raises_where_every_config_is_wrong_until_a_mended_reference_passes_them(self, run, config_dir):
        kernel = define(looping_sum, reference=lambda args: {"out": args["x"][:1]})
        assert run(tune(100))[0] == 1
        with pytest.raises(foretune.NotTunedError, match=r"every config .* has given a wrong result"):
            total(kernel, 100)
        kernel = define(looping_sum)
        assert (run(tune(100))[0], served(kernel, 100), rejected(config_dir)) == (0, 64, set())

    def test_entry_comes_back_once_a_mistaken_reference_is_mended(self, run):
        define(looping_sum)
        run(tune(100))
        define(looping_sum, reference=lambda args: {"out": args["x"][:1]})
        assert run(tune(100))[0] == run("check")[0] == 1
        kernel = define(looping_sum)
        assert (run("tune --missing")[0], served(kernel, 100, "strict")) == (0, 64)

    def test_outputs_with_equal_totals_are_no_partial_sums(self, run, config_dir):
        def rows(*arguments):
            return (given := inputs(*arguments)) | {"out": torch.empty_like(given["x"])}

        define(sums.one_tile_shares, (64, 256), inputs=rows, reference=None)
        assert (run(tune(128))[0], saved(config_dir)) == (1, [])

    def test_configs_that_disagree_are_named_by_group_and_nothing_is_saved(self, run, config_dir):
        kernel = define(one_tile_sum, (64, 256, 1024), reference=None)
        status, said = run(tune(200))
        assert (status, saved(config_dir), rejected(config_dir)) == (1, [], {("disputed", 256), ("disputed", 1024)})
        first, second = (part.partition("]")[0] for part in said.partition("one bracket agree")[2].split("[")[1:3])
        assert (first.count("BLOCK="), "BLOCK=64" in first) == (1, True)
        assert ("BLOCK=256" in second, "BLOCK=1024" in second) == (True, True)
        refused(kernel, 200)
        assert (run(f"{tune(200)} --trials 1")[0], saved(config_dir)) == (1, [])

    def test_damaged_rejection_is_never_passed_over(self, run, config_dir):
        define(one_tile_sum)
        run(tune(200))
        (path,) = config_dir.glob("*.json")
        path.write_text(path.read_text().replace('"kind"', '"knid"'))
        status, said = run("check")
        assert (status, 'a rejected config: "kind" is missing' in said) == (1, True)


class TestEdits:
    def test_entry_for_other_code_serves_nothing_until_it_is_checked_again(self, run, config_dir):
        define(looping_sum)
        run(tune(1000))
        kernel = define(one_tile_sum)
        with pytest.warns(foretune.ForetuneWarning, match="code has changed"):
            assert served(kernel, 1000) == 1024
        assert "code has changed" in refused(kernel, 1000)
        assert (run("tune --missing")[0], served(kernel, 1000, "strict")) == (0, 1024)

    def test_config_that_is_still_good_after_an_edit_takes_only_a_short_search(self, run, config_dir):
        kernel = define(looping_sum, [2**n for n in range(4, 13)])
        run(tune(100))
        save_entries(config_dir, H100, [replace(saved(config_dir)[0], kernel_hash="older")])
        status, said = run("tune --missing --json")
        assert (status, '"trials": 5' in said, served(kernel, 100, "strict")) == (0, True, 64)

    @pytest.mark.parametrize("edit", ["heuristic", "key", "valid"])
    def test_edit_around_the_kernels_body_counts_too(self, run, edit):
        def build(is_edited):
            first = lambda args: 0  # noqa: E731
            second = lambda args: 0 * args["n"]  # noqa: E731
            kernel = triton.heuristics({"FAULT": second if is_edited and edit == "heuristic" else first})(user.double)
            valid = None if is_edited and edit == "valid" else lambda meta: meta["n"] > 0
            return user.define(kernel, valid=valid, key=["n", "x"] if is_edited and edit == "key" else ["n"])

        build(False)
        assert run("tune --op double --dtype float32 --shape 8")[0] == 0
        build(False)
        assert run("check")[0] == 0
        build(True)
        assert run("check")[0] == 1

    def test_entry_for_old_code_hides_no_current_one_in_a_later_folder(self, run, config_dir, tmp_path, monkeypatch):
        kernel = define(looping_sum)
        run(tune(100))
        save_entries(tmp_path, H100, [replace(saved(config_dir)[0], kernel_hash="older")])
        monkeypatch.setenv("FORETUNE_CONFIG_DIR", f"{tmp_path}:{config_dir}")
        assert [served(kernel, n, "strict") for n in (100, 120)] == [64, 64]

    def test_new_compiler_alone_changes_nothing(self, run, config_dir):
        kernel = define(looping_sum)
        run(tune(100))
        save_entries(config_dir, H100, [replace(saved(config_dir)[0], compiler="triton 1.0")])
        assert served(kernel, 120, "strict") == 64

    @pytest.mark.parametrize("is_imported", [True, False])
    def test_merge_never_replaces_an_entry_with_one_for_old_code(self, run, config_dir, tmp_path, is_imported):
        define(looping_sum)
        run(tune(100))
        (fresh,) = saved(config_dir)
        old = replace(fresh, config=user.stored(256), kernel_hash="older", time_us=1.0, compiler="triton 99")
        path = save_entries(tmp_path / "old", H100, [old])
        if not is_imported:
            foretune.kernels.ops.registry.unregister("total")
        assert (run(f"merge {path} --out {config_dir}")[0], saved(config_dir)) == (0, [fresh])
        status, said = run(f"merge {path} {config_dir} --out {tmp_path / 'both'}")
        assert (status, saved(tmp_path / "both")) == ((0, [fresh]) if is_imported else (1, []))
        assert ("--import" in said) != is_imported
