"""Federated repair: diagnosis, sample selection, the rounds, and their transport."""
