"""The data that a capture gives a client is what the script's model was given."""

import tracemalloc

import numpy as np
import pytest
from blobs import blobs

from pytest_dnnfault import capture_script
from pytest_dnnfault.backends import recorded, recording
from pytest_dnnfault.repair.federation import labelled

X, Y = blobs(200, 0)
X_TEST, Y_TEST = blobs(90, 1)
DATA = """
import sys, numpy as np
with np.load(sys.argv[1]) as file:
    x, y, x_test, y_test = file.values()
"""
TORCH = (
    DATA
    + """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
inputs, labels = torch.tensor(x), torch.tensor(y)
loader = DataLoader(TensorDataset(inputs.view(-1, 3, 4), labels), 40, shuffle=True)

class Net(nn.Sequential):
    def forward(self, first, second=None, scale=1.0):
        return super().forward(first.flatten(1)[:, :12])

model = Net(nn.Linear(12, 6))

def learn(scores, targets):
    nn.functional.cross_entropy(scores, targets).backward()
"""
)
KERAS = (
    DATA
    + """
import keras, tensorflow as tf
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((12,)), keras.layers.Dense(6)])
criterion = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
"""
)
COMPILED = """
@tf.function(autograph=False)
def step(inputs, targets):
    model.layers[0].bias.assign_add(tf.ones(6))
    return criterion(targets, model({}, training=True))
for at in (0, 100): step(x[at : at + 100], y[at : at + 100])
"""
# Each loop, and the inputs that it gives the model, in the data set's order.
LOOPS = {
    "changed on the way": ("for a, b in loader: learn(model(a.view(-1, 12).to('cpu') / 255), b)", X / 255),
    "changed afterwards": ("for a, b in loader: learn(model(a), b); a.zero_()", X.reshape(-1, 3, 4)),
    "one buffer": (
        """
buffer, targets = torch.empty(40, 12), torch.empty(40).long()
for rows in torch.randperm(200).split(40):
    learn(model(buffer.copy_(inputs[rows])), targets.copy_(labels[rows]))""",
        X,
    ),
    "one buffer, filled by NumPy": (
        """
buffer = torch.empty(40, 12)
for at in range(0, 200, 40):
    buffer.numpy()[:] = x[at : at + 40]
    learn(model(buffer), labels[at : at + 40])""",
        X,
    ),
    "full batch": ("for epoch in range(3): learn(model(inputs / 2), labels)", X / 2),
    "while": (
        "at = -40\nwhile (at := at + 40) < 200: learn(model(inputs[at : at + 40]), labels[at : at + 40])",
        X,
    ),
    "two inputs": ("for a, b in loader: learn(model(a.flatten(1), b + 1, 1.0), b)", (X, Y + 1)),
    "keywords": (
        "for a, b in loader: learn(model(a.flatten(1), scale=b + 1), b)",
        {"first": X, "scale": Y + 1},
    ),
}
REFUSED = {
    "'scale' is of type float, not a tensor": "for a, b in loader: learn(model(a, scale=2.0), b)",
    "one row for each sample": "for a, b in loader: learn(model(a, torch.ones(7)), b)",
    "differ in number, names or shape": "for n, (a, b) in enumerate(loader): learn(model(a.repeat(1, n + 1, 1)), b)",
    "neither to a loss": "for a, b in loader: model(a).sum().backward()",
    "trained no model": "model.eval()(inputs)",
}


@pytest.fixture
def run(tmp_path):
    def run(text, **options):
        (tmp_path / "train.py").write_text(text)
        np.savez(tmp_path / "data.npz", X, Y, X_TEST, Y_TEST)
        return capture_script(tmp_path / "train.py", args=[tmp_path / "data.npz"], **options)

    return run


def assert_refused(method, cause):
    with pytest.raises(ValueError, match=rf"{cause}.*Client\(\(inputs, labels\)\)"):
        method()


@pytest.mark.parametrize("name", LOOPS)
def test_training_data_is_what_the_model_was_given(run, name):
    loop, expected = LOOPS[name]
    capture = run(TORCH + loop)
    np.testing.assert_equal(capture.training_data(), (expected, Y))
    assert capture.training_positions().tolist() == list(range(200))
    assert capture.held_out_data() is None
    samples = labelled(capture.training_data(), capture.model, "It")
    np.testing.assert_array_equal(capture.features, samples.take(range(200)).arrays[0].reshape(200, 12))


def test_a_part_of_the_data_set_and_held_out_data(run):
    script = """
for a, b in DataLoader(loader.dataset, 32, sampler=[150, 7, 30, 7]): learn(model(a), b)
model.eval()
right = torch.cat([model(part * 2) for part in torch.tensor(x_test).split(40)]).argmax(1).numpy() == y_test
"""
    capture = run(TORCH + script)
    assert capture.training_positions().tolist() == [7, 30, 150]
    np.testing.assert_equal(capture.training_data(), (X[[7, 30, 150]].reshape(3, 3, 4), Y[[7, 30, 150]]))
    np.testing.assert_equal(capture.held_out_data(), (2 * X_TEST, Y_TEST))


def test_samples_of_unknown_position_come_in_the_order_of_training(run):
    capture = run(
        TORCH
        + "order = np.argsort(x[:, 0]).tolist()\nfor at in order: learn(model(inputs[at][None]), labels[at][None])"
    )
    order = np.argsort(X[:, 0])
    np.testing.assert_equal(capture.training_data(), (X[order], Y[order]))
    assert capture.training_positions() is None


@pytest.mark.parametrize("cause", REFUSED)
def test_data_that_cannot_be_given_is_refused_and_the_rest_works(run, cause):
    capture = run(TORCH + REFUSED[cause])
    assert_refused(capture.training_data, cause)
    assert sorted(capture.features[:, 0]) == sorted(X[:, 0])


def test_the_limits_on_bytes_and_on_samples(run, monkeypatch):
    def limit_bytes(most):
        for module in (recorded, recording):
            monkeypatch.setattr(module, "MOST_INPUT_BYTES", most)

    epoch = "for a, b in loader: learn(model(a), b)"
    limit_bytes(X.nbytes - 1)
    capture = run(TORCH + epoch)
    assert_refused(capture.training_data, "1 GiB")
    np.testing.assert_array_equal(capture.features, X)

    limit_bytes(2 * X.nbytes)
    monkeypatch.setattr(recorded, "MOST_SAMPLES", 160)
    assert_refused(run(TORCH + epoch).training_data, "only the latest")

    monkeypatch.setattr(recorded, "MOST_SAMPLES", 360)
    stream = "for a, b in (batch for _ in range(3) for batch in loader): learn(model(a), b)"
    np.testing.assert_equal(run(TORCH + stream).training_data(), (X.reshape(-1, 3, 4), Y))


def test_memory_does_not_grow_with_the_epochs(run):
    """An epoch's inputs take 4 MB."""
    script = """
import tracemalloc
used = []
for epoch in [None] * 16:
    for a, b in loader: learn(model(a.repeat(1, 400, 1)), b)
    with torch.no_grad():
        for a, b in loader: model(a.repeat(1, 400, 1))
    used.append(tracemalloc.get_traced_memory()[0])
"""
    try:
        used = run(TORCH + "import tracemalloc; tracemalloc.start()" + script, names=["used"]).variables[
            "used"
        ]
    finally:
        tracemalloc.stop()
    assert used[-1] - used[5] < 2**18 < used[5]


EPOCHS = """
def epoch_of(number):
    {start}
    for a, b in loader:
        learn(model(a + number), b)
    model[0].bias.data[number] += 100 * (number + 1)
for epoch in range(4):
    epoch_of(epoch)
    {end}
"""


@pytest.mark.parametrize(("end", "last"), [("pass", 3), ("if epoch == 2: break", 2)])
def test_the_last_epoch_is_the_one_that_is_kept(run, end, last):
    capture = run(TORCH + EPOCHS.format(start="pass", end=end))
    np.testing.assert_equal(capture.training_data(), (X.reshape(-1, 3, 4) + last, Y))
    assert set(capture.predictions) == {last - 1}


@pytest.mark.parametrize("way_out", ["return", "sys.exit()"])
def test_after_an_unforeseen_end_the_final_model_is_run_on_the_first_epoch(run, way_out):
    capture = run(TORCH + EPOCHS.format(start=f"if number == 3: {way_out}", end=""))
    np.testing.assert_equal(capture.training_data(), (X.reshape(-1, 3, 4), Y))
    assert set(capture.predictions) == {2}
    assert capture.model.training


def test_keras_arrays_are_copied_and_data_sets_are_read(run):
    script = """
model.compile("sgd", criterion, run_eagerly=True)
held_out = tf.data.Dataset.from_tensor_slices((x_test, y_test)).batch(45).map(lambda a, b: (a * 2, b))
model.fit(x, y, 200, validation_data=held_out, verbose=0)
x[:], y[:] = 0, 0
"""
    capture = run(KERAS + script)
    np.testing.assert_equal(capture.training_data(), (X, Y))
    np.testing.assert_equal(capture.held_out_data(), (2 * X_TEST, Y_TEST))


def test_a_keras_loop_with_named_inputs_in_one_buffer(run):
    script = """
parts = {"left": keras.Input((4,), name="left"), "right": keras.Input((8,), name="right")}
model = keras.Model(parts, keras.layers.Dense(6)(keras.layers.concatenate(list(parts.values()))))
buffers = {"left": np.empty((100, 4), "f4"), "right": np.empty((100, 8), "f4")}
for at in (0, 100):
    buffers["left"][:], buffers["right"][:] = np.split(x[at : at + 100], [4], 1)
    criterion(y[at : at + 100], model(buffers, training=True))
"""
    capture = run(KERAS + script)
    np.testing.assert_equal(capture.training_data(), ({"left": X[:, :4], "right": X[:, 4:]}, Y))
    np.testing.assert_array_equal(capture.features, X)


def test_a_compiled_step_gives_data_only_if_it_hands_it_on_unchanged(run):
    np.testing.assert_equal(run(KERAS + COMPILED.format("inputs")).training_data(), (X, Y))
    assert_refused(run(KERAS + COMPILED.format("inputs / 255")).training_data, "tf.function")
