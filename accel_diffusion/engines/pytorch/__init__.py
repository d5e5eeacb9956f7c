"""The `torch` and `triton` backends: one engine, with the reference ops or the kernels."""
