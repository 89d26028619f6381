"""Repairs of the models and clients that teams really have."""

import copy
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from blobs import GROUPS, TRAINING, WIDTH, blobs, federation, skewed_client, weak_model
from torch import nn
from torch.nn.utils import prune

from pytest_dnnfault import Client, Federation, Training, run_repair
from pytest_dnnfault.backends.learning import Lesson
from pytest_dnnfault.backends.norms import Moments
from pytest_dnnfault.data.reading import read_samples
from pytest_dnnfault.repair.clients import Clients
from pytest_dnnfault.repair.copying import Replica
from pytest_dnnfault.repair.participant import Participant
from pytest_dnnfault.repair.transport.encryption import NoKey
from pytest_dnnfault.repair.transport.local import LocalLink
from pytest_dnnfault.repair.transport.node import ClientNode
from pytest_dnnfault.repair.transport.session import Session


def repaired(*args, rounds=2, method="balanced", **options):
    return run_repair(
        federation(*args, **options), rounds=rounds, method=method, control=False, encrypt=False
    )


def arrays_of(layer):
    if isinstance(layer, nn.Module):
        return [each.numpy() for each in layer.state_dict().values()]
    return layer.get_weights()


def one_score(framework, ending):
    if framework == "keras":
        import keras

        keras.utils.set_random_seed(0)
        return keras.Sequential(
            [keras.Input((WIDTH,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(1, ending)]
        )
    torch.manual_seed(0)
    last = {"linear": nn.Flatten(0), "sigmoid": nn.Sigmoid(), "tanh": nn.Tanh()}[ending]
    return nn.Sequential(nn.Linear(WIDTH, 8), nn.ReLU(), nn.Linear(8, 1), last)


@pytest.mark.parametrize(("ending", "threshold"), [("linear", 0), ("sigmoid", 0.5)])
@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_a_model_with_one_score_is_repaired_as_two_classes(framework, ending, threshold):
    inputs, labels = blobs(500, 0, range(2))
    clients = [blobs(200, 1, [0]), blobs(200, 2, [1])]
    fast = replace(TRAINING, learning_rate=0.2)
    repair = run_repair(
        Federation(one_score(framework, ending), clients, (inputs, labels), training=fast), rounds=2
    )
    scores = repair.model(inputs) if framework == "keras" else repair.model(torch.tensor(inputs)).detach()
    np.testing.assert_array_equal(repair.after.predictions, np.ravel(scores) > threshold)
    assert repair.after.accuracy > 0.85
    assert repair.control.accuracy > repair.before.accuracy + 0.1


def test_one_score_of_unknown_meaning_and_a_model_with_nothing_to_train_are_refused():
    data = blobs(100, 0, range(2))
    with pytest.raises(ValueError, match="does not end in a linear layer or a sigmoid"):
        run_repair(Federation(one_score("torch", "tanh"), [data], data))
    with pytest.raises(ValueError, match="nothing to train"):
        repaired(weak_model().requires_grad_(False))


def with_frozen_body(framework):
    model = weak_model(framework, batch_norm=True)
    layers = model.layers if framework == "keras" else list(model)
    for layer in layers[:2]:
        if framework == "keras":
            layer.trainable = False
        else:
            layer.requires_grad_(False)
    return model, layers


@pytest.mark.parametrize("method", ["balanced", "annmd"])
@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_a_frozen_body_stays_bit_for_bit_while_its_head_learns(framework, method):
    model, layers = with_frozen_body(framework)
    repair = repaired(model, method=method, training=replace(TRAINING, learning_rate=0.2))
    after = repair.model.layers if framework == "keras" else list(repair.model)
    np.testing.assert_equal(list(map(arrays_of, after[:2])), list(map(arrays_of, layers[:2])))
    repair.assert_gain(0.05)


@pytest.mark.parametrize(
    ("evaluating", "moves"), [([1], False), ([0, 1], True), ([0, 1, 2, 3], True)], ids=["norm", "body", "all"]
)
def test_a_norm_that_alone_is_in_inference_mode_keeps_its_statistics(evaluating, moves):
    model = weak_model(batch_norm=True)
    for number in evaluating:
        model[number].eval()
    norm = repaired(model).model[1]
    assert bool(norm.running_mean.any()) == moves
    assert not torch.equal(norm.weight, model[1].weight)


def test_a_pruned_model_stays_as_sparse_and_a_frozen_bias_is_not_refitted():
    model = weak_model()
    prune.l1_unstructured(model[0], "weight", 0.5)
    model[-1].bias.requires_grad_(False)
    repair = run_repair(federation(model), rounds=2, control=False)
    assert "head was not refitted" in str(repair.assert_gain(0))
    after = repair.model
    prune.remove(after[0], "weight")
    assert torch.equal(after[0].weight == 0, model[0].weight_mask == 0)
    assert not torch.equal(after[0].weight, model[0].weight)
    assert torch.equal(after[-1].bias, model[-1].bias)


def test_frozen_weights_and_constant_buffers_do_not_travel():
    def bytes_sent(values):
        model = weak_model()
        model[0].register_buffer("mask", torch.rand(values).round().log())
        model[-1].register_buffer("table", torch.rand(values))
        model[0].frozen = nn.Parameter(torch.rand(values), requires_grad=False)
        return repaired(model).costs["repair"].bytes_sent

    assert bytes_sent(10**6) < bytes_sent(1) + 1000


@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_a_client_with_its_own_model_gets_what_it_lacks_and_freezes_the_same_layers(framework, monkeypatch):
    model, _ = with_frozen_body(framework)
    expected = repaired(model, clients=[skewed_client(0), skewed_client(2)])

    def own_model():
        other = weak_model(framework, batch_norm=True)
        if framework == "keras":
            other.layers[0].kernel.assign(other.layers[0].kernel * 2)
        else:
            other[0].weight.data *= 2
        return other

    nodes = [
        ClientNode(f"client {n}", NoKey(), lambda n=n: Participant(own_model(), skewed_client(n)))
        for n in (0, 2)
    ]
    clients = Clients(Session(LocalLink(nodes, 60), NoKey(), 2))
    monkeypatch.setattr("pytest_dnnfault.repair.run.in_process", lambda *_: nullcontext(clients))
    np.testing.assert_equal(arrays_of(repaired(model).model), arrays_of(expected.model))


class Viewing(nn.Flatten):
    """Each of these fails, or mixes values up, if the channels are last in memory."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, maps):
        count = len(maps)
        if self.how == "by sample":
            return maps.view(count, -1)
        if self.how == "by map":
            return maps.view(count * 4, -1).reshape(count, -1)
        return maps.as_strided((count, maps[0].numel()), (maps[0].numel(), 1))


@pytest.mark.parametrize("flatten", [nn.Flatten(), *map(Viewing, ["by sample", "by map", "by strides"])])
def test_a_convolutional_model_is_repaired_in_any_order_of_memory_and_keeps_its_own(flatten):
    def model_with(flatten):
        torch.manual_seed(0)
        body = [nn.Unflatten(1, (2, 2, -1)), nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()]
        return nn.Sequential(*body, flatten, nn.Linear(2 * WIDTH, 6))

    repair = repaired(model_with(flatten))
    repair.assert_gain(0.4)
    assert all(each.is_contiguous() for each in repair.model.parameters())
    assert repair.after.accuracy == pytest.approx(repaired(model_with(nn.Flatten())).after.accuracy, abs=0.01)


@pytest.mark.parametrize("count", [2, 3, 5, 8])
def test_a_tiny_client_beside_large_ones_trains_batch_norm(count):
    clients = [blobs(400, 1), blobs(400, 2), blobs(count, 3)]
    given = federation(weak_model(batch_norm=True), clients, Training())
    run_repair(given, rounds=1, exchanges=3, encrypt=False).assert_gain(0.1)


def test_the_refit_works_without_samples_of_a_class_and_keeps_that_class():
    """Nothing else is learnt at this rate, so the gain is the refit's."""
    clients = [blobs(400, 1, [1, 2, 3]), blobs(400, 2, [4, 5])]
    repair = repaired(clients=clients, training=replace(TRAINING, learning_rate=1e-9))
    repair.assert_gain(0.3, classes=[4, 5])
    repair.assert_accuracy(0.7, classes=[0])
    assert repair.notes == ["No client has samples of 0, which may have suffered unnoticed."]


@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_anchored_clients_compute_what_batch_norm_does_on_their_pooled_batch(framework):
    parts = [blobs(60, 0, group) for group in GROUPS]
    model = weak_model(framework, batch_norm=True)
    replica = Replica.of(model, read_samples(*parts[0]))
    learner = replica.learner
    seen = []

    def loss(logits, labels):
        if framework == "keras":
            import tensorflow as tf

            tf.numpy_function(seen.append, [logits], [])
        else:
            seen.append(logits.detach().numpy())
        return 0 * logits[0, 0]

    def trained(inputs, labels, weights, anchors):
        learner.load(weights)
        batch = read_samples(inputs, labels).take(range(len(labels)))
        return learner.train(Lesson([(batch, labels)], training, seed=0, anchors=anchors))

    training = Training(loss=loss)
    trained(*map(np.concatenate, zip(*parts, strict=True)), replica.weights, anchors=None)
    own = [trained(*part, replica.weights, [None])[0] for part in parts]
    pooled = sum(own, Moments.of_nothing(24))
    (norm,) = learner.norms()
    weights = copy.copy(replica.weights)
    weights[norm.mean], weights[norm.variance] = pooled.mean.astype("f4"), pooled.variance.astype("f4")
    for part, moments in zip(parts, own, strict=True):
        trained(*part, weights, [moments.anchor(norm, weights)])
    np.testing.assert_allclose(np.concatenate(seen[4:]), seen[0], atol=1e-4)
    assert np.abs(np.concatenate(seen[1:4]) - seen[0]).max() > 0.5


@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_the_repaired_statistics_are_those_of_the_pooled_data(framework):
    clients = [Client(blobs(200, n, group), blobs(50, 9, group)) for n, group in enumerate(GROUPS)]
    model = repaired(weak_model(framework, batch_norm=True), clients).model
    first, norm = (model.layers if framework == "keras" else list(model))[:2]
    inputs = np.concatenate([client.train[0] for client in clients])
    given = np.asarray(first(inputs) if framework == "keras" else first(torch.tensor(inputs)).detach())
    mean, variance = arrays_of(norm)[2:4]
    np.testing.assert_allclose(mean, given.mean(0), atol=0.01)
    np.testing.assert_allclose(variance, given.var(0), rtol=0.01)


def test_exchanges_follow_the_steps_and_can_be_given_to_the_control_too():
    given = federation(training=Training(samples_per_round=300, batch_size=10))
    usual, chosen = (run_repair(given, rounds=2, exchanges=each, encrypt=False).costs for each in (None, 3))
    assert [cost.exchanges for cost in (*usual.values(), *chosen.values())] == [10, 2, 6, 6]
