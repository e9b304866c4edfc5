"""Which shapes `tune` takes when it is given none."""

import pytest

from foretune.autotune.run.output_file import OutputFile, TuningRequest
from foretune.autotune.selection import Selection
from foretune.kernels.ops import get_op

pytest.importorskip("triton")

from support.recording_driver import H100


def planned(folder, shapes):
    selection = Selection(["relu"], ["float16"], shapes)
    todo, _ = OutputFile(TuningRequest(folder, selection, selection.problems()), H100).plan(tuner=None)
    return [problem.shape for problem in todo]


def test_gpu_is_also_tuned_at_a_size_that_fills_it(tmp_path):
    *usual, (largest,) = planned(tmp_path, [])
    assert usual == list(get_op("relu").default_shapes)
    assert largest >= 64 * 2**20


def test_named_shapes_get_no_company(tmp_path):
    assert planned(tmp_path, [(4096,)]) == [(4096,)]
