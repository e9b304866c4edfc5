"""Work in other processes, where a crash or a hang costs only the step that caused it."""
