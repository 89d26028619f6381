"""FITs against a hand calculation on every fault of a tiny model, and plans against a search of all choices."""

import csv
import itertools
import json
import math
from collections import OrderedDict
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import flipped, tiny_subject
from torch import nn

from pytest_dnnfault import (
    GateFailure,
    Hardware,
    PerBit,
    PerInference,
    Subject,
    accuracy_under_errors,
    assess,
    combine,
    figures,
    harden,
    load_campaign,
    run_campaign,
)
from pytest_dnnfault.faults.protection import Protection
from pytest_dnnfault.safety.knapsack import Front

HARDWARE = Hardware(
    fit_per_megabit=1e6, inference_seconds=0.01, inferences_per_hour=36_000, reload_seconds=0.1
)
SUBJECT = tiny_subject()
STORED = Path(__file__).parent / "stored"
# A (72, 64) code, one parity bit, and a second word.
CHECK_BITS = {None: 0, "ecc": 8, "parity": 1, "duplicate": 64}


@cache
def exact():
    return [
        run_campaign(SUBJECT, target=target, sampling="exhaustive") for target in ("activations", "weights")
    ]


def sampled(seed=0, **options):
    return [
        run_campaign(SUBJECT, target=target, seed=seed, **options) for target in ("activations", "weights")
    ]


@cache
def by_hand():
    """Every fault on every sample, with the FIT of that one bit meeting that one sample."""
    weights = {name: values.numpy() for name, values in SUBJECT.model.state_dict().items()}
    inputs = SUBJECT.samples.take(range(len(SUBJECT))).arrays[0]

    def scores(site=None, index=0, bit=0):
        def struck(name, values):
            if name != site:
                return values
            values = values.copy()
            rows = values.reshape(1 if name in weights else len(values), -1)
            rows[:, index] = [flipped(value, bit) for value in rows[:, index]]
            return values

        own = {name: struck(name, values) for name, values in weights.items()}
        with np.errstate(all="ignore"):
            hidden = struck("1", np.maximum(struck("0", inputs @ own["0.weight"].T + own["0.bias"]), 0))
            return struck("2", hidden @ own["2.weight"].T + own["2.bias"])

    clean = scores().argmax(1)
    rows = []
    for site, size in {"0": 4, "1": 4, "2": 3, **{name: each.size for name, each in weights.items()}}.items():
        hours = (0.05 if site in weights else 0.01) / 3600
        fit = 1e6 / 1e6 * hours * 36_000 / len(inputs)
        for index, bit in itertools.product(range(size), range(32)):
            faulty = scores(site, index, bit)
            finite = np.isfinite(faulty).all(1)
            rows += [(site, fit, *each) for each in zip(clean, faulty.argmax(1), finite, strict=True)]
    faults = pd.DataFrame(rows, columns=["site", "fit", "clean", "answer", "finite"])
    return faults.assign(wrong=faults["clean"] != faults["answer"])


def true_fit(unprotected=None):
    wrong = by_hand().query("wrong")
    return wrong["fit"][wrong["site"].isin(wrong["site"] if unprotected is None else unprotected)].sum()


def test_the_fit_equals_a_hand_calculation():
    safety = assess(*exact(), hardware=HARDWARE)
    wrong = by_hand().query("wrong")
    assert safety.fit().iloc[0].tolist() == pytest.approx([wrong["fit"].sum()] * 3)
    for by, column in (("site", "site"), ("class", "answer"), ("lost class", "clean")):
        assert safety.fit(by)["estimate"].to_dict() == pytest.approx(
            wrong.groupby(column)["fit"].sum().to_dict()
        )
    assert safety.diagnostic_coverage().iloc[0].tolist() == [0, 0, 0]


def test_every_fault_ends_in_one_way():
    campaigns = [
        run_campaign(SUBJECT, target=target, sampling="exhaustive", nonfinite="detected")
        for target in ("activations", "weights")
    ]
    safety = assess(
        *campaigns, hardware=HARDWARE, protection={"*.weight": "ecc", "2.weight": "parity", "1": "duplicate"}
    )
    faults = by_hand()
    ending = np.select(
        [
            ~faults["wrong"],
            faults["site"] == "0.weight",
            faults["site"].isin(["2.weight", "1"]) | ~faults["finite"],
        ],
        ["masked", "corrected", "detected"],
        "silent",
    )
    fits = faults.groupby(ending)["fit"].sum()
    assert safety.outcomes()["estimate"].to_dict() == pytest.approx((fits / fits.sum()).to_dict())
    assert safety.fit()["estimate"].item() == pytest.approx(fits["silent"])
    coverage = 1 - fits["silent"] / fits.drop("masked").sum()
    assert safety.diagnostic_coverage().iloc[0].tolist() == pytest.approx([coverage] * 3)
    assert safety.assert_diagnostic_coverage(coverage - 0.01).passed
    with pytest.raises(GateFailure, match="diagnostic coverage: FAILED"):
        safety.assert_diagnostic_coverage(coverage + 0.01)
    table = safety.table()
    np.testing.assert_allclose(table[["masked", "corrected", "detected", "silent"]].sum(axis=1), 1)
    assert (table["raw_fit"] * table["silent"]).sum() == pytest.approx(fits["silent"])


@pytest.mark.parametrize("flips", [1, 2, 3])
@pytest.mark.parametrize(("mechanism", "stored"), [("ecc", 13), ("parity", 9)])
def test_a_words_shares_equal_a_count_of_all_its_patterns(mechanism, stored, flips):
    rate = 0.03
    expected = np.zeros(3)
    for pattern in itertools.product([0, 1], repeat=stored - flips):
        total = flips + sum(pattern)
        ending = {1: 0, 2: 1}.get(total, 2) if mechanism == "ecc" else 2 - total % 2
        expected[ending] += math.prod(rate if bit else 1 - rate for bit in pattern)
    assert Protection(mechanism, 8).shares(flips, rate) == pytest.approx(expected)


def test_flips_that_gather_in_a_word_pass_its_protection():
    hardware = replace(HARDWARE, reload_seconds=3.6e6)
    rate = 1e6 / 1e6 / 1e9 * 1000
    bare, parity, ecc = (
        assess(exact()[1], hardware=hardware, protection={"*": each}).fit()["estimate"].item()
        for each in (None, "parity", "ecc")
    )
    assert (parity / bare, ecc / bare) == pytest.approx((64 * rate, math.comb(71, 2) * rate**2), rel=1e-3)


def test_two_flips_in_a_value_are_detected_by_ecc_and_pass_parity():
    campaign = run_campaign(SUBJECT, bits_per_fault=2, trials=300)
    bare, parity, ecc = (
        assess(campaign, hardware=HARDWARE, protection={"*": each}).outcomes()["estimate"]
        for each in (None, "parity", "ecc")
    )
    assert (parity["silent"], ecc["detected"], ecc["corrected"]) == pytest.approx(
        (bare["silent"], bare["silent"], 0)
    )


def test_ecc_under_a_bit_error_rate_leaves_the_words_with_several_flips():
    """The answer changes just if the sign of the first weight stays flipped."""
    model = nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor([[1.0], [0.0]])
    subject = Subject(model, torch.ones(1, 1), [0])
    rate = 0.2
    options = {"bits": "sign", "repeats": 1500, "word_bits": 32}
    lost = 1 - accuracy_under_errors(subject, [rate], protection={"*": "ecc"}, **options).iloc[0]
    # One of the word's seven check bits must flip too.
    assert lost["upper"] < rate * (1 - (1 - rate) ** 7) < lost["lower"] < rate
    assert accuracy_under_errors(subject, [1e-3], protection={"*": "ecc"}, **options)["estimate"].item() == 1
    with pytest.raises(ValueError, match="corrects a flip"):
        accuracy_under_errors(subject, [rate], protection={"*": "parity"})


def test_bounds_hold_the_true_fit():
    misses = 0
    for seed in range(20):
        fit = assess(*sampled(seed, trials=60), hardware=HARDWARE).fit(confidence=0.8).iloc[0]
        misses += not fit["lower"] <= true_fit() <= fit["upper"]
    assert misses <= 4


def test_the_gate_draws_trials_where_the_doubt_is():
    activations, weights = sampled()
    safety = assess(activations, weights, hardware=HARDWARE)
    before = safety.fit()
    assert safety.assert_fit(1.1 * true_fit()).passed
    assert len(weights.so_far().trials) > 3 * len(activations.so_far().trials)
    pd.testing.assert_frame_equal(safety.fit(), before)
    with pytest.raises(GateFailure, match=r"(?s)FIT: FAILED.*among the weights.*To reproduce"):
        safety.assert_fit(0.8 * true_fit())
    assert "No campaign is on the weights" in str(
        assess(activations, hardware=HARDWARE).assert_fit(true_fit())
    )
    with pytest.raises(GateFailure, match=r"(?s)UNDECIDED.*campaign on the weights with max_trials"):
        assess(*sampled(trials=50), hardware=HARDWARE).assert_fit(1.05 * true_fit())


def test_a_model_that_says_nothing_passes_no_fit_gate():
    subject = Subject(nn.Linear(2, 3), torch.zeros(12, 2), class_names=list("abc"))
    safety = assess(run_campaign(subject, sites="input", trials=50), hardware=HARDWARE)
    with pytest.raises(GateFailure, match="robustness means nothing"):
        safety.assert_fit(1e9)
    with pytest.raises(ValueError, match="robustness means nothing"):
        safety.plan(fit=1e9)


def test_coverage_is_undecided_where_no_fault_is_dangerous():
    harmless = run_campaign(SUBJECT, bits=[0], sampling="exhaustive")
    with pytest.raises(GateFailure, match="so it has no estimate"):
        assess(harmless, hardware=HARDWARE).assert_diagnostic_coverage(0.9)


def test_what_would_give_a_wrong_figure_is_refused():
    activations, weights = exact()
    hardened = run_campaign(harden(SUBJECT, SUBJECT), trials=5)
    for campaigns, options, message in [
        ([activations, activations], {}, "counted twice"),
        ([hardened, weights], {}, "same model"),
        ([run_campaign(tiny_subject(1), trials=5), weights], {}, "same model"),
        ([run_campaign(SUBJECT, fault="stuck-at-0", trials=5)], {}, "is for flips"),
        ([run_campaign(SUBJECT, nonfinite="detected", trials=5), weights], {}, "differ in nonfinite"),
        ([weights], {"hardware": replace(HARDWARE, reload_seconds=None)}, "needs reload_seconds"),
        ([weights], {"protection": {"0.wieght": "ecc"}}, "Did you mean '0.weight'"),
        ([weights], {"protection": {"*": "ECC"}}, "Did you mean 'ecc'"),
    ]:
        with pytest.raises(ValueError, match=message):
            assess(*campaigns, **{"hardware": HARDWARE, **options})
    for wrong in (0, -1, math.nan, math.inf):
        with pytest.raises(ValueError, match="above 0"):
            replace(HARDWARE, inference_seconds=wrong)


def all_choices(safety, using):
    """The check bits and the FIT of every way to protect the sites."""
    table = safety.table()
    words = np.ceil(table["bits"] / 64)
    fits = {
        each: assess(*exact(), hardware=safety.hardware, protection={"*": each})
        .fit("site")["estimate"]
        .to_numpy()
        for each in (None, *using)
    }
    choices = np.array(list(itertools.product(range(len(fits)), repeat=len(table))))
    costs = np.array([CHECK_BITS[each] for each in fits])[choices] @ words / table["bits"].sum()
    return costs, np.array(list(fits.values()))[choices, np.arange(len(table))].sum(1)


@pytest.mark.parametrize("using", [["ecc"], ["ecc", "parity", "duplicate"]])
def test_the_plan_equals_a_search_of_all_choices(using):
    # At this rate parity lets a fifth of the weights' faults through, so the mechanisms really differ.
    hardware = replace(HARDWARE, fit_per_megabit=2e19, reload_seconds=0.001)
    safety = assess(*exact(), hardware=hardware)
    costs, fits = all_choices(safety, using)
    for target in np.geomspace(fits.min() * 1.01, fits.max() * 1.01, 6):
        plan = safety.plan(fit=target, using=using)
        assert plan.memory == pytest.approx(costs[fits <= target].min())
        assert plan.safety.assert_fit(target).passed
    for budget in (0, 0.004, 0.01, 0.05, 0.1, 0.4):
        plan = safety.plan(budget=budget, using=using)
        again = assess(*exact(), hardware=hardware, protection=plan.protection)
        assert again.fit()["estimate"].item() == pytest.approx(fits[costs <= budget].min())
    for memory, fit in plan.curve["estimate"].items():
        assert fit == pytest.approx(fits[costs <= memory + 1e-12].min())
    with pytest.raises(ValueError, match="No protection is shown to reach"):
        safety.plan(fit=fits.min() / 2, using=using)
    assert figures(plan)["curve"].axes[0].lines[0].get_xdata().tolist() == plan.curve.index.tolist()


def test_many_sites_are_planned_nearly_as_well_as_by_their_ratios():
    rng = np.random.default_rng(0)
    costs = rng.integers(1, 10**6, 200).astype(float)
    fits = costs * rng.lognormal(size=200)
    front = Front.of(np.outer(costs, [0, 1]), np.outer(fits, [1, 0]))
    order = np.argsort(-fits / costs)
    (choice,) = front.best(np.array([1.005 * costs[order[:100]].sum()]))
    chosen = np.array(front.options(choice), bool)
    assert (costs[chosen].sum(), fits[~chosen].sum()) == pytest.approx(
        (front.costs[choice], front.fits[choice])
    )
    assert front.fits[choice] <= fits[order[100:]].sum()


def test_a_plan_from_few_trials_holds_in_truth():
    target = true_fit() / 3
    misses = 0
    for seed in range(12):
        campaigns = sampled(seed, trials=150)
        plan = assess(*campaigns, hardware=HARDWARE).plan(fit=target, using="ecc")
        assert plan.safety.table()["trials"].tolist() == [100] * 7
        assert plan.safety.assert_fit(target).passed
        assert 0 < len(plan.protection) < 7
        misses += true_fit(set(by_hand()["site"]) - set(plan.protection)) > target
    assert misses <= 1


def test_a_plan_keeps_the_protection_that_is_given():
    safety = assess(*sampled(), hardware=HARDWARE, protection={"2.bias": "duplicate"})
    plan = safety.plan(budget=0.12, using="parity")
    assert (plan.protection["2.bias"], set(plan.protection.values())) == (
        "duplicate",
        {"duplicate", "parity"},
    )
    assert plan.safety.assert_fit(true_fit() / 2).passed
    with pytest.raises(ValueError, match="already"):
        safety.plan(budget=0.01)
    with pytest.raises(TypeError, match="either"):
        safety.plan()


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1", "@x", "-2", "007", "TRUE", "Mar1", 'a,"b"\n=c', "größe", "decoder2"]
    model = nn.Sequential(OrderedDict((name, nn.Linear(2, 2)) for name in names))
    safety = assess(
        run_campaign(Subject(model, torch.randn(3, 2), class_names=["a", "b"]), trials=20), hardware=HARDWARE
    )
    safety.to_csv(tmp_path / "fmeda.csv")
    with (tmp_path / "fmeda.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["site"] for row in rows] == [f"'{name}" for name in names[:6]] + names[6:]
    assert [float(row["fit_upper"]) for row in rows] == safety.fit("site")["upper"].tolist()


def test_a_baseline_holds_a_fit():
    entry = json.loads(json.dumps(assess(*sampled(), hardware=HARDWARE).baseline()))
    stored = json.loads((STORED / "baseline-3-fit.json").read_text())["tests"]["test (FIT)"]
    later = sampled(seed=1)
    for each in (entry, stored):
        assert each["fit"]["lower"] < true_fit() < each["fit"]["upper"]
        assert assess(*later, hardware=HARDWARE).assert_baseline(each).passed
    with pytest.raises(GateFailure, match="baseline: FAILED\n  FIT"):
        assess(*later, hardware=replace(HARDWARE, reload_seconds=0.2)).assert_baseline(entry)
    with pytest.raises(GateFailure, match="cannot be compared"):
        assess(later[0], hardware=HARDWARE).assert_baseline(entry)
    with pytest.raises(ValueError, match="outside its own bounds"):
        assess(*later, hardware=HARDWARE).assert_baseline(entry | {"fit": entry["fit"] | {"lower": 1e9}})


def test_a_stored_campaign_of_a_monitored_model():
    campaign = load_campaign(STORED / "campaign-3-monitored.npz")
    trials = campaign.trials
    unmonitored = SUBJECT.replay(trials[["sample", "site", "index", "bit"]], plain=True)
    silent = trials["weight"] @ trials["failed"]
    coverage = assess(campaign, hardware=HARDWARE).diagnostic_coverage()["estimate"].item()
    assert 0 < coverage == pytest.approx(1 - silent / (trials["weight"] @ unmonitored["failed"]))


def test_a_combined_network_is_gated_on_all_its_faults():
    faults = by_hand()
    # Every stored bit has the chance 1e-6, on each of 20 samples.
    confusion = 1e-6 * len(faults.query("clean == 0 and answer == 1")) / 9
    networks = [campaign.network(PerBit(1e-6)) for campaign in sampled()]
    both = combine(*networks)
    assert both.assert_confusion(0, 1, 1.15 * confusion).passed
    assert networks[0].assert_confusion(0, 1, 0.85 * confusion).passed
    with pytest.raises(GateFailure, match=r"(?s)FAILED.*up to p=PerBit\(.*\) with PerBit.*among the weights"):
        both.assert_confusion(0, 1, 0.85 * confusion)
    risk = 1e-6 * len(faults.query("clean != 2 and answer == 2")) / 2
    assert both.assert_trustworthy(1 - 1.15 * risk, classes=2).passed
    with pytest.raises(GateFailure, match="FAILED"):
        both.assert_trustworthy(1 - 0.85 * risk, classes=2)


def test_a_networks_gate_keeps_its_image_weights():
    weights = np.where(np.arange(20) >= 18, 100.0, 1.0)
    network = exact()[0].network(PerInference(0.01), image_weights=weights)
    (check,) = network.assert_trustworthy(0.5, classes=2).checks
    assert check.estimate == pytest.approx(network.trustworthiness().loc[2, "estimate"])
    assert (
        check.estimate
        > exact()[0].assert_trustworthy(0.5, p=PerInference(0.01), classes=2).checks[0].estimate
    )
