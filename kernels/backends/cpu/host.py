"""What this machine's processor is, and how much of it we may use."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foretune.kernels import torch_internals
from foretune.kernels.config import DeviceModel

# OpenMP's policies that don't spread threads: one pins none, and the other pins them all to the first place.
_BIND_FALSE, _BIND_PRIMARY = 0, 2


@functools.cache
def host_model() -> DeviceModel:
    # Not at the top: tuning a GPU uses this module too, and needs no llvmlite.
    from foretune.kernels.backends.cpu.compiler import host_target

    triple, cpu, features = host_target()
    return DeviceModel("cpu", _model_name() or cpu, _arch(triple, features), usable_cores())


@functools.cache
def lanes_of(arch: str) -> int:
    """How many float32 values a vector register holds."""
    return 16 if "avx512" in arch else 8 if "avx2" in arch else 4


def is_like_zen_4(model: DeviceModel) -> bool:
    """Whether defaults that were measured on a Zen 4 apply."""
    return "AMD" in model.name and model.arch == "x86_64-avx512-bf16"


@functools.cache
def usable_cores() -> int:
    """The cores that this process may run on, or its container's quota if that is less."""
    return min([len(_usable_cpus()), *cpu_quotas()])


def physical_cores() -> int:
    """The usable cores without their hyperthreads, which is how many threads torch starts. 1 if nobody says."""
    folders = (Path(f"/sys/devices/system/cpu/cpu{cpu}/topology") for cpu in _usable_cpus())
    return min(len({_read(folder / "thread_siblings_list") for folder in folders}), usable_cores())


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """Start processes inside this block. A child inherits its parent thread's cores, and OpenMP may have left one."""
    if not _places():
        yield
        return
    before = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, _usable_cpus())
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@functools.cache
def openmp_functions(*names: str) -> dict[str, Any]:
    """These functions of the OpenMP runtime that torch has loaded, or nothing if it lacks one."""
    try:
        # A library's handle also finds the symbols of what it is linked to.
        library = ctypes.CDLL(torch_internals.NATIVE_LIBRARY, mode=getattr(os, "RTLD_NOLOAD", 0))
        return {name: library[name] for name in names}
    except (OSError, AttributeError):
        return {}


def _usable_cpus() -> list[int]:
    if places := _places():
        # GOMP_CPU_AFFINITY may list more than the process was started with, and OpenMP remembers how many that was.
        count = openmp_functions("omp_get_num_procs")["omp_get_num_procs"]()
        return sorted(set().union(*places))[:count]
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


@functools.cache
def _places() -> list[set[int]]:
    """The sets of CPUs over which OpenMP spreads its threads, if it pins them.

    It pins the thread that loads torch to the first, so that thread's affinity no longer describes the process.
    """
    names = ("omp_get_proc_bind", "omp_get_num_places", "omp_get_place_num_procs", "omp_get_place_proc_ids")
    if not (hasattr(os, "sched_getaffinity") and openmp_functions(*names)):
        return []
    policy, count, size_of, read_ids = openmp_functions(*names).values()
    places = []
    for place in range(0 if policy() in (_BIND_FALSE, _BIND_PRIMARY) else count()):
        ids = (ctypes.c_int * size_of(place))()
        read_ids(place, ids)
        places.append(set(ids))
    return places


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """The limit, in whole cores, of each control group that this process is in."""
    for folder in _control_groups(root, "cpu"):
        words = _read(folder / "cpu.max").split()
        words = words or [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            yield math.ceil(int(words[0]) / int(words[1]))


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be allocated, within a container's limit."""
    available = _fields(root / "proc/meminfo", ":").get("MemAvailable")
    if available:
        free = [int(available.split()[0]) * 1024]
    else:
        free = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**62]
    for folder in _control_groups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        usage = _fields(folder / "memory.stat", " ")
        if limit.isdigit():
            free.append(int(limit) - int(usage.get("anon") or usage.get("total_rss") or 0))
    return min(free)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))


def _arch(triple: str, llvm_features: str) -> str:
    machine = triple.partition("-")[0].replace("arm64", "aarch64")
    features = {feature[1:] for feature in llvm_features.split(",") if feature.startswith("+")}
    if machine != "x86_64":
        return f"{machine}-{'sve' if 'sve' in features else 'neon'}" if machine == "aarch64" else machine
    if {"avx512f", "avx512bw", "avx512vl"} <= features:
        return "x86_64-avx512" + ("-amx" if "amx-bf16" in features else "-bf16" if "avx512bf16" in features else "")
    return "x86_64-avx2" if {"avx2", "fma", "f16c"} <= features else "x86_64-sse"


def _model_name() -> str:
    info = _fields(Path("/proc/cpuinfo"), ":")
    if "cpu family" in info:
        # Clouds give many generations one name, such as "AMD EPYC".
        name = f"{info.get('model name', 'x86')} family {info['cpu family']} model {info.get('model')}"
        return " ".join(name.split())
    if "CPU part" in info:
        return f"Arm implementer {info.get('CPU implementer')} part {info['CPU part']}"
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return platform.processor()


def _fields(path: Path, separator: str) -> dict[str, str]:
    """The first value of each name in a file of `name: value` lines."""
    pairs = [line.partition(separator) for line in reversed(_read(path).splitlines())]
    return {name.strip(): value.strip() for name, _, value in pairs}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
