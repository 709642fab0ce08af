"""Writes, compiles and launches CUDA kernels."""
