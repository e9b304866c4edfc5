"""A torch that lacks one of the private names that we use."""

import pkgutil
import runpy
import sys
import warnings
from types import SimpleNamespace

import pytest

from foretune import ForetuneWarning
from foretune.kernels import errors, torch_internals
from support.programs import run_after_torch


def remove(name, monkeypatch):
    """Hide `module:attribute`. Some are attributes of built-in types, which can't be deleted, so the path is cut."""
    module, path = name.split(":")
    owner, _, rest = path.partition(".")
    if rest:
        siblings = pkgutil.resolve_name(f"{module}:{owner}")
        kept = {each: getattr(siblings, each) for each in dir(siblings) if each != rest.split(".")[0]}
        monkeypatch.setattr(sys.modules[module], owner, SimpleNamespace(**kept))
    else:
        monkeypatch.delattr(sys.modules[module], owner)


def test_this_torch_has_every_name():
    assert torch_internals._needed
    assert torch_internals._GONE == ""


@pytest.mark.parametrize("name", torch_internals._needed)
def test_each_lost_name_is_warned_of_once_at_a_call_and_not_at_the_import(name, monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    with monkeypatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error")
        remove(name, patch)
        module = runpy.run_path(torch_internals.__file__)
    with pytest.warns(ForetuneWarning, match=f"has no .*{name.replace(':', '.')}.*goes to torch") as caught:
        answers = [module[each]() for each in ("dispatch_modes", "is_intercepted", "is_transformed", "is_rewritten")]
    assert (answers, len(caught)) == ([True] * 4, 1)


def test_program_gets_torchs_results_and_one_warning():
    program = """
        import warnings, torch, torch.nn.functional as F
        del torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack, torch._C._AutoDispatchBelowAutograd
        del torch._C._dynamo.guards, torch._C._dynamo.eval_frame._FrameAction
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import foretune
            from foretune.kernels.factory import call_site
            call_site.make_plan = None
            x = torch.randn(512, 1024, requires_grad=True)
            foretune.patch(module := torch.nn.SiLU())
            kernel = foretune.get_kernel("silu", x.dtype, x.shape, "cpu", config=foretune.Config("direct", 1))
            for function in (foretune.silu, module, kernel, torch.ops.foretune.silu):
                assert torch.equal(y := function(x), F.silu(x)) and y.grad_fn.name() == "SiluBackward0"
        print(*[warning.message for warning in caught if warning.category is foretune.ForetuneWarning], sep="\\n")
    """
    (warning,) = run_after_torch(program).splitlines()
    assert "torch._C._len_torch_dispatch_stack" in warning
