"""What a search gives back."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from foretune.kernels.errors import ForetuneError, quote

_CAUSES_SHOWN = 3


@dataclass(frozen=True)
class Trial:
    """One measured config. It has either a `time` or the `cause` of its failure."""

    config: dict[str, Any]
    time: float | None
    cause: str | None = None


@dataclass(frozen=True)
class SearchResult:
    """The fastest config, its time in `measure`'s own unit, and every trial in the order measured."""

    best: dict[str, Any]
    time: float
    trials: tuple[Trial, ...] = field(repr=False)


class AllTrialsFailedError(ForetuneError):
    """No config could be measured. `trials` holds each config and its cause."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        self.trials = tuple(trials)
        # As the only argument, the trials survive pickling between processes.
        super().__init__(self.trials)

    def __str__(self) -> str:
        causes = Counter(trial.cause or "" for trial in self.trials)
        shown = [f"{count} x {quote(cause)}" for cause, count in causes.most_common(_CAUSES_SHOWN)]
        if len(causes) > _CAUSES_SHOWN:
            shown.append(f"{len(causes) - _CAUSES_SHOWN} more")
        return (
            f"every config that was tried failed ({', '.join(shown)}); "
            "fix the cause, or rule such configs out of the space"
        )
