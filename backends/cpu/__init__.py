"""Writes, compiles and launches kernels for this processor."""
