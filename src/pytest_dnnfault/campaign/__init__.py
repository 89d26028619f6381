"""Campaigns: a spec, its plan of trials, the runner that gets them, and the results."""
