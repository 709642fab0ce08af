"""Compares every library and path with the reference."""
