"""Which shapes `tune` takes when it is given none."""

import pytest

from foretune.autotune.drivers.listed.plan import plan
from foretune.autotune.selection import Selection
from foretune.autotune.session.output_file import OutputFile
from foretune.autotune.session.task import Settings
from foretune.kernels.errors import ForetuneWarning, UsageError
from foretune.kernels.op_spec import OpSpec
from foretune.kernels.ops import get_op

pytest.importorskip("triton")

from support.recording_driver import H100


def planned(folder, shapes):
    request = plan(Settings(out=str(folder)), Selection(["relu"], ["float16"], shapes), ())
    return [problem.shape for problem in request.problems_for(OutputFile(request, H100))]


def test_gpu_is_also_tuned_at_a_size_that_fills_it(tmp_path):
    *usual, (largest,) = planned(tmp_path, [])
    assert usual == list(get_op("relu").default_shapes)
    assert largest >= 64 * 2**20


def test_named_shapes_get_no_company(tmp_path):
    assert planned(tmp_path, [(4096,)]) == [(4096,)]


def test_all_leaves_out_an_op_that_the_device_cannot_tune(tmp_path, monkeypatch):
    def refuse_relu(spec, model):
        if spec.name == "relu":
            raise UsageError("it has no template")

    monkeypatch.setattr(OpSpec, "check_device", refuse_relu)
    request = plan(Settings(out=str(tmp_path)), Selection(["all"], ["float16"], [(64,)]), ())
    with pytest.warns(ForetuneWarning, match="relu is left out: it has no template"):
        ops = {problem.op for problem in request.problems_for(OutputFile(request, H100))}
    assert {"relu", "gelu"} & ops == {"gelu"}
