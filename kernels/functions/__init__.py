"""Plain Python functions whose keyword arguments are knobs."""
