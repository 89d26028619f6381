"""The kinds of PyTorch model that break other injectors."""

import copy
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hooked import Net
from support import assert_executors_agree, random_trials, torch_cnn
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pytest_dnnfault import BitFlip, Subject, run_campaign


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def classifier(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(5))


def subject_of(model, *shape, inputs=None, **options):
    inputs = torch.randn(6, *shape) if inputs is None else inputs
    model.eval()(*(inputs if isinstance(inputs, tuple) else [inputs]))
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.running_mean.normal_()
            layer.bias.data.normal_()
    return Subject(model, inputs, **options)


def globbed(subject, target="activations"):
    return [site.name for site in subject.sites if site.target == target and not site.by_name_only]


def residual(m, x):
    x = m.stem(x)
    out = m.bn(m.conv(m.relu(x)))
    out += x
    return m.head(F.adaptive_avg_pool2d(m.relu(out), 1).view(x.size(0), -1))


def residual_net():
    layers = {"stem": nn.Conv2d(2, 4, 3), "conv": nn.Conv2d(4, 4, 3, padding=1), "bn": nn.BatchNorm2d(4)}
    return Net(residual, **layers, relu=nn.ReLU(inplace=True), head=nn.Linear(4, 3))


def branches(m, x):
    left, right = m.a(x).chunk(2, dim=1)
    joined = torch.cat([F.relu(left), m.b(right), x], 1)
    return m.head(F.max_pool2d(joined, 2)[:, 1:, :, 1:].flatten(1))


def gated(m, x):
    x = F.hardswish(m.a(x))
    return m.head((x * torch.sigmoid(m.b(x.mean((2, 3), keepdim=True)))).permute(0, 2, 3, 1)).mean((1, 2))


def sequence_first(m, x):
    x = m.a(x.transpose(0, 1))
    return m.head(m.rnn(m.attention(x, x, x)[0])[1][0][-1])


def folded(m, x):
    return m.head(F.gelu(m.a(x.reshape(x.shape[0] * 4, -1))).reshape(x.shape[0], -1))


def assigned(m, x):
    out = torch.zeros(len(x), 8)
    out[:, :4] = m.a(x)
    out += m.b(x)
    return out[torch.arange(len(x)), :]


MODELS = {
    "in-place residual": lambda: subject_of(residual_net(), 2, 9, 12),
    "branches and slices": lambda: subject_of(
        Net(branches, a=nn.Conv2d(2, 6, 3, padding=1), b=nn.Conv2d(3, 2, 1), head=nn.LazyLinear(4)), 2, 8, 10
    ),
    "squeeze and excite": lambda: subject_of(
        Net(gated, a=nn.Conv2d(2, 6, 3), b=nn.Conv2d(6, 6, 1), head=nn.Linear(6, 4)), 2, 8, 9
    ),
    "stride and dilation": lambda: subject_of(
        classifier(nn.Conv2d(2, 4, 3, (2, 1), (1, 3), (1, 2)), nn.ReLU(), nn.Conv2d(4, 4, 2, 3)), 2, 13, 10
    ),
    "groups": lambda: subject_of(
        classifier(nn.Conv2d(4, 4, 3, groups=4), nn.Conv2d(4, 8, 3, groups=4), nn.Conv2d(8, 4, 1, groups=2)),
        4,
        9,
        9,
    ),
    "same with an even kernel": lambda: subject_of(
        classifier(nn.Conv2d(2, 3, (4, 2), padding="same", dilation=(1, 3))), 2, 8, 9
    ),
    "reflect and constant padding": lambda: subject_of(
        classifier(
            nn.ConstantPad2d((2, -1, 0, 1), 0.5), nn.Conv2d(2, 3, 3, padding=2, padding_mode="reflect")
        ),
        2,
        8,
        9,
    ),
    "ceil mode": lambda: subject_of(
        classifier(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(2), nn.AvgPool2d(2, ceil_mode=True)),
        2,
        12,
        18,
    ),
    "conv1d": lambda: subject_of(
        classifier(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.PReLU(4), nn.MaxPool1d(2)), 2, 20
    ),
    "conv3d": lambda: subject_of(
        classifier(nn.Conv3d(1, 3, 2), nn.ReLU(), nn.MaxPool3d(2), nn.Conv3d(3, 2, 2)), 1, 5, 7, 6
    ),
    "linear on tokens": lambda: subject_of(
        classifier(nn.Linear(3, 130), nn.LayerNorm(130), nn.ReLU(), nn.Linear(130, 4)), 7, 3
    ),
    "wide and sparse": lambda: subject_of(
        classifier(nn.Conv2d(1, 130, 1), nn.ReLU(), nn.Conv2d(130, 130, 3, 2), nn.ReLU()), 1, 7, 7
    ),
    "embedding": lambda: subject_of(
        classifier(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Tanh()), inputs=torch.randint(9, (6, 5))
    ),
    "softmax scores": lambda: subject_of(
        nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 4), nn.Softmax(1)), 3
    ),
    "transformer": lambda: subject_of(
        classifier(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)), 5, 4
    ),
    "batch second": lambda: subject_of(
        Net(
            sequence_first,
            a=nn.Linear(3, 4),
            attention=nn.MultiheadAttention(4, 2),
            rnn=nn.LSTM(4, 4),
            head=nn.Linear(4, 3),
        ),
        5,
        3,
    ),
    "folded batch": lambda: subject_of(Net(folded, a=nn.Linear(3, 2), head=nn.Linear(8, 3)), 12),
    "assignment": lambda: subject_of(Net(assigned, a=nn.Linear(3, 4), b=nn.Linear(3, 8)), 3),
    "weight norm": lambda: subject_of(
        classifier(nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 3, 3))), 2, 6, 6
    ),
    "two inputs": lambda: subject_of(
        Net(lambda m, x, y: m.a(x) * m.b(y), a=nn.Linear(3, 4), b=nn.Linear(2, 4)),
        inputs=(torch.randn(6, 3), torch.randn(6, 2)),
    ),
    "channels last": lambda: subject_of(residual_net().to(memory_format=torch.channels_last), 2, 7, 7),
    "non-contiguous data": lambda: subject_of(
        residual_net(), inputs=torch.randn(6, 7, 16, 2)[:, :, ::2].permute(0, 3, 1, 2)
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("together", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_executors_agree(name, together):
    assert_executors_agree(MODELS[name](), together=together)


def test_repeated_modules_and_functions_are_sites():
    subject = subject_of(residual_net(), 2, 6, 6)
    assert globbed(subject) == [
        "stem",
        "relu#0",
        "conv",
        "bn",
        "add",
        "relu#1",
        "adaptive_avg_pool2d",
        "head",
    ]
    assert run_campaign(subject, sites="relu", trials=1).trials["site"].tolist() == ["relu#0", "relu#1"]
    with pytest.raises(ValueError, match="'relu#0', 'relu#1'"):
        subject.outcome(0, BitFlip("relu", 0, 0))


def test_a_glob_matches_each_tensor_once():
    model = nn.Sequential(
        nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.ReLU(), nn.Dropout())), nn.Identity(), nn.Linear(3, 2)
    )
    subject = subject_of(model, 3)
    assert globbed(subject) == ["0.0", "0.1.0", "2"]
    assert set(run_campaign(subject, sites=["0", "0.1.1"], trials=1).trials["site"]) == {"0", "0.1.1"}


@pytest.mark.parametrize(
    ("run", "site", "expected"),
    [
        (lambda m, x: x + 10 * m.keep(x), "keep", [-9, 22]),
        (lambda m, x: (y := x * 1) + 10 * m.keep(y) + 100 * y, "mul#0", [-111, 222]),
        (lambda m, x: [y := x * 1, early := y * 10, m.relu(y), y + early][-1], "relu", [9, 22]),
        (lambda m, x: m.keep(x) + 10 * m.keep(x), "keep#1", [-9, 22]),
        (lambda m, x: 10 * F.relu(x) + x, "relu()", [-9, 22]),
    ],
)
def test_a_flip_reaches_later_readers_and_nothing_before(run, site, expected):
    x = torch.tensor([[1.0, 2.0]])
    subject = Subject(Net(run, keep=nn.Identity(), relu=nn.ReLU(inplace=True)), x)
    with subject.inject(BitFlip(site, 0, 31)) as model:
        assert model(x).tolist() == [expected]
    assert subject.outcome(0, BitFlip(site, 0, 31)).damage == pytest.approx(
        np.arcsinh(expected[0] - expected[1])
    )
    assert x.tolist() == [[1, 2]]


def test_tied_weights_are_one_site_that_every_user_meets():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight = nn.Parameter(torch.tensor([[3.0, 1.0], [0.0, 1.0]]))
    subject = Subject(model, torch.ones(1, 2))
    assert globbed(subject, "weights") == ["0.weight"]
    # [[-3, 1], [0, 1]] applied twice to (1, 1) gives (7, 1).
    assert subject.outcome(0, BitFlip("1.weight", 0, 31)).damage == pytest.approx(np.arcsinh(1 - 7))


@pytest.mark.parametrize(
    "wrap",
    [lambda y: (y, y.sum()), lambda y: {"hidden": -y, "logits": y}, lambda y: SimpleNamespace(logits=y)],
)
def test_structured_outputs_and_named_inputs(wrap):
    subject = Subject(
        Net(lambda m, a, b: wrap(a - b)),
        {"b": torch.tensor([[0.0, 1, 0]]), "a": torch.tensor([[1.0, 3, 0]])},
        [1],
    )
    assert (subject.outcome(0).clean, subject.outcome(0, BitFlip("sub", 1, 31)).predicted) == (1, 0)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)])
def test_one_score_for_two_classes(ending):
    model = nn.Sequential(nn.Linear(1, 1), ending)
    model[0].weight.data[:], model[0].bias.data[:] = 1, 0
    trials = pd.DataFrame({"sample": [0, 1], "site": "0", "index": 0, "bit": 31})
    result = Subject(model, torch.tensor([[0.2], [-0.2]]), [1, 0]).replay(trials)
    assert (result["clean"].tolist(), result["predicted"].tolist()) == ([1, 0], [0, 1])


def test_one_score_of_unknown_meaning_needs_a_threshold():
    model = nn.Sequential(nn.Linear(1, 1), nn.Hardsigmoid())
    with pytest.raises(ValueError, match="Give Subject a threshold"):
        Subject(model, torch.ones(2, 1), [0, 1]).outcome(0)
    assert Subject(model, torch.ones(2, 1), threshold=1.5).outcome(0).clean == 0


def test_a_fault_redirects_control_flow_for_its_own_sample_only():
    model = Net(
        lambda m, x: m.up(x) if m.first(x).sum() > 0 else m.down(-x),
        first=nn.Identity(),
        up=nn.ReLU(),
        down=nn.Tanh(),
    )
    subject = Subject(model, torch.tensor([[1.0, 3.0], [1.0, 2.0], [-1.0, -2.0], [2.0, 1.0]]))
    assert "control flow depends on the data" in subject.fallback
    assert globbed(subject) == ["up", "down"]
    trials = pd.DataFrame(
        {"sample": [0, 1, 1], "site": ["first", "first", "down"], "index": [1, 0, 1], "bit": 31}
    )
    assert subject.replay(trials)["predicted"].tolist() == [0, 1, 1]
    assert "control flow" in run_campaign(subject, trials=8).fallback


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda m, x: m.a(x) / x.abs().max(), "mixes the samples"),
        (lambda m, x: m.a(x).softmax(0), "mix the samples"),
        (lambda m, x: torch.from_numpy(m.a(x).numpy() * 2), "control flow|outside PyTorch"),
        (lambda m, x: [y := m.a(x), y[:, 0].mul_(2), y][-1], "through a view"),
    ],
)
def test_models_that_cannot_be_captured_say_why(run, reason):
    subject = Subject(Net(run, a=nn.Linear(3, 3)), torch.randn(4, 3))
    assert pd.Series(subject.fallback).str.contains(reason).all()
    assert len(run_campaign(subject, sites="a", trials=8).trials) == 8


@pytest.mark.parametrize("wrap", [lambda m: torch.compile(m, backend="eager"), nn.DataParallel])
def test_wrapped_models_give_the_same_trials(wrap):
    model, x = torch_cnn().eval(), torch.randn(4, 2, 6, 8)
    wrapped = wrap(copy.deepcopy(model))
    wrapped(x)
    expected = run_campaign(Subject(model, x), trials=50).trials
    pd.testing.assert_frame_equal(run_campaign(Subject(wrapped, x), trials=50).trials, expected)


def test_a_training_model_is_judged_in_inference_mode_and_left_as_it_was():
    model, x = residual_net().train(), torch.randn(6, 2, 6, 6)
    model.stem.eval()
    state, expected = copy.deepcopy(model.state_dict()), copy.deepcopy(model).eval()(x).argmax(1)
    subject = Subject(model, x)
    assert run_campaign(subject, trials=20).evidence.clean.tolist() == expected.tolist()
    with subject.inject(BitFlip("bn", 0, 0)) as faulty:
        faulty(x)
    assert (model.training, model.bn.training, model.stem.training) == (True, True, False)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "fields", "tolerance", "overflow"),
    [
        (torch.float16, (10, 15), 2e-2, 1e3),
        (torch.bfloat16, (7, 15), 1e-1, 1e30),
        (torch.float64, (52, 63), 1e-9, 1e300),
    ],
)
def test_other_floats_are_flipped_in_their_own_storage(dtype, fields, tolerance, overflow):
    subject = Subject(torch_cnn().to(dtype), torch.full((4, 2, 6, 8), 1.5) + torch.arange(4).view(4, 1, 1, 1))
    assert set(run_campaign(subject, bits="exponent", trials=200).trials["bit"]) == set(range(*fields))
    trials = pd.DataFrame({"sample": 0, "site": "input", "index": 0, "bit": [fields[0] - 1, *fields]})
    assert subject.replay(trials)["after"].tolist() == [1.0, 0.75, -1.5]
    assert_executors_agree(subject, tolerance=tolerance, overflow=overflow)


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_model_is_flipped_in_its_integers():
    from torch.ao import quantization

    x = torch.randn(8, 2, 6, 8)
    model = nn.Sequential(quantization.QuantStub(), torch_cnn(), quantization.DeQuantStub()).eval()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    model = quantization.prepare(model)
    model(x)
    model = quantization.convert(model)
    subject, clean = Subject(model, x), model(x)
    dtypes = {site.name: site.dtype for site in subject.sites}
    assert not list(model.parameters())
    assert (dtypes["1.conv1"], dtypes["1.conv1.weight"], dtypes["1.conv1.bias"]) == (
        "uint8",
        "int8",
        "float32",
    )

    with subject.inject(BitFlip("1.out", 1, 3)) as faulty:
        np.testing.assert_allclose((faulty(x) - clean).abs()[:, 1], 8 * model[1].out.scale, rtol=1e-4)
    stored = model[1].dense.weight().int_repr().flatten()
    with subject.inject(BitFlip("1.dense.weight", 5, 6)):
        assert (model[1].dense.weight().int_repr().flatten() ^ stored).tolist() == [0] * 5 + [64] + [0] * 570
    assert_executors_agree(subject)
    assert run_campaign(subject, sites="*.weight", target="weights", trials=20).trials["bit"].max() == 7
    assert torch.equal(model(x), clean)
    with pytest.raises(ValueError, match="uint8 has no exponent bits"):
        run_campaign(subject, bits="exponent")


def test_every_form_of_data_gives_the_same_trials_and_spares_the_random_state():
    model, x, y = torch_cnn(), torch.randn(11, 2, 6, 8), torch.randint(4, (11,))
    dataset = TensorDataset(x, y)
    expected = run_campaign(Subject(model, x, y), trials=40)
    states = torch.get_rng_state(), np.random.get_state()[1].copy()
    for data in (
        (x.numpy(), y.tolist()),
        (x, F.one_hot(y, 4)),
        (dataset,),
        (DataLoader(dataset, 4),),
        (DataLoader(dataset, 3, shuffle=True, drop_last=True),),
    ):
        campaign = run_campaign(Subject(model, *data), trials=40)
        pd.testing.assert_frame_equal(campaign.trials, expected.trials)
        pd.testing.assert_frame_equal(campaign.accuracy("class"), expected.accuracy("class"))
    assert torch.equal(states[0], torch.get_rng_state())
    np.testing.assert_array_equal(states[1], np.random.get_state()[1])


@pytest.mark.parametrize("batch", [1, 2, "dynamic"])
def test_an_exported_file_gives_the_same_outcomes(tmp_path, batch):
    subject = subject_of(residual_net(), 2, 6, 6)
    x = torch.from_numpy(subject.samples.take(range(6)).arrays[0])
    shapes = {"args": (({0: torch.export.Dim.DYNAMIC},))} if batch == "dynamic" else None
    program = torch.export.export(subject.model, (x if shapes else x[:batch],), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    exported = Subject(tmp_path / "model.pt2", x)
    trials = random_trials(subject, 300)
    assert exported.fallback is None
    assert exported.replay(trials)["predicted"].tolist() == subject.replay(trials)["predicted"].tolist()


def test_a_model_built_and_judged_under_inference_mode():
    with torch.inference_mode():
        assert_executors_agree(Subject(residual_net(), torch.randn(4, 2, 6, 6)), 100)
