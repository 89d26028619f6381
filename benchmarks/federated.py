"""Repairs FedAvg models on the label split 0-3, 4-6, 7-9, beside the control and pooled training."""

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

GROUPS = ((0, 1, 2, 3), (4, 5, 6), (7, 8, 9))
TRAINING = Training(samples_per_round=4000)
REPAIR_ROUNDS = 10


def load(folder, name):
    with np.load(folder / f"{name}.npz") as arrays:
        for split in ("train", "test"):
            images = torch.tensor(arrays[f"x_{split}"]) / 255
            images = images.view(*images.shape[:3], -1).permute(0, 3, 1, 2).contiguous()
            yield (
                images if name == "mnist" else (images - 0.47) / 0.25,
                torch.tensor(arrays[f"y_{split}"]).long().ravel(),
            )


def build(kind, sample):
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


def run(folder, data, kind, seed, stages, methods):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    (images, labels), test = load(folder, data)
    clients = []
    for group in GROUPS:
        rows = torch.isin(labels, torch.tensor(group)).nonzero()[:, 0]
        own, aside = rows[torch.randperm(len(rows))].tensor_split([len(rows) * 4 // 5])
        clients.append(Client((images[own], labels[own]), (images[aside], labels[aside])))
    model = build(kind, images[:1])
    truth = test[1].numpy()
    rows = []
    for number in range(1, max(stages) + 1):
        fedavg_round(model, clients)
        if number not in stages:
            continue
        federation = Federation(model, clients, test, training=TRAINING)
        found = {}
        for method in methods:
            # Encryption does not change the result, so only the first seed, which is timed, pays for it.
            repair = run_repair(
                federation,
                rounds=REPAIR_ROUNDS,
                method=method,
                seed=seed,
                encrypt=seed == 0,
                control=not found,
                timeout=1e5,
            )
            found["buggy"] = repair.before.predictions, None
            found[method] = repair.after.predictions, repair.costs["repair"]
            if repair.control:
                found["control"] = repair.control.predictions, repair.costs["control"]
        found["pooled"] = pooled(model, clients, test), None
        worst = repair.before.per_class["estimate"].idxmin()
        for method, (predicted, cost) in found.items():
            row = {"data": data, "model": kind, "rounds": number, "seed": seed, "method": method}
            row |= {
                "accuracy": 100 * np.mean(predicted == truth),
                "worst": 100 * np.mean(predicted[truth == worst] == worst),
            }
            if cost and seed == 0:
                row |= {"seconds": cost.seconds, "MB": cost.bytes_sent / 1e6}
            rows.append(row)
            print(json.dumps(rows[-1]), flush=True)
    return rows


def summarise(rows):
    table = (
        pd.DataFrame(rows)
        .groupby(["data", "model", "rounds", "method"])
        .mean()
        .drop(columns="seed")
        .unstack()
    )
    for column in table.columns.levels[0]:
        print(column, table[column].dropna(axis=1, how="all").round(1).to_string(), sep="\n")
    accuracy = table["accuracy"]
    for method in sorted({"annmd", "balanced"} & set(accuracy)):
        gain = accuracy[method] - accuracy["control"]
        worst = table["worst"][method] - table["worst"]["control"]
        gap = accuracy["pooled"] - accuracy["control"]
        print(
            f"{method} over the control: {gain.mean():+.2f} points (least {gain.min():+.2f}), {worst.mean():+.2f} on the "
            f"worst class; closes {(gain / gap).mean():.0%} of a cell's gap on average, {gain.sum() / gap.sum():.0%} of their sum"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder with mnist.npz and cifar10.npz")
    parser.add_argument("--models", nargs="+", default=["cnn", "vgg", "mlp"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", default=["balanced", "annmd"])
    options = parser.parse_args()
    jobs = [
        (options.data, data, kind, seed, (10,) if kind == "vgg" else (10, 40), options.methods)
        for kind in options.models
        for data in (["cifar10"] if kind == "vgg" else ["mnist", "cifar10"])
        for seed in (options.seeds[:1] if kind == "vgg" else options.seeds)
    ]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        summarise([row for rows in pool.map(run, *zip(*jobs, strict=True)) for row in rows])
