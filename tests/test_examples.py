"""The example projects pass, and their gates reject worse models."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
WORSE_MODELS = """

@pytest.fixture(scope="session", params=["untrained", "fragile"])
def model(request):
    if request.param == "untrained":
        return digits.build()
    # The same answers from tiny activations, which almost any exponent flip makes huge.
    model = digits.train()
    model.features[0].weight.data *= 2.0**-100
    model.features[0].bias.data *= 2.0**-100
    model.features[3].weight.data *= 2.0**100
    return model
"""


def run_gates(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "--fault-campaign", "-rA", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def copy_of(name, tmp_path):
    return shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns(".*", "__pycache__"))


def test_the_pytorch_example_passes(tmp_path):
    done = run_gates(copy_of("example_project", tmp_path))
    assert done.returncode == 0, done.stdout
    assert "PASSED no less trustworthy" in done.stdout


def test_the_keras_example_passes_without_torch(tmp_path):
    (folder := copy_of("example_project", tmp_path) / "keras_digits").joinpath("conftest.py").write_text(
        "import sys\ndef pytest_unconfigure(): assert 'torch' not in sys.modules"
    )
    done = run_gates(folder, ".")
    assert (done.returncode, "3 passed" in done.stdout) == (0, True), done.stdout + done.stderr


def test_the_release_gates_reject_an_untrained_and_a_more_fragile_model(tmp_path):
    conftest = copy_of("example_project", tmp_path) / "tests" / "conftest.py"
    conftest.write_text(conftest.read_text() + WORSE_MODELS)
    lines = run_gates(
        conftest.parents[1], "tests/test_release.py", "-k", "without_faults or most_flips"
    ).stdout
    assert "FAILED tests/test_release.py::test_reads_digits_without_faults[untrained]" in lines
    assert "PASSED tests/test_release.py::test_reads_digits_without_faults[fragile]" in lines
    assert "FAILED tests/test_release.py::test_most_flips_are_harmless[fragile]" in lines


FRAGILE_DRIVING = """

def made_fragile(model, first, second):
    # The same answers from tiny activations, which almost any exponent flip makes huge.
    first.weight.data *= 2.0**-100
    first.bias.data *= 2.0**-100
    second.weight.data *= 2.0**100
    return model


@pytest.fixture(scope="session")
def detector_model():
    model = detector.train()
    return made_fragile(model, model.features[0], model.features[2])


@pytest.fixture(scope="session")
def steering_model():
    model = steering.train()
    return made_fragile(model, model.features[0], model.features[2])
"""


def test_the_driving_gates_reject_more_fragile_models(tmp_path):
    tests = copy_of("example_project", tmp_path) / "tests" / "test_driving.py"
    tests.write_text(tests.read_text() + FRAGILE_DRIVING)
    lines = run_gates(tests.parents[1], tests).stdout.splitlines()
    verdicts = [line.split()[:2] for line in lines if line.startswith(("PASSED tests/", "FAILED tests/"))]
    assert len(verdicts) == 5
    assert all((verdict == "PASSED") == test.endswith("without_faults") for verdict, test in verdicts), (
        verdicts
    )
