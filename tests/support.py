"""Models and independent answers that the tests share."""

import struct
from collections import OrderedDict
from functools import cache

import numpy as np
import pandas as pd

from pytest_dnnfault import Subject

NAMES = ["ant", "bee", "cat", "dog"]


def flipped(value, bit):
    """A float32 with one bit inverted, worked out without the package."""
    (raw,) = struct.unpack("<I", struct.pack("<f", value))
    return struct.unpack("<f", struct.pack("<I", raw ^ (1 << bit)))[0]


@cache
def cnn_arrays():
    """Channels-last images, and weights under which each class wins for some of them."""
    rng = np.random.default_rng(0)
    shapes = {"conv1": (3, 3, 2, 4), "conv2": (3, 3, 4, 6), "dense": (3 * 4 * 6, 8), "out": (8, 4)}
    weights = {
        name: [
            (rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))).astype("f4"),
            rng.normal(0, 0.1, shape[-1]).astype("f4"),
        ]
        for name, shape in shapes.items()
    }
    images = rng.normal(size=(24, 6, 8, 2)).astype("f4")
    weights["out"][1] -= numpy_cnn(images, weights).mean(0)
    return images, weights


def numpy_cnn(images, weights, edit=lambda name, value: value):
    """The CNN, written out. `edit` sees each layer's output."""

    def conv(x, name):
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2)
        )
        return edit(name, np.einsum("nhwcij,ijco->nhwo", windows, weights[name][0]) + weights[name][1])

    with np.errstate(all="ignore"):
        x = edit("relu1", np.maximum(conv(images, "conv1"), 0))
        x = edit("relu2", np.maximum(conv(x, "conv2"), 0))
        x = edit("pool", x.reshape(len(x), 3, 2, 4, 2, 6).max((2, 4))).reshape(len(x), -1)
        x = edit("relu3", np.maximum(edit("dense", x @ weights["dense"][0] + weights["dense"][1]), 0))
        return edit("out", x @ weights["out"][0] + weights["out"][1])


def torch_cnn():
    import torch
    from torch import nn

    layers = OrderedDict(
        conv1=nn.Conv2d(2, 4, 3, padding=1),
        relu1=nn.ReLU(inplace=True),
        conv2=nn.Conv2d(4, 6, 3, padding=1),
        relu2=nn.ReLU(),
        pool=nn.MaxPool2d(2),
        drop=nn.Dropout(),
        flatten=nn.Flatten(),
        dense=nn.Linear(72, 8),
        relu3=nn.ReLU(),
        out=nn.Linear(8, 4),
    )
    for name, (kernel, bias) in cnn_arrays()[1].items():
        if name == "dense":
            kernel = kernel.reshape(3, 4, 6, 8).transpose(2, 0, 1, 3).reshape(72, 8)
        layers[name].weight.data = torch.tensor(
            kernel.transpose(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T
        ).contiguous()
        layers[name].bias.data = torch.tensor(bias)
    return nn.Sequential(layers)


def keras_cnn():
    import keras
    from keras import layers

    x = image = keras.Input((6, 8, 2), name="input")
    for layer in (
        layers.Conv2D(4, 3, padding="same", name="conv1"),
        layers.ReLU(name="relu1"),
        layers.Conv2D(6, 3, padding="same", name="conv2"),
        layers.ReLU(name="relu2"),
        layers.MaxPooling2D(name="pool"),
        layers.Dropout(0.5, name="drop"),
        layers.Flatten(name="flatten"),
        layers.Dense(8, name="dense"),
        layers.ReLU(name="relu3"),
        layers.Dense(4, name="out"),
    ):
        x = layer(x)
    model = keras.Model(image, x)
    for name, values in cnn_arrays()[1].items():
        model.get_layer(name).set_weights(values)
    return model


def tiny_subject(seed=0, counts=(9, 9, 2)):
    """A model small enough to enumerate, on samples that it puts `counts` of into each class."""
    import torch
    from torch import nn

    rng = np.random.default_rng(seed)
    model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 3))
    for parameter in model.parameters():
        parameter.data = torch.tensor(rng.normal(size=parameter.shape), dtype=torch.float32)
    pool = torch.tensor(rng.normal(size=(4000, 2)), dtype=torch.float32)
    model[2].bias.data -= model(pool).detach().median(0).values
    clean = model(pool).argmax(1)
    rows = torch.cat([(clean == c).nonzero()[:count, 0] for c, count in enumerate(counts)])
    labels = clean[rows].numpy().copy()
    labels[::7] = (labels[::7] + 1) % 3
    return Subject(model, pool[rows], labels)


class Twins:
    """Hides what differs between the frameworks from the shared tests."""

    def __init__(self, framework):
        self.framework, self.is_torch = framework, framework == "torch"
        images, weights = cnn_arrays()
        self.inputs = images.transpose(0, 3, 1, 2).copy() if self.is_torch else images
        self.labels = numpy_cnn(images, weights).argmax(1)
        self.subject = self.new_subject()

    def new_model(self):
        return torch_cnn() if self.is_torch else keras_cnn()

    def new_subject(self, **options):
        return Subject(self.new_model(), self.inputs, self.labels, class_names=NAMES, **options)

    def weight(self, layer, which="kernel"):
        return f"{layer}.{which.replace('kernel', 'weight')}" if self.is_torch else f"{layer}/{which}"

    def call(self, model, inputs=None):
        inputs = self.inputs if inputs is None else inputs
        if not self.is_torch:
            return np.asarray(model(inputs))
        import torch

        with torch.no_grad():
            return model(torch.from_numpy(inputs)).numpy()

    def weights(self, model):
        values = [p.detach().numpy() for p in model.parameters()] if self.is_torch else model.get_weights()
        return [value.tobytes() for value in values]

    def own_index(self, shape, index):
        """This framework's index for the channels-last index into an output of that channels-last shape."""
        if not self.is_torch or len(shape) < 3:
            return index
        row, column, channel = np.unravel_index(index, shape)
        return np.ravel_multi_index((channel, row, column), (shape[2], *shape[:2]))


def random_trials(subject, count, seed=0, sites=None, together=1):
    """Trials at any site, half of them in the sign and the top exponent bits."""
    rng = np.random.default_rng(seed)
    sites = subject.sites if sites is None else sites
    which = rng.integers(len(sites), size=count * together)
    widths = np.array([site.format.width for site in sites])[which]
    return pd.DataFrame(
        {
            "trial": np.repeat(np.arange(count), together),
            "sample": np.repeat(rng.integers(len(subject), size=count), together),
            "site": np.array([site.name for site in sites])[which],
            "index": rng.integers(np.array([site.size for site in sites])[which]),
            "bit": np.where(
                rng.random(len(which)) < 0.5,
                widths - rng.choice([1, 2, 2, 3, 5, 6], len(which)),
                rng.integers(widths),
            ),
        }
    )


def scores_of(subject, trials, plain):
    """Every trial's scores from one executor: a far stricter basis for comparing than the class."""
    from pytest_dnnfault.engine.results import Finished
    from pytest_dnnfault.subject.tables import read_table

    with subject.examiner.examined() as examination:
        samples, strikes = read_table(examination.engine, trials, len(subject))
        chunk = examination.chunks.holding(np.arange(len(subject)))
        scores = chunk.outputs[samples].astype(float)
        for result in chunk.run(samples, strikes, chunk.plain_trials(len(samples), strikes) | plain):
            if isinstance(result, Finished):
                with np.errstate(invalid="ignore"):
                    scores[result.trials] = result.outputs
    return scores.reshape(len(samples), -1)


def budget_of(subject):
    return subject.examiner.current().engine.budget


def run_stages(campaign, count):
    """The campaign with so many stages, as if gates had asked for them."""
    campaign.stages.ensure(count)
    return campaign.so_far()


def assert_executors_agree(subject, count=300, tolerance=1e-3, overflow=1e30, **options):
    """The scores agree up to rounding, except in a few trials that overflowed."""
    assert subject.fallback is None, subject.fallback
    trials = random_trials(subject, count, **options)
    fast, plain = scores_of(subject, trials, False), scores_of(subject, trials, True)
    with np.errstate(all="ignore"):
        scale = np.maximum(np.abs(np.nan_to_num(plain, posinf=0, neginf=0)).max(1, keepdims=True), 0.1)
        close = (
            (np.abs(fast - plain) <= tolerance * scale) | (fast == plain) | (np.isnan(fast) & np.isnan(plain))
        ).all(1)
    replayed = subject.replay(trials)
    huge = (~(replayed["after"].abs() < overflow)).groupby(replayed["trial"]).any().to_numpy()
    assert close[~huge].all(), replayed[
        np.isin(replayed["trial"], np.flatnonzero(~close & ~huge))
    ].to_string()
    assert (~close).mean() <= 0.02, replayed[np.isin(replayed["trial"], np.flatnonzero(~close))].to_string()
    assert len(np.unique(plain, axis=0)) > len(subject), "no fault had any effect"
