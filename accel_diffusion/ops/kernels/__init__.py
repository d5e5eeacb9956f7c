"""Triton kernels, each with a thin launcher. Sizes are run-time arguments, never a reason to compile."""
