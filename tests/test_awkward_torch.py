"""Models made of awkward parts, and edited between runs, end in the outcomes of an independent injector."""

import numpy as np
import pytest
import torch
from hooked import Net, assert_equals_own_hooks, module_sites
from torch import nn
from torch.nn.utils import parametrizations, prune

from pytest_dnnfault import Subject, run_campaign

WIDTH = 6


def linear():
    return nn.Linear(WIDTH, WIDTH)


def hooked():
    layer = linear()
    layer.register_forward_hook(lambda _, given, output: output.clamp(-3, 3) + given[0])
    layer.register_forward_pre_hook(lambda _, given: given[0].flip(1))
    return layer


def autocast():
    def run(m, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return m.b(m.a(x)).float()

    return Net(run, a=linear(), b=nn.Tanh())


def selection():
    def run(m, x):
        wild = (x.abs() > 50).any(1).nonzero()[:, 0]
        return m.a(x.index_fill(0, wild, 0) if len(wild) else x)

    return Net(run, a=linear())


def masked():
    def run(m, x):
        x = m.a(x).clone()
        x[x.abs() > 20] = 1
        return x.masked_fill(m.mask, 0)

    part = Net(run, a=linear())
    part.register_buffer("mask", torch.arange(WIDTH) == 2)
    return part


def batch_norm():
    layer = nn.BatchNorm1d(WIDTH)
    layer.running_mean.normal_(0, 0.3)
    return layer


def tied():
    part = nn.Sequential(linear(), nn.ReLU(), linear())
    part[2].weight = part[0].weight
    return part


def called_twice():
    return Net(lambda m, x: m.a(m.a(x).relu_()) + x, a=linear())


def range_check():
    return Net(
        lambda m, x: y if (y := m.a(x)).abs().max() < 1e3 else x.nan_to_num(0, 0, 0).sign(), a=linear()
    )


def across_the_batch():
    return Net(lambda m, x: m.a(x / x.abs().max()), a=linear())


def through_numpy():
    return Net(lambda m, x: m.a(torch.from_numpy(np.tanh(x.numpy()))), a=linear())


def limited():
    part = Net(lambda m, x: m.a(x).clamp(-m.limits["both"], m.limits["both"]), a=linear())
    part.limits = {"both": 1e20}
    return part


def noisy():
    return Net(lambda m, x: m.a(x) * (torch.rand_like(x) < 1 - 1e-7), a=linear())


PARTS = [
    *(hooked, autocast, selection, masked, batch_norm, tied, called_twice, limited, limited),
    *(range_check, across_the_batch, through_numpy, noisy),
    lambda: prune.l1_unstructured(linear(), "weight", 0.3),
    lambda: parametrizations.weight_norm(linear()),
    lambda: nn.LayerNorm(WIDTH),
]


def lower_limits(model, inputs):
    for module in model.modules():
        getattr(module, "limits", {}).update(both=5.0)


EDITS = [
    lower_limits,
    lambda model, inputs: model[0].register_forward_hook(lambda _, given, output: output.clamp(max=9)),
    lambda model, inputs: model.register_forward_hook(lambda _, given, output: output.roll(1, 1)),
    lambda model, inputs: model[-1].weight.data.neg_(),
    lambda model, inputs: inputs[3].neg_(),
    lambda model, inputs: model.insert(1, nn.Hardtanh(-7, 7).eval()),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(40))
def test_outcomes_equal_those_of_independent_hooks(seed, tmp_path):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    parts = rng.choice(PARTS, rng.integers(1, 4))
    model = nn.Sequential(linear(), *(part() for part in parts), nn.Linear(WIDTH, 4)).eval()
    inputs = 2 * torch.randn(8, WIDTH)
    subject = Subject(model, inputs)
    if noisy in parts:
        with pytest.raises(ValueError, match="not deterministic"):
            run_campaign(subject)
        return
    failures = 0
    for edit in (None, *rng.choice(EDITS, 2, replace=False)):
        if edit is not None:
            edit(model, inputs)
        options = {"trials": 8, "bits": ["sign", "exponent"], "cache": tmp_path}
        for chosen in ({"sites": module_sites(subject)}, {"target": "weights"}):
            campaign = run_campaign(subject, **chosen, **options)
            assert_equals_own_hooks(campaign, model, inputs)
            failures += (campaign.trials["predicted"] != campaign.trials["clean"]).sum()
    assert failures
