"""What capture_script adds to a training script, in time and in memory. Linux only."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

START = """
import sys, numpy as np
data = np.load(sys.argv[1])
x, y, x_test, y_test = (data[name] for name in ("x_train", "y_train", "x_test", "y_test"))
x, x_test = (images.reshape(-1, 784).astype("float32") / 255 for images in (x, x_test))
"""
# Small models with short steps, where the cost of recording each call shows most.
SCRIPTS = {
    "torch": """
import torch
from torch import nn
model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
optimiser = torch.optim.SGD(model.parameters(), 0.05)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y).long()), 64, True)
for epoch in range(int(sys.argv[2])):
    for images, labels in loader:
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimiser.step()
with torch.no_grad():
    accuracy = (model(torch.tensor(x_test)).argmax(1) == torch.tensor(y_test)).float().mean()
""",
    "torch-modules": """
import torch
import engine
model = engine.Net()
optimiser = torch.optim.SGD(model.parameters(), 0.05)
train, test = engine.loader(x, y, 64, shuffle=True), engine.loader(x_test, y_test, 500, shuffle=False)
for epoch in range(int(sys.argv[2])):
    engine.train_one_epoch(model, train, optimiser)
    accuracy = engine.evaluate(model, test)
""",
    "keras": """
import keras
model = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")])
model.compile("sgd", "sparse_categorical_crossentropy")
model.fit(x, y, 64, int(sys.argv[2]), verbose=0)
model.evaluate(x_test, y_test, 512, verbose=0)
""",
}
ENGINE = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(784, 128), nn.Linear(128, 10)

    def forward(self, images):
        return self.out(torch.relu(self.hidden(images)))

def loader(images, labels, size, shuffle):
    return DataLoader(TensorDataset(torch.tensor(images), torch.tensor(labels).long()), size, shuffle)

def train_one_epoch(model, loader, optimiser):
    model.train()
    for images, labels in loader:
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimiser.step()

@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    return sum((model(images).argmax(1) == labels).sum().item() for images, labels in loader) / len(loader.dataset)
"""
EPOCHS = {"torch": 12, "torch-modules": 12, "keras": 6}
FEW_EPOCHS = 2
RUN = """
import os, resource, runpy, sys, time
started, cpu_started = time.perf_counter(), time.process_time()
mode, *sys.argv = sys.argv[1:]
if mode == "plain":
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
else:
    from pytest_dnnfault import capture_script
    assert capture_script(sys.argv[0], args=sys.argv[1:]).features.shape == (60000, 128)
megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(time.perf_counter() - started, time.process_time() - cpu_started, megabytes)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def run(mode, script, data, epochs):
    command = [sys.executable, "-c", RUN, mode, script, data / "mnist.npz", str(epochs)]
    words = subprocess.run(command, capture_output=True, check=True).stdout.split()
    return Cost(*map(float, words[-len(Cost._fields) :]))


def median(costs):
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def report(name, script, data, repeats):
    epochs = EPOCHS[name]
    # In turns, so that a drift in the machine's speed falls on both alike.
    pairs = [[run(mode, script, data, epochs) for mode in ("plain", "captured")] for _ in range(repeats)]
    plain, captured = map(median, zip(*pairs, strict=True))
    short = run("captured", script, data, FEW_EPOCHS)
    print(
        f"{name}: {plain.seconds:.1f} s plain, {captured.seconds:.1f} s captured "
        f"({captured.seconds / plain.seconds - 1:+.1%}; CPU time {captured.cpu_seconds / plain.cpu_seconds - 1:+.1%}); "
        f"peak {plain.megabytes:.0f} MB plain, {short.megabytes:.0f} MB captured at {FEW_EPOCHS} epochs, "
        f"{captured.megabytes:.0f} MB at {epochs}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder with mnist.npz")
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "engine.py").write_text(ENGINE)
        for name in options.scripts:
            script = Path(folder, "train.py")
            script.write_text(START + SCRIPTS[name])
            report(name, script, options.data, options.repeats)
