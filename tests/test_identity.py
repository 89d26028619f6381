"""No trial is served for a model or data other than those that made it, and no file keeps a sample."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hooked import Net, assert_equals_own_hooks, module_sites, reader, three_classes
from torch import nn

from pytest_dnnfault import BitFlip, Corruption, Subject, load_campaign, run_campaign
from pytest_dnnfault.campaign import cache

LIMIT = [1e30]


def limited_model():
    """Each edit below lowers a limit, which no clean value reaches, so only faults can show it."""

    class Limited(nn.Module):
        shared = 1e30

        def __init__(self):
            super().__init__()
            self.net = reader()
            self._private = 1e30
            self.pair = (1e30,)
            self.config = {"limit": 1e30}
            self.tensor = torch.full((1,), 1e30)
            self.array = np.full(2000, 1e30, "f4")

        def forward(self, x):
            hidden = self.net[1](self.net[0](x))
            for limit in (self._private, self.pair[0], self.config["limit"], self.shared, LIMIT[0]):
                hidden = hidden.clamp(max=limit)
            hidden = torch.minimum(hidden, self.tensor)
            return self.net[2](torch.minimum(hidden, torch.as_tensor(self.array)[992:1008]))

    return Limited().eval()


EDITS = {
    "hook": lambda m: m.net[1].register_forward_hook(lambda _, given, out: out.clamp(max=12)),
    "pre-hook": lambda m: m.net[2].register_forward_pre_hook(lambda _, given: given[0].clamp(max=12)),
    "private attribute": lambda m: setattr(m, "_private", 12.0),
    "tuple": lambda m: setattr(m, "pair", (12.0,)),
    "dict": lambda m: m.config.update(limit=12.0),
    "tensor": lambda m: m.tensor.fill_(12),
    "middle of an array": lambda m: m.array[10:-10].fill(12),
    "class attribute": lambda m: setattr(type(m), "shared", 12.0),
    "global": lambda m: LIMIT.__setitem__(0, 12.0),
    "method": lambda m: setattr(m.net[1], "forward", lambda x: x.clamp(0, 12)),
    "layer": lambda m: m.net.__setitem__(1, nn.Hardtanh(0, 12).eval()),
    "weight through data": lambda m: m.net[2].weight.data.neg_(),
}


@pytest.mark.parametrize("same_subject", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_every_edit_is_noticed(edit, same_subject, tmp_path):
    LIMIT[0] = 1e30
    inputs, labels = three_classes(12)
    model = limited_model()
    subject = Subject(model, inputs, labels)
    options = {"sites": "net.0", "bits": "exponent", "sampling": "uniform", "trials": 200, "cache": tmp_path}
    before = run_campaign(subject, **options)
    EDITS[edit](model)
    after = run_campaign(subject if same_subject else Subject(model, inputs, labels), **options)
    assert after.fallback is None
    assert_equals_own_hooks(after, model, inputs)
    assert not after.trials["predicted"].equals(before.trials["predicted"])


def test_a_lone_trial_meets_the_edited_model():
    model = Net(lambda m, x: m.net(x).clamp(max=m.limit), net=reader())
    model.limit = 1e30
    subject = Subject(model, three_classes()[0])
    fault = Corruption("net.2", 2, lambda values: 1000)
    assert subject.outcome(0, fault).predicted == 2
    model.limit = 1.0
    assert subject.outcome(0, fault).predicted == 0


def test_an_equal_weight_in_the_place_of_another_is_struck():
    inputs, _ = three_classes()
    model = reader()
    subject = Subject(model, inputs)
    expected = subject.outcome(0, BitFlip("2.weight", 0, 31))
    model[2].weight = nn.Parameter(model[2].weight.data.clone())
    assert subject.outcome(0, BitFlip("2.weight", 0, 31)) == expected
    assert expected.predicted != expected.clean


def range_checked():
    model = Net(lambda m, x: out if (out := m.net(x)).abs().max() < 1e4 else m.handle(out), net=reader())
    model.handle = torch.zeros_like
    return model.eval()


def test_a_branch_that_only_faults_take_is_never_served_again(tmp_path):
    inputs, labels = three_classes(12)
    model = range_checked()
    subject = Subject(model, inputs, labels)
    options = {"sites": module_sites(subject), "bits": [30], "trials": 40, "cache": cache.Store(tmp_path)}
    before = run_campaign(subject, **options)
    model.handle = torch.neg
    after = run_campaign(subject, **options)
    assert_equals_own_hooks(after, model, inputs)
    assert not after.trials["predicted"].equals(before.trials["predicted"])


def test_no_gate_judges_a_campaign_on_another_model_or_other_data():
    inputs, labels = three_classes(12)
    edits = [
        (reader(), lambda m: m[2].bias.data.add_(1e-3), "model"),
        (reader(), lambda m: inputs[5].add_(1e-3), "data"),
        (reader(), lambda m: labels[:1].fill_(1), "data"),
        (range_checked(), lambda m: setattr(m, "handle", torch.neg), "model"),
    ]
    for model, edit, what in edits:
        campaign = run_campaign(Subject(model, inputs, labels), sites="*0", bits=[30])
        edit(model)
        with pytest.raises(RuntimeError, match=f"The {what} changed after this campaign began"):
            campaign.assert_accuracy(0.1)
        with pytest.raises(RuntimeError, match=f"The {what} changed after this campaign began"):
            campaign.assert_failure_rate(1)


def test_data_that_was_edited_in_place_is_judged_and_stored_as_it_is_now(tmp_path):
    inputs, labels = three_classes(12)
    original = inputs.clone()
    model = reader()
    subject = Subject(model, inputs, labels)
    run_campaign(subject, trials=10)
    inputs[3:6] = inputs[:1]
    assert_equals_own_hooks(run_campaign(subject, trials=50, cache=tmp_path), model, inputs)
    for data in (inputs.clone(), original):
        assert_equals_own_hooks(
            run_campaign(Subject(model, data, labels), trials=50, cache=tmp_path), model, data
        )


def test_a_corruption_function_is_never_served_again():
    size = [0.0]
    store = cache.Store()
    subject = Subject(reader(), *three_classes(12))

    def add(values):
        return values + size[0]

    assert run_campaign(subject, fault=add, trials=30, cache=store).failure_rate()["estimate"].item() == 0
    size[0] = 1000.0
    assert run_campaign(subject, fault=add, trials=30, cache=store).failure_rate()["estimate"].item() > 0.2


def test_a_setting_that_changes_rounding_is_part_of_the_key(tmp_path, monkeypatch):
    def work():
        return run_campaign(
            Subject(reader(), *three_classes(12)), trials=10, cache=tmp_path
        ).runner.work.trials

    assert (work(), work()) == (30, 0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert work() == 30


@pytest.mark.parametrize("trouble", ["a file in its place", "a full disk"])
def test_a_cache_that_cannot_be_written_does_not_end_a_campaign(trouble, tmp_path, monkeypatch, caplog):
    def full(*arguments):
        raise OSError("No space left on device")

    if trouble == "a full disk":
        monkeypatch.setattr(cache, "write_archive", full)
    else:
        (tmp_path / "cache").write_text("")
    subject = Subject(reader(), *three_classes(12))
    campaign = run_campaign(subject, trials=30, cache=tmp_path / "cache")
    pd.testing.assert_frame_equal(campaign.trials, run_campaign(subject, trials=30).trials)
    assert str(tmp_path / "cache") in caplog.text


def floats_in(path):
    arrays = dict(np.load(path))
    header = json.loads(arrays.pop("header").tobytes())
    return np.concatenate([each.ravel() for each in arrays.values() if each.dtype.kind == "f"]), header


@pytest.mark.parametrize("options", [{}, {"faults_per_trial": 2, "bits_per_fault": 2}, {"target": "weights"}])
def test_files_hold_struck_values_only_on_request(tmp_path, options):
    def cached():
        return run_campaign(
            Subject(reader(), *three_classes()), trials=100, cache=tmp_path / "cache", **options
        )

    campaign = cached()
    values = campaign.trials["before"][campaign.trials["before"] != 0]
    campaign.save(tmp_path / "default.npz")
    for path in [tmp_path / "default.npz", *(tmp_path / "cache").rglob("*.npz")]:
        assert not np.isin(floats_in(path)[0], values).any()
    assert load_campaign(tmp_path / "default.npz").trials["before"].isna().all()

    again = cached()
    again.save(tmp_path / "whole.npz", values=True)
    assert again.runner.work.trials == 0
    pd.testing.assert_frame_equal(load_campaign(tmp_path / "whole.npz").trials, campaign.trials)
