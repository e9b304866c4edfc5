import pytest

from foretune.autotune.failures import failure_of
from foretune.kernels.errors import CompileError


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: uncorrectable ECC error encountered"),
        RuntimeError("CUDA error: the launch timed out and was terminated"),
        RuntimeError("CUDA error: hardware stack error"),
        RuntimeError("CUDA error: operation failed due to a previous error during capture"),
        RuntimeError("CUDA driver error: invalid program counter"),
        RuntimeError("Triton Error [CUDA]: operation not supported on global/shared address space"),
        RuntimeError("Triton Error [HIP]:  Code: 719, Messsage: an unknown error"),
        RuntimeError("HIP error: invalid device function"),
        RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
        CompileError("relu direct can't launch on cuda:0: Triton Error [CUDA]: unknown error"),
    ],
    ids=str,
)
def test_any_error_of_the_drivers_costs_the_worker(error):
    assert (failure_of(error).kind, failure_of(error).spoils_process) == ("device error", True)


@pytest.mark.parametrize(
    "error",
    [
        ValueError("no such tile"),
        CompileError("linear can't launch on cuda:0: out of resource: shared memory"),
        RuntimeError("a chip error in the user's own words"),
    ],
    ids=str,
)
def test_other_errors_do_not(error):
    assert not failure_of(error).spoils_process
