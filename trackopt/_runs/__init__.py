"""What every whole run has: its draws of samples, and its result."""
