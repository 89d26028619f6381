"""What capture_script adds to a training script, in time and in memory. Linux only."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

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
    "keras": """
import keras
model = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")])
model.compile("sgd", "sparse_categorical_crossentropy")
model.fit(x, y, 64, int(sys.argv[2]), verbose=0)
model.evaluate(x_test, y_test, 512, verbose=0)
""",
}
EPOCHS = {"torch": 12, "keras": 6}
RUN = """
import resource, runpy, sys, time
started = time.perf_counter()
mode, *sys.argv = sys.argv[1:]
if mode == "plain":
    runpy.run_path(sys.argv[0], run_name="__main__")
else:
    from pytest_dnnfault import capture_script
    assert capture_script(sys.argv[0], args=sys.argv[1:]).features.shape == (60000, 128)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def run(mode, script, data, epochs):
    command = [sys.executable, "-c", RUN, mode, script, data / "mnist.npz", str(epochs)]
    return [
        float(word) for word in subprocess.run(command, capture_output=True, check=True).stdout.split()[-2:]
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder with mnist.npz")
    folder = parser.parse_args().data
    for name, text in SCRIPTS.items():
        with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
            print(START + text, file=file, flush=True)
            pairs = [
                [run(mode, file.name, folder, EPOCHS[name]) for mode in ("plain", "captured")]
                for _ in range(2)
            ]
            plain, captured = (statistics.median(pair[n][0] for pair in pairs) for n in (0, 1))
            print(
                f"{name}: {plain:.1f} s plain, {captured:.1f} s captured ({captured / plain - 1:+.1%}); peak "
                f"{run('captured', file.name, folder, 2)[1]:.0f} MB at 2 epochs, {pairs[0][1][1]:.0f} MB at {EPOCHS[name]}",
                flush=True,
            )
