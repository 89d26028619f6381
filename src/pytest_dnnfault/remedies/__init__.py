"""Remedies for a model that fails its gates."""
