"""Made-up kernels, none of them a matmul, whose best config depends on the shape. They give costs, not timings."""

import itertools
import math
import random
from typing import NamedTuple

_UNITS = 100


class CostModel(NamedTuple):
    space: dict
    cost: object
    log2_sizes: tuple

    def configs(self):
        return [dict(zip(self.space, values, strict=True)) for values in itertools.product(*self.space.values())]

    def shapes(self, count, seed):
        """Distinct shapes. As in real programs, most sizes are multiples of 16."""
        rng, shapes = random.Random(seed), {}
        while len(shapes) < count:
            sizes = (round(2 ** rng.uniform(*bounds)) for bounds in self.log2_sizes)
            shapes[tuple(n // 16 * 16 if n > 16 and rng.random() < 0.7 else n for n in sizes)] = None
        return list(shapes)


def _up(count, step):
    return -(-count // step)


def _copy(config, shape):
    """Small blocks fill the device, large ones spare its scheduler, and wide loads need an aligned size."""
    block, width = config["block"], config["width"]
    loads = block / width if shape[0] % 16 == 0 else block * (1 + width / 8)
    return 20 + _up(_up(shape[0], block), _UNITS) * (10 + loads / 16 + width)


def _row_norm(config, shape):
    """A program loops over its rows' columns, and splitting a row costs a second pass."""
    (rows, columns), per_program, block, split = shape, config["rows"], config["block"], config["split"]
    steps = _up(_up(columns, split), block)
    spills = 2 if per_program * block > 4096 else 1
    program = 5 + steps * (1 + spills * per_program * block / 512) + math.log2(block)
    return 10 * (1 + (split > 1)) + _up(_up(rows, per_program) * split, _UNITS) * program


def _scan(config, shape):
    """The work in a chunk is quadratic, and the chunks run one after another."""
    (batch, length, width), chunk, lanes = shape, config["chunk"], config["lanes"]
    program = _up(length, chunk) * (4 + chunk * (chunk + 4 * lanes) / 512)
    return 30 + _up(batch * _up(width, lanes), _UNITS) * program


def _stencil(config, shape):
    """Tiles read a halo, and one of the axes makes no difference."""
    (height, width, _), rows, columns = shape, config["rows"], config["columns"]
    tile = 3 + (rows + 4) * (columns + 16) / 128 * (1.5 if rows * columns > 4096 else 1)
    return 10 + _up(_up(height, rows) * _up(width, columns), _UNITS) * tile


MODELS = {
    "copy": CostModel({"block": [128, 512, 2048, 8192], "width": [1, 4, 8]}, _copy, ((8, 26),)),
    "row_norm": CostModel(
        {"rows": [1, 4, 16], "block": [64, 256, 1024, 4096], "split": [1, 8]}, _row_norm, ((0, 15), (5, 16))
    ),
    "scan": CostModel({"chunk": [16, 32, 64, 128], "lanes": [8, 32, 128]}, _scan, ((0, 9), (4, 14), (4, 9))),
    "stencil": CostModel({"rows": [4, 16, 64], "columns": [16, 64, 256]}, _stencil, ((3, 12), (3, 12), (0, 10))),
}
