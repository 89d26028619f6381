"""Bounds and monitors in all three back ends, against the same written out in NumPy."""

import copy
import pickle
import subprocess
import sys
from functools import cache

import keras
import numpy as np
import onnx
import onnx_files
import pytest
import tensorflow as tf
import torch
from detectors import images as scenes
from detectors import tiny_ssd
from onnx import helper
from onnx_graphs import graph_of
from support import NAMES, Twins, assert_executors_agree, cnn_arrays, flipped, numpy_cnn, torch_cnn
from torch import nn

from pytest_dnnfault import (
    BitFlip,
    Classification,
    Corruption,
    Detection,
    HardFaultError,
    Hardware,
    PerBit,
    Segmentation,
    SinkGuard,
    Subject,
    Tokens,
    assess,
    compare,
    harden,
    load_campaign,
    run_campaign,
)

IMAGES, WEIGHTS = cnn_arrays()
CALIBRATION = np.random.default_rng(5).normal(size=(60, 6, 8, 2)).astype("f4")
HARDWARE = Hardware(fit_per_megabit=1000, inference_seconds=1, inferences_per_hour=3600, reload_seconds=2)


class Shipped:
    """The shared CNN in one back end, with its names for two of the sites."""

    def __init__(self, name):
        self.name = name
        self.twin = Twins("keras" if name == "keras" else "torch")
        self.subject = self.twin.subject
        self.calibration = CALIBRATION if name == "keras" else CALIBRATION.transpose(0, 3, 1, 2).copy()
        self.sites = {"conv1": "conv1", "dense": "dense"}
        if name == "onnx":
            self.subject = self.subject.with_model(onnx_files.exported(torch_cnn().eval(), self.twin.inputs))
            self.sites = {"conv1": "/conv1/Conv_output_0", "dense": "/dense/Gemm_output_0"}
        self.hardened = harden(self.subject, self.calibration)
        self.monitored = harden(self.subject, self.calibration, monitor=True)

    def call(self, model):
        return model(self.twin.inputs) if self.name == "onnx" else self.twin.call(model)


@pytest.fixture(scope="module", params=["torch", "keras", "onnx"])
def shipped(request):
    return shipped_in(request.param)


shipped_in = cache(Shipped)


def by_hand(site, index, change, monitor, backend="torch"):
    """The CNN's scores with one value changed, and bounds before each layer that mixes values and at the end."""
    seen = {}
    numpy_cnn(CALIBRATION, WEIGHTS, lambda name, values: seen.setdefault(name, values))

    def edit(name, values):
        if name == site:
            values = values.copy()
            values.reshape(len(values), -1)[:, index] = [
                change(row[index]) for row in values.reshape(len(values), -1)
            ]
        before_pool = monitor and name == "relu2" and backend != "torch"
        if name not in ("relu1", "pool", "relu3", "out") and not before_pool:
            return values
        low, high = seen[name].min(), seen[name].max()
        least = max(abs(low), abs(high)) / 4
        below, above = (2 if monitor else 1) * np.maximum(np.abs([low, high]), least)
        outside = ~((values > low - below) & (values < high + above))
        if monitor:
            return np.where(outside, np.inf if before_pool else np.nan, values)
        if name in ("relu3", "out"):
            outside &= outside.sum(1, keepdims=True) <= 1
        return np.where(outside, low if name == "out" else 0, values)

    return numpy_cnn(IMAGES, WEIGHTS, edit)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30, -1e30, 0.5])
@pytest.mark.parametrize(("site", "shape", "index"), [("conv1", (6, 8, 4), 77), ("dense", (8,), 5)])
def test_bounds_and_monitors_equal_those_written_out(shipped, site, shape, index, value):
    fault = Corruption(shipped.sites[site], shipped.twin.own_index(shape, index), lambda _: value)
    for subject, monitor in ((shipped.hardened, False), (shipped.monitored, True)):
        with subject.inject(fault) as model:
            found = shipped.call(model)
        expected = by_hand(site, index, lambda _: value, monitor, shipped.name)
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_each_place_has_one_site_and_a_relu_gives_its_own(shipped):
    def stored(subject):
        return [site for site in subject.sites if site.target == "activations" and not site.by_name_only]

    bounds = [site.size for site in stored(shipped.hardened) if site.kind == "Bound"]
    added = sum(site.size for site in stored(shipped.hardened)) - sum(
        site.size for site in stored(shipped.subject)
    )
    assert (bounds, added) == ([192, 72, 8, 4], 72 + 8 + 4)
    assert not any(site.kind == "Bound" for site in shipped.subject.sites)
    assert run_campaign(shipped.hardened, trials=2).coverage == 1


def test_the_fast_engine_follows_bounds_and_monitors(shipped):
    assert_executors_agree(shipped.hardened, count=150)
    assert_executors_agree(shipped.monitored, count=150)


def test_a_vector_that_is_lost_ends_as_it_did_without_bounds(shipped):
    """Filling it would send all such faults to one class."""
    last = [site.name for site in shipped.hardened.sites if site.kind == "Bound" and site.size == 72]
    pool = next(site.name for site in shipped.subject.sites if "pool" in site.kind.lower())
    answers = []
    for subject, site in ((shipped.subject, pool), (shipped.hardened, *last)):
        outcomes = [subject.outcome(0, Corruption(site, index, lambda _: 1e30)) for index in range(0, 72, 3)]
        answers.append(np.array([each.predicted for each in outcomes]))
    assert len(set(answers[1])) >= 3
    assert np.mean(answers[0] == answers[1]) > 0.8


@pytest.mark.parametrize("name", ["torch", "onnx"])
@pytest.mark.parametrize("target", ["activations", "weights"])
def test_less_risk_at_one_error_rate_over_all_sites(name, target):
    shipped = shipped_in(name)
    before, after = (
        run_campaign(each, target=target, bits=30, trials=200) for each in (shipped.subject, shipped.hardened)
    )
    overall = compare(before, after, p=PerBit(1e-9)).overall.iloc[0]
    assert overall["upper"] < 0


def test_a_monitors_campaign_equals_a_count_by_hand(shipped, tmp_path):
    campaign = run_campaign(
        shipped.monitored, sites=shipped.sites["dense"], bits=[24, 27, 30], sampling="exhaustive"
    )
    clean = shipped.twin.labels
    dangerous = []
    silent = []
    for index in range(8):
        for bit in (24, 27, 30):

            def flip(name, values, index=index, bit=bit):
                if name == "dense":
                    values[:, index] = [flipped(value, bit) for value in values[:, index]]
                return values

            scores = by_hand("dense", index, lambda value, bit=bit: flipped(value, bit), monitor=True)
            dangerous += list(numpy_cnn(IMAGES, WEIGHTS, flip).argmax(1) != clean)
            silent += list(np.isfinite(scores).all(1) & (scores.argmax(1) != clean))
    # Some flagged faults are harmless, and must not count for the monitor.
    assert (~campaign.trials["finite"]).sum() > sum(dangerous) - sum(silent) > sum(silent) > 0
    campaign.save(tmp_path / "campaign.npz")
    for each in (campaign, load_campaign(tmp_path / "campaign.npz")):
        assert each.failure_rate()["estimate"].item() == pytest.approx(np.mean(silent))
        coverage = assess(each, hardware=HARDWARE).diagnostic_coverage()["estimate"].item()
        assert coverage == pytest.approx(1 - sum(silent) / sum(dangerous))


@pytest.mark.filterwarnings("ignore")
def test_a_hardened_model_ships_without_this_package(shipped, tmp_path):
    inputs = shipped.twin.inputs.copy()
    inputs.reshape(len(inputs), -1)[::2, 5] = 1e30
    np.save(tmp_path / "x.npy", inputs)
    lines = ["import sys, numpy as np", "sys.modules['pytest_dnnfault'] = None", "x = np.load('x.npy')"]
    for number, subject in enumerate((shipped.hardened, shipped.monitored)):
        path = tmp_path / f"{number}.{shipped.name}"
        if shipped.name == "torch":
            torch.save(subject.model, path)
            lines.append(
                f"import torch; y = torch.load({str(path)!r}, weights_only=False)(torch.tensor(x)).detach()"
            )
        elif shipped.name == "keras":
            subject.model.save(path)
            lines.append(f"import keras; y = keras.saving.load_model({str(path)!r})(x)")
        else:
            onnx.checker.check_model(subject.model.to_proto(), full_check=True)
            onnx.save(subject.model.to_proto(), path)
            lines.append(
                f"import onnxruntime; y = onnxruntime.InferenceSession({str(path)!r}).run(None, dict(x=x))[0]"
            )
        lines.append(f"np.save('{number}.npy', y)")
    subprocess.run([sys.executable, "-c", "\n".join(lines)], cwd=tmp_path, check=True)
    hardened, monitored = (np.load(tmp_path / f"{number}.npy") for number in range(2))
    assert np.abs(hardened).max() < 20
    assert np.isnan(monitored).all(1).tolist() == [True, False] * 12
    np.testing.assert_allclose(hardened[1::2], numpy_cnn(IMAGES, WEIGHTS)[1::2], atol=1e-5)

    loaded = torch.load(path, weights_only=False) if shipped.name == "torch" else path
    kinds = [site.kind for site in shipped.monitored.with_model(loaded).sites]
    assert kinds == [site.kind for site in shipped.monitored.sites]


@pytest.mark.filterwarnings("ignore")
def test_a_hardened_torch_model_keeps_its_weights_names_and_exports():
    shipped = shipped_in("torch")
    model = copy.deepcopy(shipped.hardened.model)
    model.load_state_dict(shipped.subject.model.state_dict())
    inputs = torch.tensor(shipped.twin.inputs)
    inputs[0, 0, 2, 3] = 1e30
    program = torch.export.export(model, (inputs,))
    torch.testing.assert_close(program.module()(inputs), shipped.hardened.model(inputs))


def test_a_hardened_exported_program_keeps_its_bounds_when_it_travels():
    inputs = torch.tensor(Twins("torch").inputs)
    subject = Subject(torch.export.export(torch_cnn().eval(), (inputs[:2],)), inputs, task=Classification())
    model = pickle.loads(pickle.dumps(harden(subject, inputs).model))
    inputs[0, 0, 2, 3] = 1e30
    assert model(inputs).abs().max() < 20 < subject.model(inputs).abs().max()


class Text(nn.Module):
    def __init__(self, reads, norm_first):
        super().__init__()
        self.reads = reads
        self.embedding = nn.Embedding(20, 16)
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first)
        self.encoder = nn.TransformerEncoder(
            layer, 2, norm=nn.LayerNorm(16) if reads == "normed mean" else None
        )
        self.head = nn.Linear(16, 4)

    def forward(self, tokens):
        padded = None if self.reads == "unmasked" else tokens == 0
        hidden = self.encoder(self.embedding(tokens), src_key_padding_mask=padded)
        return self.head(hidden.mean(1) if "mean" in self.reads else hidden[:, 0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("reads", "norm_first"),
    [("unmasked", False), ("first", True), ("first", False), ("mean", False), ("normed mean", False)],
)
def test_an_encoder_is_hardened(reads, norm_first):
    torch.manual_seed(0)
    tokens = torch.randint(1, 20, (8, 7)) * (
        torch.arange(7) < torch.tensor([7, 3, 5, 2, 6, 7, 4, 3])[:, None]
    )
    subject = Subject(Text(reads, norm_first).eval(), tokens, task=Classification())
    fault = Corruption("encoder.layers.0.linear1", 3, lambda _: np.inf)
    assert not subject.outcome(0, fault).finite
    for options in ({}, {"sites": "encoder.layers.*.linear1"}):
        hardened = harden(subject, tokens, **options)
        with torch.no_grad():
            torch.testing.assert_close(hardened.model(tokens), subject.model(tokens))
        assert (hardened.fallback, hardened.outcome(0, fault).finite) == (None, True)


def test_a_language_model_whose_scores_are_all_negative_drops_a_huge_one():
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=40, n_embd=16, n_layer=1, n_head=2, tie_word_embeddings=False)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.lm_head.bias = nn.Parameter(torch.full((40,), -50.0))
    tokens = {"input_ids": torch.randint(40, (6, 5))}
    subject = Subject(model, tokens, task=Tokens())
    hardened = harden(subject, tokens)
    unlikely = int(model(**tokens).logits[0].max(0).values.argmin())
    fault = Corruption("lm_head.bias", unlikely, lambda _: 1e30)
    assert (subject.outcome(0, fault).failed, hardened.outcome(0, fault).failed) == (True, False)
    assert_executors_agree(hardened, count=100)


def test_a_keras_transformer_block_is_hardened():
    keras.utils.set_random_seed(0)
    given = keras.Input((5, 8))
    normed = keras.layers.LayerNormalization()(given)
    x = given + keras.layers.MultiHeadAttention(2, 4)(normed, normed)
    hidden = keras.layers.Dense(16, "gelu", name="up")(keras.layers.LayerNormalization()(x))
    x = keras.layers.GlobalAveragePooling1D()(x + keras.layers.Dense(8)(hidden))
    inputs = np.random.default_rng(0).normal(size=(12, 5, 8)).astype("f4")
    subject = Subject(keras.Model(given, keras.layers.Dense(3)(x)), inputs, task=Classification())
    fault = Corruption("up", 3, lambda _: np.nan)
    assert [each.outcome(0, fault).finite for each in (subject, harden(subject, inputs))] == [False, True]


@pytest.mark.parametrize("opset", [11, 13, 21])
def test_onnx_files_of_other_opsets_and_an_output_that_is_read_again(opset):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"]), helper.make_node("Softmax", ["y"], ["p"])]
    weights = {"w": np.eye(4, dtype="f4")}
    model = graph_of(nodes, {"x": [1, 4]}, {"y": [1, 4], "p": [1, 4]}, weights, opset=opset)
    inputs = np.random.default_rng(0).normal(size=(8, 4)).astype("f4")
    hardened = harden(Subject(model, inputs, task=Classification(output="p")), inputs)
    found = hardened.model(np.array([[0, 1e30, 1, 0]], "f4"))
    assert found["y"].tolist() == [[0, inputs.min(), 1, 0]]
    assert found["p"].argmax() == 2


def test_what_cannot_be_hardened_is_refused():
    shipped = shipped_in("torch")
    with pytest.raises(ValueError, match="has bounds already"):
        harden(shipped.hardened, shipped.calibration)
    with pytest.raises(ValueError, match="holds NaN"):
        harden(shipped.subject, shipped.calibration * np.nan)
    with pytest.raises(ValueError, match="margin must be"):
        harden(shipped.subject, shipped.calibration, margin=-1)
    with pytest.raises(ValueError, match="would drop the monitor's flag"):
        harden(Subject(tiny_ssd(), scenes(3), task=Detection()), scenes(3), monitor=True)
    with pytest.raises(ValueError, match="this is a false alarm"):
        run_campaign(Subject(shipped.monitored.model, shipped.twin.inputs * 100, class_names=NAMES), trials=1)


def test_bounds_that_change_clean_answers_are_refused(shipped):
    for monitor in (False, True):
        with pytest.raises(ValueError, match=r"change or flag \d+ of the subject's 24 answers"):
            harden(shipped.subject, shipped.calibration / 100, monitor=monitor)


def test_a_monitor_whose_flag_cannot_arrive_is_refused():
    class Labelling(nn.Sequential):
        def forward(self, images):
            return super().forward(images).argmax(1)

    torch.manual_seed(0)
    images = torch.randn(4, 2, 5, 5)
    model = Labelling(nn.Conv2d(2, 4, 1), nn.ReLU(), nn.Conv2d(4, 3, 1)).eval()
    subject = Subject(model, images, task=Segmentation(), class_names=list("abc"))
    with pytest.raises(ValueError, match="would not reach the output"):
        harden(subject, images, monitor=True)


def test_a_flag_passes_a_max_pool_that_is_compiled():
    shipped = shipped_in("keras")
    inputs = shipped.twin.inputs.copy()
    inputs[:, 2, 3, 0] = 1e30
    compiled = tf.function(shipped.monitored.model, jit_compile=True)
    assert np.isnan(compiled(inputs)).all()


@pytest.fixture(scope="module")
def guarded():
    shipped = shipped_in("torch")
    campaign = run_campaign(shipped.monitored, trials=50)
    return shipped, SinkGuard(shipped.monitored, campaign)


def test_the_guard_computes_a_flagged_inference_again(guarded):
    shipped, guard = guarded
    strikes = iter([True])
    with shipped.monitored.inject(
        Corruption("conv1", 7, lambda values: 1e30 if next(strikes, False) else values)
    ):
        scores = guard(torch.tensor(shipped.twin.inputs))
    np.testing.assert_allclose(scores, numpy_cnn(IMAGES, WEIGHTS), atol=1e-5)
    assert guard.corrections == len(IMAGES)


def test_the_guard_tells_a_lasting_fault_from_an_odd_input(guarded):
    shipped, guard = guarded
    inputs = torch.tensor(shipped.twin.inputs[:2])
    assert guard(inputs * 1e6).isnan().all()
    positive = int(shipped.subject.model.conv1.bias.argmax())
    with (
        shipped.monitored.inject(BitFlip("conv1.bias", positive, 30)),
        pytest.raises(HardFaultError, match="flagged twice"),
    ):
        guard(inputs)


def test_what_a_guard_computes_again_is_corrected(guarded):
    shipped, guard = guarded
    campaign = run_campaign(shipped.monitored, trials=300, seed=1)
    alone, with_guard = (
        assess(campaign, hardware=HARDWARE, guard=each).outcomes()["estimate"] for each in (None, guard)
    )
    assert alone["corrected"] == with_guard["detected"] == 0
    assert with_guard["corrected"] >= alone["detected"] > 0
    coverage = assess(campaign, hardware=HARDWARE, guard=guard).diagnostic_coverage()["estimate"].item()
    assert coverage == pytest.approx(guard.evaluate(campaign).loc["caught", "estimate"])
    with pytest.raises(ValueError, match="hardened in another way"):
        assess(run_campaign(shipped.subject, trials=5, seed=1), hardware=HARDWARE, guard=guard)
