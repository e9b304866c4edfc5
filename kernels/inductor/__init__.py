"""The choices that `torch.compile` would make by timing."""
