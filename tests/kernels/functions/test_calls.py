"""Defining a tunable function, tuning it with `inputs`, and the knobs that calls then get."""

import pickle
import random
import runpy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import foretune
from foretune.autotune.cli import main
from foretune.kernels.configs.workload import read_workload
from foretune.kernels.errors import DefinitionError
from foretune.kernels.triton_kernels.source import python_hash
from support import functions
from support.forking import fork_workers
from support.functions import rows, takes
from support.tuning import saved

TUNE = "tune --device cpu --dtype float32 --op"


def define(**options):
    """A chunk of 16 is fastest, and so is the way "b". `seen` has each call's knobs."""
    seen = {}

    @foretune.tunable(**{"space": {"chunk": [4, 16], "way": ["a", "b"]}, "key": ["x"], "inputs": rows} | options)
    def double(x, shift=None, chunk=4, *, way="a"):
        takes(100 / chunk + 10 * (way == "a"))
        seen.update(chunk=chunk, way=way)
        return torch.cat([2 * part for part in x.split(chunk)])

    def knobs(*args, **kwargs):
        torch.testing.assert_close(double(*args, **kwargs), 2 * args[0])
        return seen["chunk"], seen["way"]

    return knobs


def test_calls_get_the_winner_where_it_was_checked_and_the_default_elsewhere(command, config_dir):
    knobs = define()
    assert knobs(torch.ones(20)) == (4, "a")
    assert command(TUNE, "double", "--shape", "20")[0] == 0
    [entry] = saved(config_dir)
    assert (str(entry.problem), str(entry.checked)) == ("double float32 backward=False shift=None x=20", "1..80")
    assert {knobs(torch.ones(size)) for size in (1, 20, 33, 80)} == {(16, "b")}
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(define(name="other"), [torch.ones(20)])) == {(4, "a")}
        assert set(pool.map(knobs, map(torch.ones, range(1, 50)))) == {(16, "b")}
    x = torch.ones(20)
    unchecked = [torch.ones(81), x.double(), x.view(4, 5), x.clone().requires_grad_(), x[:0]]
    assert {*map(knobs, unchecked), knobs(x, 1)} == {(4, "a")}
    for context in (torch.autocast("cpu"), foretune.mode("default"), foretune.mode("torch")):
        with context:
            assert knobs(x) == (4, "a")
    with torch.no_grad():
        assert knobs(x.clone().requires_grad_()) == (16, "b")
    assert command("check", config_dir)[0] == 0
    assert "chunk=16" in command("show --device cpu --op double --dtype float32 --shape 33")[1]
    assert foretune.warmup("cpu", ops="double") == 1


def test_a_given_knob_stays_and_the_others_are_tuned_for_it(command):
    knobs, x = define(), torch.ones(20)
    command(TUNE, "double", "--shape", "20")
    assert (knobs(x, way="a"), knobs(x, None, 7), knobs(x, None, 4)) == ((4, "a"), (7, "a"), (4, "a"))
    assert command("tune --device cpu --op double --dtype float32:way=a --shape 20")[0] == 0
    assert (knobs(x, way="a"), knobs(x, way="b"), knobs(x)) == ((16, "a"), (4, "b"), (16, "b"))
    with foretune.mode("strict"):
        assert knobs(torch.ones(999), chunk=3, way="c") == (3, "c")


@pytest.mark.parametrize(
    "call",
    [
        lambda knobs: knobs(torch.ones(3, 5)),
        lambda knobs: knobs(torch.ones(6, requires_grad=True)),
        lambda knobs: torch.autocast("cpu")(knobs)(torch.ones(6)),
        lambda knobs: knobs(torch.ones(6), way="a"),
    ],
    ids=["matrix", "gradient", "autocast", "given knob"],
)
def test_strict_mode_names_the_command_that_satisfies_it(command, call):
    knobs = define(probe=[])
    with foretune.mode("strict"):
        with pytest.raises(foretune.NotTunedError) as error:
            call(knobs)
        assert command("tune --device cpu --op", *str(error.value).split("--op")[1].strip("`").split())[0] == 0
        assert call(knobs)[0] == 16


def test_a_range_gives_each_size_the_config_that_wins_near_it(command):
    seen = []

    @foretune.tunable(space={"way": ["few", "many"]}, key=["x"], inputs=rows)
    def ranged(x, way="few"):
        seen.append(way)
        takes(len(x) if way == "few" else 6)
        return x + 1

    assert command(TUNE, "ranged", "--shape", "1..16", "--budget", "10m")[0] == 0
    seen.clear()
    with foretune.mode("strict"):
        ranged(torch.ones(3)), ranged(torch.ones(14))
    assert seen == ["few", "many"]


def test_a_config_that_loses_a_ragged_tail_is_found_by_probing(command, config_dir):
    @foretune.tunable(space={"chunk": [1, 8]}, key=["x"], inputs=rows)
    def largest(x, chunk=1):
        takes(10 / chunk)
        return x[: max(len(x) // chunk, 1) * chunk].max()

    assert "chunk=8" in command(TUNE, "largest", "--shape", "64")[1]
    assert [entry.config for entry in saved(config_dir)] == [{"chunk": 1}]


def test_valid_keeps_a_config_from_sizes_within_its_span(command):
    knobs = define(valid=lambda meta: meta["chunk"] == 4 or meta["x"] % 2 == 0)
    command(TUNE, "double", "--shape", "20")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [knobs(torch.ones(size))[0] for size in (20, 21, 22)] == [16, 4, 16]


def test_a_reference_in_a_wider_dtype_can_reject_the_default(command, config_dir):
    @foretune.tunable(space={"by": [2, 3]}, key=["x"], inputs=rows, reference=lambda x: x.double() * 3, probe=[])
    def triple(x, by=2):
        takes(by)
        return x * by

    assert command(TUNE, "triple", "--shape", "5")[0] == 0
    assert triple(torch.ones(5)).tolist() == [3] * 5
    with pytest.raises(foretune.NotTunedError, match="default config was found wrong"):
        triple(torch.ones(6))


def test_the_kernels_that_the_winner_launches_are_tuned_after_it(command, config_dir):
    @foretune.tunable(space={"by": [1, 2]}, key=["x"], inputs=rows, probe=[])
    def inner(x, by=1):
        return x + 1

    @foretune.tunable(space={"chunk": [2, 4, 8]}, key=["x"], inputs=rows, probe=[])
    def outer(x, chunk=2):
        result = torch.cat([inner(part) for part in x.split(chunk)])
        takes(1 + abs(chunk - 4))
        return result

    assert command(TUNE, "outer", "--shape", "16")[0] == 0
    assert [(entry.problem.op, entry.problem.shape) for entry in saved(config_dir)] == [
        ("inner", (4,)),
        ("outer", (16,)),
    ]


def test_inputs_that_are_not_contiguous_are_probed_down_to_one_row(command):
    knobs = define(inputs=lambda key, dtype, device: {"x": torch.randn(key["x"], 2, device=device)[:, 0]})
    assert "strided=x" in command(TUNE, "double", "--shape", "4")[1]
    assert [knobs(x)[0] for x in (torch.ones(2, 2)[:, 0], torch.ones(2))] == [16, 4]


def test_warm_up_leaves_the_random_streams_alone(command):
    @foretune.tunable(space={"by": [1, 2]}, inputs=lambda *_: {"x": torch.randn(3) * random.random()})
    def noisy(x, by=1):
        return x + torch.rand(3)

    assert command(TUNE, "noisy")[0] == 0
    before = torch.get_rng_state().tolist(), random.getstate()
    assert foretune.warmup("cpu", ops="noisy") == 1
    assert (torch.get_rng_state().tolist(), random.getstate()) == before


def test_a_recorded_workload_tunes_it(command, tmp_path):
    knobs = define(probe=[])
    with foretune.record(tmp_path / "calls.json"):
        knobs(torch.ones(9)), knobs(torch.ones(9))
    assert list(read_workload(tmp_path / "calls.json").values()) == [2]
    assert command("tune --device cpu --workload", tmp_path / "calls.json")[0] == 0
    assert knobs(torch.ones(9)) == (16, "b")


@pytest.mark.parametrize(
    ("old", "new", "chunk"),
    [("# why", "# a new comment", 2), ("x + 1", "x + 2", 1), ("SCALE = 2", "SCALE = 3", 1), ("* SCALE", "/ SCALE", 1)],
)
def test_an_edit_to_it_or_its_helpers_ends_its_entries(command, tmp_path, old, new, chunk):
    source = """
import foretune
from support.functions import rows, takes
seen = []
SCALE = 2
def helper(x):
    return x * SCALE  # why
@foretune.tunable(space={"chunk": [1, 2]}, key=["x"], inputs=rows, probe=[])
def edited(x, chunk=1):
    takes(1 / chunk), seen.append(chunk)
    return helper(x + 1)
"""
    for name, text in (("before.py", source), ("after.py", source.replace(old, new))):
        (tmp_path / name).write_text(text)
    runpy.run_path(tmp_path / "before.py")
    command(TUNE, "edited", "--shape", "3")
    with pytest.warns(foretune.ForetuneWarning, match="share the name"):
        after = runpy.run_path(tmp_path / "after.py")
    after["edited"](torch.ones(3))
    assert after["seen"] == [chunk]


@pytest.mark.parametrize("number", range(1, 7))
def test_an_edit_is_noticed_through_tables_wrappers_defaults_and_methods(tmp_path, number):
    source = """
import functools
def listed(x): return x + 1
def bound(x): return x + 2
@functools.cache
def cached(): return 3
WAYS, SIZES, partly = {"a": listed}, (4,), functools.partial(bound)
class Block:
    def helper(self): return 5
    def forward(self, x, scale=6): return WAYS["a"](x) + partly(x) + cached() + self.helper() + SIZES[0] * scale
"""
    hashes = set()
    for place, text in enumerate((source, source, source.replace(str(number), "7"))):
        (path := tmp_path / f"{place}.py").write_text(text)
        exec(compile(text, path, "exec"), scope := {"__name__": "edited"})
        hashes.add(python_hash(scope["Block"].forward))
    assert len(hashes) == 2


def test_configs_that_are_wrong_raise_or_crash_are_rejected_and_named(config_dir, monkeypatch, capfd):
    fork_workers(monkeypatch)
    assert main([*TUNE.split(), "fragile", "--shape", "5"]) == 0
    said = " ".join("".join(capfd.readouterr()).split())
    for words in ("way=wrong", "its result: element", "way=raises", "KeyError", "way=crashes", "(crash)"):
        assert words in said
    assert [entry.config for entry in saved(config_dir)] == [{"way": "sound"}]


def test_it_pickles_by_name_and_by_value():
    assert pickle.loads(pickle.dumps(functions.fragile)) is functions.fragile
    cloudpickle = pytest.importorskip("ray.cloudpickle")
    local = foretune.tunable(space={"by": [1, 2]}, name="local")(lambda x, by=1: x + 1)
    assert pickle.loads(cloudpickle.dumps(local))(torch.ones(1)) == 2


def test_calls_that_have_no_problem_run_the_default():
    @foretune.tunable(space={"by": [1, 2]}, key=["x"])
    def add(x, by=1):
        return x + by

    assert add(torch.ones(2, device="meta")).is_meta
    assert torch.vmap(add)(torch.ones(2, 2)).tolist() == [[2, 2], [2, 2]]
    assert add(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]))[1].tolist() == [2, 2]
    assert torch.jit.trace(add, torch.ones(2))(torch.ones(3)).tolist() == [2, 2, 2]
    assert add(3) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"chunck": [1]}}, 'did you mean "chunk"'),
        ({"space": {"x": [1]}, "key": []}, "has no default"),
        ({"space": {"chunk": [lambda: 1, lambda: 2]}}, "share a name"),
        ({"key": ["y"]}, 'unknown argument "y"'),
        ({"key": ["x[1]"]}, "must be an argument"),
        ({"probe": ["rows"]}, 'unknown size "rows"'),
        ({"default": {"chunk": 4}}, "default in its signature"),
        ({"name": "relu"}, "is taken"),
    ],
)
def test_a_bad_definition_is_refused_with_its_cause(options, message):
    with pytest.raises(DefinitionError, match=message):
        define(**options)


def test_a_key_may_not_hide_a_flag_of_ours():
    with pytest.raises(DefinitionError, match="rename it"):
        foretune.tunable(space={"by": [1]}, key=["backward"], name="scan")(lambda backward, by=1: None)
