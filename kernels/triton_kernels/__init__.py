"""Users' own Triton kernels at run time. Nothing here imports Triton until a kernel is decorated."""
