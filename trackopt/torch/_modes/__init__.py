"""What an optimizer does besides a plain step: averages, closures and steps in the backward pass."""
