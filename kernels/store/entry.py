"""The path under which released pickles name `Entry`."""

from foretune.kernels.configs.entry import Entry

__all__ = ["Entry"]
