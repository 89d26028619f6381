"""Pools clear small faults together, and leave every outcome as it is alone."""

import numpy as np
import onnx_files
import pandas as pd
import pytest
import torch
from support import random_trials
from torch import nn
from torch.nn import functional as F

from pytest_dnnfault import Subject, run_campaign
from pytest_dnnfault.faults.sites import Site
from pytest_dnnfault.faults.strikes import Strikes
from pytest_dnnfault.pools import members, noise, packing, pooler, rounds, sites
from pytest_dnnfault.tasks.classification import Classification
from pytest_dnnfault.tasks.protocol import Clues

OUTCOME = ["predicted", "finite", "failed"]


@pytest.fixture(autouse=True)
def cleared(monkeypatch):
    """The names of the sites of all cleared trials. Pools are used though they do not pay on tiny models."""
    monkeypatch.setattr(sites, "_BOOKKEEPING_VALUES", 0)
    names = []
    real = pooler.Pooler.clear

    def clear(self, chunk, *arguments):
        clearance = real(self, chunk, *arguments)
        names.extend(chunk.engine.sites[site].name for site in clearance.cleared.site)
        return clearance

    monkeypatch.setattr(pooler.Pooler, "clear", clear)
    return names


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(16, 32)
        self.middle = middle
        self.second = nn.Linear(32, 32)
        self.last = nn.Linear(32, 5, bias=False)

    def forward(self, inputs):
        return self.last(torch.tanh(self.second(self.middle(self.first(inputs)))))


def around(middle, count=20):
    model = Around(middle).eval()
    return Subject(model, torch.randn(count, 16))


def assert_equals_plain(subject, trials):
    found = subject.replay(trials)
    plain = subject.replay(trials, plain=True)
    pd.testing.assert_frame_equal(found[OUTCOME], plain[OUTCOME])
    np.testing.assert_allclose(found.before, plain.before, rtol=1e-3, atol=1e-5)
    assert plain.failed.any()


def trials_at(subject, names, count, seed=0):
    rng = np.random.default_rng(seed)
    sizes = {site.name: site.size for site in subject.sites}
    chosen = rng.choice(names, count)
    return pd.DataFrame(
        {
            "sample": rng.integers(len(subject), size=count),
            "site": chosen,
            "index": rng.integers([sizes[name] for name in chosen]),
            "bit": rng.integers(32, size=count),
        }
    )


@pytest.mark.parametrize("names", [["first", "second"], ["first.weight", "second.bias", "second"]])
def test_most_trials_are_cleared_and_outcomes_stay(cleared, names):
    subject = around(F.gelu, 4)
    assert_equals_plain(subject, trials_at(subject, names, 2000))
    assert len(cleared) > 1000
    assert set(cleared) == set(names)
    assert subject.fallback is None


@pytest.mark.parametrize("activation", [None, "softmax"])
def test_keras_pools_only_behind_its_last_step(cleared, activation):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    inputs = keras.Input((16,))
    rounded = keras.ops.round(keras.layers.Dense(32, name="first")(inputs))
    hidden = keras.layers.Dense(32, "relu", name="second")(rounded)
    hidden = keras.layers.Dense(32, "gelu", name="third")(hidden)
    model = keras.Model(inputs, keras.layers.Dense(5, activation)(hidden))
    subject = Subject(model, np.random.default_rng(0).normal(size=(6, 16)).astype(np.float32))
    assert_equals_plain(subject, trials_at(subject, ["first", "second", "third"], 3000))
    assert set(cleared) == {"second", "third"}


STEPS = {
    "round": torch.round,
    "comparison": lambda x: (x > 0.1).float(),
    "argmax": lambda x: F.one_hot(x.argmax(1), 32).float(),
    "top-k": lambda x: torch.zeros_like(x).scatter(1, x.topk(3).indices, 1.0),
    "cast": lambda x: (4 * x).long().float(),
    "floor division": lambda x: torch.div(x, 0.5, rounding_mode="floor"),
    "threshold": lambda x: F.threshold(x, 0.3, -1.0),
    "sign": torch.sign,
    "fake int8": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127),
    "python": lambda x: x if x.sum() > 0 else -x,
}


@pytest.mark.parametrize("step", STEPS)
def test_nothing_before_a_step_is_pooled(cleared, step):
    subject = around(STEPS[step], 2)
    assert_equals_plain(subject, trials_at(subject, ["first", "first.weight", "second"], 600))
    assert set(cleared) == {"second"}
    assert (subject.fallback is not None) == (step == "python")


def test_a_steep_function_hides_no_failure(cleared):
    subject = around(lambda x: torch.softmax(1000 * x, 1) * 8, 200)
    trials = trials_at(subject, ["first"], 60_000)
    assert_equals_plain(subject, trials)
    assert cleared


def test_trials_with_several_faults(cleared):
    subject = around(F.gelu, 4)
    faults = trials_at(subject, ["first", "second"], 3000)
    faults["trial"] = np.arange(3000) // 2
    faults["sample"] = faults.trial % 4
    assert_equals_plain(subject, faults)
    assert cleared


def test_plain_and_exhaustive_runs_use_no_pool(cleared):
    subject = around(F.gelu, 2)
    subject.replay(random_trials(subject, 500), plain=True)
    plain = Subject(subject.model, torch.randn(2, 16), plain=True)
    plain.replay(random_trials(plain, 500))
    run_campaign(subject, sampling="exhaustive").failure_rate()
    assert not cleared


def test_the_witness_catches_pools_that_clear_failures(monkeypatch):
    monkeypatch.setattr(rounds, "_CLEARED_STRAIN", np.inf)
    monkeypatch.setattr(pooler, "_LARGEST_SIZE", 1e6)
    monkeypatch.setattr(packing, "CAPACITY", 1e9)
    monkeypatch.setattr(pooler, "_OVERFULL_LOAD", np.inf)
    subject = around(F.relu, 4)
    assert_equals_plain(subject, trials_at(subject, ["first"], 4000))
    assert "a pool of trials" in subject.fallback


@pytest.mark.parametrize("seed", range(5))
def test_trials_of_one_turn_never_share_a_value(seed):
    rng = np.random.default_rng(seed)
    known = [Site(name, "activations", "Linear", (6,), "float32") for name in "ab"]
    samples = rng.integers(3, size=200)
    index = rng.integers(6, size=(200, 1 + seed % 3))
    strikes = Strikes.of_one_kind("flip", known, rng.integers(2, size=200), index, np.zeros_like(index))
    turns, apart = members.turns_of(samples, strikes)
    table = pd.DataFrame({"trial": strikes.trial, "site": strikes.site, "index": strikes.index})
    table = table.assign(sample=samples[strikes.trial], turn=turns[strikes.trial])[apart[strikes.trial]]
    assert table.groupby(["sample", "turn", "site", "index"]).trial.nunique().max() == 1
    assert apart.all() or index.shape[1] > 1


def softmax(scores):
    return torch.softmax(torch.tensor(scores), 1).numpy()


def sigmoid(scores):
    return torch.sigmoid(torch.tensor(scores[:, :1])).numpy()


@pytest.mark.parametrize("shaped", [np.asarray, softmax, sigmoid, lambda scores: scores[:, :1]])
def test_every_failure_has_a_strain_of_one_or_more(shaped):
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 4, (4000, 6)).astype(np.float32)
    moved = scores + rng.normal(size=scores.shape).astype(np.float32) * rng.choice([0.1, 3], (4000, 1))
    moved[:50, 0] = rng.choice([np.nan, np.inf], 50)
    clean, outputs = shaped(scores), shaped(moved.astype(np.float32))
    last_step = "sigmoid" if shaped is sigmoid else "linear"
    judge = Classification().judge_for(Clues(clean[:2], last_step, np.zeros(1, int), None, None, True))
    failed = judge.failed(judge.answers(clean), judge.answers(outputs))
    strains = judge.strain(clean, outputs)
    assert failed.sum() > 200
    assert strains[failed].min() >= 1
    assert (strains < 0.5).mean() > 0.4


def test_strain_by_hand():
    clean = np.array([[5.0, 1.0, 3.0, -np.inf]])
    judge = Classification().judge_for(Clues(clean, "linear", None, None, None, False))
    # The gaps go from 4 and 2 to 3 and 2.2.
    assert judge.strain(clean, np.array([[5.0, 2.0, 2.8, -np.inf]])) == pytest.approx([0.25])


def test_heavy_faults_of_a_pool_that_proves_overfull_are_in_doubt():
    with around(nn.ReLU()).examiner.examined() as examination:
        own = examination.pooler
    zeros = np.zeros(4, np.int64)
    reach = np.array([0.25, 0.25, 0.001, 0.25])
    cleared = members.Members(np.arange(4), zeros, zeros, reach, zeros, pool=np.array([1, 1, 1, 2]))
    assert not own.doubts(cleared).any()
    # Trials that ran alone show a gain of about 1, twice the first guess.
    own.gains.learn_alone(cleared[[0] * 50], np.full(50, 0.25))
    assert own.doubts(cleared).tolist() == [True, True, False, False]


def test_in_int8_only_quiet_samples_are_pooled_however_many_draw_their_noise_at_once(
    cleared, monkeypatch, tmp_path
):
    inputs = onnx_files.images(32)
    model = onnx_files.quantized(onnx_files.exported(onnx_files.cnn(), inputs), inputs, tmp_path, "QOperator")

    def replayed():
        cleared.clear()
        subject = Subject(model, inputs, task=Classification())
        return subject.replay(onnx_files.random_trials(subject, 10_000)), len(cleared)

    trials, count = replayed()
    assert 0 < count < len(trials) / 2
    assert (trials["predicted"] != onnx_files.own_outputs(model, inputs, trials).argmax(1)).sum() <= 1
    monkeypatch.setattr(noise, "_FAULTS_AT_ONCE", 1)
    assert replayed()[1] == count
