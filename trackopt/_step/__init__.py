"""Runs recipes, fused or as they are written."""
