"""Has Inductor write its GPU's Triton kernels for CPU tensors, and launch them on the stand-in GPU.

Inductor's own heuristics, templates, launchers and caches run. Triton's compiler doesn't: a launch becomes a call of
`JITFunction.run`, which the stand-in interprets. Flex attention is given small blocks, as the interpreter is slow.
"""

import contextlib
import inspect
import re
from types import SimpleNamespace
from unittest import mock

import triton
from torch._dynamo.device_interface import CpuInterface
from torch._inductor import choices, config
from torch._inductor.kernel.flex import flex_attention as flex_lowering
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch.nn.attention import flex_attention
from torch.utils import _triton

_OPTIONS = {"cpu_backend": "triton", "compile_threads": 1}
_KERNEL_OPTIONS = flex_attention._apply_kernel_options
_FLEX_BLOCKS = ((16, 16), (16, 32), (32, 32))


class _CompilerForCpuTensors(triton.backends.backends["nvidia"].compiler):
    @staticmethod
    def supports_target(target):
        return target.backend == "cpu"

    def __init__(self, target):
        super().__init__(target)
        self.target = triton.runtime.driver.active.get_current_target()


class Interpreted:
    """As much of a `CompiledKernel` as Inductor's launcher reads."""

    function = packed_metadata = None
    n_regs = n_spills = shared = 0

    def __init__(self, source, options):
        self.src, self.hash, self.num_warps = source, source.hash(), options["num_warps"]
        self.metadata = SimpleNamespace(num_stages=options["num_stages"])
        self._defines = {name: int(x) for name, x in re.findall(r"(BLOCK_\w+) : tl.constexpr = (\d+)", source.fn.src)}

    def _init_handles(self):
        pass

    def launch_metadata(self, *arguments):
        pass

    def run(self, x, y, z, stream, function, packed, launch_metadata, enter_hook, exit_hook, *values):
        options = {"num_warps": self.num_warps, "num_stages": self.metadata.num_stages, **self._defines}
        self.src.fn.run(grid=(x, y, z), warmup=False, **dict(zip(self.src.fn.arg_names, values, strict=True)) | options)


@contextlib.contextmanager
def inductor_on_the_stand_in():
    """Gives the (name, constants) of each kernel that Inductor compiles."""
    compiled = []

    def compile_kernel(source, target, options):
        compiled.append((source.name, {source.fn.arg_names[place]: x for (place,), x in source.constants.items()}))
        return Interpreted(source, options)

    def with_small_blocks(method, fields):
        def configs(*arguments):
            first = method(*arguments)[0]
            return [type(first)(**vars(first) | dict(zip(fields, blocks * 2, strict=False))) for blocks in _FLEX_BLOCKS]

        return configs

    flex = choices.InductorChoices
    patches = [
        *((config._config[name], "default", value) for name, value in _OPTIONS.items()),
        (triton_heuristics, "triton", SimpleNamespace(**vars(triton) | {"compile": compile_kernel})),
        (_triton, "triton_hash_with_backend", lambda: "STAND-IN"),  # It reads all of Triton's compiler.
        (triton_helpers, "set_driver_to_cpu", lambda: None),
        (CpuInterface, "raise_if_triton_unavailable", staticmethod(lambda device=None: None)),
        (flex_attention, "_validate_device", lambda *tensors: None),
        (flex_attention, "_apply_kernel_options", _with_logsumexp),
        (flex_lowering, "lower_cpu", _lowering_for_a_gpu()),
        (
            flex,
            "get_flex_attention_fwd_configs",
            with_small_blocks(flex.get_flex_attention_fwd_configs, ("block_m", "block_n")),
        ),
        (
            flex,
            "get_flex_attention_bwd_configs",
            with_small_blocks(flex.get_flex_attention_bwd_configs, ("block_m1", "block_n1", "block_n2", "block_m2")),
        ),
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.dict(triton.backends.backends, cpu=SimpleNamespace(compiler=_CompilerForCpuTensors))
        )
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.callback(_triton.has_triton.cache_clear)
        _triton.has_triton.cache_clear()
        yield compiled


def _with_logsumexp(*arguments):
    """The backward pass needs it, and torch never asks for it on a CPU."""
    return _KERNEL_OPTIONS(*arguments) | {"OUTPUT_LOGSUMEXP": True}


def _lowering_for_a_gpu():
    """Torch's own lowering of flex attention, without its turn towards C++ for CPU tensors."""
    source = inspect.getsource(inspect.unwrap(flex_lowering.flex_attention)).replace('.type == "cpu"', '.type == ""')
    scope = vars(flex_lowering) | {"register_lowering": lambda *op, **options: lambda function: function}
    exec(source, scope)
    return scope["flex_attention"]
