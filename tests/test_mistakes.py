"""Mistakes fail loudly, naming the cause and the nearest valid value."""

import numpy as np
import pandas as pd
import pytest
import torch
from support import NAMES

from pytest_dnnfault import BitFlip, PerInference, StuckAt, Subject, run_campaign


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": "conv7"}, r"No site matches 'conv7'.*Did you mean 'conv\d'"),
        ({"sites": ["conv*", "poool*"]}, r"No site matches 'poool\*'.*Did you mean 'pool'"),
        ({"sites": "dro*"}, "exact name only: 'drop'"),
        ({"sites": []}, "sites is empty"),
        ({"trails": 5}, "Unknown option 'trails'. Did you mean 'trials'"),
        ({"target": "weight"}, "Did you mean 'weights'"),
        ({"fault": "stuck-at-2"}, "Did you mean 'stuck-at-[01]'"),
        ({"sampling": "unifrom"}, "Did you mean 'uniform'"),
        ({"bits": "exponents"}, "Did you mean 'exponent'"),
        ({"bits": [3, 32]}, "nearest valid value is 31"),
        ({"bits": []}, "bits is empty"),
        ({"trials": 0}, "nearest valid value is 1"),
        ({"trials": 10**12}, "out of range"),
        ({"trials": 5, "precision": 0.1}, "cannot go with precision"),
        ({"trials": 5, "sampling": "exhaustive"}, "takes no trials"),
        ({"bits": "sign", "bits_per_fault": 2}, "nearest valid value is 1"),
        ({"faults_per_trial": 2, "sampling": "guided"}, "Use 'uniform'"),
        ({"nonfinite": "detect"}, "Did you mean 'detected'"),
        ({"confidence": 95}, "from 0 to 1"),
    ],
)
def test_campaign_options(subject, options, message):
    with pytest.raises(ValueError, match=message):
        run_campaign(subject, **options)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (BitFlip("otu", 0, 0), "Did you mean 'out'"),
        (BitFlip("out", 4, 0), "index at 'out'.*nearest valid value is 3"),
        (BitFlip("out", 0, 32), "bit at 'out'.*nearest valid value is 31"),
    ],
)
def test_faults(subject, fault, message):
    with pytest.raises(ValueError, match=message):
        subject.outcome(0, fault)
    with pytest.raises(ValueError, match=message):
        subject.replay(pd.DataFrame([{"sample": 0, **vars(fault)}]))


def test_malformed_faults():
    with pytest.raises(ValueError, match="nearest valid value is 0"):
        BitFlip("a", -1, 0)
    with pytest.raises(ValueError, match="nearest valid value is 1"):
        StuckAt("a", 0, 0, 2)
    with pytest.raises(TypeError, match="whole number"):
        BitFlip("a", 1.5, 0)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"sample": [24, 0]}, "nearest valid value is 23"),
        ({"index": [0, 0.5]}, "row 1 has"),
        ({"site": ["out", None]}, "empty in row 1"),
        ({"fault": ["flip", "flop"]}, "Did you mean 'flip'"),
        ({"trial": [7, 7]}, "Trial 7 has several samples"),
    ],
)
def test_trial_tables(subject, columns, message):
    with pytest.raises(ValueError, match=message):
        subject.replay(pd.DataFrame({"sample": [0, 1], "site": "out", "index": 0, "bit": 0, **columns}))


def test_gate_arguments(subject):
    campaign, p = run_campaign(subject, trials=10), PerInference(0.01)
    with pytest.raises(ValueError, match=r"Unknown class 'Cat'. Did you mean 'cat'"):
        campaign.assert_trustworthy(0.5, p=p, classes=["Cat"])
    with pytest.raises(ValueError, match="classes is empty"):
        campaign.assert_no_sinks(classes=[])
    with pytest.raises(ValueError, match="no threshold for 'dog'"):
        campaign.assert_trustworthy({"cat": 0.5}, p=p, classes=["dog"])
    with pytest.raises(ValueError, match=r"adds up to 8 .* largest valid value is 0.125"):
        campaign.network(1.0)
    with pytest.raises(ValueError, match="judge no fault"):
        campaign.assert_trustworthy(0.5, p=0)
    with pytest.raises(ValueError, match="from 0 to 1"):
        campaign.assert_failure_rate(float("nan"))


def test_data(twin):
    model = twin.subject.model
    with pytest.raises(ValueError, match="data is empty"):
        Subject(model, twin.inputs[:0])
    with pytest.raises(ValueError, match="24 samples but 23 labels"):
        Subject(model, twin.inputs, twin.labels[1:])
    with pytest.raises(ValueError, match="4 classes, but class_names has 3"):
        run_campaign(Subject(model, twin.inputs, class_names=NAMES[1:]))
    with pytest.raises(ValueError, match="A label is 4"):
        run_campaign(Subject(model, twin.inputs, twin.labels + 1))
    with pytest.raises(ValueError, match="needs the true labels"):
        run_campaign(Subject(model, twin.inputs), trials=1).assert_accuracy(0.5)


def test_a_clean_output_that_holds_nan():
    inputs = np.ones((9, 3), "f4")
    inputs[6, 1] = np.nan
    with pytest.raises(ValueError, match="sample 6 holds NaN"):
        run_campaign(Subject(torch.nn.Linear(3, 2), inputs), trials=1)


def test_a_model_that_is_not_deterministic(twin):
    class Noisy(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.dropout(super().forward(x), training=True)

    if twin.is_torch:
        model = Noisy(3, 20)
    else:
        import keras

        # Keras 3.12 overrules a `training=True` that is given while the graph is built.
        class AlwaysDrops(keras.layers.Dropout):
            def call(self, x):
                return super().call(x, training=True)

        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(20), AlwaysDrops(0.5)])
    with pytest.raises(ValueError, match="not deterministic"):
        run_campaign(Subject(model, np.ones((4, 3))))


def test_things_that_are_no_classifier():
    with pytest.raises(TypeError, match=r"must be a torch.nn.Module"):
        Subject(lambda x: x, np.ones((2, 3)))
    with pytest.raises(ValueError, match="one score per class"):
        run_campaign(Subject(torch.nn.Linear(3, 2), np.ones((2, 5, 3))))
    with pytest.raises(FileNotFoundError, match="no model file"):
        Subject("missing.pt2", np.ones((2, 3)))
