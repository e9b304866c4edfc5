"""Running CPU kernels where a stray access shows: between unreadable pages, in odd layouts, on odd teams."""

import ctypes
import mmap

import torch

import foretune
from foretune.autotune.verify.verifier import expect
from foretune.kernels.backends.cpu import runtime, template
from foretune.kernels.backends.cpu.compiler import LlvmTarget
from foretune.kernels.config import DeviceModel
from foretune.kernels.ops import Call, get_op

OTHER_TARGETS = {
    "x86_64-sse": LlvmTarget("x86_64-unknown-linux-gnu", "x86-64", ""),
    "x86_64-avx512": LlvmTarget("x86_64-unknown-linux-gnu", "skylake-avx512", ""),
    "x86_64-avx512-bf16": LlvmTarget("x86_64-unknown-linux-gnu", "znver4", ""),
    "aarch64-neon": LlvmTarget("aarch64-unknown-linux-gnu", "generic", "+neon"),
}

_protect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)


def pretend_to_have(monkeypatch, arch):
    """Calls get the code that is written for `arch`, compiled for this processor."""
    monkeypatch.setattr(template, "host_model", lambda: DeviceModel("cpu", "other", arch, 2))


def fenced(x, at_end):
    """A copy of the gapless `x` that touches a page which can't be read, and the NaN on its other side."""
    page = mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, (x.nbytes // page + 3) * page), dtype=x.dtype)
    inside = memory[page // x.itemsize : -page // x.itemsize].fill_(torch.nan)
    for address in (memory.data_ptr(), inside.data_ptr() + inside.nbytes):
        assert _protect(address, page, 0) == 0
    spare = len(inside) - x.numel()
    own, rest = (inside[spare:], inside[:spare]) if at_end else (inside[: x.numel()], inside[x.numel() :])
    return own.as_strided(x.shape, x.stride()).copy_(x), rest


def assert_right_within_bounds(name, config, tensors, options=()):
    """The kernel is as accurate as promised, and touches nothing on either side of any tensor."""
    op, dtype = get_op(name), tensors[0].dtype
    kernel = foretune.get_kernel(name, dtype, (1, 1, 1), "cpu", config=config)
    expected = expect(op, Call(tuple(tensors), (), options))[0]
    blank = torch.full(op.arrange(tuple(tensors), options).outputs[0].shape, torch.nan, dtype=dtype)
    for at_end in (False, True):
        out, rest = fenced(blank, at_end)
        kernel.call(tuple(fenced(x, at_end)[0] for x in tensors), (), options, out)
        assert expected.mismatch(out) is None, [x.shape for x in tensors]
        assert rest.isnan().all()


def scrambled(x, draw):
    """A tensor of the shape of `x`, perhaps with its axes in another order, stepped, offset or expanded."""
    if x.dim() == 0 or x.numel() == 0 or draw.random() < 0.3:
        return x
    if draw.random() < 0.15:
        return x.narrow(draw.randrange(x.dim()), 0, 1).expand(x.shape)
    order, step = draw.sample(range(x.dim()), x.dim()), draw.choice([1, 1, 2])
    memory = torch.full((x.numel() * step + 1,), torch.nan, dtype=x.dtype)
    view = memory[1::step].view([x.shape[axis] for axis in order])
    return view.permute([order.index(axis) for axis in range(x.dim())]).copy_(x)


def run_by_team(monkeypatch, size, name, config, *arguments):
    """The result on a machine with many cores, of which torch may use `size`."""
    for module in (runtime.__name__, "foretune.kernels.backends.cpu.families.matmul"):
        monkeypatch.setattr(f"{module}.usable_cores", lambda: 64)
    before = torch.get_num_threads()
    torch.set_num_threads(size)
    try:
        return foretune.get_kernel(name, arguments[0].dtype, (1, 1, 1), "cpu", config=config)(*arguments)
    finally:
        torch.set_num_threads(before)
