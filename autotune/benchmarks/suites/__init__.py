"""The suites. Importing these modules declares them."""

from foretune.autotune.benchmarks.suites import compile, configs, dispatch, models, ops, sizes, training

__all__ = ["compile", "configs", "dispatch", "models", "ops", "sizes", "training"]
