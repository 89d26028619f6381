"""Runs an unchanged script, and records what diagnosis and sample selection need."""
