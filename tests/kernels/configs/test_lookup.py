import concurrent.futures
import os
import warnings
from dataclasses import replace

import pytest
import torch

import foretune
from foretune import Config
from foretune.kernels.backends import backend_named
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs import lookup
from foretune.kernels.configs.config_file import save_entries, update_config_file
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.lookup import choose
from foretune.kernels.configs.rejection import Rejection
from foretune.kernels.configs.shape_index import ShapeIndex
from foretune.kernels.factory.call_site import CallSite
from foretune.kernels.ops import get_op
from foretune.kernels.problem import Problem
from support.programs import run_python
from support.rules import save_tuned

CONFIG = Config("explicit_parallel", 1, 4)


def save(folder, size=4096, config=CONFIG, op="relu", model=None, **fields):
    entry = Entry(Problem(op, "float32", (size,)), config.as_dict(), **fields)
    return save_entries(folder, model or host_model(), [entry])


def kernel(size=4096, op="relu"):
    return foretune.get_kernel(op, torch.float32, size, "cpu")


@pytest.mark.parametrize(
    ("size", "source"),
    [
        (4096, "exact"),
        (1024, "nearest"),
        (16384, "nearest"),
        (1023, "default"),
        (16385, "default"),
        (0, "default"),
    ],
)
def test_an_entry_serves_sizes_within_four_times(config_dir, size, source):
    path = save(config_dir)
    found = kernel(size)
    assert (found.source, found.path) == (source, None if source == "default" else path)
    assert (found.config == CONFIG) == (source != "default")


@pytest.mark.parametrize(
    ("shape", "tuned", "expected"),
    [
        ((2100,), [(1000,), (4000,)], (4000,)),
        ((1900,), [(1000,), (4000,)], (1000,)),
        ((2**33,), [(4096,), (2**22,)], (2**22,)),
        ((2**33,), [(2**22 - 1,)], None),
        ((2**26,), [(2**22,), (2**30,)], None),
        ((1024, 4096, 1), [(1, 1024, 4096)], None),
        ((64, 4096), [(16, 4096), (128, 4096)], (128, 4096)),
        ((2**24, 16), [(1024, 4096)], None),
    ],
)
def test_nearest_is_by_ratio(shape, tuned, expected):
    assert ShapeIndex(tuned).stand_in(shape) == expected


def test_the_first_folder_wins_entry_by_entry(config_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("FORETUNE_CONFIG_DIR", f"{config_dir}{os.pathsep}{tmp_path}")
    first = save(config_dir)
    save(tmp_path, config=Config("direct", 1))
    second = save(tmp_path, op="gelu")
    assert (kernel().path, kernel().config, kernel(op="gelu").path) == (first, CONFIG, second)


def test_a_file_named_as_a_folder_is_warned_of_once(config_dir, monkeypatch):
    monkeypatch.setenv("FORETUNE_CONFIG_DIR", str(save(config_dir)))
    with pytest.warns(foretune.ForetuneWarning, match="it is a file") as caught:
        assert [kernel().source, kernel().source] == ["default", "default"]
    assert len(caught) == 1


def test_a_bad_entry_is_given_as_the_reason_for_the_default(config_dir):
    save(config_dir, size=2048)
    path = save(config_dir, config=Config("register_copy", 1, 24))
    with pytest.warns(foretune.ForetuneWarning):
        choice = lookup.choose(get_op("relu"), torch.float32, (4096,), host_model())
    assert (choice.source, choice.reason) == ("default", f"the entry for this size in {path} is bad")


def test_a_tuned_kernel_takes_a_dtype_that_its_config_does_not_fit(config_dir):
    config, x = Config("register_copy", 1, 16, streaming=True), torch.randn(99).half()
    save(config_dir, config=config)
    assert kernel().config == config
    assert torch.equal(kernel()(x), x.relu())


def test_another_models_file_does_not_count(config_dir):
    other = save(config_dir, model=DeviceModel("cpu", "Another", "x86_64-avx2", 2))
    assert kernel().source == "default"
    other.rename(config_dir / host_model().file_name)
    with pytest.warns(foretune.ForetuneWarning, match="Another"):
        assert kernel().source == "default"


def test_a_stale_entry_and_one_with_too_many_threads_are_still_used(config_dir):
    save(config_dir, config=Config("register_copy", 4096, 8), kernel_hash="old", compiler="llvmlite 0.1")
    x = torch.randn(4096)
    assert kernel().source == "exact"
    assert torch.equal(foretune.relu(x), x.relu())


def test_an_entry_can_send_calls_to_torch(config_dir, monkeypatch):
    save(config_dir, use="torch")
    assert (kernel().uses_torch, kernel().config) == (True, CONFIG)
    monkeypatch.setattr(CallSite, "by_torch", lambda *call: "torch's result")
    assert foretune.relu(torch.ones(4096)) == "torch's result"


@pytest.mark.parametrize(
    ("poison", "cause"),
    [
        (lambda text: text.replace('"threads": 1', '"threads": 0'), "line 5: threads must be"),
        (lambda text: text.replace("explicit_parallel", "regster_copy"), 'did you mean "register_copy"'),
        (lambda text: text.replace('per_thread": 4', 'per_thread": 1099511627776'), "elements_per_thread"),
        (lambda text: text.replace('"kernel"', "7"), "use"),
        (lambda text: text[:-30], "line"),
    ],
)
def test_a_poisoned_file_gives_one_warning_and_right_results(config_dir, poison, cause):
    path = save(config_dir)
    path.write_text(text := poison(path.read_text()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (4096, 4096, 5000):
            x = torch.randn(size)
            assert torch.equal(foretune.relu(x), x.relu())
            assert kernel(size).source == "default"
    (warning,) = caught
    assert str(path) in str(warning.message)
    assert cause in str(warning.message)
    assert path.read_text() == text


def test_modes(config_dir, monkeypatch):
    save(config_dir)
    x = torch.ones(9)
    foretune.relu(x)
    with foretune.mode("default"):
        assert (kernel().source, kernel().uses_torch) == ("default", False)
    with foretune.mode("torch"):
        assert kernel().uses_torch
    with foretune.mode("strict"):
        assert kernel(5000).source == "nearest"
        with pytest.raises(foretune.NotTunedError, match="foretune tune --op relu --dtype float32 --shape 9"):
            foretune.relu(x)
        with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
            assert other_thread.submit(kernel, 9).result().source == "default"
    monkeypatch.setenv("FORETUNE_MODE", "default")
    assert kernel().source == "default"
    with foretune.mode("tuned"):
        assert kernel().source == "exact"
    monkeypatch.setenv("FORETUNE_MODE", "strcit")
    with pytest.raises(foretune.ForetuneError, match=r'FORETUNE_MODE.*did you mean "strict"'):
        kernel()


def test_op_config_that_was_found_wrong_serves_only_where_it_won_and_never_as_the_default(config_dir):
    model, op = host_model(), get_op("relu")
    template = backend_named("cpu").template(op)
    default, code = template.default(op, torch.float32, (100,), model), template.kernel_hash(op, torch.float32, model)
    entry = Entry(Problem("relu", "float32", (64,)), default.as_dict(), kernel_hash=code)
    wrong = Rejection(Problem("relu", "float32", (100,)), default.as_dict(), "wrong", code)
    update_config_file(
        config_dir, model, lambda file: replace(file, entries={entry.problem: entry}, rejections=(wrong,))
    )
    choices = [choose(op, torch.float32, (size,), model) for size in (64, 90, 100)]
    assert [(each.source, each.uses_torch) for each in choices] == [("exact", False), *[("default", True)] * 2]


def test_a_new_process_follows_an_edit_and_a_rule_and_serves_without_the_tuner_or_a_home(config_dir):
    path = save(config_dir)
    path.write_text(path.read_text().replace('per_thread": 4', 'per_thread": 8'))
    configs = [Config("explicit_parallel", 1, width).as_dict() for width in (2, 16)]
    save_tuned(config_dir, host_model(), ("tanh", "float32"), configs, {(16,): [1.0, 2.0], (2048,): [2.0, 1.0]})
    code = """
        import sys, torch
        torch.cuda.is_available = torch.cuda.device_count = None
        import foretune
        loaded = lambda *names: [name for name in names if name in sys.modules]
        print(loaded("optuna", "triton", "llvmlite", "torch._dynamo", "transformers"))
        k = foretune.get_kernel("relu", torch.float32, (64, 64), device="cpu")
        print(k.source, k.config.elements_per_thread, k(-torch.ones(64, 64)).max().item())
        before = set(sys.modules)
        ruled = [foretune.get_kernel("tanh", torch.float32, size, "cpu") for size in (50, 999)]
        print([k.config.elements_per_thread for k in ruled], set(sys.modules) - before)
        print(loaded("optuna", "triton", "foretune.autotune"))
    """
    nowhere = {"HOME": os.devnull, "XDG_CACHE_HOME": "", "XDG_DATA_HOME": "", "FORETUNE_CACHE_DIR": ""}
    assert run_python(code, **nowhere).splitlines() == ["[]", "exact 8 0.0", "[2, 16] set()", "[]"]


def test_device_names_give_distinct_safe_files():
    names = [
        "AMD Instinct MI250X / MI250",
        "NVIDIA H200",
        "NVIDIA H200 NVL",
        "NVIDIA GH200",
        "NVIDIA H200 MIG 1g.18gb",
    ]
    files = {DeviceModel("cuda", name, "sm_90", 132).file_name for name in [*names, "../é" * 99, "../è" * 99]}
    assert len(files) == 7
    assert all(len(name) < 140 and name.removesuffix(".json").replace("-", "").isalnum() for name in files)
