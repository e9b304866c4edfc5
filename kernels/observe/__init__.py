"""Watching calls: the hook that they check, the workload recorder, the profiler and a run's account."""
