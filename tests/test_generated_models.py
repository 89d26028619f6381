"""The executors agree on architectures that nobody chose."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_executors_agree
from torch import nn

from pytest_dnnfault import Subject


class Branches(nn.Module):
    def __init__(self, inner, join):
        super().__init__()
        self.inner, self.join = inner, join

    def forward(self, x):
        return self.join(self.inner(x), x)


def pair(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def next_layer(draw, channels, height, width):
    kind = draw(st.sampled_from(["conv", "conv", "pool", "pointwise", "add", "concat", "pad"]))
    if kind == "conv":
        size, dilation, groups = draw(pair(1, 3)), draw(pair(1, 2)), draw(st.sampled_from([1, 1, channels]))
        padding = [
            max(draw(st.integers(0, 2)), -((n - d * (k - 1) - 1) // 2))
            for n, k, d in zip((height, width), size, dilation, strict=True)
        ]
        outputs = channels if groups > 1 else draw(st.integers(2, 5))
        return nn.Conv2d(channels, outputs, size, draw(pair(1, 2)), padding, dilation, groups)
    if kind == "pool" and min(height, width) >= 3:
        pool, size = draw(st.sampled_from([nn.MaxPool2d, nn.AvgPool2d])), draw(pair(2, 3))
        return pool(size, draw(pair(1, 3)), draw(pair(0, 1)), ceil_mode=draw(st.booleans()))
    if kind in ("add", "concat"):
        inner = nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.ReLU(inplace=True))
        return Branches(inner, torch.Tensor.add if kind == "add" else lambda a, b: torch.cat([a, b], 1))
    if kind == "pad":
        return nn.ZeroPad2d((*draw(pair(0, 2)), *draw(pair(0, 2))))
    return draw(
        st.sampled_from([nn.ReLU(), nn.LeakyReLU(), nn.SiLU(), nn.BatchNorm2d(channels), nn.Dropout()])
    )


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=40)
@given(st.data(), pair(4, 14), st.integers(1, 6), st.integers(1, 2))
def test_executors_agree(data, size, depth, together):
    torch.manual_seed(0)
    inputs, model = torch.randn(3, 2, *size), nn.Sequential()
    for _ in range(depth):
        model.append(next_layer(data.draw, *model.eval()(inputs).shape[1:]))
    model.extend([nn.Flatten(), nn.Linear(model.eval()(inputs)[0].numel(), 4)])
    assert_executors_agree(Subject(model, inputs), 150, together=together)
