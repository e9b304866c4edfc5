"""The functions that users' ops are written with. Each means what torch's function of that name means."""

from foretune.kernels.expression.functions import *  # noqa: F403
from foretune.kernels.expression.functions import __all__, __getattr__  # noqa: F401
