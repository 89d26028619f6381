"""A back end from outside the package, for a chain of NumPy matrices with a ReLU between them."""

from contextlib import contextmanager

import numpy as np

from pytest_dnnfault import Site
from pytest_dnnfault.extending import Adapter, Backend


def forward(matrices, inputs, tampers):
    values = inputs
    with np.errstate(all="ignore"):
        for number, matrix in enumerate(matrices):
            values = (np.maximum(values, 0) if number else values) @ matrix
            if f"layer{number}" in tampers:
                tampers[f"layer{number}"](values)
    return values


class ChainAdapter(Adapter):
    batchable = True

    def __init__(self, matrices):
        self.weights = {f"matrix{number}": matrix for number, matrix in enumerate(matrices)}
        self.tampers = {}
        self.sites = [
            *(
                Site(f"layer{n}", "activations", "product", m.shape[1:], "float32")
                for n, m in enumerate(matrices)
            ),
            *(Site(name, "weights", "product", m.shape, "float32") for name, m in self.weights.items()),
        ]

    def outputs(self, batch):
        return forward(self.weights.values(), batch.arrays[0], self.tampers)

    @contextmanager
    def tampered(self, tampers):
        self.tampers = tampers
        try:
            yield
        finally:
            self.tampers = {}

    def read_weight(self, name, flat):
        return self.weights[name].take(flat)

    def write_weight(self, name, flat, values):
        self.weights[name].put(flat, values)

    def state(self):
        return self.weights.items()


class NumPyBackend(Backend):
    version = f"numpy {np.__version__}"

    def call(self, model, batch):
        return forward(model, batch.arrays[0], {})

    def adapt(self, model, probes, singles, output, obstacle):
        return ChainAdapter(model)
