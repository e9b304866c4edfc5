"""Drop-in subclasses of torch's modules that run Foretune's kernels."""

import typing

from foretune.kernels.nn.modules import CLASSES as _CLASSES

if typing.TYPE_CHECKING:
    # Each has the interface of torch's class, which a type checker can then let a program subclass.
    from torch.nn import *  # noqa: F403
else:
    __all__ = list(_CLASSES)
    globals().update(_CLASSES)
