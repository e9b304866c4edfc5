"""A command's standard streams, which may be on a full disk or closed."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from foretune.kernels.errors import FileError


class _Guarded:
    """A stream that turns a failed write into a `FileError` if it `holds_results`, and otherwise drops the text."""

    def __init__(self, stream: TextIO, holds_results: bool) -> None:
        self._stream, self._holds_results = stream, holds_results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._guard():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._guard():
            self._stream.flush()

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python flushes the stream again as it exits, and would fail again.
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if isinstance(error, BrokenPipeError):
                raise
            if self._holds_results:
                raise FileError(f"can't write the output: {error.strerror or error}") from error


@contextlib.contextmanager
def guarded_streams() -> Iterator[None]:
    """Make a failing stdout an error of ours. A failing stderr only loses remarks, and must not end hours of tuning."""
    with contextlib.ExitStack() as stack:
        # Python has None for a stream that was closed before it started. Read-only, its stand-in fails like any other.
        out, err = (
            stream or stack.enter_context(open(os.open(os.devnull, os.O_RDONLY), "w"))
            for stream in (sys.stdout, sys.stderr)
        )
        guarded: list[Any] = [_Guarded(out, holds_results=True), _Guarded(err, holds_results=False)]
        with contextlib.redirect_stdout(guarded[0]), contextlib.redirect_stderr(guarded[1]):
            try:
                yield
            finally:
                # A command that failed has given its one line of error already.
                for stream in guarded:
                    with contextlib.suppress(FileError, BrokenPipeError):
                        stream.flush()
