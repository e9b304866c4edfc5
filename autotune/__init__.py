"""Offline tuning. Nothing here is imported while serving."""

from foretune.autotune.sampler.result import SearchResult
from foretune.autotune.sampler.search import search
from foretune.autotune.sampler.shapes import search_shapes

__all__ = ["SearchResult", "search", "search_shapes"]
