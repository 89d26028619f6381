"""What gates and baselines cost through pytest, with defaults, in forward passes an image.

    python benchmarks/gates.py --data FOLDER

Each row is a pytest run of its own, with an empty cache. Its cost is the time of the test, with its fixtures and
the witness, over the time of one batched forward pass on all images in the same process. Loading is left out.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import models
import pytest
import torch

from pytest_dnnfault import PerInference, Subject

_JOB = "DNNFAULT_BENCHMARK"
_BATCH = 16
_BASELINE = "--fault-baseline=baseline.json"
# Each row's test, target and options. The check has another seed, as a changed model would have other trials.
RUNS = {
    "Accuracy, trustworthiness and sinks": ("test_gates", 5, []),
    "Writing a baseline": ("test_release", 25, [_BASELINE, "--fault-baseline-update"]),
    "Checking it": ("test_release", 25, [_BASELINE, "--fault-seed=1"]),
}
P = PerInference(0.001)


def forward_seconds(model, images):
    with torch.inference_mode():
        model(images[:_BATCH])
        started = time.perf_counter()
        for batch in images.split(_BATCH):
            model(batch)
    return time.perf_counter() - started


@pytest.fixture
def fault_subject():
    """Times all that follows it, up to its teardown."""
    job = json.loads(os.environ[_JOB])
    model, images, labels = models.load(job["model"], Path(job["data"]), job["images"])
    before = forward_seconds(model, images)
    started = time.perf_counter()
    yield Subject(model, images, labels)
    seconds = time.perf_counter() - started
    forward = (before + forward_seconds(model, images)) / 2
    Path("times.json").write_text(json.dumps({"seconds": seconds, "forward": forward}))


def test_gates(fault_campaign):
    fault_campaign.assert_accuracy(0.5)
    fault_campaign.assert_trustworthy(0.99, p=P, classes="present")
    # Last, because a model that has not been hardened has sinks. A failure is a verdict too.
    fault_campaign.assert_no_sinks()


def test_release(fault_campaign):
    """Gates every class that has a sample, which is the most that a baseline can be asked to compare."""
    fault_campaign.assert_trustworthy(0.99, p=P, classes="present")


def measure(folder, job, test, options):
    command = [sys.executable, "-m", "pytest", f"{Path(__file__).resolve()}::{test}", "-q", "--cache-clear"]
    command += [
        "-o",
        f"cache_dir={folder / 'cache'}",
        "--fault-campaign",
        "--fault-report=report.json",
        *options,
    ]
    environment = {**os.environ, _JOB: json.dumps(job)}
    (folder / "times.json").unlink(missing_ok=True)
    run = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    if not (folder / "times.json").exists():
        sys.exit(run.stdout)
    return json.loads((folder / "times.json").read_text()), json.loads((folder / "report.json").read_text())


def main():
    parser = models.parser(__doc__)
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--images", type=int, default=250)
    parser.add_argument("--rows", type=int, default=len(RUNS), help="run only the first so many")
    parser.add_argument("options", nargs="*", help="further options for pytest, after --")
    given = parser.parse_args()
    job = {"model": given.model, "data": str(given.data.resolve()), "images": given.images}
    print("| Run | Forward passes an image | Target | Trials an image | Seconds | Verdicts |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for title, (test, target, options) in list(RUNS.items())[: given.rows]:
            times, report = measure(Path(folder), job, test, [*options, *given.options])
            trials = sum(campaign["trials"] / campaign["samples"] for campaign in report["campaigns"])
            verdicts = ", ".join(f"{gate['gate']} {gate['status']}" for gate in report["gates"])
            passes = times["seconds"] / times["forward"]
            cells = [title, f"{passes:.1f}", target, f"{trials:,.0f}", f"{times['seconds']:.0f}", verdicts]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
