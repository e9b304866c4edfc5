"""Finding the span of sizes over which the winner of another's kernel is right.

Such a config may hold only for one tile, or only for whole tiles. So each axis is probed from 1 to a few times the
tuned size, at ragged sizes and at the edges of every block, and the span ends before the first probe that fails.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence

from foretune.autotune.failures import Failure, StepError
from foretune.autotune.session.attempts import Attempts
from foretune.kernels.config import Shape
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.spec import Knobs, knobs_key

# The largest probe has at most 16 times the tuned problem's work, with up to four axes.
_REACH_OF_TWO_AXES, _REACH_OF_MORE = 4, 2
_MOST_CORNERS = 32
_NO_BLOCKS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


class Prober:
    """`sound` are the configs that were right at the tuned size, with the default first if it was.

    `failed` gathers the configs that failed a probe which another passed, each with the shape. Where all fail, the
    kernel isn't meant for that size, and no config is to blame. `limit` says why the span ends early, if it does.
    """

    def __init__(self, device: Attempts, winner: Knobs, sound: Sequence[Knobs]) -> None:
        self._device, self._subject, self._shape = device, device.subject, device.subject.problem.shape
        # Those with the most unlike blocks are the least likely to share the winner's fault.
        by_size = sorted(sound, key=lambda config: math.prod(_blocks(config)))
        self._configs = list({knobs_key(c): c for c in (winner, sound[0], by_size[-1], by_size[0])}.values())
        self.failed: dict[str, tuple[Shape, Failure]] = {}
        self.limit = ""

    def span(self) -> SizeRange:
        shape, axes = self._shape, self._subject.free_axes()
        # A probe's values are more telling than those that the search was checked with.
        if self._passes(shape) is False:
            return SizeRange(shape, shape)
        lows, highs = list(shape), list(shape)
        for axis in axes:
            reach = (_REACH_OF_TWO_AXES if len(axes) <= 2 else _REACH_OF_MORE) * shape[axis]
            sizes = sorted(_telling_sizes(shape[axis], reach, self._configs[:2]))
            lows[axis] = self._furthest(axis, (n for n in reversed(sizes) if n < shape[axis]))
            highs[axis] = self._furthest(axis, (n for n in sizes if n > shape[axis]))
        boxes = (SizeRange(tuple(lows), ends) for ends in dict.fromkeys([tuple(highs), shape]))
        return next((box for box in boxes if not axes[1:] or self._holds_at_corners(box)), SizeRange(shape, shape))

    def _furthest(self, axis: int, sizes: Iterable[int]) -> int:
        passed = [self._shape[axis]]
        for size in sizes:
            passes = self._passes((*self._shape[:axis], size, *self._shape[axis + 1 :]))
            if passes is False:
                # A probe just past the config's limit may have lost too little to show, so go back to a block's edge.
                edges = _blocks(self._configs[0])
                return next((n for n in reversed(passed) if n in edges or size < n < passed[0]), passed[0])
            passed += [size] * bool(passes)
        return passed[-1]

    def _holds_at_corners(self, box: SizeRange) -> bool:
        """A fault may need several axes to differ at once. The upper ends are made ragged."""
        ends = ({low, high - (high > low)} for low, high in zip(*box, strict=True))
        corners = sorted(itertools.product(*ends))
        return len(corners) <= _MOST_CORNERS and all(self._passes(corner) is not False for corner in corners)

    def _passes(self, shape: Shape) -> bool | None:
        """None if the kernel's own rules keep the winner from a launch of this shape."""
        winner = knobs_key(self._configs[0])
        try:
            results = self._device.attempt(self._subject.probe, shape, self._configs, step=f"probing {shape}")
        except StepError as error:
            results = {winner: error.failure}
        failures = {name: f._replace(cause=f"on shape {list(shape)}, {f.cause}") for name, f in results.items() if f}
        for name, failure in failures.items() if len(failures) < len(results) else ():
            if failure.kind == "wrong" and any(map(operator.gt, shape, self._shape)):
                self.failed.setdefault(name, (shape, failure._replace(kind="too large")))
            elif failure.kind == "wrong" or (failure.kind == "disputed" and shape == self._shape):
                self.failed.setdefault(name, (shape, failure))
        if winner not in results:
            return None
        obstacle = failures.get(winner) or next((f for f in failures.values() if f.kind == "disputed"), None)
        if obstacle:
            self.limit = self.limit or obstacle.cause
        return not obstacle


def _blocks(config: Knobs) -> set[int]:
    return {value for name, value in config.items() if type(value) is int and value > 1 and name not in _NO_BLOCKS}


def _telling_sizes(size: int, most: int, configs: Iterable[Knobs]) -> set[int]:
    blocks = {block for config in configs for block in _blocks(config)}
    # The edges of the first tile, an odd count of tiles, and the longest tails on either side of the tuned size.
    edges = (n for b in blocks for n in (b - 1, b, b + 1, 3 * b, size // b * b - 1, size // b * b + b - 1))
    return {n for n in (1, size // 3 | 1, size - 1, size + 1, most - 1, most, *edges) if 1 <= n <= most}
