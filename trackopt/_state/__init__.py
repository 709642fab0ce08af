"""Trees of arrays, and the state as it is stored."""
