"""Saying why a problem has no winner. Configs go by their `knobs_key`."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence

from foretune.autotune.failures import Failure
from foretune.autotune.review.figures import format_config
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.rejection import DISPUTED
from foretune.kernels.problem import Problem

_CAUSES_SHOWN, _CONFIGS_SHOWN = 3, 4


def every_failure(failures: Mapping[str, Failure]) -> str:
    causes = Counter(map(str, failures.values())).most_common()
    shown = "; ".join(f"{count} x {cause}" for cause, count in causes[:_CAUSES_SHOWN])
    more = f"; and {len(causes) - _CAUSES_SHOWN} more causes" if len(causes) > _CAUSES_SHOWN else ""
    return f"every candidate failed ({shown}{more})"


def dispute(problem: Problem, passed: Sequence[str], failures: Mapping[str, Failure]) -> str | None:
    """Which configs agree with which, unless all do. Those that agree differ from the `passed` in the same words."""
    groups = {"": list(passed)}
    for name, (kind, cause) in failures.items():
        if kind == DISPUTED:
            groups.setdefault(cause, []).append(name)
    if len(groups) == 1:
        return None
    parts = (f"[{_some(problem, names)}]" + f" ({cause})" * bool(cause) for cause, names in groups.items() if names)
    doubt = "its configs disagree, and no reference says which are right"
    return f"{doubt}; those in one bracket agree: {', '.join(parts)}"


def _some(problem: Problem, names: Sequence[str]) -> str:
    shown = [format_config(Entry(problem, json.loads(name))) for name in names[:_CONFIGS_SHOWN]]
    return "; ".join(shown) + f"; and {len(names) - len(shown)} more" * (len(names) > len(shown))
