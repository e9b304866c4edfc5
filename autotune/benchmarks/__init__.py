"""Benchmarks beside torch, for any device. See docs/benchmarks.md."""
