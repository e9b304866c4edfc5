"""The path under which released pickles name `Choice`."""

from foretune.kernels.configs.lookup import Choice

__all__ = ["Choice"]
