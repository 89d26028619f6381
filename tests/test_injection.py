"""Single faults, on both frameworks, against the CNN written out in NumPy."""

import copy

import numpy as np
import pandas as pd
import pytest
from support import assert_executors_agree, budget_of, cnn_arrays, flipped, numpy_cnn, random_trials

from pytest_dnnfault import BitFlip, Corruption, StuckAt, Subject

SHAPES = {"conv1": (6, 8, 4), "relu2": (6, 8, 6), "pool": (3, 4, 6), "dense": (8,), "out": (4,)}


def with_flip(site, index, bit):
    def edit(name, value):
        if name == site:
            value = np.ascontiguousarray(value)
            for row in value.reshape(len(value), -1):
                row[index] = flipped(row[index], bit)
        return value

    return edit


def test_sites_have_the_frameworks_names_and_shapes(twin, subject):
    sites = {site.name: site for site in subject.sites}
    globbed = [s.name for s in subject.sites if s.target == "activations" and not s.by_name_only]
    assert globbed == ["conv1", "relu1", "conv2", "relu2", "pool", "dense", "relu3", "out"]
    assert all(sites[name].by_name_only for name in ("input", "drop", "flatten"))
    assert sites["pool"].shape == ((6, 3, 4) if twin.is_torch else (3, 4, 6))
    assert sites["conv1"].kind.lower() == "conv2d"
    assert (sites[twin.weight("out", "bias")].target, sites["out"].dtype) == ("weights", "float32")


@pytest.mark.parametrize("site", SHAPES)
@pytest.mark.parametrize("bit", [31, 25, 22])
def test_inject_gives_every_sample_the_flip(twin, subject, site, bit):
    index = np.prod(SHAPES[site]) * 2 // 3
    expected = numpy_cnn(*cnn_arrays(), with_flip(site, index, bit))
    with subject.inject(BitFlip(site, twin.own_index(SHAPES[site], index), bit)) as model:
        np.testing.assert_allclose(twin.call(model), expected, rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(twin.call(model, twin.inputs[:1]), expected[:1], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("plain", [False, True])
def test_replay_matches_numpy_in_the_given_order(twin, subject, plain):
    rng, (images, weights) = np.random.default_rng(1), cnn_arrays()
    rows, expected = [], []
    for _ in range(300):
        site, sample, bit = rng.choice(list(SHAPES)), rng.integers(24), int(rng.choice([31, 26, 25, 24, 23]))
        index = rng.integers(np.prod(SHAPES[site]))
        rows.append((sample, site, twin.own_index(SHAPES[site], index), bit, "mine"))
        expected.append(numpy_cnn(images[[sample]], weights, with_flip(site, index, bit)).argmax())
    trials = pd.DataFrame(
        rows, columns=["sample", "site", "index", "bit", "note"], index=np.arange(300)[::-1]
    )
    result = subject.replay(trials, plain=plain)
    pd.testing.assert_frame_equal(result[trials.columns], trials)
    assert result["predicted"].tolist() == expected
    assert result["clean"].tolist() == twin.labels[trials["sample"]].tolist()
    assert (result["clean"] != result["predicted"]).sum() > 10
    assert result["after"].tolist() == [
        flipped(v, b) for v, b in zip(result["before"], result["bit"], strict=True)
    ]


@pytest.mark.parametrize("together", [1, 3])
def test_executors_agree_on_activations_and_weights(subject, together):
    assert_executors_agree(subject, 600 // together, together=together)


def test_a_small_memory_budget_changes_no_result(twin, subject):
    trials = random_trials(subject, 1000 if twin.is_torch else 250, together=2)
    small = twin.new_subject(memory=2**20)
    budget_of(small).chunk_size = 5
    budget_of(small).wave_bytes = 2000
    columns = ["clean", "predicted", "finite"]
    pd.testing.assert_frame_equal(small.replay(trials)[columns], subject.replay(trials)[columns])


def test_exactly_one_bit_differs_in_every_row(twin, subject):
    for size in (1, 5, 24):
        with subject.inject() as model:
            clean = twin.call(model, twin.inputs[:size])
        with subject.inject(BitFlip("out", 2, 7)) as model:
            faulty = twin.call(model, twin.inputs[:size])
        assert (clean.view("u4") ^ faulty.view("u4")).tolist() == [[0, 0, 1 << 7, 0]] * size


def test_a_stuck_bit_changes_only_values_that_lack_it(twin, subject):
    with subject.inject() as model:
        clean = twin.call(model)
    with subject.inject(StuckAt("out", 1, 31, 1), StuckAt("out", 2, 31, 0)) as model:
        stuck = twin.call(model)
    assert 0 < (clean[:, 1] < 0).sum() < 24
    np.testing.assert_array_equal(stuck, np.c_[clean[:, 0], -abs(clean[:, 1]), abs(clean[:, 2]), clean[:, 3]])


def test_a_bias_fault_and_an_activation_fault_strike_together(twin, subject):
    images, weights = cnn_arrays()
    weights = copy.deepcopy(weights)
    weights["conv2"][1][3] = flipped(weights["conv2"][1][3], 26)
    expected = numpy_cnn(images, weights, with_flip("dense", 2, 31))
    faults = BitFlip(twin.weight("conv2", "bias"), 3, 26), BitFlip("dense", 2, 31)
    with subject.inject(*faults) as model:
        np.testing.assert_allclose(twin.call(model), expected, rtol=1e-4, atol=1e-5)
    assert [subject.outcome(sample, *faults).predicted for sample in range(24)] == expected.argmax(1).tolist()


def test_a_kernel_flip_matches_numpy(twin, subject):
    images, weights = cnn_arrays()
    weights = copy.deepcopy(weights)
    weights["conv2"][0][0, 2, 1, 5] = flipped(weights["conv2"][0][0, 2, 1, 5], 30)
    place, shape = ((5, 1, 0, 2), (6, 4, 3, 3)) if twin.is_torch else ((0, 2, 1, 5), (3, 3, 4, 6))
    fault = BitFlip(twin.weight("conv2"), np.ravel_multi_index(place, shape), 30)
    expected = numpy_cnn(images, weights).argmax(1)
    assert [subject.outcome(sample, fault).predicted for sample in range(24)] == expected.tolist()


def test_a_corruption_function_replaces_the_value(twin, subject):
    outcome = subject.outcome(0, Corruption("out", 3, lambda values: values + 100))
    assert (outcome.predicted, outcome.finite, outcome.damage > 0) == (3, True, twin.labels[0] != 3)


def test_an_all_nan_output_counts_as_class_zero(subject):
    outcome = subject.outcome(5, Corruption("relu3", 0, lambda values: np.nan))
    assert (outcome.predicted, outcome.finite, np.isfinite(outcome.damage)) == (0, False, True)


def test_a_flip_in_the_input_spares_the_callers_batch(twin, subject):
    inputs = twin.inputs.copy()
    with subject.inject() as model:
        clean = twin.call(model)
    with subject.inject(BitFlip("input", 20, 31)) as model:
        assert not np.array_equal(twin.call(model, inputs), clean)
    subject.outcome(0, BitFlip("input", 20, 31))
    np.testing.assert_array_equal(inputs, twin.inputs)


def test_the_flip_is_made_in_the_activations_type(twin):
    subject = Subject(twin.new_model(), np.full(twin.inputs.shape, 3, "float64"))
    row = subject.replay(pd.DataFrame({"sample": [0], "site": "input", "index": 0, "bit": 31})).iloc[0]
    assert (row["before"], row["after"]) == (3, -3)


@pytest.mark.parametrize("ending", [None, RuntimeError, KeyboardInterrupt, "bad argument"])
def test_nothing_is_left_behind(twin, ending):
    subject = twin.new_subject()
    model = subject.model.eval() if twin.is_torch else subject.model
    layers = list(model.modules() if twin.is_torch else [model, *model.layers])
    clean, weights = twin.call(model), twin.weights(model)

    def interrupt(values):
        raise ending

    faults = [
        BitFlip(twin.weight("conv1"), 0, 30),
        BitFlip(twin.weight("out"), 1, 31),
        BitFlip("relu1", 0, 30),
    ]
    if ending is None:
        with subject.inject(*faults):
            twin.call(model)
            assert twin.weights(model) != weights
    elif ending == "bad argument":
        with pytest.raises(ValueError, match="out of range"), subject.inject(*faults, BitFlip("out", 4, 0)):
            pass
    else:
        with pytest.raises(ending), subject.inject(*faults, Corruption("pool", 0, interrupt)):
            twin.call(model)
        with pytest.raises(ending):
            subject.outcome(0, *faults, Corruption("pool", 0, interrupt))
    assert twin.weights(model) == weights
    np.testing.assert_array_equal(twin.call(model), clean)
    assert not any(
        vars(layer).keys() & {"forward", "call"} or vars(layer).get("_forward_hooks") for layer in layers
    )


def test_a_changed_model_is_noticed(twin):
    subject = twin.new_subject()
    assert subject.outcome(0).clean == twin.labels[0]
    other = (twin.labels[0] + 1) % 4
    if twin.is_torch:
        subject.model.out.bias.data[other] += 100
    else:
        subject.model.get_layer("out").bias.assign_add(100.0 * (np.arange(4) == other))
    assert subject.outcome(0).clean == other


def test_a_changed_setting_of_a_layer_is_noticed(twin):
    subject, fault = twin.new_subject(), Corruption("dense", 0, lambda values: -np.inf)
    if twin.is_torch:
        import torch

        subject.model.relu3 = torch.nn.Hardtanh(0, 1e9)
    assert subject.outcome(0, fault).finite
    if twin.is_torch:
        subject.model.relu3.min_val = -np.inf
    else:
        subject.model.get_layer("relu3").negative_slope = 0.1
    assert not subject.outcome(0, fault).finite


def test_trials_are_refused_while_faults_are_injected(subject):
    with subject.inject(), pytest.raises(RuntimeError, match="Leave the inject"):
        subject.outcome(0)


@pytest.mark.parametrize("fault", [BitFlip("a'b", np.int64(3), 30), StuckAt("x.0", 1, 2, 1)])
def test_a_faults_repr_pastes(fault):
    assert eval(repr(fault), {"BitFlip": BitFlip, "StuckAt": StuckAt}) == fault
    with pytest.raises(AttributeError):
        fault.bit = 0


def test_an_empty_table_replays_to_an_empty_table(subject):
    assert subject.replay(random_trials(subject, 0))["predicted"].empty
