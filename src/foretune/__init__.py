"""Foretune: kernels that are tuned ahead of time, and never while serving."""

from foretune import math, nn, profile
from foretune.kernels.config import Config
from foretune.kernels.configs import old_pickles as _old_pickles
from foretune.kernels.dispatch.functional import FUNCTIONS as _FUNCTIONS
from foretune.kernels.dispatch.user_ops import elementwise, rowwise
from foretune.kernels.errors import ForetuneError, ForetuneWarning, NotTunedError
from foretune.kernels.factory import Kernel, get_kernel, search_space
from foretune.kernels.modes import mode
from foretune.kernels.nn.patching import patch, unpatch
from foretune.kernels.observe import account as _account
from foretune.kernels.observe.recording import record
from foretune.kernels.triton_kernels.patching import patch_triton, unpatch_triton
from foretune.kernels.tunable import tunable
from foretune.kernels.warmup import warmup

__version__ = "0.3.0"

__all__ = ["Config", "Kernel", "get_kernel", "mode", "search_space", "warmup"]
__all__ += ["nn", "patch", "profile", "record", "unpatch"]
__all__ += ["elementwise", "math", "rowwise"]
__all__ += ["patch_triton", "tunable", "unpatch_triton"]
__all__ += ["ForetuneError", "ForetuneWarning", "NotTunedError"]

# The ops, such as `relu` and `linear`.
__all__ += list(_FUNCTIONS)
globals().update(_FUNCTIONS)

_old_pickles.install_aliases()
_account.follow_environment()
