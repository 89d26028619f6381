"""PT2E programs and weight-only quantization: flips strike the stored integers and their scales."""

import copy
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hooked import flip, reader, three_classes
from onnx_files import cnn, images, random_trials
from torch import fx, nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import pytest_dnnfault
from pytest_dnnfault import BitFlip, Classification, Federation, Subject, harden, run_campaign, run_repair

TASK = Classification()
INPUTS = torch.from_numpy(images())


@pytest.fixture(scope="module")
def program():
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    prepared = prepare_pt2e(torch.export.export(cnn(), (INPUTS[:1],)).module(), quantizer)
    for sample in INPUTS:
        prepared(sample[None])
    return convert_pt2e(prepared)


class Flipping(fx.Interpreter):
    """Runs the program's own graph, with a flip in a quantization's result, in its scale, or in a weight."""

    def __init__(self, program, site, index, bit):
        super().__init__(program)
        self.site = site
        self.place = (index, bit)
        made = [node for node in program.graph.nodes if ".quantize_per_tensor" in str(node.target)]
        self.layers = {node: f"quantized.{node.args[0].name}" for node in made}

    def flipped(self, tensor):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        flip(tensor.view(-1), *self.place)
        return tensor

    def run_node(self, node):
        if "quantize_per_tensor" in str(node.target):
            values, scale, zero_point, *rest = self.fetch_args_kwargs_from_env(node)[0]
            layer = self.layers.get(node) or self.layers[node.args[0]]
            if self.site == f"{layer}.scale":
                scale = self.flipped(torch.tensor(scale)).item()
            if self.site == f"{layer}.zero_point":
                zero_point = self.flipped(torch.tensor(zero_point, dtype=rest[-1])).item()
            result = node.target(values, scale, zero_point, *rest)
        else:
            result = super().run_node(node)
        return self.flipped(result) if self.site in (self.layers.get(node), node.target) else result


@pytest.mark.parametrize("target", ["activations", "weights"])
def test_outcomes_equal_those_of_the_programs_own_graph(program, target):
    subject = Subject(program, INPUTS, task=TASK)
    trials = random_trials(subject, 500, target)
    trials = subject.replay(trials[trials["site"].str.contains(r"quantized\.|_|bias")])
    trials = trials[trials["site"].str.startswith("quantized.") | (target == "weights")]
    with torch.no_grad():
        expected = [
            Flipping(program, site, index, bit).run(INPUTS[[sample]]).numpy().argmax()
            for sample, site, index, bit in trials[["sample", "site", "index", "bit"]].itertuples(index=False)
        ]
    assert subject.fallback is None
    assert trials["failed"].any()
    assert trials["predicted"].tolist() == expected


def test_globs_select_what_a_device_stores(program):
    subject = Subject(program, INPUTS, task=TASK)
    campaign = run_campaign(subject, trials=5)
    kinds = {site.kind: site.dtype for site in campaign.evidence.setting.sites}
    assert kinds["Quantize"] == "uint8"
    assert not any(kind.startswith(("dequantize", "relu")) for kind in kinds)
    assert campaign.coverage == 1
    weights = {site.name: site.dtype for site in subject.sites if site.target == "weights"}
    assert (weights["_frozen_param0"], weights["quantized.relu.scale"]) == ("int8", "float32")
    with pytest.raises(ValueError, match="activations are integers"):
        harden(subject, INPUTS)


def test_a_saved_program_needs_no_import_and_gives_the_same(program, tmp_path):
    torch.export.save(torch.export.export(program, (INPUTS[:1],)), tmp_path / "int8.pt2")
    np.save(tmp_path / "inputs.npy", images())
    script = """
import numpy as np
from pytest_dnnfault import *
campaign = run_campaign(Subject("int8.pt2", np.load("inputs.npy"), task=Classification()), trials=100)
print(campaign.fallback, campaign.trials["predicted"].tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    live = run_campaign(Subject(program, INPUTS, task=TASK), trials=100)
    assert done.stdout.strip() == f"None {live.trials['predicted'].tolist()}", done.stderr


def test_programs_travel_to_workers_unchanged(program):
    for model in (program, torch.export.export(cnn(), (INPUTS[:2],))):
        examiner = Subject(model, INPUTS, task=TASK).examiner
        assert pickle.loads(pickle.dumps(examiner)).current().identity == examiner.current().identity


def test_an_exported_program_can_be_hardened():
    subject = Subject(torch.export.export(cnn(), (INPUTS[:2],)), INPUTS, task=TASK)
    hardened = harden(subject, INPUTS, sites=[site.name for site in subject.sites if site.kind == "ReLU"])
    assert any(subject.outcome(0, BitFlip("0", index, 30)).failed for index in range(20))
    assert not any(hardened.outcome(0, BitFlip("0", index, 30)).failed for index in range(20))


def test_an_exported_program_cannot_be_repaired():
    data = three_classes()
    with pytest.raises(ValueError, match="Repair the module that it was exported from"):
        run_repair(Federation(torch.export.export(reader(), (data[0][:2],)), [data], data), encrypt=False)


def test_weight_only_quantization():
    inputs, labels = three_classes(12)
    model = reader()
    quantize_(model, Int8WeightOnlyConfig())
    subject = Subject(model, inputs, labels)
    weights = {site.name: site.dtype for site in subject.sites if site.target == "weights"}
    assert (weights["0.weight.qdata"], weights["0.weight.scale"]) == ("int8", "float32")
    assert "0.weight" not in weights

    trials = run_campaign(subject, target="weights", sites="*.weight.*", trials=100).trials
    expected = []
    for sample, site, index, bit in trials[["sample", "site", "index", "bit"]].itertuples(index=False):
        faulty = copy.deepcopy(model)
        flip(getattr(faulty[int(site[0])].weight, site.rpartition(".")[2]), index, bit)
        expected.append(faulty(inputs[[sample]]).detach().numpy().argmax())
    assert trials["failed"].any()
    assert trials["predicted"].tolist() == expected
    activations = run_campaign(subject, trials=300).trials
    assert (activations["predicted"] == subject.replay(activations, plain=True)["predicted"]).all()
    assert subject.fallback is None


@pytest.mark.filterwarnings("ignore")
def test_the_observers_of_quantization_aware_training_rest():
    from torch.ao import quantization

    inputs, labels = three_classes()
    model = nn.Sequential(quantization.QuantStub(), *reader(), quantization.DeQuantStub()).train()
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)(inputs)
    before = copy.deepcopy(model.eval().state_dict())
    assert run_campaign(Subject(model, 3 * inputs, labels), trials=8).accuracy()["estimate"].item() > 0.9
    assert all(torch.equal(values, before[name]) for name, values in model.state_dict().items())


def test_one_file_alone_uses_the_deprecated_tensors():
    api = r"\.(is_quantized|int_repr|qscheme|q_\w+|_weight_bias|set_weight_bias)\b|torch\.qu?int|backends\.quantized"
    source = Path(pytest_dnnfault.__file__).parent
    assert [path.name for path in source.rglob("*.py") if re.search(api, path.read_text())] == [
        "deprecated_int8.py"
    ]
