"""Compiling a variant for a target, and reading what came out. None of it needs a GPU."""

import functools
import hashlib
import linecache
import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton

from foretune.kernels import triton_internals
from foretune.kernels.backends.gpu.cache import our_cache
from foretune.kernels.backends.gpu.targets import VECTOR_BYTES, GpuArchitecture
from foretune.kernels.backends.gpu.variant import Variant
from foretune.kernels.errors import CompileError, UnknownTritonError


class Resources(NamedTuple):
    """What a compiled kernel takes: registers and spilled bytes per thread, and shared bytes per block."""

    registers: int
    spilled: int
    shared: int


def compile_variant(variant: Variant, target: GpuArchitecture) -> Any:
    """Triton's `CompiledKernel`, not yet loaded on any device, or a `CompileError`."""
    signature = {parameter.name: parameter.type for parameter in variant.parameters}
    hints = {
        (position,): [["tt.divisibility", VECTOR_BYTES]]
        for position, parameter in enumerate(variant.parameters)
        if parameter.aligned
    }
    options = {
        "num_warps": variant.threads // target.warp_size,
        "num_stages": variant.stages,
        "enable_fp_fusion": variant.contracts,
    }
    try:
        with our_cache():
            source = triton_internals.ASTSource(_define(variant.source)[variant.name], signature, attrs=hints)
            return triton.compile(source, target=triton_internals.GPUTarget(*target), options=options)
    except UnknownTritonError:
        raise
    except Exception as error:  # Triton's errors have no common base, and its passes raise RuntimeError.
        raise CompileError(f"Triton can't compile {variant.title}: {cause_of(error)}") from error


def cause_of(error: BaseException) -> str:
    """One line for an error of Triton's, which may quote pages of source before it says what is wrong."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).partition("Repro command:")[0].strip().splitlines()
    return lines[-1][:300] if lines else type(error).__name__


def assembly(kernel: Any) -> str:
    """PTX for NVIDIA, and machine instructions for AMD."""
    form = "ptx" if "cubin" in kernel.asm else "amdgcn"
    if form not in kernel.asm:
        raise CompileError("Triton kept no assembly; unset TRITON_STORE_BINARY_ONLY and clear its cache")
    return str(kernel.asm[form])


def resources(kernel: Any) -> Resources:
    """Read from the binary, where a driver would need a device to say."""
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton_internals.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            report = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        labels = ("REG:", "STACK:")
    else:
        report, labels = assembly(kernel), (".vgpr_count:", ".private_segment_fixed_size:")
    registers, spilled = (re.search(rf"{re.escape(label)}\s*(\d+)", report) for label in labels)
    if registers is None or spilled is None:
        raise CompileError(f"Triton's tools report no register count for {kernel.name}")
    return Resources(int(registers[1]), int(spilled[1]), kernel.metadata.shared)


@functools.lru_cache(maxsize=256)
def _define(source: str) -> dict[str, Any]:
    # Triton reads a function's source back through `inspect`, which asks `linecache`: no file is needed.
    module = f"foretune_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    filename = f"<{module}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": module}
    exec(compile(source, filename, "exec"), namespace)
    return namespace
