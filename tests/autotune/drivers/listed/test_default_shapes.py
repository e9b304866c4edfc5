"""Which shapes `tune` takes when it is given none."""

import pytest

from foretune.autotune.drivers.listed.plan import plan
from foretune.autotune.selection import Selection
from foretune.autotune.session.output_file import OutputFile
from foretune.autotune.session.task import Settings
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
