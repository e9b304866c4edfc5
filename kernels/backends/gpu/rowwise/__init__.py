"""The row-wise family: `schedule` shares a call out among launches, and `source` writes the kernel of each."""
