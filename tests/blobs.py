"""A small federation whose model is weak on two classes. Deployed clients load their part from here too."""

import time
from pathlib import Path

import numpy as np

from pytest_dnnfault import Client, Federation, Training

CLASSES, WIDTH = 6, 12
CENTRES = np.random.default_rng(0).normal(size=(CLASSES, WIDTH))
GROUPS = ((0, 1), (2, 3), (4, 5))
TRAINING = Training(samples_per_round=200, batch_size=32)


def blobs(count, seed, classes=range(CLASSES), shares=None):
    rng = np.random.default_rng(seed)
    labels = rng.choice(list(classes), count, p=shares)
    return (CENTRES[labels] + rng.normal(size=(count, WIDTH))).astype("f4"), labels


def weak_model(framework="torch", batch_norm=False, hidden=24):
    """Random features, with a head that was fitted on data in which classes 4 and 5 are rare."""
    kernel = np.random.default_rng(1).normal(0, 0.3, (WIDTH, hidden)).astype("f4")
    inputs, labels = blobs(2000, 2, shares=[0.24] * 4 + [0.02] * 2)
    features = np.maximum(inputs @ kernel, 0)
    head = np.linalg.solve(
        features.T @ features + 50 * np.eye(hidden), 3 * features.T @ np.eye(CLASSES)[labels]
    ).astype("f4")
    if framework == "keras":
        import keras

        norm = [keras.layers.BatchNormalization()] * batch_norm
        layers = [
            keras.layers.Dense(hidden),
            *norm,
            keras.layers.ReLU(),
            keras.layers.Dense(CLASSES, "softmax"),
        ]
        model = keras.Sequential([keras.Input((WIDTH,)), *layers])
        layers[0].kernel.assign(kernel)
        layers[-1].kernel.assign(head)
        return model
    import torch
    from torch import nn

    model = nn.Sequential(
        nn.Linear(WIDTH, hidden),
        *[nn.BatchNorm1d(hidden)] * batch_norm,
        nn.ReLU(),
        nn.Linear(hidden, CLASSES),
    )
    for layer, values in ((model[0], kernel), (model[-1], head)):
        layer.weight.data, layer.bias.data = torch.tensor(values.T.copy()), torch.zeros(values.shape[1])
    return model


def skewed_client(number):
    return Client(blobs(400, 10 + number, GROUPS[number]), blobs(150, 20 + number, GROUPS[number]))


def federation(model=None, clients=None, training=TRAINING):
    clients = [skewed_client(number) for number in range(3)] if clients is None else clients
    return Federation(weak_model() if model is None else model, clients, blobs(3000, 3), training=training)


def load_node(config):
    """A file of the node's name, in the folder that it is given, makes it hang until the file is gone. Another breaks it."""
    if (Path(config["folder"]) / f"{config['name']} is broken").exists():
        raise OSError("no disk")
    while (Path(config["folder"]) / config["name"]).exists():
        time.sleep(0.1)
    return weak_model(), skewed_client(config["part"])
