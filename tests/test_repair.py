"""Federated repair in one process."""

import copy
import socket
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from blobs import CLASSES, TRAINING, WIDTH, blobs, federation, skewed_client, weak_model
from scipy.spatial import distance
from scipy.special import softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

from pytest_dnnfault import Client, GateFailure, RepairError, Training, run_repair
from pytest_dnnfault.analysis.accuracy import paired_gain
from pytest_dnnfault.backends.learning import DenseHead
from pytest_dnnfault.backends.outputs import pick_output
from pytest_dnnfault.data.reading import read_samples
from pytest_dnnfault.events import Used, listening
from pytest_dnnfault.repair import refit, selection
from pytest_dnnfault.repair.copying import KnownAnswer, new_learner
from pytest_dnnfault.repair.diagnosis import diagnose
from pytest_dnnfault.repair.observation import Observation
from pytest_dnnfault.repair.replies import from_arrays, to_arrays


def weights_of(model):
    values = (
        model.get_weights()
        if hasattr(model, "get_weights")
        else [v.numpy() for v in model.state_dict().values()]
    )
    return np.concatenate([np.ravel(each) for each in values])


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_the_default_repair_pays_and_spares_the_users_model(framework, batch_norm, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was opened"))
    model = weak_model(framework, batch_norm)
    original, random_state = weights_of(model), torch.get_rng_state()
    repair = run_repair(federation(model), rounds=4, by_client=True)
    repair.assert_gain(0.15)
    repair.assert_gain(0.03, over="control")
    repair.assert_gain(0.4, classes=[4, 5])
    repair.assert_accuracy(0.8)
    np.testing.assert_array_equal(weights_of(model), original)
    assert torch.equal(random_state, torch.get_rng_state())

    inputs, labels = blobs(3000, 3)
    scores = (
        repair.model(inputs) if framework == "keras" else repair.model.eval()(torch.tensor(inputs)).detach()
    )
    assert np.mean(np.argmax(np.asarray(scores), 1) == labels) == repair.after.accuracy
    assert {4, 5} <= set(repair.diagnosis.underfit)
    assert (repair.history.shape, list(repair.history)) == (
        (5, 4),
        ["server", "client 1", "client 2", "client 3"],
    )
    np.testing.assert_allclose(repair.history.iloc[:, 1:].mean(axis=1), repair.history["server"])


class TwoHeads(torch.nn.Module):
    """`combine` makes the output from the real head's scores and those of a layer that runs after it."""

    def __init__(self, combine, other_width=CLASSES):
        super().__init__()
        *body, self.main = weak_model()
        self.body = torch.nn.Sequential(*body)
        self.other = copy.deepcopy(self.main) if other_width == CLASSES else torch.nn.Linear(24, other_width)
        self.combine = combine

    def forward(self, inputs):
        features = self.body(inputs)
        return self.combine(self.main(features), self.other(features))


def keras_with_two_heads():
    import keras

    single = weak_model("keras")
    other = keras.layers.Dense(CLASSES)(single.layers[-1].input)
    other = keras.layers.Dense(CLASSES)(other)
    return keras.Model(single.inputs[0], {"scores": single.outputs[0], "other": other})


def keras_with_a_constant_feature():
    """Any noise in its variance of zero would change the scores of the model that is loaded."""
    import keras

    normalization = keras.layers.Normalization()
    inputs = np.pad(blobs(500, 0)[0], [(0, 0), (0, 8)])
    normalization.adapt(inputs)
    widen = keras.layers.Dense(20, kernel_initializer="identity", trainable=False)
    narrow = keras.layers.Dense(12, kernel_initializer="identity", trainable=False)
    return keras.Sequential([keras.Input((12,)), widen, normalization, narrow, *weak_model("keras").layers])


class Drifting(torch.nn.Sequential):
    """Training moves two buffers: one that is not saved, and one that is no float."""

    def __init__(self):
        super().__init__(*weak_model())
        self.register_buffer("shift", torch.zeros(CLASSES), persistent=False)
        self.register_buffer("steps", torch.zeros(CLASSES, dtype=torch.int64))

    def forward(self, inputs):
        if self.training:
            self.shift[0] += 0.1
            self.steps[1] += 1
        return super().forward(inputs) + self.shift + self.steps / 10


AWKWARD = {
    "auxiliary head": lambda: TwoHeads(lambda main, other: (main, other)),
    "gate": lambda: TwoHeads(lambda main, other: main * (1 + other.sigmoid()), other_width=1),
    "two heads added": lambda: TwoHeads(lambda main, other: main - other / 4),
    "scores reordered": lambda: TwoHeads(lambda main, other: main.roll(1, 1)),
    "buffers": Drifting,
    "keras auxiliary head": keras_with_two_heads,
    "keras normalization": keras_with_a_constant_feature,
}


def reloaded(model, build, folder):
    """A function that predicts with the model, after it has been through a file."""
    if isinstance(model, torch.nn.Module):
        torch.manual_seed(1)
        torch.save(model.state_dict(), folder / "model.pt")
        loaded = build().eval()
        loaded.load_state_dict(torch.load(folder / "model.pt"))
        return lambda inputs: pick_output(loaded(torch.tensor(inputs))).argmax(1).numpy()
    import keras

    model.save(folder / "model.keras")
    loaded = keras.saving.load_model(folder / "model.keras")
    return lambda inputs: np.argmax(pick_output(loaded(inputs)), 1)


@pytest.mark.parametrize("name", AWKWARD)
def test_the_figures_are_those_of_the_returned_model_after_saving(name, tmp_path):
    torch.manual_seed(0)
    repair = run_repair(federation(AWKWARD[name]()), rounds=2, control=False, by_client=True)
    predict = reloaded(repair.model, AWKWARD[name], tmp_path)
    np.testing.assert_array_equal(predict(blobs(3000, 3)[0]), repair.after.predictions)
    validation = [skewed_client(number).validation for number in range(3)]
    accuracies = [np.mean(predict(inputs) == labels) for inputs, labels in validation]
    best = repair.history.loc[repair.history["server"].idxmax()]
    assert best.tolist() == pytest.approx([np.mean(accuracies), *accuracies])
    assert repair.after.accuracy > repair.before.accuracy


@pytest.mark.parametrize("name", ["auxiliary head", "gate", "keras auxiliary head"])
def test_the_refit_finds_the_head_that_makes_the_scores(name):
    """Nothing else is learnt at this rate, so the gain is the refit's."""
    still = replace(TRAINING, learning_rate=1e-9)
    run_repair(federation(AWKWARD[name](), training=still), rounds=1, control=False).assert_gain(0.15)


def test_a_model_that_writes_to_itself_in_inference_is_spared():
    model = weak_model()
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_hook(lambda layer, _, scores: scores + 0 * layer.calls.add_(1))
    run_repair(federation(model), rounds=1, encrypt=False).assert_gain(0.1)
    assert model.calls == 0


def test_a_copy_that_differs_and_a_random_model_are_refused():
    model = weak_model()
    flipped = {id(model)}
    model.register_forward_hook(lambda layer, _, scores: -scores if id(layer) in flipped else scores)
    with pytest.raises(ValueError, match="The copy for the repair does not give the original's scores"):
        run_repair(federation(model))
    model = weak_model()
    model.register_forward_hook(lambda layer, _, scores: torch.nn.functional.dropout(scores))
    with pytest.raises(ValueError, match="random in inference mode"):
        run_repair(federation(model))


def test_a_client_with_its_own_model_must_compute_the_same():
    """As a deployed client does, these build a model and are sent its weights."""
    given = federation(keras_with_a_constant_feature())
    learner = new_learner(given.model, given.test)
    known = KnownAnswer.of(learner, given.test.take([0, 1]))
    other = keras_with_a_constant_feature()
    other.layers[1].adapt(np.random.default_rng(0).normal(5, 1, (50, 20)))
    own = new_learner(other, given.test)
    own.load(learner.weights())
    known.confirm(own)

    other.layers[-2].negative_slope = 0.5
    own = new_learner(other, given.test)
    own.load(learner.weights())
    with pytest.raises(ValueError, match="must build the same architecture"):
        known.confirm(own)


@pytest.mark.parametrize("method", ["balanced", "annmd"])
def test_modes_change_through_the_models_own_methods(method):
    class FrozenStatistics(torch.nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            self.noise = float(mode)
            return self

        def forward(self, inputs):
            noises.add((torch.is_grad_enabled(), self.noise))
            return super().forward(inputs)

    noises = set()
    model = FrozenStatistics(*weak_model(batch_norm=True)).eval()
    repair = run_repair(federation(model), rounds=2, method=method)
    assert noises == {(True, 1.0), (False, 0.0)}
    assert not torch.equal(repair.model[0].weight, model[0].weight)
    assert torch.equal(repair.model[1].running_mean, model[1].running_mean)


def dirichlet(count):
    rng = np.random.default_rng(0)
    return [blobs(150, 30 + n, shares=rng.dirichlet([0.3] * CLASSES)) for n in range(count)]


@pytest.mark.parametrize(
    "clients",
    [[blobs(400, n) for n in range(10, 13)], dirichlet(5), dirichlet(20), [blobs(1000, 10)]],
    ids=["even", "dirichlet", "twenty", "one"],
)
def test_other_splits(clients):
    repair = run_repair(federation(clients=clients), rounds=3)
    repair.assert_gain(0.05)
    assert repair.diagnosis.overfit is None
    assert "not assessable" in str(repair.diagnosis)


def test_wide_features_are_refitted_in_bounded_form():
    repair = run_repair(
        federation(weak_model(hidden=3000), training=replace(TRAINING, learning_rate=1e-9)),
        rounds=1,
        encrypt=False,
    )
    assert repair.after.accuracy > repair.before.accuracy + 0.02
    assert repair.costs["repair"].bytes_sent < 3 * 8 * 3000**2 / 2


@pytest.mark.parametrize("method", ["balanced", "annmd"])
def test_harmful_training_returns_the_model_that_was_given(method):
    good = run_repair(federation(), rounds=2, control=False).model
    good[-1].bias.requires_grad = False
    harmful = replace(
        TRAINING, loss=lambda logits, y: -torch.nn.functional.cross_entropy(logits, y), learning_rate=0.05
    )
    repair = run_repair(federation(good, training=harmful), rounds=2, method=method)
    assert repair.history["server"].iloc[-1] < repair.history["server"].iloc[0]
    np.testing.assert_array_equal(weights_of(repair.model), weights_of(good))


def test_the_control_is_plain_fedavg():
    """With one full batch per client, a round is one step on the size-weighted mean gradient."""
    clients = [Client(blobs(size, size), blobs(300, 5)) for size in (100, 300)]
    model, training = weak_model(), Training(samples_per_round=300, batch_size=300, learning_rate=0.5)
    expected = copy.deepcopy(model)
    inputs, labels = (
        torch.tensor(np.concatenate(column)) for column in zip(*(c.train for c in clients), strict=True)
    )
    torch.nn.functional.cross_entropy(expected(inputs), labels).backward()
    torch.optim.SGD(expected.parameters(), 0.5).step()
    repair = run_repair(federation(model, clients, training), rounds=1)
    assert repair.control.predictions.tolist() == expected(torch.tensor(blobs(3000, 3)[0])).argmax(1).tolist()
    assert repair.control.accuracy > repair.before.accuracy


@pytest.mark.parametrize("method", ["balanced", "annmd"])
def test_encrypted_and_plain_aggregation_agree(method):
    repairs = [run_repair(federation(), rounds=1, method=method, encrypt=each) for each in (True, False)]
    encrypted, plain = (weights_of(repair.model) for repair in repairs)
    assert np.abs(plain - weights_of(weak_model())).max() > 1e-3
    np.testing.assert_array_equal(encrypted, plain)


@pytest.mark.parametrize("method", ["balanced", "annmd"])
def test_a_repair_stops_at_its_target(method):
    history = run_repair(federation(), rounds=30, method=method, target_accuracy=0.7, encrypt=False).history[
        "server"
    ]
    assert history.iloc[-1] >= 0.7 > history.iloc[:-1].max()


class Troubled(torch.utils.data.Dataset):
    def __init__(self, trouble):
        self.trouble = trouble

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.trouble()


def with_second(data):
    return federation(clients=[skewed_client(0), Client(data, blobs(20, 0), name="clinic"), skewed_client(2)])


def test_a_client_that_raises_is_named():
    with pytest.raises(RepairError, match="Client 'clinic' failed: ZeroDivisionError"):
        run_repair(with_second(Troubled(lambda: 1 / 0)))


def test_a_client_that_hangs_is_named():
    release = threading.Event()
    try:
        with pytest.raises(RepairError, match="Client 'clinic' failed: it did not answer within 3 s"):
            run_repair(with_second(Troubled(release.wait)), timeout=3, encrypt=False)
    finally:
        release.set()


def test_a_client_with_broken_numbers_is_named():
    inputs, labels = blobs(100, 0)
    with pytest.raises(RepairError, match=r"Client 'clinic' failed: .*NaN"):
        run_repair(with_second((inputs * np.nan, labels)))


def test_a_broken_update_is_named():
    training = Training(loss=lambda logits, y: np.nan * torch.nn.functional.cross_entropy(logits, y))
    with pytest.raises(RepairError, match=r"Client 'client 1' failed: .*change holds NaN"):
        run_repair(federation(training=training))


def test_repair_gates_fail_or_ask_for_more_test_samples():
    repair = run_repair(federation(), rounds=2, encrypt=False)
    gain = repair.after.accuracy - repair.before.accuracy
    with pytest.raises(GateFailure, match="FAILED"):
        repair.assert_gain(gain + 0.1)
    with pytest.raises(GateFailure, match=r"(?s)UNDECIDED.*samples; it had 3,000"):
        repair.assert_gain(gain - 0.002)
    assert repair.assert_no_class_worse(0.3).passed
    with pytest.raises(GateFailure, match="no class worse"):
        repair.assert_no_class_worse(0)
    with pytest.raises(ValueError, match="Did you mean 'rounds'"):
        run_repair(federation(), round=1)


def test_a_repair_and_each_of_its_gates_are_announced():
    heard = []
    with listening(heard.append):
        repair = run_repair(federation(), rounds=1, encrypt=False)
        repair.assert_gain(0)
        repair.assert_no_class_worse(0.9)
        with pytest.raises(GateFailure):
            repair.assert_accuracy(1)
    assert [event.result is repair for event in heard if isinstance(event, Used)] == [True] * 4


EDITS = {
    "a weight": lambda given: given.model[0].weight.data[0, 0].add_(1e-3),
    "a layer": lambda given: given.model.__setitem__(1, torch.nn.Tanh()),
    "a hook": lambda given: given.model.register_forward_hook(lambda _, x, y: y.flip(1)),
    "a frozen layer": lambda given: given.model[0].requires_grad_(False),
    "dropout": lambda given: given.model.append(torch.nn.Dropout(0.5)),
    "an input": lambda given: given.clients["client 2"].train[0][-1].fill(0),
    "a label": lambda given: given.clients["client 3"].validation[1].__setitem__(-1, 0),
    "a test label": lambda given: setattr(given, "test", read_samples(blobs(3000, 3)[0], [0] * 3000)),
    "a setting": lambda given: setattr(given, "training", replace(TRAINING, local_epochs=2)),
    "the names": lambda given: setattr(given, "class_names", "abcdef"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_federations_identity_follows_every_edit(edit):
    given = federation()
    before = given.identity()
    assert before == federation().identity()
    EDITS[edit](given)
    assert len({None, before, given.identity()}) == 3


def test_the_identity_of_keras_models_functions_and_streams():
    given = federation(weak_model("keras"))
    before = given.identity()
    assert before == given.identity()
    given.model.layers[0].trainable = False
    assert len({None, before, given.identity()}) == 3

    def with_loss(held):
        return federation(
            training=Training(loss=lambda *both: held and torch.nn.functional.cross_entropy(*both))
        )

    assert with_loss(1).identity() == with_loss(1).identity() != with_loss(2).identity()
    unreadable = with_loss(threading.Lock())
    assert unreadable.identity() == unreadable.identity() != with_loss(threading.Lock()).identity()

    class Stream(torch.utils.data.IterableDataset):
        samples = zip(*blobs(50, 0), strict=True)

        def __iter__(self):
            return self.samples

    assert federation(clients=[Stream()]).identity() is None
    assert len(list(Stream.samples)) == 50


@pytest.mark.parametrize(("won", "lost"), [(0.1, 0.05), (0.01, 0), (0.3, 0.3)])
def test_paired_bounds_keep_their_coverage(won, lost):
    draws = np.random.default_rng(0).choice(3, (2000, 200), p=[won, lost, 1 - won - lost]).ravel()
    gain = paired_gain(draws == 1, draws == 0, np.repeat(np.arange(2000), 200), 2000, 0.05)
    assert np.mean((gain.lower <= won - lost) & (won - lost <= gain.upper)) >= 0.95
    assert np.mean(gain.upper - gain.lower) < 5 * np.sqrt((won + lost + 0.01) / 200)


def test_the_refit_from_sums_is_scikit_learns_discriminant_and_then_its_regression():
    inputs, labels = blobs(600, 0, shares=[0.3, 0.3, 0.1, 0.1, 0.1, 0.1])
    clients = [Observation(inputs[n::3], labels[n::3], labels[n::3], CLASSES) for n in range(3)]
    view = refit.FeatureView(projection=None, samples=600, left_out=np.zeros(CLASSES, bool))
    given = DenseHead(np.random.default_rng(0).normal(size=(CLASSES, WIDTH)), np.zeros(CLASSES))

    def added(replies):
        arrays = [to_arrays(reply) for reply in replies]
        return from_arrays(type(replies[0]), {name: sum(each[name] for each in arrays) for name in arrays[0]})

    sums = added([refit.feature_sums(seen, view) for seen in clients])
    (start,) = refit.discriminants(given, view, sums, np.bincount(labels), shrinkages=[0])
    analysis = LinearDiscriminantAnalysis(solver="lsqr").fit(inputs.astype(float), labels)
    found = softmax(view.corrected(given, start).logits(inputs), 1)
    np.testing.assert_allclose(found, analysis.predict_proba(inputs), atol=1e-5)

    descent = refit.Descent(start, refit.whitener(sums))
    for _ in range(100):
        head = view.corrected(given, descent.trial)
        descent.advance(added([refit.loss_sums(seen, view, head) for seen in clients]))
    regression = LogisticRegression(C=1e9, tol=1e-10, max_iter=5000).fit(inputs.astype(float), labels)
    np.testing.assert_allclose(softmax(head.logits(inputs), 1), regression.predict_proba(inputs), atol=1e-2)


def test_diagnosis_by_hand():
    labels = np.repeat([0, 1, 2], 10)

    def seen(*right):
        hit = np.concatenate([np.arange(10) < count for count in right])
        return Observation(np.zeros((30, 1)), np.where(hit, labels, (labels + 1) % 4), labels, 4)

    diagnosis = diagnose(seen(10, 5, 10), seen(9, 6, 10), class_names="abcd")
    assert (diagnosis.overfit, diagnosis.underfit) == (["a"], ["b"])


def test_differential_features_by_hand():
    features = np.array([[1.0, 1], [3, 1], [1, 8], [9, 2], [5, 5], [0, 4], [7, 0]])
    seen = Observation(features, np.array([0, 0, 1, 2, 0, 1, 2]), np.array([0, 0, 1, 2, 1, 0, 0]), 4)
    unique, faulty, missed = selection.differential_features(seen, underfit=[0, 3], overfit=[0, 2])
    assert (unique.tolist(), faulty.tolist(), missed.tolist()) == ([1, -1], [3, 4], [5, 3])


def test_the_score_is_the_sum_of_scipys_five_measures():
    features, target = np.random.default_rng(0).random((50, 7)), np.random.default_rng(1).normal(size=7)
    measures = [{"metric": m} for m in ("canberra", "cosine", "euclidean", "cityblock")] + [
        {"metric": "minkowski", "p": 3}
    ]
    distances = [distance.cdist(features, [target], **measure)[:, 0] for measure in measures]
    np.testing.assert_allclose(
        selection.likeness(features, target), sum((d.max() - d) / np.ptp(d) for d in distances)
    )


def test_annmd_mixes_three_to_seven_and_differs_from_the_control():
    features, labels = blobs(1000, 0, range(2))
    seen = Observation(features, labels, labels, 2)
    chosen, control = (selection.choose(seen, weak, [], 100, np.random.default_rng(0)) for weak in ([0], []))
    (target,) = selection.differential_features(seen, [0], [])
    assert set(chosen[:30]) == set(np.argsort(-selection.likeness(features, target))[:30])
    assert (len(set(chosen)), set(chosen[30:]) <= set(control), set(chosen) == set(control)) == (
        100,
        True,
        False,
    )
    repair = run_repair(federation(), rounds=3, method="annmd", encrypt=False)
    assert not repair.history.equals(repair.control_history)
