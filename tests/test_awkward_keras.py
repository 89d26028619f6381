"""Keras models made of awkward parts end in the outcomes of an independent injection, or in a clear refusal.

The independent injection runs a model's layers by hand, one sample at a time, and flips bits with NumPy.
"""

from functools import cache
from itertools import pairwise

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from pytest_dnnfault import Classification, Subject, run_campaign

STEPS = 3
WIDTH = 4
CLASSES = 3
BITS = ["sign", "exponent"]
SEEDS = range(12)
TRIALS_PER_SITE = 2

pytestmark = pytest.mark.filterwarnings("ignore:.*mask attached")


class Part(keras.Layer):
    """Keeps its input's shape. `compute(x, run)` calls inner layers through `run`, so a test can follow it."""

    def __init__(self, name):
        super().__init__(name=name)
        self.dense = layers.Dense(WIDTH, name="dense")
        self._gain = 1.0

    def build(self, shape):
        self.dense.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.compute(x, lambda layer, x: layer(x))

    def compute(self, x, run):
        return x + tf.tanh(run(self.dense, x)) * self._gain


class Compiled(Part):
    @tf.function
    def call(self, x):
        return self.compute(x, lambda layer, x: layer(x))


class Branching(Part):
    def compute(self, x, run):
        y = run(self.dense, x)
        return y if float(y[0, 0, 0]) > 0 else x - y


class Conditional(Part):
    def compute(self, x, run):
        y = run(self.dense, x)
        return tf.cond(tf.reduce_max(y) > 1, lambda: y / 2, lambda: x + y)


class Selecting(Part):
    """Its inner shapes depend on the values, and it mixes the samples of a batch."""

    def compute(self, x, run):
        y = run(self.dense, x)
        return x + y * tf.reduce_sum(tf.boolean_mask(y, y > 0)) / 10


class ThroughNumpy(Part):
    def compute(self, x, run):
        return x + tf.ensure_shape(tf.numpy_function(np.tanh, [run(self.dense, x)], tf.float32), x.shape)


class Remembering(Part):
    def build(self, shape):
        super().build(shape)
        self.peak = self.add_weight((), "zeros", trainable=False, name="peak")

    def compute(self, x, run):
        y = run(self.dense, x)
        self.peak.assign(tf.maximum(self.peak, tf.reduce_max(tf.abs(y))))
        return x + y / (1 + self.peak)


class Noisy(Part):
    def compute(self, x, run):
        return run(self.dense, x) + 1e-30 * tf.random.normal([WIDTH])


def normalization(name, rng):
    layer = layers.Normalization(name=name)
    layer.adapt(rng.normal(0.2, 0.7, (20, STEPS, WIDTH)))
    return [layer]


def batch_norm(name, rng):
    layer = layers.BatchNormalization(name=name)
    layer.build((None, STEPS, WIDTH))
    layer.moving_mean.assign(rng.normal(0, 0.3, WIDTH))
    return [layer]


def tied(name, rng):
    dense = layers.Dense(WIDTH, name=name)
    back = layers.Lambda(
        lambda x: tf.matmul(x, dense.kernel, transpose_b=True), (STEPS, WIDTH), name=f"{name}_t"
    )
    return [dense, back]


def custom(kind):
    return lambda name, rng: [kind(name)]


PARTS = [
    *map(custom, [Part, Compiled, Branching, Conditional, Selecting, ThroughNumpy, Remembering]),
    normalization,
    batch_norm,
    tied,
    lambda name, rng: [layers.Dense(WIDTH, "tanh", name=name)] * 2,
    lambda name, rng: [layers.Lambda(lambda x: x * np.linspace(1, 2, WIDTH, dtype="f4"), name=name)],
    lambda name, rng: [
        layers.Dense(WIDTH, dtype="mixed_float16", name=name),
        layers.Identity(name=f"{name}_up"),
    ],
    lambda name, rng: [layers.GRU(WIDTH, return_sequences=True, name=name)],
]


class Chain(keras.Model):
    def __init__(self, chain, spare):
        super().__init__()
        self.chain = chain
        self.spare = spare

    def call(self, x):
        return outputs_of(self.chain, self.spare, x)


def outputs_of(chain, spare, x):
    for layer in chain[:-1]:
        x = layer(x)
    if spare is None:
        return chain[-1](x)
    return {"boxes": spare(x), "logits": chain[-1](x)}


class Case:
    """A random model with its data. Over the seeds, every part is used."""

    def __init__(self, seed):
        keras.utils.set_random_seed(seed)
        rng = np.random.default_rng(seed)
        self.inputs = rng.normal(size=(8, STEPS, WIDTH)).astype("f4")
        self.chain = []
        if rng.random() < 0.4:
            self.inputs = rng.integers(1, 9, (8, STEPS)) * (
                np.arange(STEPS) <= rng.integers(STEPS, size=(8, 1))
            )
            self.chain.append(layers.Embedding(9, WIDTH, "glorot_normal", mask_zero=True, name="embedding"))
        chosen = [PARTS[seed % len(PARTS)], PARTS[-1 - seed % len(PARTS)], PARTS[rng.integers(len(PARTS))]]
        if seed % 6 == 5:
            chosen[-1] = custom(Noisy)
        for number in rng.permutation(len(chosen)):
            self.chain += chosen[number](f"part{number}", rng)
        self.editable = Part("editable")
        self.chain += [
            self.editable,
            layers.GlobalAveragePooling1D(name="pool"),
            layers.Dense(CLASSES, name="out"),
        ]
        spare = layers.Dense(2, name="spare") if rng.random() < 0.5 else None
        if rng.random() < 0.25:
            self.model = Chain(self.chain, spare)
        else:
            first = keras.Input(self.inputs.shape[1:], dtype=self.inputs.dtype.name)
            self.model = keras.Model(first, outputs_of(self.chain, spare, first))
        self.task = Classification(output=None if spare is None else "logits")
        self.is_random = any(isinstance(layer, Noisy) for layer in self.chain)
        # The first pass builds the layers. Then each class is made to win for some samples.
        self.model(self.inputs[:1])
        self.chain[-1].bias.assign(-np.median([self.scores(sample) for sample in range(8)], axis=0))

    def scores(self, sample, site=None, index=0, bit=0):
        """One sample's scores under one flip. The model is left as it was."""
        before = self.model.get_weights()
        calls = []

        def run(layer, x, prefix=""):
            name = prefix + layer.name
            if isinstance(layer, Part):
                y = layer.compute(tf.cast(x, "float32"), lambda inner, x: run(inner, x, f"{name}/"))
            else:
                y = layer(x)
            calls.append(name)
            if site in (name, f"{name}#{calls.count(name) - 1}"):
                mask = getattr(y, "_keras_mask", None)
                y = tf.constant(flip(y.numpy(), index, bit))
                y._keras_mask = mask
            return y

        self.load(
            [
                flip(w, index, bit) if v.path == site else w
                for v, w in zip(self.model.weights, before, strict=True)
            ]
        )
        x = tf.constant(self.inputs[[sample]])
        for layer in self.chain:
            x = run(layer, x)
        self.load(before)
        return x.numpy()[0]

    def load(self, weights):
        for variable, values in zip(self.model.weights, weights, strict=True):
            variable.value.assign(values)
        for layer in self.chain:
            if isinstance(layer, layers.Normalization):
                layer.finalize_state()

    def check(self, campaign):
        """Returns the number of trials that changed the class."""
        assert len(campaign.trials) >= 10
        clean = [self.scores(sample).argmax() for sample in range(8)]
        for trial in campaign.trials.itertuples():
            # Python code that calls the spare head might also look at its values.
            assert "spare" not in trial.site or isinstance(self.model, Chain)
            assert trial.clean == clean[trial.sample], trial
            scores = self.scores(trial.sample, trial.site, trial.index, trial.bit)
            if trial.predicted != scores.argmax():
                assert scores.max() - scores[trial.predicted] <= 1e-3 * np.abs(scores).max(), (trial, scores)
        return int((campaign.trials["predicted"] != campaign.trials["clean"]).sum())


def flip(values, index, bit):
    values = np.array(values)
    values.reshape(-1).view(f"u{values.itemsize}")[index] ^= 1 << bit
    return values


@cache
def judged(seed):
    """The number of confirmed failures, or None for a model that was refused."""
    case = Case(seed)
    subject = Subject(case.model, case.inputs, task=case.task)
    if case.is_random:
        with pytest.raises(ValueError, match="not deterministic"):
            run_campaign(subject, trials=TRIALS_PER_SITE)
        return None
    weights = case.model.get_weights()
    failures = 0
    for target in ("activations", "weights"):
        campaign = run_campaign(subject, target=target, bits=BITS, trials=TRIALS_PER_SITE, seed=seed)
        np.testing.assert_equal(case.model.get_weights(), weights)
        failures += case.check(campaign)
    return failures


@pytest.mark.parametrize("seed", SEEDS)
def test_outcomes_are_those_of_an_independent_injection(seed):
    judged(seed)


def test_most_models_are_not_refused_and_meet_failures():
    failures = [judged(seed) for seed in SEEDS if judged(seed) is not None]
    assert len(failures) >= 0.75 * len(SEEDS)
    assert sum(failures) >= 2 * len(failures)


@pytest.mark.parametrize("seed", [0, 2, 7])
def test_edits_between_runs_of_one_subject_are_noticed(seed, tmp_path):
    case = Case(seed)
    subject = Subject(case.model, case.inputs, task=case.task)
    head = case.chain[-1]
    edits = [
        lambda: None,
        lambda: setattr(case.editable, "_gain", -4.0),
        lambda: vars(case.editable).update(compute=lambda x, run: run(case.editable.dense, x) - x),
        lambda: head.kernel.assign(-head.kernel),
        lambda: setattr(head, "activation", tf.negative),
    ]
    tables = []
    for edit in edits:
        edit()
        campaign = run_campaign(subject, bits=BITS, trials=TRIALS_PER_SITE, cache=tmp_path)
        case.check(campaign)
        tables.append(campaign.trials["predicted"].tolist())
    assert all(before != after for before, after in pairwise(tables))
