from typing import NamedTuple

import pytest

from foretune.autotune import cli
from foretune.kernels import backends
from foretune.kernels.backends import backend_named
from foretune.kernels.config import STRATEGIES, Config
from foretune.kernels.errors import UsageError
from foretune.kernels.ops import all_ops
from support.sample_files import CURRENT


class FictionalBackend:
    """The backend of the samples' device, which is also its own template for every op."""

    templates = frozenset(op.family for op in all_ops())

    def template(self, op):
        return self

    def compiler(self):
        return CURRENT["compiler"]

    def kernel_hash(self, op, dtype, model):
        return CURRENT["kernel_hash"]

    def validate(self, op, dtype, config, model):
        if config.threads > 1024:
            raise UsageError("a block has at most 1024 threads")

    def space(self, op, dtype, shape, model):
        return [
            Config(strategy, threads, 1 if strategy == "direct" else elements)
            for strategy in STRATEGIES
            for threads in (64, 128, 256)
            for elements in (4, 8)
        ]


@pytest.fixture(autouse=True)
def fictional_backend(monkeypatch):
    monkeypatch.setattr(
        backends, "backend_named", lambda name: FictionalBackend() if name == "cuda" else backend_named(name)
    )


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    def run(*words):
        return Outcome(cli.main(list(map(str, words))), *capsys.readouterr())

    return run
