"""The training loop that both classifiers use."""

import torch
from torch import nn


def fit(build, images, labels, *, epochs, rate, seed=0):
    """Build a model and train it with Adam."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = build()
        optimiser = torch.optim.Adam(model.parameters(), rate)
        for _ in range(epochs):
            for rows in torch.randperm(len(images)).split(64):
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
                optimiser.step()
    return model.eval()
