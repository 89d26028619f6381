"""Models on a CUDA device, against hooks on that device. Convolutions there round to TF32 by default."""

import copy
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from blobs import federation, weak_model
from detectors import RawHead, hooked_outputs, images, layer_sites, random_trials, raw_head_failed
from detectors import decode as decode_on_cpu
from hooked import module_sites, own_answers, own_outcomes, reader, three_classes
from support import Twins, assert_executors_agree, torch_cnn

from pytest_dnnfault import (
    BitFlip,
    Detection,
    Regression,
    SinkGuard,
    Subject,
    harden,
    run_campaign,
    run_repair,
)

DEVICE = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def _without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def calibrated(name):
    """Random weights give vanishing activations until batch norm has seen data."""
    import timm

    model = timm.create_model(name, num_classes=10).to(DEVICE).train()
    for _ in range(30):
        model(torch.randn(8, 3, 64, 64, device=DEVICE))
    return model.eval()


@pytest.mark.usefixtures("_without_tf32")
def test_the_executors_agree():
    assert_executors_agree(Subject(torch_cnn().to(DEVICE), Twins("torch").inputs))


@pytest.mark.usefixtures("_without_tf32")
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_small_100", "convnext_atto"])
def test_the_executors_agree_on_published_models(name):
    assert_executors_agree(Subject(calibrated(name), torch.randn(2, 3, 64, 64)), 100)


@pytest.mark.parametrize("target", ["activations", "weights"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_campaign_stays_fast_and_gives_the_outcomes_of_own_hooks(dtype, target):
    model = calibrated("resnet18").to(dtype)
    inputs = torch.randn(4, 3, 64, 64, device=DEVICE, dtype=dtype)
    subject = Subject(model, inputs)
    sites = module_sites(subject) if target == "activations" else "*"
    campaign = run_campaign(subject, sites=sites, target=target, trials=10)
    trials = campaign.trials.sample(400, random_state=0)

    assert campaign.fallback is None
    assert campaign.trials["failed"].any()
    assert (trials["predicted"] != own_outcomes(model, inputs, trials)).mean() <= 0.01


@pytest.mark.usefixtures("_without_tf32")
def test_a_detector_fails_where_own_hooks_do():
    def on_cpu(outputs):
        return {name: tensor.cpu() for name, tensor in outputs.items()}

    model, inputs = RawHead().to(DEVICE), images().to(DEVICE)
    subject = Subject(model, inputs, task=Detection(lambda outputs: decode_on_cpu(on_cpu(outputs))))
    trials = subject.replay(random_trials(subject, layer_sites(subject), 500))
    own = [raw_head_failed(*map(on_cpu, pair)) for pair in hooked_outputs(model, inputs, trials)]
    assert trials["failed"].any()
    assert trials["failed"].tolist() == own


def test_tf32_does_not_refute_a_model_whose_sums_cancel():
    subject = Subject(RawHead().to(DEVICE), images(), task=Regression(0.5, output="kinds"))
    assert run_campaign(subject, trials=200).fallback is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_is_refused():
    subject = Subject(reader().to(DEVICE), *three_classes())
    workers = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    with workers, pytest.raises(RuntimeError, match="CUDA does not survive a fork"):
        run_campaign(subject, trials=10, executor=workers)


def test_inject_strikes_and_restores():
    model, (inputs, _) = reader().to(DEVICE), three_classes()
    inputs = inputs.to(DEVICE)
    own = copy.deepcopy(model)
    own[0].weight.data[0, 0] *= -1
    with torch.no_grad():
        clean = model(inputs)
        with Subject(model, inputs).inject(BitFlip("0.weight", 0, 31), BitFlip("2", 1, 31)):
            faulty = model(inputs)
        assert torch.equal(faulty, own(inputs) * torch.tensor([1, -1, 1], device=DEVICE))
        assert torch.equal(model(inputs), clean)


def test_the_remedies_keep_the_clean_answers():
    model, inputs = torch_cnn().to(DEVICE).eval(), torch.tensor(Twins("torch").inputs, device=DEVICE)
    subject = Subject(model, inputs)
    campaign = run_campaign(subject, trials=3000)
    hardened = harden(subject, inputs)
    rates = [
        each.failure_rate()["estimate"].item() for each in (campaign, run_campaign(hardened, trials=3000))
    ]
    guarded = SinkGuard(subject, campaign, classes=[0, 1])(inputs)

    assert rates[1] < rates[0]
    assert own_answers(hardened.model, inputs) == own_answers(model, inputs)
    assert guarded.device == inputs.device
    assert guarded.argmax(1).tolist() == own_answers(model, inputs)


def test_a_repair_gains_as_on_the_cpu():
    on_device, on_cpu = (
        run_repair(federation(weak_model().to(device)), rounds=3, encrypt=False) for device in (DEVICE, "cpu")
    )
    on_device.assert_gain(0.1)
    assert next(on_device.model.parameters()).device.type == DEVICE
    np.testing.assert_allclose(on_device.after.accuracy, on_cpu.after.accuracy, atol=0.02)


def test_the_seed_covers_dropout_and_anchored_batch_norm_runs():
    model = torch.nn.Sequential(torch.nn.Dropout(0.3), *weak_model(batch_norm=True)).to(DEVICE)
    weights = []
    for other_seed in (1, 2):
        torch.manual_seed(other_seed)
        state = torch.cuda.get_rng_state()
        weights.append(run_repair(federation(model), rounds=2, encrypt=False).model[1].weight)
        assert torch.equal(state, torch.cuda.get_rng_state())
    torch.testing.assert_close(*weights)
    assert not torch.equal(weights[0], model[1].weight)
