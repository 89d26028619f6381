"""capture_script on ordinary scripts."""

import sys

import numpy as np
import pytest
import torch
from blobs import blobs

from pytest_dnnfault import capture_script, select_samples
from pytest_dnnfault.backends import recorded
from pytest_dnnfault.repair.selection import choose

DATA = "from blobs import blobs\n(x, y), (x_test, y_test) = blobs(200, 0), blobs(90, 1)\n"
WITH_HELPERS = (
    DATA
    + """
import argparse, sys
import torch as t
import torch.nn.functional as F
from torch.nn import Linear as Dense, Module
from torch.utils.data import DataLoader, TensorDataset

class Net(Module):
    def __init__(self):
        super().__init__()
        self.out, self.hidden = Dense(16, 6), Dense(12, 16)

    def forward(self, inputs):
        return F.log_softmax(self.out(F.relu(self.hidden(inputs))), dim=1)

def step(net, optimiser, inputs, targets):
    optimiser.zero_grad()
    loss = F.nll_loss(net(inputs), targets)
    loss.backward()
    optimiser.step()

def evaluate(net, loader):
    right = 0
    with t.no_grad():
        for inputs, targets in loader:
            guess = net(inputs).argmax(1, keepdim=True)
            right += guess.eq(targets.view_as(guess)).sum().item()
    return right / len(loader.dataset)

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int)
    t.manual_seed(0)
    net = Net()
    optimiser = t.optim.SGD(net.parameters(), 0.1)
    train, test = (DataLoader(TensorDataset(t.tensor(a), t.tensor(b)), 32) for a, b in [(x, y), (x_test, y_test)])
    for epoch in range(parser.parse_args().epochs):
        for inputs, targets in train:
            step(net, optimiser, inputs, targets)
        accuracy = evaluate(net, test)
        evaluate(net, train)
    return 0

if __name__ == "__main__":
    sys.exit(main())
"""
)
FULL_BATCH = (
    DATA
    + """
import torch
from torch import nn
model = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 6))
optimiser, criterion, inputs = torch.optim.Adam(model.parameters()), nn.CrossEntropyLoss(), torch.tensor(x)
for epoch in range(5):
    optimiser.zero_grad()
    loss = criterion(model(inputs), torch.tensor(y))
    loss.backward()
    optimiser.step()
model.eval()
guesses = torch.cat([model(batch) for batch in torch.tensor(x_test).split(40)]).argmax(1)
accuracy = (torch.tensor(y_test) == guesses).float().mean()
"""
)
KERAS = (
    DATA
    + "import keras, tensorflow as tf\nmodel = keras.Sequential([keras.layers.Dense(16, 'relu'), keras.layers.Dense(6)])\n"
)
KERAS += "criterion = keras.losses.SparseCategoricalCrossentropy(from_logits=True)\n"
FIT = """
model.compile("adam", criterion)
loss = model.fit(x, y, epochs=2, validation_data=(x_test, y_test), verbose=0).history["loss"][-1]
"""
TAPE = """
optimiser = keras.optimizers.SGD()
{decorator}
def step(inputs, targets):
    with tf.GradientTape() as tape:
        value = criterion(targets, model(inputs, training=True))
    optimiser.apply(tape.gradient(value, model.trainable_variables), model.trainable_variables)
    return value
for epoch in range(2):
    for inputs, targets in tf.data.Dataset.from_tensor_slices((x, y)).batch(50):
        loss = step(inputs, targets)
accuracy = (model.predict(x_test, verbose=0).argmax(1) == y_test).mean()
"""


@pytest.fixture
def run(tmp_path):
    def run(text, **options):
        (tmp_path / "train.py").write_text(text)
        return capture_script(tmp_path / "train.py", **options)

    return run


def test_a_script_with_a_subclass_helpers_aliases_and_arguments(run):
    argv = list(sys.argv)
    capture = run(WITH_HELPERS, names=["accuracy", "loss", "epoch"], args=["--epochs", 3])
    inputs, labels = blobs(90, 1)
    features = np.maximum(inputs @ capture.weights["hidden.weight"].T + capture.weights["hidden.bias"], 0)
    np.testing.assert_allclose(capture.held_out.features, features, atol=1e-5)
    assert capture.held_out.labels.tolist() == labels.tolist()
    assert capture.variables == {
        "accuracy": np.mean(capture.held_out.predictions == labels),
        "loss": capture.loss,
        "epoch": 2,
    }
    assert (capture.features.shape, capture.labels.tolist()) == ((200, 16), blobs(200, 0)[1].tolist())
    assert sys.argv == argv
    assert not any(layer._forward_pre_hooks for layer in capture.model.modules())

    diagnosis = capture.diagnose(theta=1)
    assert diagnosis.table["held_out"][2] == np.mean(capture.held_out.predictions[labels == 2] == 2)
    assert len(set(select_samples(capture.train, diagnosis, 50))) == 50


def test_capture_changes_no_result_and_keeps_one_epoch(run, monkeypatch):
    namespace = {"__name__": "script"}
    exec(WITH_HELPERS.replace("return 0", "return net"), namespace)
    monkeypatch.setattr(sys, "argv", ["train.py", "--epochs=8"])
    capture = run(WITH_HELPERS, args=["--epochs=8"])
    assert torch.equal(namespace["main"]().out.weight, torch.tensor(capture.weights["out.weight"]))
    assert len(capture.features) == 200


def test_full_batch_training_and_labels_from_a_comparison(run):
    capture = run(FULL_BATCH, names=["accuracy"])
    assert len(capture.features) == 200
    assert np.mean(capture.held_out.predictions == capture.held_out.labels) == pytest.approx(
        capture.variables["accuracy"]
    )
    assert capture.held_out.labels.tolist() == blobs(90, 1)[1].tolist()


def test_an_endless_stream_of_batches_is_bounded(run, monkeypatch):
    monkeypatch.setattr(recorded, "MOST_SAMPLES", 450)
    assert len(run(FULL_BATCH.replace("model(inputs)", "model(inputs + epoch)")).features) == 400


@pytest.mark.parametrize(
    "loop",
    [FIT, TAPE.format(decorator=""), TAPE.format(decorator="@tf.function")],
    ids=["fit", "tape", "compiled"],
)
def test_keras_scripts(run, loop):
    capture = run(KERAS + loop, names=["loss"])
    for seen, (inputs, labels) in ((capture.train, blobs(200, 0)), (capture.held_out, blobs(90, 1))):
        np.testing.assert_allclose(seen.features, capture.model.layers[0](inputs), atol=1e-5)
        assert seen.predictions.tolist() == np.argmax(capture.model(inputs), 1).tolist()
        assert seen.labels.tolist() == labels.tolist()
    assert capture.loss == pytest.approx(capture.variables["loss"])


STILL = (
    DATA
    + """
import numpy as np, torch
from torch import nn
from torch.utils import data
inputs, labels = torch.tensor(x), torch.tensor(y)
dataset = data.TensorDataset(inputs, labels)
model = nn.Linear(12, 6)

def step(batch, targets):
    nn.functional.cross_entropy(model(batch * 2), targets).backward()
"""
)
KNOWN_LOOPS = {
    "loader": "for _, (a, b) in enumerate(data.DataLoader(dataset, 32, shuffle=True)): step(a, b)",
    "workers": """
loader = data.DataLoader(dataset, 32, shuffle=True, num_workers=2, persistent_workers=True)
next(iter(loader))
for a, b in loader: step(a, b)
del loader""",
    "subset": "for a, b in data.DataLoader(dataset, 32, sampler=data.SubsetRandomSampler(range(90, 200))): step(a, b)",
    "repeats": "for a, b in data.DataLoader(dataset, 32, sampler=data.RandomSampler(dataset, True)): step(a, b)",
    "rows": "for rows in torch.randperm(200).split(32): step(inputs[rows, :], labels[rows])",
    "choice": "for _ in range(6): rows = np.random.choice(200, 32); step(inputs[rows], labels[rows])",
    "slices": "for at in np.random.permutation(10) * 20: step(inputs[at : at + 20], labels[at : at + 20])",
    "epoch": """
for epoch in range(2):
    order = torch.randperm(200)
    mixed, targets = inputs[order], labels[order]
    for at in range(0, 200, 32): step(mixed[at : at + 32], targets[at : at + 32])""",
    "plain": "for a, b in zip(inputs.split(32), labels.split(32)): step(a, b)",
}
UNKNOWN_LOOPS = {
    "rebound": """
for epoch in range(2):
    order = torch.randperm(200)
    inputs, labels = inputs[order], labels[order]
    for a, b in zip(inputs.split(32), labels.split(32)): step(a, b)""",
    "in place": """
epoch = 0
while (epoch := epoch + 1) < 3:
    for array in (inputs, labels): np.random.default_rng(epoch).shuffle(array.numpy())
    for at in range(0, 200, 32): step(inputs[at : at + 32], labels[at : at + 32])""",
    "sorted batches": """
for a, b in data.DataLoader(dataset, 32, shuffle=True):
    order = a[:, 0].argsort()
    step(a[order], b[order])""",
    "read ahead": "for a, b in list(data.DataLoader(dataset, 20, shuffle=True)): step(a, b)",
}


@pytest.mark.parametrize("loop", KNOWN_LOOPS)
def test_selected_samples_are_positions_in_the_scripts_data(run, loop):
    """The model is its own head, so a sample's features show which it is."""
    plain_next = torch.utils.data.dataloader._BaseDataLoaderIter.__next__
    capture = run(STILL + KNOWN_LOOPS[loop])
    inputs, labels = blobs(200, 0)
    np.testing.assert_array_equal(capture.features, 2 * inputs[capture.train.positions])
    diagnosis = capture.diagnose()
    underfit = diagnosis.numbers(diagnosis.underfit)
    rows = choose(capture.train, underfit, [], 40, np.random.default_rng(0))
    chosen = select_samples(capture.train, diagnosis, 40)
    np.testing.assert_array_equal(2 * inputs[chosen], capture.features[rows])
    assert labels[chosen].tolist() == capture.labels[rows].tolist()
    assert len(set(chosen)) == 40
    assert torch.utils.data.dataloader._BaseDataLoaderIter.__next__ is plain_next


@pytest.mark.parametrize("loop", UNKNOWN_LOOPS)
def test_positions_that_cannot_be_known_are_refused(run, loop):
    capture = run(STILL + UNKNOWN_LOOPS[loop])
    assert len(capture.features) == 200
    with pytest.raises(ValueError, match="not known where in the script's data set"):
        select_samples(capture.train, capture.diagnose(), 40)


def test_positions_in_keras_scripts(run):
    start = KERAS + "model.compile('sgd', criterion)\npairs = tf.data.Dataset.from_tensor_slices((x, y))\n"
    inputs = blobs(200, 0)[0]
    capture = run(start + "model.fit(pairs.shuffle(200).batch(50), shuffle=False, verbose=0)")
    np.testing.assert_allclose(capture.features, capture.model.layers[0](inputs), atol=1e-5)
    assert capture.train.positions.tolist() == list(range(200))
    capture = run(start + "model.fit(x, y, validation_split=0.25, verbose=0)")
    assert [*capture.train.positions, *capture.held_out.positions] == list(range(200))
    for script in (
        "model.fit(pairs.shuffle(200).filter(lambda *_: True).batch(50), shuffle=False, verbose=0)",
        "for a, b in pairs.shuffle(200).batch(50): model.train_on_batch(a, b)",
    ):
        capture = run(start + script)
        assert len(capture.features) == 200
        assert capture.train.positions is None


def test_the_features_are_not_those_of_an_auxiliary_head(run):
    script = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.aux = nn.Linear(12, 6), nn.Sequential(nn.Linear(12, 5), nn.Linear(5, 6))

    def forward(self, inputs):
        return self.main(inputs).log_softmax(1), self.aux(inputs)

nn.functional.nll_loss(Net()(inputs)[0], labels)
"""
    np.testing.assert_array_equal(run(STILL + script).features, blobs(200, 0)[0])


def test_mistakes(run):
    with pytest.raises(ValueError, match="Did you mean 'accuracy'"):
        run(FULL_BATCH, names=["acuracy"])
    with pytest.raises(ValueError, match="never called a PyTorch or Keras model"):
        run("import torch\nprint(torch.zeros(1))")
    with pytest.raises(RuntimeError, match="exited with 2"):
        run(WITH_HELPERS, args=["--unknown"])
