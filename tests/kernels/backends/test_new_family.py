"""A new family needs one template for each backend, and goes to torch where it has none."""

import math

import pytest
import torch

import foretune
from foretune import Config
from foretune.kernels.backends import backend_named
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.backends.cpu.runtime import Binding, Task
from foretune.kernels.backends.cpu.storage import Storage
from foretune.kernels.backends.cpu.template import CpuTemplate
from foretune.kernels.backends.gpu.launching import KernelCall
from foretune.kernels.backends.gpu.template import GpuTemplate
from foretune.kernels.backends.gpu.variant import Variant, pointer, sizes
from foretune.kernels.configs.lookup import choose
from foretune.kernels.errors import UsageError
from foretune.kernels.ops import get_op
from foretune.kernels.ops.base import Op
from foretune.kernels.ops.geometry import Arrangement

CPU = torch.device("cpu")


class Scan(Op):
    family = "toy_scan"
    axes = ("rows", "columns")
    default_shapes = ((8, 100),)

    def arrange(self, tensors, options):
        shape = tuple(tensors[0].shape)
        return Arrangement.dense(shape, shape, tensors, shape)


class ScanTask(Task):
    def __init__(self, storage):
        super().__init__()
        f, (rows, columns), x = self.f, self.parameters(2), self.tensor(0)
        with f.loop(self.worker, rows, self.workers) as row:
            total = f.variable(f.constant("float", 0))
            with f.loop(row * columns, (row + 1) * columns) as index:
                total.set(total.get() + storage.load(x.at(index, storage.element), 1))
                self.out.at(index, storage.element).store(storage.narrow(total.get()))


class CpuScan(CpuTemplate):
    def default(self, op, dtype, shape, model):
        return Config("direct", model.units)

    def bind(self, op, dtype, config, geometry, arch):
        return Binding(ScanTask.written(Storage(dtype, arch)).source, config.threads, math.prod(geometry), geometry)


SCAN_ROW = """@triton.jit
def scan_row(out, x, row, columns, BLOCK: tl.constexpr):
    total = 0.0
    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * columns + column, column < columns, 0.0).to(tl.float32)
        tl.store(out + row * columns + column, total + tl.cumsum(values, 0), column < columns)
        total += tl.sum(values, 0)
"""


class GpuScan(GpuTemplate):
    def default(self, op, dtype, shape, model):
        return Config("direct", 64)

    def bind(self, op, dtype, config, geometry, aligned, units):
        parameters = (pointer("out", dtype), pointer("x", dtype), *sizes("first_block", "columns"))
        call = f"scan_row(out, x, first_block + tl.program_id(0), columns, {config.threads})"
        variant = Variant(op.name, parameters, call, config.threads, SCAN_ROW)
        return [KernelCall(variant, blocks=geometry[0], buffers=(0, 1), numbers=geometry[1:])]


@Scan.from_torch
def toy_cumsum(input: torch.Tensor):
    return input.cumsum(1)


def assert_serves(template, model):
    x, out = torch.randint(-3, 4, (5, 100)).half(), torch.empty(5, 100).half()
    (config,) = template.space(toy_cumsum, x.dtype, x.shape, model)
    template.validate(toy_cumsum, x.dtype, config, model)
    template.warm(toy_cumsum, x.dtype, config, CPU)
    template.prepare(toy_cumsum, x.dtype, config, x.shape, CPU)(out, (x,), ())
    assert torch.equal(out, x.cumsum(1))
    assert len(template.kernel_hash(toy_cumsum, x.dtype, model)) == 12
    assert ("fadd" if model.backend == "cpu" else "tl.cumsum") in template.emit(
        toy_cumsum, x.dtype, config, model, "source"
    )


def test_a_default_and_a_binding_make_a_cpu_template():
    assert_serves(CpuScan(), host_model())


@pytest.mark.triton
def test_a_default_and_a_binding_make_a_gpu_template():
    pytest.importorskip("triton")
    from support.recording_driver import H100, recording

    with recording(run=True):
        assert_serves(GpuScan(), H100)


def test_a_family_with_no_template_goes_to_torch(monkeypatch):
    monkeypatch.delitem(backend_named("cpu").templates, "reduction")
    x = torch.ones(3, 5)
    assert choose(get_op("sum"), x.dtype, (3, 5, 1), host_model()).uses_torch
    assert foretune.sum(x, 1).tolist() == [5] * 3
    assert foretune.warmup("cpu", ops="sum") == 0
    with pytest.raises(UsageError, match="the reduction family has no template"):
        foretune.search_space("sum", x.dtype, (3, 5, 1), "cpu")
