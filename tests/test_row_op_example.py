import runpy
from pathlib import Path

from foretune.kernels.ops import registry
from support.beside_torch import on_our_kernels


def test_example_agrees_with_torch_on_our_kernels(capsys, monkeypatch):
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    with on_our_kernels() as launches:
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / "row_op.py"), run_name="__main__")
    assert "agree with torch" in capsys.readouterr().out
    assert set(launches) == {"gemma_norm", "gemma_norm_backward", "softmax_and_lse", "softmax_and_lse_backward"}
