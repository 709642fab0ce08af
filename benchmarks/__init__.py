"""Speed benchmarks, and the experiments of the papers."""
