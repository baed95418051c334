"""Triton kernels. Only imported once a tensor is on a GPU."""
