"""The qualifying script's real jobs, on the stand-in GPU."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from recording import read_recording

from foretune.kernels.configs.config_file import read_config_file
from support import pretend_gpu
from support.recording_driver import interpreting

CHECKOUT = Path(__file__).parents[3]
# The jobs run in the script's own process, and the rival is eager, which spares several imports and a C++ compile.
QUICKLY = """
import pickle, runpy, sys
sys.modules["llvmlite"] = None
from foretune.autotune.benchmarks import compare
from foretune.autotune.processes.jobs import Doing, Ended
from foretune.autotune.qualify import program, run

def run_jobs(jobs, *rest):
    for job in jobs:
        found = pickle.loads(pickle.dumps(job)).run() if "usual size" not in job.name else ()
        yield from ((job, finding) for finding in found if not isinstance(finding, Doing))
        yield job, Ended("done")

run.run_jobs, compare.compiled, program._ROUNDS = run_jobs, lambda function, *inputs: function, 3
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
EXAMPLE = CHECKOUT / "examples" / "triton_mlp.py"
FEWER_CONFIGS = """
for kernel in (rms_norm, linear, silu_and_mul):
    del kernel.configs[2:]
"""


def test_rehearsal_leaves_every_item_in_at_most_eight_files(tmp_path, tmp_path_factory):
    (example := tmp_path_factory.mktemp("program") / "short_mlp.py").write_text(EXAMPLE.read_text() + FEWER_CONFIGS)
    script = [CHECKOUT / "scripts" / "qualify_device.py", "--out", tmp_path, "--budget=5000", "--program", example]
    command = [sys.executable, pretend_gpu.__file__, sys.executable, "-c", QUICKLY, *script]
    child = subprocess.run([*command, "--op", "relu", "--dtype", "bfloat16"], input="", capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert "No figure here is a measurement" in child.stdout
    assert sum(path.is_file() for path in tmp_path.rglob("*")) <= 8
    report = json.loads((tmp_path / "report.json").read_text())
    found = report["jobs"]
    assert (report["verdict"], report["families"][0]["verdict"]) == ("passed", "passed")
    (entry,) = read_config_file(tmp_path / report["config_file"]).entries.values()
    row = found["bandwidth relu bfloat16 4096 beside torch.compile"]["row"]
    assert (row["config"], row["source"]) == (entry.config, "exact")
    assert row.keys() >= {"of_copy", "vs_torch", "vs_compiled"}
    space = read_recording(tmp_path / report["space_file"])
    assert space.timings[space.row(entry.config)][0] == pytest.approx(entry.time_us / 1e3, rel=1e-3)
    assert len(space.timings) == sum(name.startswith("space ") for name in found)
    assert [(row["configs_timed"], row["step_ms"] > 0) for row in report["program"]] == [(0, True), (8, True)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the sizes are then too large to interpret")
def test_example_program_computes_a_feed_forward_block():
    example = runpy.run_path(EXAMPLE)
    inputs = example["make_inputs"]()
    for name in ("rms_norm", "linear", "silu_and_mul"):
        del example[name].configs[1:]
    with interpreting():
        result = example["feed_forward"](*inputs)
    x, scale, gate_and_up, down = (tensor.float() for tensor in inputs)
    gate, up = F.linear(F.rms_norm(x, scale.shape, scale, 1e-6), gate_and_up).chunk(2, -1)
    torch.testing.assert_close(result.float(), F.linear(F.silu(gate) * up, down), rtol=0.02, atol=0.02)
