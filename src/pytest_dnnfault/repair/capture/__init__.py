"""Runs an unchanged script, and records what diagnosis, sample selection and a federated client need.

`program` decides which code is followed. `instrument` adds calls of the `recorder` to that code, where its `dataflow`
shows a use for them. The frameworks' watchers fill a `Recording`, and `passes` turns that into observations.
"""
