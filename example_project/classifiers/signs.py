"""The traffic-sign network of Morozov et al. (2020), for the GTSRB data set."""

from collections import OrderedDict

import numpy as np
import torch
from torch import nn

from .training import fit

NAMED = {12: "Priority road", 13: "Yield", 14: "Stop"}
CLASS_NAMES = [NAMED.get(number, f"Sign {number}") for number in range(43)]


def build():
    def block(inputs, filters):
        return [
            nn.Conv2d(inputs, filters, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(filters, filters, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Dropout(0.25),
        ]

    features = nn.Sequential(*block(3, 32), *block(32, 64))
    head = nn.Sequential(nn.Flatten(), nn.Linear(4096, 256), nn.ReLU(), nn.Dropout(0.5), nn.Linear(256, 43))
    return nn.Sequential(OrderedDict(features=features, head=head))


def load(path, split):
    """Images and labels from an .npz file with x_train, y_train, x_test and y_test (32x32 RGB, uint8)."""
    with np.load(path) as arrays:
        images = torch.from_numpy(arrays[f"x_{split}"]).permute(0, 3, 1, 2).contiguous() / 255
        labels = torch.from_numpy(arrays[f"y_{split}"]).long()
    # Exposure varies widely between photographs of one sign.
    mean, spread = images.mean((1, 2, 3), keepdim=True), images.std((1, 2, 3), keepdim=True)
    return (images - mean) / spread, labels


def train(images, labels):
    return fit(build, images, labels, epochs=14, rate=1e-3)
