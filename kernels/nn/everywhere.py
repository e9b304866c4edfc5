"""Patching a whole program, for `--patch`.

No module is swapped. A class that we know gets our `forward` itself, so its instances keep their type, and what the
program saves needs no Foretune. Direct calls of torch's functions are taken over further down.
"""

import contextlib
import functools
from typing import Any

from torch import nn

from foretune.kernels.dispatch.takeover import take_over_everywhere
from foretune.kernels.nn import foreign_attention
from foretune.kernels.nn.foreign import difference, is_known, replacement_for
from foretune.kernels.nn.norm_probe import may_be_rms_norm
from foretune.kernels.nn.standing_in import patch_every_instance
from foretune.kernels.torch_internals import as_in_a_new_thread


@functools.cache
def patch_everywhere() -> None:
    """Send the program's calls to our kernels, whichever modules it has made or will make."""
    take_over_everywhere()
    kinds = [nn.Module]
    for kind in kinds:
        kinds += kind.__subclasses__()
    for kind in dict.fromkeys(kinds):
        _adopt(kind)
    nn.Module.__init_subclass__ = classmethod(_on_new_class)  # type: ignore[assignment, method-assign]


def _on_new_class(kind: Any, /, **keywords: Any) -> None:
    super(nn.Module, kind).__init_subclass__(**keywords)
    _adopt(kind)


def _adopt(kind: type[nn.Module]) -> None:
    foreign_attention.install()
    if is_known(kind) and _is_as_we_know_it(kind):
        replacement_for(kind)
        patch_every_instance(kind)


def _is_as_we_know_it(kind: type[nn.Module]) -> bool:
    """An activation of transformers is tried on a new instance. A norm is tried at its first call."""
    if may_be_rms_norm(kind) or not kind.__module__.startswith("transformers.activations"):
        return True
    with contextlib.suppress(Exception), as_in_a_new_thread():
        return difference(kind()) is None
    return False
