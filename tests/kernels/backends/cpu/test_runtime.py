import concurrent.futures
import ctypes
import mmap
import os
import sys
import threading

import pytest
import torch

import foretune
from foretune import Config
from foretune.kernels.backends.cpu import compiler, host, runtime
from support.programs import run_after_torch

MAP_FIXED = 0x10
map_at = ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * 6)(("mmap", ctypes.CDLL(None)))


class CountsThreads(runtime.Task):
    def __init__(self):
        super().__init__()
        self.out.at(self.worker, "i64").store(self.workers)


class AwaitsAnswer(runtime.Task):
    """It waits for a flag that only another Python thread can set, once that sees that the task has begun."""

    def __init__(self):
        super().__init__()
        f = self.f
        f.line(f"store volatile i64 1, {self.out}")
        flag = f.variable(0)
        with f.until(flag, 2**33) as spins:
            is_set = f.emit("i64", f"load volatile i64, {self.out.at(1, 'i64')}") > 0
            flag.set(is_set.select(f.integer(2**40), spins + 1))
        self.out.at(2, "i64").store(flag.get())


def threads_that_run(asked):
    seen = torch.zeros(1024, dtype=torch.int64)
    runtime.launch_of(runtime.Binding(CountsThreads.written().source, asked, 1, []))(seen, (), ())
    assert set(seen.tolist()) == {0, seen.count_nonzero().item()}
    return seen.count_nonzero().item()


def test_a_config_gets_its_threads_up_to_torchs_count():
    assert threads_that_run(1) == 1
    assert threads_that_run(512) == min(torch.get_num_threads(), host.usable_cores())


def test_torchs_thread_count_is_followed_and_left_alone():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert threads_that_run(16) == torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(before)


def test_a_quota_caps_the_threads(monkeypatch):
    monkeypatch.setattr(runtime, "usable_cores", lambda: 1)
    assert threads_that_run(16) == 1


def test_one_thread_does_it_all_without_openmp(monkeypatch):
    monkeypatch.setattr(runtime, "_openmp", dict)
    monkeypatch.setattr(runtime, "_entry", runtime._entry.__wrapped__)
    assert threads_that_run(16) == 1


@pytest.mark.parametrize(
    ("files", "quotas"),
    [
        ({"proc/self/cgroup": "0::/pod/box", "sys/fs/cgroup/pod/cpu.max": "150000 100000"}, [2]),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, []),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/1",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            [2],
        ),
        ({}, []),
    ],
)
def test_container_quotas_are_read(tmp_path, files, quotas):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(host.cpu_quotas(tmp_path)) == quotas


def test_a_large_call_releases_the_gil():
    words = torch.zeros(3, dtype=torch.int64)

    def answer():
        while not words[0]:
            pass
        words[1] = 1

    other = threading.Thread(target=answer)
    other.start()
    runtime.launch_of(runtime.Binding(AwaitsAnswer.written().source, 1, 2**20, []))(words, (), ())
    other.join()
    assert words[2] == 2**40


def test_calls_from_many_python_threads_are_right():
    def work(seed):
        x = torch.randn(70_000 + seed % 3, generator=torch.Generator().manual_seed(seed))
        return torch.equal(foretune.leaky_relu(x, float(seed)), torch.nn.functional.leaky_relu(x, seed))

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(60)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_after_a_threaded_call_does_not_hang():
    code = """
        import os, signal, torch, foretune
        x = torch.full((1_000_000,), -1.0)
        foretune.relu(x)
        if (child := os.fork()) == 0:
            signal.alarm(30)
            ends = foretune.relu(x)[-1].item(), foretune.hardtanh(x, 2, 3)[-1].item()
            os._exit(0 if ends == (0, 2) else 1)
        print(os.waitpid(child, 0)[1])
    """
    assert run_after_torch(code) == "0"


def test_a_tensor_with_no_storage_is_an_error_and_no_crash():
    x = torch.ones(64)
    x.untyped_storage().resize_(0)
    with pytest.raises(foretune.ForetuneError, match="no memory"):
        foretune.relu(x)


def test_calls_leak_no_references():
    x, slope = torch.ones(64), 0.123
    foretune.leaky_relu(x, slope)
    before = sys.getrefcount(x), sys.getrefcount(slope)
    for _ in range(100):
        y = foretune.leaky_relu(x, slope)
    assert (sys.getrefcount(x), sys.getrefcount(slope)) == before
    fresh = torch.ones(1)
    assert sys.getrefcount(y) == sys.getrefcount(fresh)


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    monkeypatch.setenv("FORETUNE_CACHE_DIR", str(tmp_path))
    targets = []
    monkeypatch.setattr(compiler, "compile_for", lambda source, target: targets.append(target) or b"code")
    return targets


SOURCE = compiler.Source("define void @f() { ret void }")


def test_code_is_compiled_once(compiles):
    assert compiler.object_code(SOURCE) == compiler.object_code(SOURCE) == b"code"
    assert len(compiles) == 1


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"!"])
def test_damaged_code_is_compiled_again(compiles, tmp_path, damage):
    compiler.object_code(SOURCE)
    (path,) = tmp_path.rglob("*.o")
    path.write_bytes(damage(path.read_bytes()))
    assert compiler.object_code(SOURCE) == b"code"
    assert len(compiles) == 2


def test_an_unwritable_cache_costs_only_a_compile(compiles, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FORETUNE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert compiler.object_code(SOURCE) == b"code"


def test_another_processors_code_is_never_loaded(compiles, tmp_path, monkeypatch):
    here = compiler.host_target()
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "host_target", lambda: here._replace(features=here.features + ",+avx512f"))
        compiler.object_code(SOURCE)
    (foreign,) = tmp_path.rglob("*.o")
    compiler.object_code(SOURCE)
    assert compiles[1:] == [here]
    (own,) = set(tmp_path.rglob("*.o")) - {foreign}
    foreign.replace(own)
    compiler.object_code(SOURCE)
    assert compiles[1:] == [here, here]


def test_sizes_threads_and_scalars_cause_no_compile(monkeypatch):
    def run(size, threads, alpha):
        config = Config("register_copy", threads, 16)
        return foretune.get_kernel("elu", "float32", size, "cpu", config=config)(torch.randn(size), alpha)

    run(10, 1, 1.0)
    monkeypatch.setattr(compiler, "object_code", lambda source: pytest.fail("compiled"))
    for size in (1, 1000, 512_000):
        assert run(size, 2, size / 7).shape == (size,)


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
def test_more_than_two_to_the_31_elements(never_torch):
    size, chunk = 2**31 + 77, 2**24
    x = torch.frombuffer(mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE), dtype=torch.bfloat16)
    places = torch.tensor([0, 2**30, 2**31 - 1, 2**31, size - 1])
    # The chunks that nobody looks at are all the same memory, since faulting in 4 GiB takes many seconds.
    with open(os.memfd_create("chunk"), "wb") as shared:
        shared.truncate(chunk)
        for index in set(range(2 * size // chunk)) - set((2 * places // chunk).tolist()):
            address, flags = x.data_ptr() + index * chunk, mmap.MAP_SHARED | mmap.MAP_POPULATE | MAP_FIXED
            assert map_at(address, chunk, mmap.PROT_READ | mmap.PROT_WRITE, flags, shared.fileno(), 0) == address
    x[places] = 5
    assert foretune.hardtanh(x, inplace=True)[places].tolist() == [1] * 5
