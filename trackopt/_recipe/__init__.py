"""A rule as plain data: its slots, its passes and the checks of its numbers."""
