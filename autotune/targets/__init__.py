"""What can be tuned: an op, or a Triton kernel."""
