import re

import pytest

from foretune.autotune.cli import main

needs_triton = pytest.mark.triton


@pytest.fixture
def inspect(capsys, request):
    if request.node.get_closest_marker("triton"):
        pytest.importorskip("triton")

    def call(line, status=0):
        assert main(["inspect", *line.split()]) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return call


@needs_triton
@pytest.mark.parametrize(
    ("target", "load"),
    [
        ("sm_80", "ld.global.v4"),
        ("sm_90", "ld.global.v4"),
        ("sm_100", "ld.global.v"),
        ("gfx942", "load_dwordx4"),
    ],
)
def test_gpu_assembly_comes_with_registers_and_spills(inspect, target, load):
    text = inspect(f"--op hardtanh --target {target} --emit asm")
    assert re.search(rf"for {target}: [1-9]\d* registers, 0 bytes spilled", text.splitlines()[0])
    assert load in text
    assert ".loc" not in text.split()


@needs_triton
def test_gpu_source_is_python_with_the_asked_config_in_it(inspect):
    text = inspect("--op silu --dtype bf16 --target sm_90 --threads 128 --elements-per-thread 4")
    compile(text, "kernel", "exec")
    assert "tl.exp2(" in text
    assert "out, count, 512)" in text


@needs_triton
@pytest.mark.parametrize("op", ["bias_add", "sum", "linear"])
def test_a_strategy_alone_is_completed_to_a_config_that_runs(inspect, op):
    assert f"foretune_{op}_direct" in inspect(f"--op {op} --target sm_90 --strategy direct")


def test_cpu_source_is_llvm_ir_and_differs_by_strategy(inspect):
    texts = {inspect(f"--op relu --target cpu --strategy {name}") for name in ("direct", "register_copy")}
    assert len(texts) == 2
    assert all("define " in text for text in texts)


def test_cpu_assembly_is_not_ir(inspect):
    text = inspect("--op relu --dtype float32 --target cpu --emit asm")
    assert "ret" in text
    assert "define " not in text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--op rleu --target cpu", 'did you mean "relu"'),
        ("--op relu --target sm90", 'did you mean "sm_90"'),
        ("--op relu --target cpu --emit ptx", "choose from asm, source"),
        ("--op relu --target cpu --strategy drect", 'did you mean "direct"'),
        ("--op relu --target cpu --strategy direct --elements-per-thread 4", "1 element per thread"),
        ("--target cpu", "--op"),
        pytest.param("--op relu --target sm_90 --threads 2048", "512, 1024, not 2048", marks=needs_triton),
        ("--op relu --target sm_999", 'unknown target "sm_999"'),
    ],
)
def test_a_wrong_call_gets_one_line(inspect, line, cause):
    (message,) = inspect(line, status=2).splitlines()
    assert cause in message
