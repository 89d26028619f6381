"""Runs trials on any framework's model: the plain executor, and the fast one that must agree with it."""
