"""Lowers a recipe to a schedule, binds that to arrays, and runs it."""
