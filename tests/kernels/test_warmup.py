import json

import pytest
import torch

from foretune.autotune.cli import main
from foretune.kernels.backends import backend_named
from foretune.kernels.catalog import get_spec
from foretune.kernels.config import Config
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.workload import add_to_workload
from foretune.kernels.errors import CompileError, FileError, ForetuneWarning
from foretune.kernels.problem import Problem
from foretune.kernels.warmup import warmup
from support.programs import run_after_torch

TUNED = Config("explicit_parallel", 2, 4)

# Each call's compiles, which are counted where the compiler is entered: a read-only cache would hide them.
SERVE = """
import json, torch, foretune
from foretune.kernels.backends.cpu import compiler

compiles, real = [], compiler.compile_for
compiler.compile_for = lambda *arguments: (compiles.append(1), real(*arguments))[1]
ones = lambda *shape: torch.ones(shape, dtype=torch.bfloat16)
for size in (1, 7, 4096, 5000, 70_001, 3_000_000):
    foretune.gelu(ones(size))
    foretune.gelu(ones(size + 1)[1:])
for rows, columns in ((1, 768), (3, 5), (500, 16), (1, 1), (5, 1), (64, 1000)):
    x = ones(rows, columns)
    foretune.bias_add(x, ones(columns))
    foretune.silu_and_mul(ones(rows, 2 * columns))
    foretune.sum(x, 0), foretune.sum(x, 1), foretune.sum(x)
    foretune.linear(x, ones(24, columns)), foretune.linear(x, ones(7, columns), ones(7))
warmed = len(compiles)
foretune.mish(ones(8))
print(json.dumps([warmed, len(compiles) - warmed, foretune.get_kernel("gelu", "bfloat16", 5000, "cpu").source]))
"""


def put_on_file(folder, *entries):
    save_entries(folder, backend_named("cpu").identify(torch.device("cpu")), entries)


def entry(op="gelu", size=4096, config=None, use="kernel"):
    return Entry(Problem(op, "bfloat16", (size,)), config or TUNED.as_dict(), use)


@pytest.fixture
def template(monkeypatch):
    """The CPU's elementwise template, which notes in `warmed` what it would have compiled."""
    template, warmed = backend_named("cpu").templates["elementwise"], []
    monkeypatch.setattr(template, "warmed", warmed, raising=False)
    monkeypatch.setattr(template, "warm", lambda op, dtype, config, device: warmed.append(config))
    return template


def test_new_process_with_the_cache_read_only_compiles_nothing(tmp_path, config_dir, monkeypatch, capsys):
    cache, ops = tmp_path / "cache", "gelu,bias_add,silu_and_mul,sum,linear"
    monkeypatch.setenv("FORETUNE_CACHE_DIR", str(cache))
    put_on_file(config_dir, entry(), entry(size=5001))
    assert main(["warmup", "--op", ops, "--dtype", "bf16", "--device", "cpu", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cache"] == str(cache)
    paths = [cache, *cache.rglob("*")]
    try:
        for path in paths:
            path.chmod(0o555)
        printed = run_after_torch(SERVE)
    finally:
        for path in paths:
            path.chmod(0o755)
    of_warmed_ops, of_another_op, source = json.loads(printed)
    assert (of_warmed_ops, source) == (0, "nearest")
    assert of_another_op > 0


def test_every_default_that_a_size_selects_is_compiled(template, monkeypatch):
    monkeypatch.setattr(template, "default", lambda op, dtype, shape, model: Config("direct", shape[0].bit_length()))
    assert warmup("cpu", ops="relu", dtypes=torch.float16) == len(template.warmed)
    assert {config.threads for config in template.warmed} >= set(range(1, 33))


def test_only_entries_that_would_run_are_compiled_and_others_are_warned_of(template, config_dir, monkeypatch):
    unused, invalid = Config("direct", 1).as_dict(), {**TUNED.as_dict(), "threads": 0}
    entries = entry(), entry(size=8, config=unused, use="torch"), entry(size=9, config=invalid), entry("mine")
    put_on_file(config_dir, *entries)
    monkeypatch.setattr("foretune.kernels.warmup.all_specs", lambda: [get_spec("gelu")])
    with pytest.warns(ForetuneWarning) as caught:
        warmup("cpu", dtypes="bfloat16")
    assert [config for config in template.warmed if config.strategy != "register_copy"] == [TUNED]
    invalid_entry, unknown_op = (str(warning.message) for warning in caught)
    assert "threads" in invalid_entry
    assert '"mine"' in unknown_op


def test_config_that_fails_to_compile_is_an_error_after_the_rest_are_done(template, config_dir, monkeypatch):
    def warm(op, dtype, config, device):
        if config == TUNED:
            raise CompileError("no registers")
        template.warmed.append(config)

    monkeypatch.setattr(template, "warm", warm)
    put_on_file(config_dir, entry())
    with pytest.raises(CompileError, match=r"1 of \d+ .* no registers"):
        warmup("cpu", ops=["gelu"])
    assert template.warmed


def test_cache_that_cannot_be_written_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FORETUNE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(FileError, match="FORETUNE_CACHE_DIR"):
        warmup("cpu")


def test_workload_limits_it_to_what_its_problems_select(template, config_dir, tmp_path, capsys):
    put_on_file(config_dir, entry(), entry("silu"), entry("relu", use="torch"))
    problems = [entry(size=5000).problem, entry(size=6000).problem, entry("relu").problem, entry("mish", 8).problem]
    add_to_workload(path := tmp_path / "w.json", dict.fromkeys(problems, 1))
    assert main(["warmup", "--device", "cpu", "--workload", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["configs"] == {"cpu": 2}
    assert [config == TUNED for config in template.warmed] == [True, False]
    assert warmup("cpu", ops="mish", workload=path) == 1
    add_to_workload(path, {entry("theirs").problem: 1})
    with pytest.warns(ForetuneWarning, match='"theirs" are not compiled'):
        assert warmup("cpu", workload=path) == 2
    with pytest.raises(FileError, match="gone"):
        warmup("cpu", workload=tmp_path / "gone.json")


def test_naming_linear_takes_in_the_entries_of_its_variants(config_dir, monkeypatch):
    warmed, config = [], Config("register_copy", 1, 24)
    monkeypatch.setattr(backend_named("cpu").templates["matmul"], "warm", lambda *call: warmed.append(call[2]))
    put_on_file(config_dir, Entry(Problem("linear_no_bias", "bfloat16", (8, 8, 8)), config.as_dict()))
    warmup("cpu", ops="linear")
    assert config in warmed
