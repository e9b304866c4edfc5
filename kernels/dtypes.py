"""The dtypes that our kernels cover, and the ways in which people spell them."""

import functools

import torch

from foretune.kernels.errors import UsageError, unknown

DTYPES = (torch.float16, torch.bfloat16, torch.float32)

_SPELLINGS = {
    **dict.fromkeys(("float16", "fp16", "f16", "half"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float32", "fp32", "f32", "float", "single"), torch.float32),
}


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    """The spelling used in files and tables: `float16`."""
    return str(dtype).removeprefix("torch.")


def torch_dtype(spelling: str | torch.dtype) -> torch.dtype | None:
    """The dtype that `spelling` names, if torch has one, whether or not our kernels cover it."""
    name = str(spelling).strip().lower().removeprefix("torch.")
    # Not `getattr`, which would import whichever lazy submodule of torch a file names.
    dtype = _SPELLINGS.get(name) or vars(torch).get("float64" if name in ("fp64", "f64") else name)
    return dtype if isinstance(dtype, torch.dtype) else None


def parse_dtype(spelling: str | torch.dtype) -> torch.dtype:
    """The covered dtype that `spelling` names, or a `UsageError`."""
    dtype = torch_dtype(spelling)
    if dtype is None:
        raise UsageError(unknown("dtype", str(spelling), _SPELLINGS))
    if dtype not in DTYPES:
        covered = ", ".join(map(dtype_name, DTYPES))
        raise UsageError(f"there are no kernels for {dtype_name(dtype)}; choose from {covered}")
    return dtype
