"""Repairs FedAvg models on clients with skewed labels, beside the controls and pooled training."""

import argparse
import copy
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

from pytest_dnnfault import Client, Federation, Training, run_repair
from pytest_dnnfault.repair.schedule import exchanges_for

GROUPS = ((0, 1, 2, 3), (4, 5, 6), (7, 8, 9))
TRAINING = Training(samples_per_round=4000)
REPAIR_ROUNDS = 10
DIRICHLET = [0.3] * 5
WITH_BATCH_NORM = ("vgg", "resnet")


def load(folder, name):
    with np.load(folder / f"{name}.npz") as arrays:
        for split in ("train", "test"):
            images = torch.tensor(arrays[f"x_{split}"]) / 255
            images = images.view(*images.shape[:3], -1).permute(0, 3, 1, 2).contiguous()
            yield (
                images if name == "mnist" else (images - 0.47) / 0.25,
                torch.tensor(arrays[f"y_{split}"]).long().ravel(),
            )


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *normed(inputs, outputs, 3, stride), nn.ReLU(), *normed(outputs, outputs, 3, 1)
        )
        self.skip = nn.Sequential(*normed(inputs, outputs, 1, stride) if stride > 1 else [])

    def forward(self, images):
        return (self.body(images) + self.skip(images)).relu()


def normed(inputs, outputs, size, stride):
    return [nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False), nn.BatchNorm2d(outputs)]


def resnet():
    stem = [*normed(3, 16, 4, 2), nn.ReLU(), nn.MaxPool2d(2)]
    blocks = [Residual(16, 16), Residual(16, 32), Residual(32, 64)]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def build(kind, sample):
    if kind == "resnet":
        return resnet().to(memory_format=torch.channels_last)

    def block(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]

    channels = sample.shape[1]
    body = {
        "mlp": lambda: [],
        "cnn": lambda: [
            nn.Conv2d(channels, 16, 4, 2),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(16, 16, 3),
            nn.ReLU(),
        ],
        "vgg": lambda: [
            *(*block(channels, 8), nn.MaxPool2d(2)),
            *(*block(8, 16), *block(16, 16), nn.MaxPool2d(2)),
            *(*block(16, 32), *block(32, 32), nn.MaxPool2d(2)),
        ],
    }[kind]()
    width = nn.Sequential(*body).eval()(sample).numel()
    model = nn.Sequential(*body, nn.Flatten(), nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 10))
    return model.to(memory_format=torch.channels_last)


def train(model, images, labels, count):
    optimiser = torch.optim.SGD(model.train().parameters(), TRAINING.learning_rate)
    rows = torch.randperm(len(images))[:count]
    for batch in rows.tensor_split(round(len(rows) / TRAINING.batch_size)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
    return model


def fedavg_round(model, clients):
    states = [train(copy.deepcopy(model), *c.train, TRAINING.samples_per_round).state_dict() for c in clients]
    sizes = np.array([TRAINING.samples_from(len(client.train[0])) for client in clients])
    model.load_state_dict(
        {key: sum(w * s[key] for w, s in zip(sizes / sizes.sum(), states, strict=True)) for key in states[0]}
    )


def predictions(model, images):
    with torch.no_grad():
        return torch.cat([model.eval()(batch).argmax(1) for batch in images.split(256)])


def joined(pairs):
    return [torch.cat(column) for column in zip(*pairs, strict=True)]


def pooled(model, clients, test):
    """As many samples a round, from all clients at once. Like the others, it keeps its best round."""
    model = copy.deepcopy(model)
    data = joined(client.train for client in clients)
    validation = joined(client.validation for client in clients)
    best = -1, None
    for _ in range(REPAIR_ROUNDS):
        train(model, *data, sum(TRAINING.samples_from(len(client.train[0])) for client in clients))
        right = int((predictions(model, validation[0]) == validation[1]).sum())
        best = max(best, (right, copy.deepcopy(model)), key=lambda pair: pair[0])
    return predictions(best[1], test[0]).numpy()


def clients_of(images, labels, split, seed):
    if split == "labels":
        parts = [torch.isin(labels, torch.tensor(group)).nonzero()[:, 0] for group in GROUPS]
    else:
        rng = np.random.default_rng(seed)
        shares = rng.dirichlet(DIRICHLET, 10)
        owners = torch.tensor([rng.choice(len(DIRICHLET), p=shares[label]) for label in labels.tolist()])
        parts = [(owners == owner).nonzero()[:, 0] for owner in range(len(DIRICHLET))]
    clients = []
    for rows in parts:
        own, aside = rows[torch.randperm(len(rows))].tensor_split([len(rows) * 4 // 5])
        clients.append(Client((images[own], labels[own]), (images[aside], labels[aside])))
    return clients


def outcomes(model, clients, test, seed):
    """Each method's predictions on the test set, and its cost."""
    federation = Federation(model, clients, test, training=TRAINING)
    # Encryption does not change the result, so only the first seed, whose bytes are shown, pays for it.
    options = {"rounds": REPAIR_ROUNDS, "seed": seed, "encrypt": seed == 0, "timeout": 1e5}
    paper = run_repair(federation, method="annmd", **options)
    # The default's own number, which the control then has too.
    exchanges = max(exchanges_for(TRAINING.samples_from(len(each.train[0])), TRAINING) for each in clients)
    default = run_repair(federation, exchanges=exchanges, **options)
    return {
        "buggy": (paper.before.predictions, None),
        "control": (paper.control.predictions, paper.costs["control"]),
        "annmd": (paper.after.predictions, paper.costs["repair"]),
        "frequent": (default.control.predictions, default.costs["control"]),
        "default": (default.after.predictions, default.costs["repair"]),
        "pooled": (pooled(model, clients, test), None),
    }


def run(folder, data, kind, split, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    (images, labels), test = load(folder, data)
    clients = clients_of(images, labels, split, seed)
    model = build(kind, images[:1])
    truth = test[1].numpy()
    stages = [10] if kind in WITH_BATCH_NORM else [10, 40]
    rows = []
    for number in range(1, max(stages) + 1):
        fedavg_round(model, clients)
        if number not in stages:
            continue
        found = outcomes(model, clients, test, seed)
        worst = pd.Series(found["buggy"][0] == truth).groupby(truth).mean().idxmin()
        for method, (predicted, cost) in found.items():
            row = {
                "split": split,
                "data": data,
                "model": kind,
                "rounds": number,
                "seed": seed,
                "method": method,
            }
            row["accuracy"] = 100 * np.mean(predicted == truth)
            row["worst"] = 100 * np.mean(predicted[truth == worst] == worst)
            if cost and seed == 0:
                row |= {"exchanges": cost.exchanges, "MB": cost.bytes_sent / 1e6}
            rows.append(row)
            print(json.dumps(row), flush=True)
    return rows


def summarise(rows):
    runs = pd.DataFrame(rows).set_index(["split", "data", "model", "rounds", "seed", "method"]).unstack()
    table = runs.groupby(["split", "data", "model", "rounds"]).mean()
    for column in table.columns.levels[0]:
        print(column, table[column].dropna(axis=1, how="all").round(1).to_string(), sep="\n")
    accuracy = table["accuracy"]
    for control in ("control", "frequent"):
        gain = accuracy["default"] - accuracy[control]
        gap = accuracy["pooled"] - accuracy[control]
        least = (runs["accuracy"]["default"] - runs["accuracy"][control]).min()
        summed = gain.groupby("split").sum() / gap.groupby("split").sum()
        print(
            f"Share of the gap from {control} to pooled that the default closes:",
            (gain / gap).round(2),
            sep="\n",
        )
        print(f"summed: {summed.round(2).to_dict()}; least lead in one run: {least:+.2f} points")
    for method in ("annmd", "default"):
        gains = {
            name: (table[name][method] - table[name]["control"]).mean() for name in ("accuracy", "worst")
        }
        print(
            f"{method} over the control: {gains['accuracy']:+.2f} points, {gains['worst']:+.2f} on the worst class"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder with mnist.npz and cifar10.npz")
    parser.add_argument("--models", nargs="+", default=["vgg", "resnet", "cnn", "mlp"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    jobs = [
        (options.data, data, kind, split, seed)
        for kind in options.models
        for data in (["cifar10"] if kind in WITH_BATCH_NORM else ["mnist", "cifar10"])
        for split in ("labels", "dirichlet")
        for seed in options.seeds
    ]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        summarise([row for rows in pool.map(run, *zip(*jobs, strict=True)) for row in rows])
