"""A model with its data and task, and the confirmed trials that run on it."""
