"""Whole runs on a finite sum."""
