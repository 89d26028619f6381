"""Presents verdicts and results. Nothing here judges."""
