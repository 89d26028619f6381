"""Faults in, outputs out: the plain executor, and the fast one that must agree with it. It knows no classes."""
