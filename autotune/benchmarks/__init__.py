"""Benchmarks beside torch, for any device. See docs/performance.md."""
