"""capture_script on training loops that lie in the user's other modules."""

import copy
import gc
import importlib
import io
import sys
import types
from importlib.machinery import PathFinder
from pathlib import Path

import numpy as np
import pytest
import torch
from blobs import blobs

from pytest_dnnfault import capture_script

NETS = """
from torch import nn

WIDTHS = [12, 16, 6]

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(*WIDTHS[:2]), nn.Linear(*WIDTHS[1:])

    def forward(self, inputs):
        return self.scores(inputs)

    def scores(self, inputs):
        for layer in (self.hidden, nn.functional.relu):
            inputs = layer(inputs)
        return self.out(inputs)
"""
LOSSES = """
import torch

class Criterion(torch.nn.Module):
    def forward(self, scores, targets):
        return torch.nn.functional.cross_entropy(scores, targets)
"""
ENGINE = """
import torch

class Trainer:
    def __init__(self, model):
        self.model, self.criterion = model, Criterion()
        self.optimiser = torch.optim.SGD(model.parameters(), 0.1)

    def forward(self, inputs, targets):
        return self.criterion(self.model(inputs), targets)

    @torch.enable_grad()
    def epoch(self, loader):
        for inputs, targets in loader:
            self.optimiser.zero_grad()
            loss = self.forward(inputs, targets)
            loss.backward()
            self.optimiser.step()
"""
METRICS = """
import torch

def count_right(truth, guesses):
    return (truth == guesses).sum().item()

@torch.no_grad()
def evaluate(model, inputs, labels):
    right = count_right(labels, model(inputs).argmax(1))
    return right / len(labels)
"""
DATA = """
import torch
from torch.utils.data import DataLoader, TensorDataset
from blobs import blobs
torch.manual_seed(0)
x, y, x_test, y_test = map(torch.tensor, [*blobs(200, 0), *blobs(90, 1)])
"""
MAIN = (
    DATA
    + """
trainer = Trainer(Net())
for epoch in range(2):
    trainer.epoch(DataLoader(TensorDataset(x, y), 32, shuffle=True))
    accuracy, fit = evaluate(trainer.model, x_test, y_test), evaluate(trainer.model, x, y)
"""
)
IMPORTS = "from proj import Net\nfrom proj.engine import Trainer\nfrom scoring import evaluate\n"
PROJECT = {
    "proj/__init__.py": "from .nets import Net",
    "proj/nets.py": NETS,
    "proj/losses.py": LOSSES,
    "proj/engine.py": "from .losses import Criterion" + ENGINE,
    "scoring.py": METRICS,
}
NAMES = ["loss", "right", "accuracy", "WIDTHS"]


@pytest.fixture
def write(tmp_path):
    """Writes files and returns the path of the last. Their modules are forgotten after the test."""

    def write(files, folder="."):
        for name, text in files.items():
            path = tmp_path / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        importlib.invalidate_caches()
        return path

    yield write
    stems = {path.stem for path in tmp_path.rglob("*")}
    for name in [name for name in sys.modules if name.partition(".")[0] in stems]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def in_one_file(tmp_path_factory):
    script = tmp_path_factory.mktemp("single") / "train.py"
    script.write_text(NETS + LOSSES + ENGINE + METRICS + MAIN)
    return capture_script(script, names=NAMES)


def assert_same(capture, expected):
    np.testing.assert_equal(vars(capture.train), vars(expected.train))
    np.testing.assert_equal(vars(capture.held_out), vars(expected.held_out))
    np.testing.assert_equal(capture.weights, expected.weights)
    assert (capture.loss, capture.variables) == (expected.loss, expected.variables)
    assert capture.labels.tolist() == blobs(200, 0)[1].tolist()
    assert capture.held_out.labels.tolist() == blobs(90, 1)[1].tolist()


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def test_a_project_gives_the_capture_of_one_file_and_is_left_plain(write, in_one_file, tmp_path):
    finders = list(sys.meta_path)
    script = write(PROJECT | {"train.py": IMPORTS + MAIN})
    captures = [capture_script(script, names=NAMES) for _ in range(2)]
    for capture in captures:
        assert_same(capture, in_one_file)
        for model in (capture.model, copy.deepcopy(capture.model), reloaded(capture.model)):
            predictions = model(torch.tensor(blobs(90, 1)[0])).argmax(1)
            assert predictions.tolist() == capture.held_out.predictions.tolist()

    modules = [sys.modules[name] for name in ("proj", "proj.nets", "proj.losses", "proj.engine", "scoring")]
    holders = gc.get_referrers(*map(vars, modules))
    functions = [each for each in holders if isinstance(each, types.FunctionType)]
    assert len(functions) == 9
    assert not any("__dnnfault__" in function.__code__.co_names for function in functions)
    assert not any("__dnnfault__" in vars(module) for module in modules)
    assert sys.meta_path == finders
    assert not list(tmp_path.rglob("*.pyc"))


def test_modules_that_the_test_had_imported_stay_the_same_objects(write, in_one_file, monkeypatch):
    monkeypatch.syspath_prepend(write(PROJECT, "src").parent)
    engine = importlib.import_module("proj.engine")
    importlib.import_module("scoring")
    code = engine.Trainer.forward.__code__
    imports = IMPORTS.replace("from scoring import evaluate", "evaluate = __import__('scoring').evaluate")
    capture = capture_script(write({"train.py": imports + MAIN}), names=NAMES)
    assert_same(capture, in_one_file)
    assert type(capture.model) is sys.modules["proj"].Net
    assert engine.Trainer.forward.__code__ == code

    with pytest.raises(ZeroDivisionError):
        capture_script(write({"train.py": IMPORTS + "1 / 0"}))
    assert engine.Trainer.forward.__code__ == code


def test_an_editable_install_is_followed_and_a_library_is_not(write, in_one_file, monkeypatch):
    class EditableFinder:
        def find_spec(self, name, path, target=None):
            return None if path else PathFinder.find_spec(name, [str(checkout)])

    checkout = write(PROJECT, "checkout").parent
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, EditableFinder()])
    assert_same(capture_script(write({"train.py": IMPORTS + MAIN}), names=NAMES), in_one_file)

    library = "import torch\ndef run(): torch.nn.Linear(2, 2)(torch.ones(1, 2))"
    monkeypatch.syspath_prepend(write({"one_library.py": library}, "site-packages").parent)
    write({"other-1.dist-info/RECORD": "other_library.py,,"}, "target")
    monkeypatch.syspath_prepend(write({"other_library.py": library}, "target").parent)
    script = write({"train.py": "import one_library, other_library\none_library.run()\nother_library.run()"})
    with pytest.raises(ValueError, match="Calls that a library makes are not seen"):
        capture_script(script)


def test_each_capture_has_its_own_imports(write, monkeypatch):
    script = DATA + "from options import count\ntorch.nn.Linear(12, 6)(x[:count])"
    monkeypatch.syspath_prepend(write({"options.py": "count = 1"}, "own").parent)
    first = write({"options.py": "import sys\ncount = int(sys.argv[1])", "train.py": script}, "first")
    second = write({"options.py": "count = 7", "train.py": script}, "second")
    assert [len(capture_script(first, args=[count]).features) for count in (3, 5)] == [3, 5]
    assert len(capture_script(second).features) == 7

    del sys.modules["options"]
    own = importlib.import_module("options")
    assert len(capture_script(second).features) == 7
    assert sys.modules["options"] is own


def test_workers_run_the_users_data_set(write):
    sets = """
import torch

def doubled(row):
    return torch.stack([value.mul(2) for value in row])

class Rows(torch.utils.data.TensorDataset):
    def __getitem__(self, at):
        return doubled(self.tensors[0][at]), self.tensors[1][at]

def train(model, loader):
    for inputs, targets in loader:
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
"""
    main = "import sets\nsets.train(torch.nn.Linear(12, 6), DataLoader(sets.Rows(x, y), 50, True, num_workers=1))"
    capture = capture_script(write({"sets.py": sets, "train.py": DATA + main}))
    np.testing.assert_array_equal(capture.features, 2 * blobs(200, 0)[0])


def test_a_generators_loops_are_not_epochs_and_labels_may_be_returned_with_predictions(write):
    helpers = """
import torch

def batches(inputs, labels):
    for half in torch.arange(len(inputs)).chunk(2):
        for rows in half.split(32):
            yield inputs[rows], labels[rows]

def collect(model, inputs, labels):
    return labels.numpy(), model.eval()(inputs).argmax(1).numpy()
"""
    main = """
from helpers import *
model = torch.nn.Linear(12, 6)
for inputs, targets in batches(x, y):
    torch.nn.functional.cross_entropy(model(inputs), targets).backward()
truth, guesses = collect(model, x_test, y_test)
print((truth == guesses).mean())
"""
    capture = capture_script(write({"helpers.py": helpers, "train.py": DATA + main}))
    assert capture.train.positions.tolist() == list(range(200))
    assert capture.held_out.labels.tolist() == blobs(90, 1)[1].tolist()


def test_libraries_that_read_the_users_code_get_it_right(write, in_one_file):
    settings = """
from __future__ import annotations
import dataclasses, torch
from proj import nets

@dataclasses.dataclass
class Settings:
    size: nets.WIDTHS[-1] | torch.Size[int] = 3
"""
    ending = """
import settings
assert settings.Settings.__annotations__ == {"size": "nets.WIDTHS[-1] | torch.Size[int]"}
torch.fx.symbolic_trace(trainer.model)
torch.func.functional_call(trainer.model, {}, x)
"""
    script = write(PROJECT | {"settings.py": settings, "train.py": IMPORTS + MAIN + ending})
    assert_same(capture_script(script, names=NAMES), in_one_file)


def test_a_compiled_keras_step_in_another_module(write):
    steps = """
import keras, tensorflow as tf

def build():
    return keras.Sequential([keras.Input((12,)), keras.layers.Dense(6, bias_initializer="ones")])

@tf.function
def step(model, inputs, targets):
    model.layers[0].bias.assign_add(tf.reduce_mean(model(inputs, training=True), 0))

def train(model, inputs, labels):
    for at in range(0, len(inputs), 100):
        step(model, inputs[at : at + 100], labels[at : at + 100])
"""
    main = "import steps, blobs\nsteps.keras.utils.set_random_seed(0)\nsteps.train(steps.build(), *blobs.blobs(200, 0))"
    capture = capture_script(write({"steps.py": steps, "train.py": main}))
    np.testing.assert_equal(capture.training_data(), blobs(200, 0))
    assert capture.training_positions().tolist() == list(range(200))


def test_a_misspelt_name_is_refused_before_the_script_runs(write):
    script = write(PROJECT | {"train.py": IMPORTS + "open(__file__ + '.ran', 'w').close()"})
    with pytest.raises(ValueError, match="Did you mean 'guesses'"):
        capture_script(script, names=["gueses"])
    assert not Path(f"{script}.ran").exists()
