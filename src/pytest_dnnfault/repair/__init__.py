"""Federated repair.

`rounds` is the test process's loop, and `participant` a client's side. They talk in `requests` and `replies`, which
`transport` carries in one process and `flower` across machines. `capture` records a training script.
"""
