"""What other tools need of an optimizer, or do to it."""
