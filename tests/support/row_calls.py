"""Row-wise calls that between them take every path of the GPU template, for the interpreter and for a real GPU."""

import torch

from foretune.kernels.config import Config
from foretune.kernels.ops import all_ops
from support.gpu_calls import check, shifted

ROW_OPS = [op for op in all_ops() if op.family == "rowwise"]
VECTORS = Config("register_copy", 64, 8)
PATHS = {
    "shared tile": (VECTORS, (133, 4)),
    "whole row": (VECTORS, (3, 504)),
    "ragged row": (VECTORS, (9, 509)),
    "staged": (Config("register_copy", 64, 8, stages=3, blocks_per_unit=1), (7, 264)),
    "long row": (VECTORS, (2, 1032)),
    "long ragged row": (VECTORS, (4, 1027)),
    "split row": (VECTORS, (2, 4101)),
    "direct": (Config("direct", 64), (3, 77)),
    "explicit_parallel": (Config("explicit_parallel", 64, 4), (11, 37)),
}


def inputs(op, shape, dtype, device="cpu", special=False):
    tensors = op.random_inputs(shape, dtype, torch.Generator().manual_seed(0))
    if special:
        op.plant_specials(tensors)
    return [x.to(device) for x in tensors]


def check_example(op, shape, dtype, config=None, device="cpu", special=False, offset=0):
    tensors = [shifted(x, offset) for x in inputs(op, shape, dtype, device, special)]
    return check(op, *tensors, options=op.example(shape).options, config=config, offset=offset)
