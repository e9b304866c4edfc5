"""The search for the fastest config, shared by built-in ops and users' kernels."""
