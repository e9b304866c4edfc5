"""Which of an entry's findings about torch hold at other sizes on a GPU."""

import pytest
import torch

pytest.importorskip("triton")

from foretune.kernels.backends import backend_named
from foretune.kernels.config import Config
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.lookup import choose
from foretune.kernels.ops import get_op
from foretune.kernels.problem import Problem
from support.recording_driver import H100

TUNED = 2**22


@pytest.mark.parametrize(
    ("use", "times", "size", "uses_torch"),
    [
        ("torch", (7.0, 10.0), TUNED, True),
        ("torch", (7.0, 10.0), TUNED // 2, True),
        ("torch", (7.0, 10.0), 2**30, False),
        ("kernel", (10.0, 7.0), TUNED, False),
        ("kernel", (10.0, 7.0), 2**30, True),
        ("kernel", (7.02, 7.0), 2**30, False),
        ("torch", (None, None), 2**30, True),
    ],
)
def test_only_device_time_is_carried_to_a_larger_size(config_dir, use, times, size, uses_torch):
    config = Config("register_copy", 256, 8).as_dict()
    entry = Entry(Problem("gelu", "float16", (TUNED,)), config, use, time_us=times[0], torch_us=times[1])
    save_entries(config_dir, H100, [entry])
    choice = choose(get_op("gelu"), torch.float16, (size,), H100)
    assert (choice.entry, choice.uses_torch) == (entry, uses_torch)


@pytest.mark.parametrize(("k", "uses_torch"), [(4096, False), (2048, False), (4099, True)])
def test_product_whose_rows_cannot_be_read_in_vectors_takes_no_verdict_from_one_that_can(config_dir, k, uses_torch):
    op, tuned = get_op("linear"), (4096, 4096, 4096)
    config = backend_named(H100.backend).template(op).default(op, torch.float16, tuned, H100)
    save_entries(config_dir, H100, [Entry(Problem("linear", "float16", tuned), config.as_dict())])
    shape = tuple(k if axis == "k" else 4096 for axis in op.axes)
    choice = choose(op, torch.float16, shape, H100)
    assert (choice.config, choice.uses_torch) == (config, uses_torch)
