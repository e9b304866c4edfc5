"""The row-wise family on the CPU."""
