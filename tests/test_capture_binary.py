"""A model with one output is captured as two classes.

Each model's logit is an input's first feature, which lies between -1 and 1. So half of the positive logits are below
0.5, and taking a logit for a probability, or the reverse, changes the predictions.
"""

import numpy as np
import pytest

from pytest_dnnfault import capture_script

DATA = """
import numpy as np
x = np.random.default_rng(0).uniform(-1, 1, (41, 2)).astype("f4")
y = (x.sum(1) > 0).astype("f4")
"""
TORCH = """
import torch
from torch import nn
from torch.nn import functional as F

class Net(nn.Sequential):
    def forward(self, inputs):
        z = super().forward(inputs)
        return {ending}

model = Net(nn.Linear(2, 1, bias=False))
model[0].weight.data = torch.tensor([[1.0, 0.0]])
dataset = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
for a, b in torch.utils.data.DataLoader(dataset, 20, shuffle=True, generator=torch.Generator().manual_seed(0)):
    ({loss}).backward()
with torch.no_grad():
    right = (model.eval()(torch.tensor(x[:9])).ravel() > 0.5) == torch.tensor(y[:9])
"""
TORCH_CASES = {
    "logit": ("z", "nn.BCEWithLogitsLoss()(model(a), b[:, None])"),
    "sigmoid": ("z.sigmoid_()", "nn.BCELoss()(model(a), b[:, None])"),
    "squeezed": ("z.squeeze()", "F.binary_cross_entropy_with_logits(model(a), b.squeeze())"),
    "sigmoid in the script": ("3 * z", "F.binary_cross_entropy(model(a).sigmoid()[:, 0], b)"),
    "known from the loss alone": (
        "(z[:, 0].tanh() + 1) / 2",
        "F.binary_cross_entropy(input=model(a), target=b)",
    ),
    "sigmoid in evaluation alone": (
        "z if self.training else z.sigmoid()",
        "nn.BCEWithLogitsLoss()(model(a)[:, 0], b)",
    ),
    "sigmoid twice": ("z.sigmoid()", "nn.BCEWithLogitsLoss()(model(a)[:, 0], b)"),
}
KERAS = """
import keras, tensorflow as tf
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, {activation})])
model.set_weights([np.array([[1.0], [0.0]]), np.zeros(1)])
{use}
"""
FIT = "model.compile(keras.optimizers.SGD(0.0), {}, run_eagerly=True)\nmodel.fit(x, {}, 41, verbose=0)"
KERAS_CASES = {
    "sigmoid": ("'sigmoid'", FIT.format("'binary_crossentropy'", "y")),
    "known from the loss alone": (
        "'tanh'",
        FIT.format("keras.losses.BinaryCrossentropy(True)", "y[:, None]"),
    ),
    "own loop": ("'tanh'", "keras.losses.binary_crossentropy(y[:, None], model(x, training=True), True)"),
    "no loss": ("None", "right = (model.predict(x, verbose=0)[:, 0] > 0) == y"),
}


@pytest.fixture
def run(tmp_path):
    def run(text):
        (tmp_path / "train.py").write_text(DATA + text)
        return capture_script(tmp_path / "train.py", names=["x", "y"])

    return run


def assert_two_classes(seen, capture, count=41):
    assert seen.classes == 2
    assert seen.predictions.tolist() == (capture.variables["x"][:count, 0] > 0).tolist()
    assert seen.labels.tolist() == capture.variables["y"][:count].tolist()


@pytest.mark.parametrize("case", TORCH_CASES)
def test_pytorch(run, case):
    ending, loss = TORCH_CASES[case]
    capture = run(TORCH.format(ending=ending, loss=loss))
    assert_two_classes(capture.train, capture)
    assert_two_classes(capture.held_out, capture, 9)
    np.testing.assert_equal(capture.training_data(), (capture.variables["x"], capture.variables["y"]))
    assert len(capture.diagnose().table) == 2


@pytest.mark.parametrize("case", KERAS_CASES)
def test_keras(run, case):
    activation, use = KERAS_CASES[case]
    capture = run(KERAS.format(activation=activation, use=use))
    assert_two_classes(capture.observation, capture)


def test_a_loop_that_ends_in_a_skipped_epoch_keeps_what_the_loss_showed(run):
    ending, loss = TORCH_CASES["known from the loss alone"]
    model = TORCH.format(ending=ending, loss=loss).partition("for a, b in")[0]
    loop = f"""
def stop_after(epoch):
    if epoch == 1:
        raise SystemExit
for epoch in range(5):
    for a, b in torch.utils.data.DataLoader(dataset, 20, shuffle=epoch > 0, drop_last=True):
        {loss}.backward()
    stop_after(epoch)
"""
    capture = run(model + loop)
    np.testing.assert_array_equal(capture.predictions, capture.training_data()[0][:, 0] > 0)


def test_smoothed_labels_are_rounded(run):
    capture = run(TORCH.format(ending="z[:, 0]", loss="nn.BCEWithLogitsLoss()(model(a), 0.8 * b + 0.1)"))
    assert sorted(zip(capture.features[:, 0], capture.labels, strict=True)) == sorted(
        zip(capture.variables["x"][:, 0], capture.variables["y"], strict=True)
    )


def test_an_output_of_unknown_meaning_is_refused(run):
    with pytest.raises(ValueError, match="not known whether that is a logit or a probability"):
        run(TORCH.format(ending="z.abs()", loss="model(a).sum()"))
    with pytest.raises(ValueError, match="a loss for regression"):
        run(TORCH.format(ending="z", loss="F.mse_loss(model(a)[:, 0], b)"))
    with pytest.raises(ValueError, match="a loss for regression"):
        run(KERAS.format(activation="None", use=FIT.format("'mse'", "y")))
