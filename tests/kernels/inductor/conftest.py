import pytest
import torch

from support.in_a_program import tuning_into


@pytest.fixture
def tuning(config_dir, tmp_path_factory, capsys):
    return tuning_into(config_dir, tmp_path_factory, capsys)


@pytest.fixture
def compiled():
    """Calls a function as a new process would: compiled anew, with what torch has cached on disk."""

    def call(function, *arguments, mode="max-autotune-no-cudagraphs", **options):
        torch.compiler.reset()
        torch._inductor.utils.clear_caches()
        result = torch.compile(function, mode=mode, fullgraph=True, **options)(*arguments)
        torch.testing.assert_close(result, function(*arguments), rtol=1e-4, atol=1e-4)

    return call
