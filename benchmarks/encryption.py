"""One round of a ResNet-18 repair with its control, on two clients and one core, encrypted and plain. Linux only."""

import argparse
import hashlib
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import timm
import torch
from federated import load

from pytest_dnnfault import Federation, run_repair


def resized(images, labels, size):
    return torch.nn.functional.interpolate(images, size), labels.clone()


def run(folder, samples, size, encrypt):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    (images, labels), test = load(folder, "cifar10")
    clients = [
        resized(images[own][:samples], labels[own][:samples], size) for own in (labels < 5, labels >= 5)
    ]
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    federation = Federation(model, clients, resized(test[0][:500], test[1][:500], size))
    del images, test
    started = time.perf_counter()
    repair = run_repair(federation, rounds=1, encrypt=encrypt)
    seconds = time.perf_counter() - started
    sent = sum(cost.bytes_sent for cost in repair.costs.values())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    weights = hashlib.sha256(torch.nn.utils.parameters_to_vector(repair.model.parameters()).detach().numpy())
    return (
        f"{seconds:.1f} s, {sent / 1e6:,.0f} MB sent, a peak of {peak / 1e9:.2f} GB; "
        f"{repair.before.accuracy:.1%} to {repair.after.accuracy:.1%}, weights {weights.hexdigest()[:8]}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder with cifar10.npz")
    parser.add_argument("--samples", type=int, default=320, help="for each client")
    parser.add_argument("--size", type=int, default=32, help="of the images, in pixels")
    options = parser.parse_args()
    for encrypt in (True, False):
        # A process for each, so that each has its own peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures = pool.submit(run, options.data, options.samples, options.size, encrypt).result()
        print("encrypted:" if encrypt else "plain:", figures, flush=True)
