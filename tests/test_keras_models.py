"""The kinds of Keras model that break other injectors."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers
from support import Twins, assert_executors_agree, cnn_arrays, keras_cnn, random_trials

from pytest_dnnfault import BitFlip, Classification, Subject, injecttf2_options, run_campaign


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


def data(*shape):
    return np.random.default_rng(0).normal(size=(6, *shape)).astype("f4")


def sequential(shape, *stack, inputs=None):
    inputs = data(*shape) if inputs is None else inputs
    first = keras.Input(shape, dtype=inputs.dtype.name)
    return Subject(keras.Sequential([first, *stack, layers.Flatten(), layers.Dense(4)]), inputs)


def globbed(subject):
    return [site.name for site in subject.sites if site.target == "activations" and not site.by_name_only]


def nested():
    inner = keras.Sequential(
        [layers.Conv2D(3, 3, padding="same", activation="relu", name="conv")], name="inner"
    )
    x = image = keras.Input((7, 9, 3), name="image")
    shared = layers.Conv2D(3, 1, name="shared")
    x = layers.Concatenate(name="join")([shared(inner(x)) + x, keras.ops.relu(shared(x))])
    x = layers.GlobalAveragePooling2D(name="mean")(layers.BatchNormalization(name="norm")(x[:, 1:]))
    return Subject(keras.Model(image, layers.Dense(4, activation="softmax", name="out")(x)), data(7, 9, 3))


def two_inputs():
    a, b = keras.Input((3,), name="a"), keras.Input((2,), name="b")
    hidden = layers.Dense(4)(a) * layers.Dense(4)(b)
    model = keras.Model({"b": b, "a": a}, {"hidden": hidden, "logits": layers.Dense(3)(hidden)})
    return Subject(model, {"b": data(2), "a": data(3)}, task=Classification(output="logits"))


class Block(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = layers.Dense(3, name="dense")

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        return x + self.dense(x)


MODELS = {
    "nested, shared and branching": nested,
    "two inputs and outputs": two_inputs,
    "strides and even kernels": lambda: sequential(
        (11, 14, 2),
        layers.Conv2D(3, (4, 2), 2, "same", activation="relu"),
        layers.Conv2D(3, 2, padding="same", dilation_rate=2),
    ),
    "pools and padding": lambda: sequential(
        (9, 12, 2),
        layers.ZeroPadding2D(((0, 1), (2, 0))),
        layers.MaxPooling2D(3, 2, "same"),
        layers.AveragePooling2D(2),
        layers.AveragePooling2D(2, padding="same"),
    ),
    "depthwise and groups": lambda: sequential(
        (8, 8, 4),
        layers.DepthwiseConv2D(3, 2, "same"),
        layers.ReLU(6),
        layers.SeparableConv2D(4, 2),
        layers.Conv2D(4, 1, groups=2),
    ),
    "conv1d": lambda: sequential(
        (12, 2), layers.Conv1D(3, 3, padding="causal"), layers.MaxPooling1D(), layers.Permute((2, 1))
    ),
    "conv3d": lambda: sequential((5, 6, 5, 1), layers.Conv3D(3, 2, activation="tanh"), layers.MaxPooling3D()),
    "wide tokens": lambda: sequential(
        (5, 3), layers.Dense(130, activation="gelu"), layers.LayerNormalization(), layers.Dense(130)
    ),
    "masked embedding": lambda: sequential(
        (5,),
        layers.Embedding(9, 4, mask_zero=True),
        layers.GlobalAveragePooling1D(),
        inputs=np.arange(30).reshape(6, 5) % 7,
    ),
    "custom layers": lambda: sequential(
        (3,), Block(), layers.Lambda(lambda x: x * 2), layers.Rescaling(0.5, 1)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_executors_agree(name):
    subject = MODELS[name]()
    assert_executors_agree(subject, 150)
    assert_executors_agree(subject, 40, together=2)


def test_nested_and_shared_layers_have_paths_and_numbers():
    subject = nested()
    named = [name for name in globbed(subject) if not name.startswith(("add", "relu"))]
    assert sorted(named) == ["inner/conv", "join", "mean", "norm", "out", "shared#0", "shared#1"]
    assert len(globbed(subject)) == 9
    assert {"inner", "image", subject.model.get_layer("out").kernel.path} <= {
        site.name for site in subject.sites
    }


def test_sites_inside_custom_layers_are_reported_as_plain():
    campaign = run_campaign(sequential((3,), Block(name="block")), trials=20)
    assert "'block/dense'" in campaign.fallback


def test_the_same_faults_give_the_same_outcomes_as_in_pytorch():
    ours, theirs = Twins("keras"), Twins("torch")
    sites = [site for site in ours.subject.sites if site.target == "activations" and site.name != "flatten"]
    trials, shapes = (
        random_trials(ours.subject, 20_000, sites=sites),
        {site.name: site.shape for site in sites},
    )
    mapped = trials.groupby("site")["index"].transform(
        lambda index: theirs.own_index(shapes[index.name], index.to_numpy())
    )
    first, second = ours.subject.replay(trials), theirs.subject.replay(trials.assign(index=mapped))
    differ = first["predicted"] != second["predicted"]
    # The frameworks' own pooling treats NaN differently, and their sums overflow in another order.
    assert not differ[first["after"].abs() < 1e37].any()
    assert (first["clean"] != first["predicted"]).mean() > 0.05


def test_predict_meets_a_fault_and_forgets_it():
    subject, images = Subject(keras_cnn(), cnn_arrays()[0]), cnn_arrays()[0]
    clean = subject.model.predict(images, verbose=0)
    with subject.inject(BitFlip("out", 1, 31)) as model:
        traced = tf.function(model)
        for faulty in (model.predict(images, batch_size=7, verbose=0), model(images), traced(images)):
            np.testing.assert_allclose(faulty, clean * [1, -1, 1, 1], atol=1e-5)
    for afterwards in (model.predict(images, verbose=0), traced(images)):
        np.testing.assert_allclose(afterwards, clean, atol=1e-5)


class Subclassed(keras.Model):
    def __init__(self, branch):
        super().__init__()
        self.first, self.branch = layers.Activation("tanh", name="first"), branch

    def call(self, x):
        y = self.first(x)
        return -x if self.branch and tf.reduce_sum(y) < 0 else x + y


@pytest.mark.parametrize(
    ("branch", "reason", "expected"), [(False, "subclassed", [0, 1]), (True, "control flow", [0, 1])]
)
def test_subclassed_models_run_on_the_plain_executor(branch, reason, expected):
    subject = Subject(Subclassed(branch), np.array([[0.5, 0.6], [0.1, 0.9]]))
    trials = pd.DataFrame({"sample": [0, 1], "site": "first", "index": [1, 0], "bit": 31})
    assert reason in subject.fallback
    assert subject.replay(trials)["predicted"].tolist() == expected


@pytest.mark.parametrize(
    ("policy", "dtype"), [("mixed_float16", "float16"), ("bfloat16", "bfloat16"), ("float64", "float64")]
)
def test_other_floats(policy, dtype):
    stack = [
        layers.Conv2D(3, 3, activation="relu", dtype=policy, name="conv"),
        layers.Flatten(dtype=policy),
        layers.Dense(4, dtype=policy),
    ]
    subject = Subject(keras.Sequential([keras.Input((5, 5, 1)), *stack]), data(5, 5, 1))
    assert next(site.dtype for site in subject.sites if site.name == "conv") == dtype
    assert_executors_agree(subject, 100, tolerance=0.05, overflow=1e3)


def test_int8_weights():
    subject = sequential((8,), layers.Dense(8, name="hidden"))
    subject.model.quantize("int8")
    kernel = subject.model.get_layer("hidden")._kernel
    stored = kernel.numpy().ravel()
    with subject.inject(BitFlip(kernel.path, 3, 7)):
        assert (kernel.numpy().ravel() ^ stored).tolist() == [0, 0, 0, -128] + [0] * 60
    assert_executors_agree(subject, 100, tolerance=0.05)


def test_one_sigmoid_score():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, "sigmoid", kernel_initializer="ones")])
    subject = Subject(model, np.array([[0.2], [-0.2]]), [1, 0])
    assert run_campaign(subject, trials=1).evidence.clean.tolist() == [1, 0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_files_load_without_running_their_code(tmp_path, suffix):
    model, images = keras_cnn(), cnn_arrays()[0]
    model.save(path := tmp_path / f"model{suffix}")
    expected = run_campaign(Subject(model, images), trials=30).trials
    pd.testing.assert_frame_equal(run_campaign(Subject(path, images), trials=30).trials, expected)

    keras.Sequential([keras.Input((3,)), layers.Lambda(lambda x: x * 2)]).save(path)
    with pytest.raises(ValueError, match="without running code"):
        Subject(str(path), data(3))


def test_tf_data_batched_or_not():
    model, images, labels = keras_cnn(), cnn_arrays()[0], np.arange(24) % 4
    expected = run_campaign(Subject(model, images, labels), trials=30)
    dataset = tf.data.Dataset.from_tensor_slices((images, labels))
    for form in (dataset, dataset.batch(5), dataset.batch(8, drop_remainder=True).prefetch(1)):
        campaign = run_campaign(Subject(model, form), trials=30)
        pd.testing.assert_frame_equal(campaign.trials, expected.trials)
        pd.testing.assert_frame_equal(campaign.accuracy(), expected.accuracy())
    with pytest.raises(ValueError, match="repeats for ever"):
        Subject(model, dataset.repeat())


INJECTTF2 = """\
inject_layer:
  layer_name: input
  fault_type: BitFlip
  bit_flip_type: SpecificBit
  bit_number: 31
  probability: 1e-2
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_injecttf2_file_configures_a_campaign_and_its_p(tmp_path, encoding):
    (path := tmp_path / "config.yml").write_text(INJECTTF2, encoding, newline="\r\n")
    options = injecttf2_options(path)
    campaign = run_campaign(Subject(keras_cnn(), cnn_arrays()[0]), **options, trials=30)
    assert (set(campaign.trials["site"]), campaign.network(options.p).total) == ({"input"}, 0.01)
    assert campaign.trials["after"].tolist() == (-campaign.trials["before"]).tolist()
    path.write_text(INJECTTF2.replace("SpecificBit", "RandomBit"))
    assert injecttf2_options(path)["bits"] is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("layer_name", "layername", "Did you mean 'layer_name'"),
        ("inject_layer", "inject_layers", "Did you mean 'inject_layer'"),
        ("BitFlip", "Bitflip", "Did you mean 'BitFlip'"),
        ("SpecificBit", "Specific", "Did you mean 'SpecificBit'"),
        ("31", "32", "nearest valid value is 31"),
        ("  bit_number: 31\n", "", "bit_number needs a number"),
        ("1e-2", "0,01", "probability needs a number"),
        ("1e-2", "1\n  probability: 0", "more than once"),
        (INJECTTF2, "", "Expected the keys"),
    ],
)
def test_mistakes_in_an_injecttf2_file(tmp_path, old, new, message):
    (path := tmp_path / "config.yml").write_text(INJECTTF2.replace(old, new))
    with pytest.raises(ValueError, match=message):
        injecttf2_options(path)


def test_several_inputs_as_a_list():
    a, b = keras.Input((3,)), keras.Input((3,))
    subject = Subject(keras.Model([a, b], a - b), [data(3), 2 * data(3)])
    assert [subject.outcome(n).clean for n in range(len(subject))] == data(3).argmin(1).tolist()


def test_channels_first():
    """On a CPU, Keras compiles such a convolution for every batch size, so this test keeps to a few."""
    stack = layers.Conv2D(3, 3, data_format="channels_first"), layers.BatchNormalization(axis=1)
    subject = sequential((2, 6, 8), *stack)
    assert_executors_agree(
        subject, 100, sites=[site for site in subject.sites if site.target == "activations"]
    )
