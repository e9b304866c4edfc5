"""The tests' own independence of this machine."""

import platform

import pytest
import torch

import foretune
from support.programs import run_after_torch, run_python


def test_no_process_that_a_test_starts_sees_the_shipped_files():
    code = """
        from foretune.kernels.folders import config_folders
        print([path for folder in config_folders() for path in folder.glob("*.json")])
    """
    assert run_after_torch(code) == "[]"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has a choice of vector widths")
def test_holding_torch_to_avx2_holds_the_generated_code_to_it_too():
    code = """
        from foretune.autotune.cli import main
        main(["inspect", "--op", "gelu", "--dtype", "float32", "--target", "cpu", "--emit", "asm"])
    """
    assembly = run_python(code, ATEN_CPU_CAPABILITY="avx2")
    assert "mulps" in assembly
    assert "zmm" not in assembly


@pytest.mark.usefixtures("never_torch")
@pytest.mark.parametrize(("mode", "dtype"), [("torch", torch.float32), ("tuned", torch.float64)])
def test_conformance_tests_fail_where_no_kernel_runs(mode, dtype):
    with foretune.mode(mode), pytest.raises(pytest.fail.Exception, match="went to torch"):
        foretune.relu(torch.ones(8, dtype=dtype))
