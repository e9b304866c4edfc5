"""What an entry's example is for: compiling a program's launch with no program, and telling when a helper changed."""

import enum
import json
import runpy
import sys
from dataclasses import replace

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

import foretune  # noqa: E402
from foretune.autotune.cli import main  # noqa: E402
from foretune.autotune.targets.registry import in_program  # noqa: E402
from foretune.kernels.catalog import get_spec  # noqa: E402
from foretune.kernels.configs.config_file import save_entries  # noqa: E402
from foretune.kernels.configs.entry import Entry  # noqa: E402
from foretune.kernels.errors import CompileError  # noqa: E402
from foretune.kernels.factory import forget_plans  # noqa: E402
from foretune.kernels.problem import Problem  # noqa: E402
from foretune.kernels.triton_kernels.choosing import LaunchChooser  # noqa: E402
from foretune.kernels.triton_kernels.definition import TritonSpec, name_of  # noqa: E402
from support import user_kernels as user  # noqa: E402
from support.recording_driver import H100, MI300X, interpreting, recording  # noqa: E402
from support.user_kernels import autotuned, blocks, grid, stored  # noqa: E402

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("error::foretune.ForetuneWarning")]


@pytest.fixture(autouse=True)
def _only_triton_kernels(monkeypatch):
    monkeypatch.setattr("foretune.kernels.warmup.all_specs", list)
    with user.own_registry():
        yield
    foretune.unpatch_triton()


class Sign(enum.IntEnum):
    PLUS = 1


@triton.jit
def negate(v):
    return -v


@triton.jit
def varied(x, tiles, pair, bias, out, n, step, wide, scale, F: tl.constexpr, KIND: tl.constexpr, SIGN: tl.constexpr,
           EVEN: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    i = tl.arange(0, BLOCK)
    value = tl.load(x + i * step, i < n) + tiles.load([0]) + tl.load(pair[0]) * pair[1]
    tl.store(out + i, F(value * scale).to(KIND), i < n)


def set_block(arguments):
    arguments["tiles"].block_shape = [arguments["BLOCK"]]


evenness = triton.heuristics({"EVEN": lambda arguments: arguments["n"] % arguments["BLOCK"] == 0})
tuned_varied = autotuned(blocks(32, 64, pre_hook=set_block), evenness(varied))


def varied_arguments():
    x = torch.ones(128)
    tensors = x[1:], TensorDescriptor.from_tensor(x, [16]), (x.half(), 3), None, torch.zeros(64)
    return (*tensors, 64, 1, 2**31 + 1, 0.5), {"F": negate, "KIND": tl.float16, "SIGN": Sign.PLUS, "grid": (1,)}


def problem_in_program(kernel, args, kwargs, model=H100):
    spec = TritonSpec(name_of(kernel), kernel)
    chooser = LaunchChooser(spec, spec.launch_of(args, kwargs | {"warmup": False}))
    return in_program(chooser, model, lambda *_: (), lambda step: None)


def tune_in_program(folder, kernel, args, kwargs, model=H100):
    """Save the entry that a program's launch gets if a block of 64 wins."""
    with interpreting(model):
        subject = problem_in_program(kernel, args, kwargs, model)
        subject.open()
        code = {"kernel_hash": subject.kernel_hash(), "compiler": subject.compiler()}
        entry = Entry(subject.problem, stored(64), example=subject.example(stored(64)), **code)
    save_entries(folder, model, [entry])
    forget_plans()
    return entry


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """Gives the hashes of the kernels in Triton's cache, and has Triton forget those in memory."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))

    def compiled():
        for kernel in (varied, user.double):
            kernel.device_caches.clear()
        return {path.parent.name for path in (tmp_path / "triton").glob("*/*.ttir")}

    compiled()
    yield compiled
    compiled()


@pytest.mark.parametrize("model", [H100, pytest.param(MI300X, marks=pytest.mark.any_triton)], ids=["nvidia", "amd"])
def test_programs_launch_compiles_nothing_after_a_warmup(config_dir, compiled, model):
    args, kwargs = varied_arguments()
    entry = tune_in_program(config_dir, tuned_varied, args, kwargs, model)
    words = {"x": "*float32 unaligned", "tiles": {"descriptor": "float32", "block": [64]}, "pair": ["*float16", 3]}
    assert {name: json.loads(json.dumps(entry.example))[name] for name in words} == words
    assert "BLOCK" not in entry.example
    with recording(model) as gpu, foretune.mode("strict"):
        assert foretune.warmup("cpu") == 1
        warmed = compiled()
        foretune.patch_triton()
        tuned_varied.run(*args, **kwargs, warmup=False)
    assert (len(warmed), compiled(), [run.arguments["BLOCK"] for run in gpu.launches]) == (1, warmed, [64])


def test_kernel_with_inputs_is_compiled_from_them(config_dir, compiled):
    kernel, x = user.define(), torch.ones(100)
    user.save(config_dir, {Problem("double", "float32", (100,)): stored(64)})
    with recording() as gpu:
        assert foretune.warmup("cpu") == 1
        warmed = compiled()
        kernel[grid](x, x, 100)
    assert (len(warmed), compiled(), [run.arguments["BLOCK"] for run in gpu.launches]) == (1, warmed, [64])


@pytest.mark.parametrize(
    ("example", "words"),
    [(None, "no example of a launch; run `foretune tune -- COMMAND`"), ({"F": "@this:s"}, "no imported module")],
)
def test_entry_that_cannot_be_compiled_gets_a_warning_and_imports_nothing(config_dir, example, words):
    user.save(config_dir, {user.sized(tuned_varied, 100): stored(64)}, example=example)
    with interpreting(), pytest.warns(foretune.ForetuneWarning, match=f'tuned_varied" is not compiled: .*{words}'):
        assert foretune.warmup("cpu") == 0
    assert "this" not in sys.modules


def test_damaged_example_is_a_compile_error(config_dir, compiled):
    user.save(config_dir, {user.sized(tuned_varied, 100): stored(64)}, example={"x": "*flaot32"})
    with recording(), pytest.raises(CompileError, match="1 of 1 configs didn't compile"):
        foretune.warmup("cpu")


@triton.jit
def apply(x, out, n, F: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, F(tl.load(x + i, i < n)), i < n)


@pytest.mark.any_triton
@pytest.mark.parametrize("key", [["n"], ["n", "F"]])
def test_entry_serves_nothing_once_a_helper_that_the_launch_passes_is_edited(config_dir, tmp_path, key):
    def helper(file, body):
        (tmp_path / file).write_text(f"import triton\n@triton.jit\ndef helper(v):\n    return {body}\n")
        return runpy.run_path(str(tmp_path / file), run_name="helpers")["helper"]

    kernel, args = autotuned(kernel=apply, key=key), (torch.ones(9), torch.zeros(9), 9)
    entry = tune_in_program(config_dir, kernel, args, {"F": helper("a.py", "v + 1"), "grid": (1,)})
    same, edited = helper("b.py", "v + 1  # Words."), helper("c.py", "v + 2")
    with user.patched(), foretune.mode("strict"):
        kernel[(1,)](*args, F=same)
        with pytest.raises(foretune.NotTunedError, match="code has changed"):
            kernel[(1,)](*args, F=edited)
        subjects = (problem_in_program(kernel, args, {"F": each, "grid": (1,)}) for each in (same, edited))
        assert [subject.is_current(entry) for subject in subjects] == [True, False]


@pytest.mark.any_triton
def test_imported_kernel_names_the_sizes_that_a_file_did_not(config_dir, capsys):
    path = user.save(config_dir, {(unnamed := user.sized(tuned_varied, 100)): stored(64)})
    with interpreting():
        assert main(["show"]) == 0
    assert ("size1" in path.read_text(), "n=100 numel<=128 grid<=1" in capsys.readouterr().out) == (True, True)
    assert get_spec(unnamed.op).with_names(other := replace(unnamed, shape=(1, 2, 4, 1))).key == other.key
