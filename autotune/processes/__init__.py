"""Work in child processes, where a crash or a hang costs only the request that caused it."""
