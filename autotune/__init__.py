"""Offline tuning. Nothing here is imported while serving."""

from foretune.autotune.sampler.search import SearchResult, search
from foretune.autotune.sampler.shapes import search_shapes

__all__ = ["SearchResult", "search", "search_shapes"]
