"""`--exempt KERNEL:OUTPUT,...`: the outputs that go unchecked."""

import fnmatch
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from foretune.autotune.arguments import matches
from foretune.autotune.program.session import Session
from foretune.autotune.run.run_folder import digest
from foretune.kernels.errors import UsageError, quote, suggestion, unknown
from foretune.kernels.folders import write_whole


def parse_exemptions(values: Iterable[str]) -> list[tuple[str, str]]:
    """Pairs of patterns, for a kernel and for its argument. A bare name belongs to the kernel before it."""
    pairs = []
    for value in values:
        kernel = ""
        for word in value.replace(",", " ").split() or [""]:
            prefix, colon, output = word.rpartition(":")
            kernel = prefix if colon else kernel
            if not (kernel and output):
                raise UsageError(f"--exempt takes KERNEL:OUTPUT, such as my_kernel:partial,out, not {quote(value)}")
            pairs.append((kernel, output))
    return list(dict.fromkeys(pairs))


def exempt_in(session: Session, kernel: str, parameters: Sequence[str]) -> list[str]:
    """The kernel's parameters that go unchecked. The kernel is noted for `unmatched_exemptions`."""
    if session.exempt and not (path := Path(session.folder, f"{digest(kernel)}.parameters")).exists():
        write_whole(path, json.dumps([kernel, list(parameters)]).encode())
    outputs = [output for pattern, output in parse_exemptions(session.exempt) if matches(pattern, kernel)]
    return [name for name in parameters if any(fnmatch.fnmatchcase(name, output) for output in outputs)]


def unmatched_exemptions(session: Session) -> Iterator[str]:
    """A message for each exemption that named nothing among the kernels that the command launched."""
    met = dict(json.loads(path.read_bytes()) for path in Path(session.folder).glob("*.parameters"))
    for pattern, output in parse_exemptions(session.exempt):
        parameters = {name for kernel, names in met.items() if matches(pattern, kernel) for name in names}
        if not parameters:
            hint = suggestion(pattern, {*met, *(kernel.rpartition(".")[2] for kernel in met)})
            yield f"--exempt {pattern}:{output}: {quote(pattern)} matches no kernel that there was to tune{hint}"
        elif not any(fnmatch.fnmatchcase(name, output) for name in parameters):
            yield f"--exempt {pattern}:{output}: {unknown('argument', output, parameters)}"
