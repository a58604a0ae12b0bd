"""Triton kernels. Each file has the signatures of its namesake one folder up, which defines what it computes."""
