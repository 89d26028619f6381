"""Copies of models, hardened or not, equal their originals and share nothing with them."""

import types

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from keras import layers
from torch import nn
from torch.nn.utils import prune

from pytest_dnnfault import Classification, Corruption, Subject, harden
from pytest_dnnfault.backends.copies import check_copy
from pytest_dnnfault.backends.keras.cloning import clone
from pytest_dnnfault.data.samples import Batch

FLOATS = np.random.default_rng(0).normal(size=(12, 6)).astype("f4")
TOKENS = (np.arange(72).reshape(12, 6) % 7 + 1) * (np.arange(6) <= np.arange(12)[:, None] % 6)

pytestmark = pytest.mark.filterwarnings("ignore:.*mask attached", "ignore:Gradients do not exist")


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)


def adapted():
    norm = layers.Normalization()
    norm.adapt(FLOATS * 20 + 100)
    return keras.Sequential([keras.Input((6,)), norm, layers.Dense(5, "relu"), layers.Dense(3)]), FLOATS + 100


def masked():
    inner = keras.Sequential([layers.Dense(4, "relu"), layers.LSTM(4, return_sequences=True)])
    tokens = keras.Input((6,), dtype="int64")
    x = inner(layers.Embedding(8, 4, mask_zero=True)(tokens))
    x, state = layers.GRU(4, return_sequences=True, return_state=True)(x)
    return keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x) + state)), TOKENS


def shared_and_mixed():
    shared = layers.Dense(6, "tanh", dtype="mixed_float16")
    x = keras.Input((6,))
    hidden = shared(shared(x))
    return keras.Model(
        x, {"logits": layers.Dense(3)(hidden), "spare": layers.Dense(2, "relu")(hidden)}
    ), FLOATS


def tied_by_a_closure():
    first = layers.Dense(4, "relu")
    back = layers.Lambda(lambda x: tf.matmul(x, first.kernel, transpose_b=True), output_shape=(6,))
    return keras.Sequential([keras.Input((6,)), first, back]), FLOATS


class Subclassed(keras.Model):
    def __init__(self, classes):
        super().__init__()
        self.stack = [layers.Dense(5, "relu"), layers.Dropout(0.5), layers.BatchNormalization()]
        self.heads = {"only": layers.Dense(classes)}
        self.finish = tf.function(lambda x: self.heads["only"](x) * self.gain)
        self.gain = 1.0

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return self.finish(x)


def subclassed():
    model = Subclassed(3)
    model.gain = 3.0
    model(FLOATS)
    return model, FLOATS


def scores(model, inputs):
    found = model(inputs)
    return np.asarray(found["logits"] if isinstance(found, dict) else found)


@pytest.mark.parametrize("build", [adapted, masked, shared_and_mixed, tied_by_a_closure, subclassed])
def test_a_keras_clone_is_equal_and_independent(build):
    model, inputs = build()
    expected = scores(model, inputs)
    twin = clone(model)
    assert type(twin) is type(model)
    assert [weight.path for weight in twin.weights] == [weight.path for weight in model.weights]
    for weight in model.weights:
        weight.assign(tf.zeros_like(weight))
    np.testing.assert_array_equal(scores(twin, inputs), expected)


@pytest.mark.parametrize("build", [adapted, subclassed])
def test_a_clone_of_a_trained_model_trains_and_exports_alone(build, tmp_path):
    model, inputs = build()
    model.compile("sgd", "mse", metrics=["mae"])
    model.train_on_batch(inputs, FLOATS[:, :3])
    before = scores(model, inputs)
    twin = clone(model)
    twin.compile("sgd", "mse")
    twin.train_on_batch(inputs, FLOATS[:, :3])
    np.testing.assert_array_equal(scores(model, inputs), before)
    assert not np.allclose(scores(twin, inputs), before)
    twin.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(tmp_path / "exported")
    np.testing.assert_allclose(exported.serve(inputs), scores(twin, inputs), atol=1e-5)


def test_a_saved_clone_loads_equal(tmp_path):
    model, inputs = masked()
    clone(model).save(tmp_path / "twin.keras")
    loaded = keras.saving.load_model(tmp_path / "twin.keras")
    np.testing.assert_array_equal(scores(loaded, inputs), scores(model, inputs))


@pytest.mark.parametrize("build", [adapted, masked, shared_and_mixed])
def test_a_hardened_keras_model_keeps_its_scores_through_a_file(build, tmp_path):
    model, inputs = build()
    labels = scores(model, inputs).argmax(1)
    hardened = harden(Subject(model, inputs, labels), inputs)
    hardened.model.save(tmp_path / "hardened.keras")
    loaded = Subject(tmp_path / "hardened.keras", inputs, labels)
    for each in (hardened, loaded):
        np.testing.assert_array_equal(scores(each.model, inputs), scores(model, inputs))
    assert loaded.fallback is None
    bias = next(weight for weight in loaded.model.weights if weight.name == "bias")
    bias.assign(np.where(np.arange(bias.shape[0]) == 2, 1e30, bias))
    assert np.abs(scores(loaded.model, inputs)).max() < 100


def test_keras_layers_that_no_bound_can_follow_are_refused():
    with pytest.raises(ValueError, match="not a subclassed one"):
        harden(Subject(*subclassed()), FLOATS)
    model, inputs = adapted()
    with pytest.raises(ValueError, match="it is an input"):
        harden(Subject(model, inputs), inputs, sites=model.inputs[0].name)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 8)
        self.act = nn.ReLU()
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.act(self.first(x)))


class Functional(Net):
    def forward(self, x):
        return self.head(torch.relu(self.first(x)))


class InPlaceLayer(Net):
    def forward(self, x):
        self.act.inplace = True
        x = self.first(x)
        self.act(x)
        return self.head(x)


class InPlaceFunction(Net):
    def forward(self, x):
        x = self.first(x)
        x.relu_()
        return self.head(x)


class Aliased(Net):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(self.first, self.act)

    def forward(self, x):
        return self.head(self.body(x))


class Tempered(Functional):
    gain = 1.0

    def train(self, mode=True):
        self.gain = 1.0 if mode else 3.0
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) * self.gain


class ChecksType(Net):
    def forward(self, x):
        return super().forward(x) * (2 if isinstance(self.act, nn.ReLU) else 1)


class ReadsAttribute(Net):
    def forward(self, x):
        return super().forward(x) + self.act.inplace


class Unlisted(Net):
    def __init__(self):
        super().__init__()
        self.steps = [self.first, self.act, self.head]

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x


def tripled(module, inputs, output):
    return output * 3


def changed(model, change):
    change(model)
    return model


def negated_forward(self, x):
    return -self.head(torch.relu(self.first(x)))


SAVEABLE = {
    "a hook on a bounded layer": lambda: changed(Net(), lambda m: m.act.register_forward_hook(tripled)),
    "a hook on a module with functions": lambda: nn.Sequential(
        changed(Functional(), lambda m: m.register_forward_hook(tripled))
    ),
    "pruned": lambda: changed(Functional(), lambda m: prune.l1_unstructured(m.head, "weight", 0.5)),
    "weight norm": lambda: changed(Net(), lambda m: nn.utils.weight_norm(m.head)),
    "in-place layer": InPlaceLayer,
    "in-place function": InPlaceFunction,
    "a layer with two paths": Aliased,
    "checks a type": ChecksType,
    "reads an attribute": ReadsAttribute,
    "layers in a plain list": Unlisted,
    "train() overridden": lambda: Tempered().eval(),
}
UNSAVEABLE = {
    "a method as forward": lambda: changed(
        Net(), lambda m: setattr(m, "forward", types.MethodType(negated_forward, m))
    ),
    "a closure as forward": lambda: changed(
        Net(), lambda m: setattr(m, "forward", lambda x: -m.head(m.act(m.first(x))))
    ),
    "parametrized": lambda: changed(Functional(), lambda m: nn.utils.parametrizations.weight_norm(m.head)),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", SAVEABLE | UNSAVEABLE)
def test_a_hardened_torch_model_is_equal_bounded_and_its_own(name, tmp_path):
    model = (SAVEABLE | UNSAVEABLE)[name]()
    inputs = torch.tensor(FLOATS)
    expected = model(inputs).detach()
    copies = [harden(Subject(model, inputs), inputs).model]
    if name in SAVEABLE:
        torch.save(copies[0], tmp_path / "hardened.pt")
        copies.append(torch.load(tmp_path / "hardened.pt", weights_only=False))
    for parameter in model.parameters():
        parameter.data.fill_(1)
    for each in copies:
        torch.testing.assert_close(each(inputs), expected)
        first = next(layer for layer in each.modules() if isinstance(layer, nn.Linear))
        first.bias.data[2] = 1e30
        assert each(inputs).abs().max() < 100


def test_a_hardened_torch_model_can_be_trained():
    hardened = harden(Subject(changed(Net(), lambda m: setattr(m.act, "inplace", True)), FLOATS), FLOATS)
    hardened.model(torch.tensor(FLOATS)).sum().backward()
    assert hardened.model.first.weight.grad.abs().sum() > 0


class CountsLayers(Net):
    def forward(self, x):
        return super().forward(x) * len(list(self.modules()))


class SkipsHooks(Net):
    def forward(self, x):
        return self.head.forward(self.act(self.first(x)))


@pytest.mark.parametrize(
    ("kind", "message"),
    [(CountsLayers, "does not give the original's scores"), (SkipsHooks, "No calibration sample")],
)
def test_a_model_that_bounds_change_or_miss_is_refused(kind, message):
    with pytest.raises(ValueError, match=message):
        harden(Subject(kind(), FLOATS), FLOATS, sites="head")


def test_a_hardened_subject_keeps_its_options():
    model = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 1))
    subject = Subject(
        model,
        FLOATS,
        class_names=["no", "yes"],
        task=Classification(output=0),
        threshold=0.2,
        plain=True,
        memory=2**24,
    )
    hardened = harden(subject, FLOATS)
    own = hardened.examiner.definition
    assert vars(own) == vars(subject.examiner.definition) | {
        "model": hardened.model,
        "backend": own.backend,
        "name": "Sequential, hardened",
    }
    with hardened.inject(Corruption("0", 1, lambda values: np.inf)) as faulty:
        assert faulty(torch.tensor(FLOATS)).isfinite().all()


def test_one_wrong_score_in_a_late_batch_fails_the_check():
    batches = [Batch((FLOATS[:6],)), Batch((FLOATS[6:],))]

    def wrong_once(batch):
        return np.where(batch.arrays[0] == FLOATS[-1, -1], 0, batch.arrays[0])

    check_copy(lambda batch: batch.arrays[0], lambda batch: batch.arrays[0] * (1 + 1e-6), batches, "The copy")
    with pytest.raises(ValueError, match="The copy does not give"):
        check_copy(lambda batch: batch.arrays[0], wrong_once, batches, "The copy")
