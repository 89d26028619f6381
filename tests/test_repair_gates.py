"""Where repair meets the fault gates, hardening and a captured script."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from blobs import CLASSES, GROUPS, TRAINING, blobs, federation, skewed_client, weak_model
from projects import Project

from pytest_dnnfault import (
    Client,
    Federation,
    GateFailure,
    PerInference,
    RepairError,
    Subject,
    capture_script,
    harden,
    run_campaign,
    run_repair,
    select_samples,
)
from pytest_dnnfault.backends.bounds import Place
from pytest_dnnfault.repair.ranges import levels_passed, ranges_of
from pytest_dnnfault.repair.transport.session import Session

P = PerInference(1e-3)
QUICK = {"rounds": 2, "control": False, "encrypt": False}
TEST = blobs(120, 3)
SIGNS = {"sites": "2", "bits": "sign", "sampling": "exhaustive"}


def small_federation(model=None):
    clients = [skewed_client(number) for number in range(3)]
    return Federation(model or weak_model(), clients, TEST, training=TRAINING)


@pytest.fixture(scope="module")
def decent():
    return run_repair(federation(), **QUICK).model


def risks_by_hand(model):
    """When an inference has one of its scores negated with the probability `P`."""
    scores = model(torch.tensor(TEST[0])).detach().numpy()
    clean = scores.argmax(1)
    faulty = np.array([(scores * np.where(np.arange(CLASSES) == n, -1, 1)).argmax(1) for n in range(CLASSES)])
    is_answer = faulty[..., None] == np.arange(CLASSES)
    wrong = 1e-3 * (is_answer & (faulty != clean)[..., None]).mean((0, 1))
    return wrong / (
        1e-3 * is_answer.mean((0, 1)) + (1 - 1e-3) * np.bincount(clean, minlength=CLASSES) / len(clean)
    )


def test_the_comparison_and_its_gate_equal_a_hand_calculation(decent):
    given = copy.deepcopy(decent)
    given[-1].bias.data += torch.tensor([2.0, 0, 0, 0, 0, -2])
    repair = run_repair(small_federation(given), **QUICK)
    before, after = risks_by_hand(given), risks_by_hand(repair.model)
    table = repair.compare(p=P, **SIGNS).by_class
    np.testing.assert_allclose(table[["before", "after"]], np.transpose([before, after]))
    growth = after / before - 1
    assert growth.min() < -0.05 < 0.05 < growth.max()
    assert repair.assert_no_less_trustworthy(growth.max() + 0.01, p=P, **SIGNS).passed
    assert repair.assert_no_less_trustworthy(
        growth.min() + 0.01, p=P, classes=growth.argmin(), **SIGNS
    ).passed
    with pytest.raises(GateFailure, match=f"FAILED\n  class {growth.argmax()}: {growth.max() + 1:.3g} "):
        repair.assert_no_less_trustworthy(growth.max() - 0.01, p=P, **SIGNS)


def test_the_gate_draws_trials_and_asks_for_samples_where_labels_leave_it_open(decent):
    repair = run_repair(small_federation(decent), **QUICK)
    loose, tight = (
        repair.assert_no_less_trustworthy(each, p=P, classes=0).facts["trials"] for each in (20, 1)
    )
    assert loose < tight
    with pytest.raises(GateFailure, match=r"(?s)UNDECIDED.*samples; it had 120"):
        repair.assert_no_less_trustworthy(0.5, p=P, against="labels")


def test_mistakes_and_a_model_that_was_edited_since(decent):
    given = small_federation(copy.deepcopy(decent))
    repair = run_repair(given, **QUICK)
    with pytest.raises(ValueError, match="tolerance must be a finite number above -1"):
        repair.assert_no_less_trustworthy(-1, p=P)
    with pytest.raises(ValueError, match="Did you mean 'sites'"):
        repair.compare(p=P, site="2")
    given.model[-1].bias.data[0] += 10
    with pytest.raises(ValueError, match=r"before its repair now gives .* other answers"):
        repair.compare(p=P)


def test_a_class_that_is_no_longer_answered_fails_and_a_new_one_is_left_out(decent):
    given = copy.deepcopy(decent)
    given[-1].bias.data[5] -= 30
    repair = run_repair(small_federation(given), **QUICK | {"rounds": 4})
    verdict = repair.assert_no_less_trustworthy(100, p=P, **SIGNS)
    assert (len(verdict.checks), "answer to no sample before: 5" in str(verdict)) == (5, True)
    repair.risks._sides = repair.risks._sides[::-1]
    with pytest.raises(GateFailure, match="no longer answers class 5"):
        repair.assert_no_less_trustworthy(100, p=P, **SIGNS)


def test_reports_show_the_risks_that_any_test_compared(pytester):
    project = Project(
        pytester,
        """
        import blobs
        pytestmark = pytest.mark.federated_repair(rounds=1, encrypt=False)
        OPTIONS = {"sites": "2", "trials": 2000}

        @pytest.fixture
        def fault_federation():
            given = blobs.federation()
            return Federation(given.model, list(given.clients.values()), given.test, class_names=[*"abcde", "<f|>"])

        def test_gate(federated_repair):
            federated_repair.assert_no_less_trustworthy(-0.99, p=1e-3, classes="a", **OPTIONS)

        def test_table(federated_repair):
            federated_repair.assert_gain(0.05)
            federated_repair.compare(p=1e-3, against="labels", **OPTIONS)
        """,
    )
    result = project.run("--fault-report=report.md", "--fault-report=report.html")
    result.stdout.fnmatch_lines(
        ["*risk under faults*against clean)", "*any failure*", "FAILED no less trustworthy*"]
    )
    (repair,) = project.read()["repairs"]
    assert [title.split()[-1] for title in repair["risks"]] == ["clean", "labels"]
    gated = {model["name"]: model["gated"] for model in project.read()["models"]}
    assert gated["Sequential, before its repair"] == []
    assert [each.split(",")[0] for each in gated["Sequential, repaired"]] == [
        "accuracy without faults",
        "no less trustworthy",
    ]
    assert "<f|>" in json.dumps(repair["risks"])
    assert r"| \<f\|\> | " in (project.path / "report.md").read_text().partition("Risk under faults")[2]
    assert (
        "<td>&lt;f|&gt;</td>" in (project.path / "report.html").read_text().partition("Risk under faults")[2]
    )


def test_a_repair_is_aimed_at_a_campaigns_weakest_classes():
    inputs, labels = blobs(600, 7)
    answers = weak_model()(torch.tensor(inputs)).argmax(1).numpy()
    precision = {n: np.sum(labels[answers == n] == n) / max(np.sum(answers == n), 1) for n in range(CLASSES)}
    campaign = run_campaign(Subject(weak_model(), inputs, labels), trials=100)
    assert (
        run_repair(federation(), classes=campaign, **QUICK).classes
        == sorted(precision, key=precision.get)[:2]
    )
    named = run_campaign(Subject(weak_model(), inputs, labels, class_names=[*"abcdef"]), trials=100)
    given = Federation(weak_model(), [blobs(50, 0)], TEST, class_names=[*"fedcba"])
    with pytest.raises(ValueError, match="The campaign has other class names"):
        run_repair(given, classes=named.network(P))


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_federations_ranges_hold_every_clients_values_and_little_more(scale):
    model = weak_model()
    sets = [scale * blobs(50, n, group)[0] for n, group in enumerate(GROUPS)]
    subject = Subject(model, *TEST)
    places = [Place("0"), Place("1")]
    passed = [levels_passed(subject, [Subject(model, each).samples], places) for each in sets]
    ranges = ranges_of(np.any(passed, axis=0), places)
    hidden = model[0](torch.tensor(np.concatenate(sets))).detach()
    widening = np.array(ranges[places[0]]) / [hidden.min(), hidden.max()]
    assert ((widening >= 1) & (widening < 1.091)).all()
    assert ranges[places[1]] == (0, ranges[places[0]][1])


@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_one_run_gives_a_model_that_is_more_accurate_and_safer(framework):
    repair = run_repair(small_federation(weak_model(framework)), harden=True, **QUICK)
    plain = run_repair(small_federation(weak_model(framework)), **QUICK)
    np.testing.assert_array_equal(repair.after.predictions, plain.after.predictions)
    repair.assert_gain(0.05)
    subjects = [Subject(each.model, *TEST) for each in (repair, plain)]
    with_bounds, without = (
        run_campaign(each, sites=each.sites[1].name, bits=[30], trials=2000).failure_rate()
        for each in subjects
    )
    assert with_bounds["upper"].item() < without["lower"].item() / 3


def test_a_model_that_cannot_be_hardened_is_refused_before_any_training():
    untrainable = replace(TRAINING, loss=lambda *_: pytest.fail("a client has trained"))
    with pytest.raises(ValueError, match=r"leave the ranges.*call harden\(subject, federation\)"):
        run_repair(federation(clients=[(TEST[0] / 255, TEST[1])], training=untrainable), harden=True)
    bounded = harden(Subject(weak_model(), *TEST), TEST).model
    with pytest.raises(ValueError, match="has bounds already"):
        run_repair(federation(bounded, clients=[None]), harden=True)


def test_hardening_names_a_client_that_fails_and_refuses_data_unlike_the_clients():
    subject = Subject(weak_model(), *TEST)
    with pytest.raises(RepairError, match=r"Client 'client 2' failed: .*NaN"):
        harden(subject, federation(clients=[TEST, (TEST[0] * np.nan, TEST[1])]))
    with pytest.raises(ValueError, match="leave the ranges of the clients' data"):
        harden(subject, federation(clients=[(TEST[0] / 255, TEST[1])]))


SCRIPT = """
import sys, torch, blobs
model = blobs.weak_model()
inputs, labels = map(torch.tensor, blobs.blobs(300, int(sys.argv[1])))
stored = 2 * inputs
optimiser = torch.optim.SGD(model.parameters(), 1e-4)
for rows in torch.randperm(300).split(50):
    optimiser.zero_grad()
    torch.nn.functional.cross_entropy(model(stored[rows] / 2), labels[rows]).backward()
    optimiser.step()
held_out, truth = map(torch.tensor, blobs.blobs(100, 9))
with torch.no_grad():
    print((model(held_out).argmax(1) == truth).sum())
"""


@pytest.fixture
def captures(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return [capture_script(tmp_path / "train.py", args=[seed]) for seed in (1, 2)]


def test_a_capture_gives_a_client_its_data_and_the_repair_its_diagnosis(captures):
    diagnosis = captures[0].diagnose(theta=0.5, gamma=1)
    captured = run_repair(federation(clients=list(map(Client, captures))), diagnosis=diagnosis, **QUICK)
    by_hand = [Client(blobs(300, seed), blobs(100, 9)) for seed in (1, 2)]
    expected = run_repair(federation(clients=by_hand), classes=[4, 5], **QUICK)
    assert (captured.classes, captured.diagnosis is diagnosis) == ([4, 5], True)
    assert torch.equal(captured.model[0].weight, expected.model[0].weight)
    with pytest.raises(ValueError, match="The diagnosis has 3 classes"):
        run_repair(federation(), diagnosis=replace(diagnosis, table=diagnosis.table[:3]))


@pytest.mark.parametrize("method", ["balanced", "annmd"])
def test_a_repair_trains_on_the_chosen_samples_and_the_control_on_as_many_others(captures, method):
    chosen = select_samples(captures[0].train, captures[0].diagnose(), 40)
    trained_on = []
    model = weak_model()
    model.register_forward_pre_hook(lambda own, given: trained_on.append(given[0]) if own.training else None)
    given = federation(model.eval(), [Client(captures[0], chosen=chosen)])
    run_repair(given, rounds=1, method=method, encrypt=False)
    repair, control = (set(map(tuple, each.tolist())) for each in trained_on)
    assert repair == set(map(tuple, blobs(300, 1)[0][chosen].tolist()))
    assert (len(control), control == repair) == (40, False)
    with pytest.raises(RepairError, match="no sample at the chosen position 300"):
        run_repair(federation(clients=[Client(captures[0], chosen=[0, 300])]))


def test_a_test_set_among_a_clients_data_is_refused(captures):
    inputs, labels = blobs(100, 9)
    with pytest.raises(RepairError, match="Its validation data holds 100 samples of the test set"):
        run_repair(
            Federation(weak_model(), [Client(captures[0])], (inputs[::-1].astype(float), labels[::-1]))
        )
    with pytest.raises(RepairError, match="Its training data holds 60 samples of the test set"):
        run_repair(Federation(weak_model(), [(inputs[:60], labels[:60])], (inputs, labels)))
    few_values = [(np.sign(x) * (np.arange(x.shape[1]) < 3), y) for x, y in (TEST, (inputs, labels))]
    assert run_repair(Federation(weak_model(), few_values[:1], few_values[1]), **QUICK).clients == 1


def test_by_default_no_sum_tells_which_client_has_which_data(monkeypatch):
    """Two clients trade their validation data. Only `by_client` lets the test process notice."""
    exchange = Session.exchange

    def sums_seen(order, **options):
        seen = []
        monkeypatch.setattr(Session, "exchange", lambda *args: seen.append(exchange(*args)) or seen[-1])
        held_out = [blobs(70, 1), blobs(30, 2, [4, 5])][::order]
        clients = [Client(blobs(200, n), each) for n, each in enumerate(held_out)]
        run_repair(federation(clients=clients), **QUICK, **options)
        return [array.tolist() for sums in seen for array in sums.values()]

    assert sums_seen(1) == sums_seen(-1)
    assert sums_seen(1, by_client=True) != sums_seen(-1, by_client=True)


def test_a_repaired_model_that_cannot_be_hardened_is_not_lost(monkeypatch):
    def fail_after_the_repair(subject, calibration):
        if subject.name.endswith("repaired"):
            raise ValueError("The bounds change too many answers.")

    monkeypatch.setattr("pytest_dnnfault.remedies.hardening.harden", fail_after_the_repair)
    with pytest.raises(ValueError, match="too many answers") as raised:
        run_repair(small_federation(), harden=True, **QUICK)
    kept = raised.value.repair
    assert not kept.hardened
    np.testing.assert_array_equal(
        kept.after.predictions, run_repair(small_federation(), **QUICK).after.predictions
    )
