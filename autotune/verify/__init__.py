"""Checking that a candidate computes the right values, and touches nothing else."""
