"""Faults land in Keras models and leave nothing behind, and the adapter knows what a model computes."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers
from support import assert_executors_agree, flipped

from pytest_dnnfault import BitFlip, Classification, Subject, run_campaign
from pytest_dnnfault.backends.keras.adapter import KerasAdapter, returned
from pytest_dnnfault.data.samples import Batch

X = np.random.default_rng(0).normal(size=(8, 4)).astype("f4")
SEQUENCES = np.random.default_rng(1).normal(size=(8, 3, 4)).astype("f4")
SIGN = 31
SCORES = Classification(output="scores")


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


def stack(*front, shape=(4,), **options):
    return keras.Sequential([keras.Input(shape, **options), *front, layers.Dense(3, name="out")])


def adapter_of(model, inputs=X, output=None):
    batch = Batch((inputs,))
    return KerasAdapter(model, batch[[0, -1]], lambda: (batch[[row]] for row in range(len(batch))), output)


def globbed(subject):
    return {site.name for site in subject.sites if not site.by_name_only}


class Custom(keras.Layer):
    """Runs `code(self, x)`, and keeps its input's shape."""

    def __init__(self, code, **attributes):
        super().__init__(name="custom")
        self.code = code
        for name, value in attributes.items():
            setattr(self, name, value)

    def build(self, shape):
        pass

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.code(self, x)


def normalized():
    norm = layers.Normalization(name="norm")
    norm.adapt(X * 2 + 1)
    return stack(norm), norm


@pytest.mark.parametrize("plain", [False, True])
def test_faults_in_adapted_statistics_land_and_are_withdrawn(plain):
    model, norm = normalized()
    mean, variance = norm.adapt_mean.numpy(), norm.adapt_variance.numpy()
    kernel, bias = model.get_layer("out").get_weights()
    clean = model(X).numpy()
    subject = Subject(model, X, plain=plain)
    mean[2] = flipped(mean[2], 30)
    expected = ((X - mean) / np.sqrt(variance) @ kernel + bias).argmax(1)
    fault = BitFlip(norm.adapt_mean.path, 2, 30)
    assert (expected != clean.argmax(1)).any()
    assert [subject.outcome(sample, fault).predicted for sample in range(8)] == expected.tolist()
    serve = tf.function(model)
    serve(X)
    model.predict(X, verbose=0)
    with subject.inject(fault):
        for faulty in (model(X), serve(X), model.predict(X, verbose=0)):
            assert np.argmax(faulty, 1).tolist() == expected.tolist()
    np.testing.assert_array_equal(model(X), clean)


def test_a_variable_that_is_only_copied_takes_no_fault_and_its_copy_is_uncovered():
    layer = Custom(lambda self, x: x * self.copy)
    layer.gain = layer.add_weight((4,), name="gain")
    layer.copy = layer.gain.numpy()
    adapter = adapter_of(stack(layer))
    assert layer.gain.path not in globbed(adapter)
    with pytest.raises(ValueError, match=layer.gain.path):
        Subject(adapter.model, X).outcome(0, BitFlip(layer.gain.path, 0, 30))
    assert [(each.name, each.target, each.bits) for each in adapter.uncovered] == [("custom", "weights", 128)]


def test_inner_values_and_integer_variables_are_uncovered():
    layer = Custom(lambda self, x: tf.gather(tf.tanh(x) * 2, self.order, axis=1))
    layer.order = layer.add_weight((4,), "zeros", "int32", name="order")
    found = {(each.name, each.target): each.bits for each in adapter_of(stack(layer)).uncovered}
    assert found == {("custom", "activations"): 2 * 4 * 32, (layer.order.path, "weights"): 4 * 32}
    ordinary = stack(layers.Dense(4, "relu"), layers.BatchNormalization(), layers.Lambda(lambda x: x * 2))
    assert adapter_of(ordinary).uncovered == []


def test_the_steps_of_an_rnn_and_the_inside_of_attention_are_uncovered():
    x = keras.Input((3, 4))
    attended = layers.MultiHeadAttention(2, 2, name="attention")(x, x)
    adapter = adapter_of(keras.Model(x, layers.LSTM(3, name="lstm")(attended)), SEQUENCES)
    bits = {each.name: each.bits for each in adapter.uncovered}
    assert bits["attention"] >= 32 * (3 * 3 * 4 + 2 * 3 * 3)
    assert bits["lstm"] >= 32 * 3 * 4 * 3


class Compiled(keras.Layer):
    def __init__(self):
        super().__init__(name="block")
        self.hidden = layers.Dense(4, name="hidden")
        self.gain = 1.0

    def build(self, shape):
        self.hidden.build(shape)

    def compute_output_shape(self, shape):
        return shape

    @tf.function
    def call(self, x):
        return tf.tanh(self.hidden(x)) * self.gain


def test_functions_that_were_traced_earlier_meet_faults():
    model = keras.Sequential([keras.Input((4,)), Compiled()])
    serve = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec((None, 4))])
    clean = serve(X).numpy()
    with Subject(model, X).inject(BitFlip("block/hidden", 1, SIGN)):
        for faulty in (model(X), serve(X), serve(X.tolist())):
            np.testing.assert_allclose(faulty, clean * [1, -1, 1, 1], atol=1e-6)
    np.testing.assert_array_equal(serve(X), clean)


def test_a_function_whose_graph_is_out_of_date_is_refused():
    model = stack(block := Compiled())
    model(X[:2])
    block.gain = -1.0
    with pytest.raises(ValueError, match="changed after the function was traced"):
        adapter_of(model)


def test_inner_layers_and_models_meet_faults_on_every_direct_call():
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(4, name="dense")], name="inner")
    model = stack(inner)
    clean = inner(X).numpy()
    with Subject(model, X).inject(BitFlip("inner/dense", 0, SIGN)):
        model(inputs=X)
        for call in (inner, inner, inner.layers[0]):
            np.testing.assert_array_equal(call(X), clean * [-1, 1, 1, 1])


def test_a_direct_call_of_a_shared_layer_is_ambiguous():
    shared = layers.Dense(4, name="shared")
    x = keras.Input((4,))
    subject = Subject(keras.Model(x, shared(shared(x))), X)
    with (
        pytest.raises(ValueError, match="one of several calls"),
        subject.inject(BitFlip("shared#1", 0, SIGN)),
    ):
        shared(X)


class TwoHeads(keras.Model):
    def __init__(self):
        super().__init__()
        self.body = layers.Activation("tanh", name="body")
        self.box = layers.Dense(4, name="box")
        self.score = layers.Dense(1, "sigmoid", name="score")

    def call(self, x):
        hidden = self.body(x)
        return {"boxes": self.box(hidden), "scores": self.score(hidden)[..., 0]}


def test_an_input_without_a_batch_axis_is_refused():
    model = TwoHeads()
    with (
        pytest.raises(ValueError, match="batch axis"),
        Subject(model, X, task=SCORES).inject(BitFlip("body", 1, SIGN)),
    ):
        model(X[0])


def two_heads():
    x = keras.Input((4,))
    hidden = layers.Activation("tanh", name="body")(x)
    score = layers.Dense(1, "sigmoid", name="score")(hidden)
    return keras.Model(x, {"boxes": layers.Dense(4, name="box")(hidden), "scores": score})


@pytest.mark.parametrize("build", [two_heads, TwoHeads])
@pytest.mark.parametrize(
    ("output", "head", "last_step"), [(None, "score", "sigmoid"), ("boxes", "box", "linear")]
)
def test_sites_and_the_last_step_follow_the_chosen_output(build, output, head, last_step):
    model = build()
    adapter = adapter_of(model, output=output)
    assert globbed(adapter) == {"body", head, *(weight.path for weight in model.get_layer(head).weights)}
    assert {"box", "score"} <= {site.name for site in adapter.sites}
    assert adapter.last_step == last_step
    np.testing.assert_array_equal(
        adapter.outputs(Batch((X,))), returned(model, Batch((X,)))[output or "scores"]
    )


@pytest.mark.parametrize(
    ("code", "last_step"),
    [
        (tf.sigmoid, "sigmoid"),
        (tf.tanh, "other"),
        (lambda x: tf.sigmoid(x) * 2, "other"),
        (tf.identity, "linear"),
    ],
)
def test_the_last_step_is_the_last_operation(code, last_step):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1), layers.Lambda(code), layers.Flatten()])
    assert adapter_of(model).last_step == last_step


def test_a_weight_that_another_layer_reads_strikes_there_too():
    first = layers.Dense(4)
    subject = Subject(stack(first, layers.Lambda(lambda x: tf.matmul(x, first.kernel), (4,))), X)
    assert_executors_agree(subject, 100)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_quantized_kernels_and_scales_are_sites(mode):
    model = stack()
    model.quantize(mode)
    adapter = adapter_of(model)
    assert {"out/kernel", "out/kernel_scale"} <= {name.partition("/")[2] for name in globbed(adapter)}
    assert adapter.uncovered == []


def test_variables_that_go_straight_into_an_operation_are_sites():
    def code(self, x):
        return tf.raw_ops.AddN(inputs=[tf.raw_ops.Mul(x=x, y=self.gain.value), x]) + self.shift

    layer = Custom(code)
    layer.gain = layer.add_weight((4,))
    layer.shift = layer.add_weight((4,))
    adapter = adapter_of(stack(layer))
    assert {layer.gain.path, layer.shift.path} <= globbed(adapter)
    before = adapter.computation()
    layer.gain.assign(X[0])
    assert adapter.computation() == before


def test_lora_weights_are_sites():
    model = stack(dense := layers.Dense(4))
    dense.enable_lora(2)
    dense.lora_kernel_b.assign(X[:2])
    subject = Subject(model, X)
    assert {weight.path for weight in model.weights} <= globbed(subject)
    assert_executors_agree(subject, 100)


def test_an_output_whose_first_axis_is_not_the_batch_is_no_site():
    pair = layers.Lambda(lambda x: tf.stack([x, -x * 2]), name="pair")
    x = keras.Input((4,))
    adapter = adapter_of(keras.Model(x, keras.ops.max(pair(x), axis=0)))
    assert "pair" not in [site.name for site in adapter.sites]
    assert "pair" in [each.name for each in adapter.uncovered]


@pytest.mark.parametrize(
    "code",
    [
        lambda self, x: self.drop(x, training=True),
        lambda self, x: x + 1e-30 * tf.random.normal([4]),
        lambda self, x: x + 1e-30 * keras.random.normal([4]),
        lambda self, x: x + 1e-30 * np.random.rand(),
    ],
)
def test_a_random_model_is_found_though_its_scores_repeat(code):
    model = stack(Custom(code, drop=layers.Dropout(1e-6)))
    np.testing.assert_array_equal(model(X), model(X))
    with pytest.raises(ValueError, match="not deterministic"):
        adapter_of(model)


def test_randomness_that_cannot_change_the_scores_is_accepted():
    def code(self, x):
        self.drop(x, training=True)
        return x + keras.random.normal([4], seed=1)

    augmented = [layers.Reshape((2, 2, 1)), layers.RandomRotation(0.3), layers.Flatten()]
    assert Subject(stack(*augmented, Custom(code, drop=layers.Dropout(0.5))), X).fallback is None


def test_bytes_reach_a_subclassed_model_as_bytes():
    class Scales(keras.Model):
        def call(self, x):
            return tf.image.convert_image_dtype(x, "float32")

    pixels = np.arange(32, dtype="u1").reshape(8, 4)
    np.testing.assert_allclose(
        adapter_of(Scales(), pixels).outputs(Batch((pixels,))), pixels / 255, rtol=1e-6
    )


def test_a_fault_does_not_reach_other_trials_through_a_range_check_on_the_batch():
    check = Custom(lambda self, x: tf.where(tf.reduce_max(tf.abs(x)) > 1e6, 0.0, x))
    subject = Subject(stack(layers.Identity(name="first"), check), X)
    clean = np.argmax(subject.model(X), 1)
    trials = pd.DataFrame({"sample": range(8), "site": "first", "index": 0, "bit": [30] + [0] * 7})
    assert clean[1:].any()
    assert subject.replay(trials)["predicted"].tolist() == [0, *clean[1:]]
    assert "other samples in its batch" in subject.fallback


def remembering(self, x):
    self.peak.assign(tf.maximum(self.peak, tf.reduce_max(x)))
    self.seen.append(1)
    self.last = x
    return x


def test_what_passes_store_is_put_back():
    layer = Custom(remembering, seen=[], last=None)
    layer.peak = layer.add_weight((), "zeros", trainable=False)
    model = stack(layers.Dense(4, name="first"), layer)
    run_campaign(Subject(model, X), sites="first", bits=30, trials=20)
    adapter = adapter_of(model)
    with adapter.preserved():
        model(X)
        assert layer.peak.numpy() > 0
    assert (layer.peak.numpy(), layer.seen, layer.last) == (0, [], None)


def test_each_sample_meets_a_stateful_rnn_in_the_same_state():
    model = stack(rnn := layers.GRU(3, stateful=True), shape=(3, 4), batch_size=1)
    model(SEQUENCES[:1])
    state = rnn.states[0].numpy()
    expected = []
    for sample in SEQUENCES:
        expected.append(model(sample[None])[0])
        rnn.states[0].assign(state)
    batch = Batch((SEQUENCES,))
    np.testing.assert_array_equal(adapter_of(model, SEQUENCES).outputs(batch), expected)
    np.testing.assert_array_equal(returned(model, batch), expected)
    run_campaign(Subject(model, SEQUENCES), trials=5)
    np.testing.assert_array_equal(rnn.states[0], state)
    with pytest.raises(ValueError, match="batch_size=1"):
        adapter_of(stack(layers.GRU(3, stateful=True), shape=(3, 4), batch_size=2), SEQUENCES)


GAIN = 1.0


def editable():
    """A model, and an edit of each kind of thing that it computes with."""
    closed = [1.0]

    class Layer(Custom):
        shared = 1.0

        def helper(self, x):
            return x

    def code(self, x):
        x = tf.cond(tf.reduce_sum(x) > 1e9, lambda: x * self.rare, lambda: x)
        return self.frozen(self.helper(x)) * self._private * self.shared * self.array * self.loose * closed[0]

    def frozen(gain):
        function = tf.function(lambda x: tf.clip_by_value(x, -gain, gain))
        return function.get_concrete_function(tf.TensorSpec((None, 4)))

    array = np.ones(4, "f4")
    layer = Layer(code, _private=1.0, rare=1.0, array=array, loose=tf.Variable(1.0), frozen=frozen(1e9))
    model = stack(layer, scaled := layers.Lambda(lambda x: x * GAIN))
    return model, [
        lambda: setattr(layer, "_private", 2.0),
        lambda: setattr(layer, "rare", 2.0),
        lambda: setattr(Layer, "shared", 2.0),
        lambda: setattr(Layer, "helper", lambda self, x: -x),
        lambda: setattr(layer, "frozen", frozen(1e8)),
        lambda: array.put(3, 2),
        lambda: layer.loose.assign(2.0),
        lambda: closed.insert(0, 2.0),
        lambda: globals().update(GAIN=GAIN + 1),
        lambda: setattr(scaled, "function", lambda x: x / GAIN),
    ]


def builtin():
    model = stack(relu := layers.ReLU(1e9), norm := layers.BatchNormalization(), dense := layers.Dense(4))
    return model, [
        lambda: setattr(relu, "max_value", 1e8),
        lambda: setattr(norm, "epsilon", 1e-4),
        lambda: setattr(dense, "activation", keras.activations.tanh),
        lambda: setattr(dense, "dtype_policy", "mixed_float16"),
        lambda: setattr(relu, "call", lambda x: x),
        lambda: model.add(layers.ReLU()),
    ]


@pytest.mark.parametrize("build", [editable, builtin])
def test_every_edit_changes_the_computation_and_nothing_else_does(build):
    model, edits = build()
    adapter = adapter_of(model)
    first = adapter.computation()
    assert first.complete
    assert adapter_of(build()[0]).computation() == first
    digests = {first.digest}
    for edit in edits:
        edit()
        digests.add(adapter.computation().digest)
    assert len(digests) == 1 + len(edits)


def test_a_layer_replaced_by_an_equal_one_still_meets_faults():
    model = TwoHeads()
    subject = Subject(model, X, task=SCORES)
    assert "body" in globbed(subject)
    clean = model(X)["scores"]
    model._tracker.unlock()
    model.body = layers.Activation("tanh", name="other")
    with subject.inject(BitFlip("other", 0, SIGN)):
        assert not np.allclose(model(X)["scores"], clean)


def test_a_training_call_under_a_fault_leaves_no_statistics():
    model = stack(layers.Dense(4, name="first"), norm := layers.BatchNormalization())
    with Subject(model, X).inject(BitFlip("first", 0, 30)):
        model(X, training=True)
    assert norm.moving_mean.numpy().tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize(
    "code",
    [
        lambda self, x: x if np.asarray(x).max() < 1e9 else -x,
        lambda self, x: tf.ensure_shape(tf.numpy_function(np.tanh, [x], "float32"), x.shape),
    ],
)
def test_code_that_cannot_be_seen_makes_the_computation_incomplete(code):
    adapter = adapter_of(stack(layers.Dense(4, name="first"), Custom(code)))
    assert not adapter.computation().complete
    assert "first" in globbed(adapter)


def digests():
    models = [builtin()[0], stack(Compiled(), layers.Reshape((2, 2)), layers.LSTM(2))]
    return " ".join(adapter_of(model).computation().digest for model in models)


def test_the_computation_is_the_same_in_another_process():
    code = "import test_keras_faults; print(test_keras_faults.digests())"
    run = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        check=True,
    )
    assert run.stdout.strip() == digests()
