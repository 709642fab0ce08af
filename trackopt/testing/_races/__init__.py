"""Tunes several rules alike, and ranks them."""
