"""Clears many small faults of one sample in one forward pass."""
