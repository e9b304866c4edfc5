"""Offline tuning. Nothing here is imported while serving."""

from foretune.autotune.sampler.result import SearchResult
from foretune.autotune.sampler.search import search

__all__ = ["SearchResult", "search"]
