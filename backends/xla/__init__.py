"""Runs the CPU's kernels inside `jax.jit`, as calls through XLA's foreign function interface."""
