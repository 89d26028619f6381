"""Estimates and verdicts from a table of trials. Nothing here needs a model or a framework."""
