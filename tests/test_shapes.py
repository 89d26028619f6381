"""Samples of different shapes: every outcome equals that of plain hooks, through each way of running trials."""

import copy
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import detectors
import numpy as np
import pandas as pd
import pytest
import ragged
import torch
from hooked import Net, assert_equals_own_hooks, flip, own_answers, own_outcomes
from hypothesis import find, given, settings
from hypothesis import strategies as st
from torch import nn

from pytest_dnnfault import (
    BitFlip,
    Criterion,
    Detection,
    MultiLabel,
    PerBit,
    Regression,
    Segmentation,
    SinkGuard,
    Subject,
    Tokens,
    accuracy_under_errors,
    harden,
    load_campaign,
    run_campaign,
)
from pytest_dnnfault.strategies import bit_flips, samples
from pytest_dnnfault.subject import examination

LAYERS = ["conv", "relu", "mix", "pool"]
HIGH_BITS = [31, 30, 29, 27, 25, 23]
INPUTS, LABELS = ragged.images()


@pytest.fixture(scope="module")
def subject():
    return Subject(ragged.classifier(), INPUTS, LABELS)


def hooked_outputs(model, call, site, index, bit):
    """What `call` returns with a flip in a module's output."""

    def hook(layer, inputs, output):
        output = output.clone()
        flip(output, index, bit)
        return output

    with torch.no_grad(), model.get_submodule(site).register_forward_hook(hook):
        return call()


def own_failures(model, call, trials, fails):
    found = []
    for sample, site, index, bit in trials[["sample", "site", "index", "bit"]].itertuples(index=False):
        with torch.no_grad():
            clean = call(sample)
        faulty = hooked_outputs(model, lambda: call(sample), site, index, bit)  # noqa: B023
        found.append(bool(fails(sample, clean, faulty)))
    assert 0 < sum(found) < len(found)
    return found


def test_each_sample_has_sites_of_its_own_size(subject):
    def shape(sites):
        return next(site.shape for site in sites if site.name == "conv")

    assert [shape(subject.sites_of(n)) for n in range(len(subject))] == [(4, *size) for size in ragged.SIZES]
    assert (shape(subject.sites), subject.fallback) == ((4, 12, 12), None)
    assert subject.outcome(2, BitFlip("conv", 575, 0)).predicted == 2
    with pytest.raises(ValueError, match=r"shape \(4, 3, 3\).*35"):
        subject.outcome(4, BitFlip("conv", 36, 0))
    with pytest.raises(ValueError, match=r"shape \(4, 3, 3\).*35"):
        subject.replay(pd.DataFrame({"sample": [2, 4], "site": "conv", "index": 36, "bit": 0}))


@pytest.mark.parametrize(
    "options",
    [
        {"sites": LAYERS, "trials": 100},
        {"sites": LAYERS, "max_trials": 100},
        {"target": "weights", "trials": 100},
    ],
    ids=["guided", "stratified", "weights"],
)
@pytest.mark.parametrize("plain", [False, True])
def test_campaigns_and_replays_equal_own_hooks(options, plain):
    subject = Subject(ragged.classifier(), INPUTS, LABELS, plain=plain)
    campaign = run_campaign(subject, bits=HIGH_BITS, **options)
    assert_equals_own_hooks(campaign, subject.model, INPUTS)
    assert (campaign.fallback is not None) == plain
    trials = campaign.trials.sample(frac=1, random_state=0)
    assert trials["failed"].any()
    replayed = subject.replay(trials[["sample", "site", "index", "bit"]])
    pd.testing.assert_frame_equal(replayed, trials[replayed.columns], check_dtype=False, atol=1e-5, rtol=1e-3)


def test_keras_equals_own_layers():
    inputs = [image.permute(1, 2, 0).numpy() for image in INPUTS[:5]]
    subject = Subject(ragged.keras_classifier(), inputs, LABELS[:5])
    campaign = run_campaign(subject, sites=LAYERS, bits=HIGH_BITS, trials=30)
    trials = campaign.trials
    assert (campaign.fallback, trials["failed"].any()) == (None, True)
    assert trials["predicted"].tolist() == ragged.keras_outcomes(subject.model, inputs, trials)

    weights = run_campaign(subject, target="weights", bits=HIGH_BITS, trials=8).trials
    assert subject.replay(weights, plain=True)["predicted"].tolist() == weights["predicted"].tolist()
    failure = trials[trials["failed"] & (trials["site"] != "pool")].iloc[0]
    with subject.inject(BitFlip(failure["site"], failure["index"], failure["bit"])) as model:
        assert model(inputs[failure["sample"]][None]).numpy().argmax() == failure["predicted"]


def not_finite(output):
    return not output.isfinite().all()


@pytest.mark.parametrize(
    ("build", "task", "fails"),
    [
        (
            ragged.segmenter,
            Segmentation(0.02),
            lambda _, a, b: not_finite(b) or (a.argmax(1) != b.argmax(1)).double().mean() > 0.02,
        ),
        (ragged.segmenter, Regression(0.5), lambda _, a, b: not ((a - b).abs() <= 0.5).all()),
        (ragged.classifier, MultiLabel(1.0), lambda _, a, b: not_finite(b) or ((a > 1) != (b > 1)).any()),
        (
            ragged.segmenter,
            Criterion(lambda clean, faulty: faulty.max() > 2 * clean.max()),
            lambda _, a, b: not_finite(b) or b.max() > 2 * a.max(),
        ),
    ],
    ids=["segmentation", "regression", "labels", "criterion"],
)
def test_tasks_on_images(build, task, fails):
    model = build()
    campaign = run_campaign(Subject(model, INPUTS, task=task), sites=LAYERS[:3], bits=HIGH_BITS, trials=80)
    expected = own_failures(model, lambda n: model(INPUTS[n][None]), campaign.trials, fails)
    assert (campaign.trials["failed"].tolist(), campaign.fallback) == (expected, None)


def test_tokens_that_are_padded_batch_by_batch():
    model = ragged.Tagger()
    batches = ragged.padded_batches()
    rows = ragged.rows_of(batches)

    def fails(sample, clean, faulty):
        real = rows[sample]["attention_mask"].bool()
        return not_finite(faulty[real]) or (clean.argmax(-1) != faulty.argmax(-1))[real].any()

    subject = Subject(model, batches, task=Tokens())
    trials = run_campaign(subject, sites=["embed", "middle", "head"], bits=HIGH_BITS, trials=100).trials
    assert trials["failed"].tolist() == own_failures(model, lambda n: model(**rows[n]), trials, fails)

    # The hooks are those of the longest text, whose tokens are merged into the batch in another number.
    with torch.no_grad():
        expected = [hooked_outputs(model, lambda: model(**row), "middle", 9, 31) for row in rows[:3]]  # noqa: B023
        with subject.inject(BitFlip("middle", 9, 31)):
            torch.testing.assert_close(model(**batches[0]), torch.cat(expected))


def test_a_torchvision_detector_on_images_of_several_sizes():
    model = detectors.tiny_ssd()
    inputs = [image.sigmoid() for image in INPUTS[:5]]
    subject = Subject(model, inputs, task=Detection())
    campaign = run_campaign(subject, sites=["backbone.0", "backbone.2"], bits=[31, 25, 24], trials=60)

    def fails(_, clean, faulty):
        return any(detectors.unmatched(clean[0], faulty[0]))

    expected = own_failures(model, lambda n: model([inputs[n]]), campaign.trials, fails)
    assert (campaign.trials["failed"].tolist(), campaign.fallback) == (expected, None)


def test_a_batch_of_small_samples_is_not_taken_for_one_large_one(subject):
    batch = torch.stack([INPUTS[0], INPUTS[3], INPUTS[7], INPUTS[0]])
    assert batch.numel() == INPUTS[2].numel()
    model = subject.model
    expected = [hooked_outputs(model, lambda: model(each[None]), "mix", 40, 31) for each in batch]  # noqa: B023
    with subject.inject(BitFlip("mix", 40, 31)), torch.no_grad():
        torch.testing.assert_close(model(batch), torch.cat(expected))


def stepping(net, x):
    """A loop over the rows, so that taller images have more sites."""
    state = torch.zeros(len(x), 3)
    for row in x.mean(3).unbind(2):
        state = net.cell(row) + state
    return state


def test_sites_that_only_some_shapes_have():
    torch.manual_seed(0)
    model = Net(stepping, cell=nn.Linear(3, 3)).eval()
    subject = Subject(model, INPUTS, LABELS)
    for options in ({"trials": 10}, {"sampling": "exhaustive"}):
        campaign = run_campaign(subject, sites=["cell#1", "cell#10"], bits=[31, 30], **options)
        assert_equals_own_hooks(campaign, model, INPUTS)
    met = campaign.trials.groupby("site")["sample"].agg(set)
    assert (met["cell#1"], met["cell#10"]) == (set(range(9)), {2, 6})
    assert_equals_own_hooks(run_campaign(subject, sites="cell#10", bits=30, trials=10), model, INPUTS)
    assert campaign.network(0.1).total == pytest.approx(0.1 + 0.1 * 2 / 9)
    assert find(bit_flips(subject, sites="cell#10", sample=6), lambda _: True).site == "cell#10"


def test_pools_miss_nothing():
    sizes = [(24, 24), (20, 30), (31, 17)]
    subject = Subject(ragged.classifier(), *ragged.images(sizes))
    campaign = run_campaign(subject, sites="conv.weight", target="weights", trials=1000, sampling="uniform")
    with subject.examiner.surveyed() as survey:
        assert survey.of_sample(2).pooler.gains is survey.lead.pooler.gains
        assert survey.lead.pooler.gains._observations.any()
    trials = campaign.trials
    assert trials["predicted"].tolist() == subject.replay(trials, plain=True)["predicted"].tolist()


@pytest.mark.parametrize("kind", ["threads", "fork"])
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_workers_give_the_local_trials(subject, kind):
    pool = ThreadPoolExecutor(2)
    if kind == "fork":
        pool = ProcessPoolExecutor(2, multiprocessing.get_context(kind))
    with pool:
        remote = run_campaign(subject, trials=100, executor=pool)
    assert remote.fallback is None
    pd.testing.assert_frame_equal(remote.trials, run_campaign(subject, trials=100).trials)


def test_the_cache_saved_files_and_baselines(subject, tmp_path):
    first = run_campaign(subject, cache=tmp_path)
    again = run_campaign(Subject(ragged.classifier(), INPUTS, LABELS), cache=tmp_path)
    assert (first.runner.work.trials, again.runner.work.trials) == (len(first.trials), 0)
    pd.testing.assert_frame_equal(again.trials, first.trials, atol=1e-5, rtol=1e-3)

    first.save(tmp_path / "saved.npz")
    loaded = load_campaign(tmp_path / "saved.npz")
    assert loaded.evidence.setting == first.evidence.setting
    pd.testing.assert_frame_equal(loaded.network(PerBit(1e-9)).risk(), first.network(PerBit(1e-9)).risk())
    entry = first.baseline(tolerance=2, ps=[PerBit(1e-9)])
    assert again.assert_baseline(entry, tolerance=2, ps=[PerBit(1e-9)]).passed


@pytest.mark.parametrize(("height", "seen_by_a_gate"), [(12, True), (5, False)])
def test_an_edit_that_shows_on_one_shape_is_noticed(height, seen_by_a_gate, tmp_path):
    def run(net, x):
        scores = net.inner(x)
        return scores * net.factor if x.shape[2] == height else scores

    model = Net(run, inner=ragged.classifier(), factor=1).eval()
    subject = Subject(model, INPUTS, LABELS)
    before = run_campaign(subject, sites="inner.conv", cache=tmp_path)
    model.factor = -1
    with pytest.raises(RuntimeError, match="model changed"):
        before.assert_failure_rate(0.5) if seen_by_a_gate else before.refine(0.05)
    after = run_campaign(subject, sites="inner.conv", cache=tmp_path)
    assert after.evidence.clean.tolist() == own_answers(model, INPUTS) != LABELS


def test_a_graph_that_is_wrong_on_one_shape_is_given_up_on_all():
    subject = Subject(ragged.classifier(), INPUTS, LABELS)
    with subject.examiner.surveyed() as survey:
        program = survey.of_sample(8).engine.program
        real = program.outputs
        program.outputs = lambda rows: -real(rows)
    campaign = run_campaign(subject, sites=LAYERS, bits=HIGH_BITS, trials=30)
    assert "sample 8" in campaign.fallback
    assert_equals_own_hooks(campaign, subject.model, INPUTS)
    with subject.examiner.surveyed() as survey:
        assert not any(each.engine.program for each, _ in survey.by_shape())


def test_shapes_beyond_the_budget_are_dropped_and_give_the_same(subject, monkeypatch):
    expected = run_campaign(subject, trials=100).trials
    monkeypatch.setattr(examination, "_BYTES_PER_SITE", 2**40)
    tight = Subject(ragged.classifier(), INPUTS, LABELS)
    pd.testing.assert_frame_equal(run_campaign(tight, trials=100).trials, expected)
    with tight.examiner.surveyed() as survey:
        # The commonest shape, the smallest, the largest and the latest.
        assert [n for n in range(9) if survey.kept_for(n)] == [0, 2, 3, 4, 6, 7, 8]


def test_a_shape_that_the_model_refuses_is_named():
    model = nn.Sequential(nn.Flatten(), nn.Linear(108, 3))
    with pytest.raises(RuntimeError) as raised:
        run_campaign(Subject(model, INPUTS, LABELS), trials=10)
    assert "sample 2, of shape (3, 12, 12)" in raised.value.__notes__[0]


def test_bit_error_rates_meet_every_shape_with_the_same_faults(subject):
    # At a rate of 1 the faulty model is known: every weight of the layer has its sign flipped.
    model = copy.deepcopy(subject.model)
    model.conv.bias.data *= -1
    model.mix.weight.data *= -1
    right = np.mean(np.array(own_answers(model, INPUTS)) == LABELS)
    table = accuracy_under_errors(subject, [0, 1], sites=["conv.bias", "mix.weight"], bits=31, repeats=2)
    assert table["estimate"].tolist() == [1, right]
    assert right < 1


def test_strategies_draw_faults_that_fit(subject):
    @settings(max_examples=40)
    @given(samples(subject), bit_flips(subject, sites=LAYERS))
    def fits_any_sample(sample, fault):
        row = pd.DataFrame({"sample": [sample], "site": fault.site, "index": fault.index, "bit": fault.bit})
        assert [subject.outcome(sample, fault).predicted] == own_outcomes(subject.model, INPUTS, row)

    fits_any_sample()
    assert find(bit_flips(subject, sites="conv", sample=2), lambda fault: fault.index > 500).index == 501
    pairs = st.tuples(samples(subject, classes=1), bit_flips(subject))
    sample, _ = find(pairs, lambda pair: subject.outcome(*pair).failed)
    assert LABELS[sample] == 1


def test_hardening_and_the_guard(subject):
    calibration, _ = ragged.images([(7, 7), (15, 3), (12, 12), (8, 20)] * 3)
    hardened = harden(subject, calibration)
    rates = [
        run_campaign(each, sites="conv", bits=30, trials=300).failure_rate() for each in (subject, hardened)
    ]
    assert rates[1]["upper"].item() < rates[0]["lower"].item()
    masks = harden(Subject(ragged.segmenter(), INPUTS, task=Segmentation()), calibration)
    assert any(site.kind == "Bound" for site in masks.sites_of(4))

    guard = SinkGuard(subject, run_campaign(subject, sites=["mix", "pool"], trials=200), classes=[0, 1, 2])
    for image in INPUTS:
        with torch.no_grad():
            torch.testing.assert_close(guard(image[None]), subject.model(image[None]))
    assert guard.reruns == len(INPUTS)
