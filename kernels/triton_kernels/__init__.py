"""Others' Triton kernels at run time. Triton is not imported until a kernel is decorated, or Triton is patched."""
