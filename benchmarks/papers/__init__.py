"""Experiments that test the papers' claims. Run one with `python -m benchmarks.papers.NAME`."""
