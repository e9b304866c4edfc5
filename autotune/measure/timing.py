"""Comparing speeds on a noisy machine: interleaved rounds, medians, and how far they can be trusted."""

import math
import random
import statistics
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from foretune.kernels.backends.base import Sampler

Name = TypeVar("Name", bound=Hashable)

# For normal data, the standard deviation is 1.4826 median deviations, and a median errs 1.2533 times as
# much as a mean.
_DEVIATIONS_PER_MAD = 1.4826
_MEDIAN_INEFFICIENCY = 1.2533


@dataclass(frozen=True)
class Timing:
    """Positive samples, one from each round. Outliers in either direction move none of its figures."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The standard deviation of one sample, as a share of the median."""
        median = self.median
        return _DEVIATIONS_PER_MAD * statistics.median(abs(s - median) for s in self.samples) / median

    @property
    def noise(self) -> float:
        """How far off the median may be, at about 95% confidence, as a share of it."""
        count = len(self.samples)
        # Two standard errors, and more for few samples, whose spread is itself a guess (as in Student's t).
        return (2 + 8 / count) * _MEDIAN_INEFFICIENCY * self.spread / math.sqrt(count)

    def over(self, other: "Timing") -> "Timing":
        """This time divided by `other`, round by round, which cancels a drift that both felt."""
        return Timing(tuple(a / b for a, b in zip(self.samples, other.samples, strict=False)))

    def beats(self, other: "Timing", margin: float = 0.0) -> bool:
        """Whether this is faster than `other` by more than the noise, and by more than the share `margin`."""
        gain = other.over(self)
        return gain.median > 1 + max(gain.noise, margin)


def interleave(samplers: Mapping[Name, Sampler], rounds: int, seed: int = 0) -> dict[Name, Timing]:
    """Sample each once a round. Rounds are shuffled, so that none always inherits the same caches."""
    samples: dict[Name, list[float]] = {name: [] for name in samplers}
    shuffler = random.Random(seed)
    for _ in range(rounds):
        for name in shuffler.sample(list(samplers), len(samplers)):
            samples[name].append(take_sample(samplers[name]))
    return {name: Timing(tuple(values)) for name, values in samples.items()}


def take_sample(sampler: Sampler) -> float:
    """One sample, at least a nanosecond so that ratios exist."""
    sample = float(sampler())
    if not math.isfinite(sample):
        raise ValueError(f"the timer read {sample}")
    return max(sample, 1e-3)
