"""Subjects, and the campaigns that are run on them."""
