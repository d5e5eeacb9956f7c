"""The operations that every network is made of: a PyTorch reference each, and Triton kernels."""
