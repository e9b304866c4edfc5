"""`--exempt KERNEL:OUTPUT,...`: the outputs that go unchecked."""

from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase

from foretune.autotune.arguments import matches
from foretune.autotune.drivers.program.session import Session
from foretune.autotune.session.folder import digest
from foretune.kernels.errors import UsageError, quote, suggestion, unknown


def parse_exemptions(values: Iterable[str] | None) -> list[tuple[str, str]]:
    """Pairs of patterns, for a kernel and for its argument. A bare name belongs to the kernel before it."""
    pairs = []
    for value in values or ():
        kernel = ""
        for word in value.replace(",", " ").split() or [""]:
            prefix, colon, output = word.rpartition(":")
            kernel = prefix if colon else kernel
            if not (kernel and output):
                raise UsageError(f"--exempt takes KERNEL:OUTPUT, such as my_kernel:partial,out, not {quote(value)}")
            pairs.append((kernel, output))
    return list(dict.fromkeys(pairs))


def exempt_in(session: Session, kernel: str, parameters: Collection[str]) -> list[str]:
    """The kernel's parameters that go unchecked. The kernel is noted for `unmatched_exemptions`."""
    if session.exempt and not session.folder.read(note := f"{digest(kernel)}.parameters"):
        session.folder.write(note, [kernel, list(parameters)])
    outputs = [output for pattern, output in session.exempt if matches(pattern, kernel)]
    return [name for name in parameters if any(fnmatchcase(name, output) for output in outputs)]


def unmatched_exemptions(session: Session) -> Iterator[str]:
    """A message for each exemption that named nothing among the kernels that the command launched."""
    met = dict(session.folder.read(f"{key}.parameters") for key in session.folder.keys(".parameters"))
    for pattern, output in session.exempt:
        parameters = {name for kernel, names in met.items() if matches(pattern, kernel) for name in names}
        if not parameters:
            hint = suggestion(pattern, {*met, *(kernel.rpartition(".")[2] for kernel in met)})
            yield f"--exempt {pattern}:{output}: {quote(pattern)} matches no kernel that there was to tune{hint}"
        elif not any(fnmatchcase(name, output) for name in parameters):
            yield f"--exempt {pattern}:{output}: {unknown('argument', output, parameters)}"
