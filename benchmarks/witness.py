"""What the witness costs in a default campaign: its clean passes, and its share of the remaining time."""

import time
from collections import Counter
from functools import wraps

import models

from pytest_dnnfault import Subject, run_campaign
from pytest_dnnfault.subject.identity import Identity
from pytest_dnnfault.witness.witness import Witness

# Each model with its number of samples, and the stages to run.
RUNS = {
    "signs": (2000, 3),
    "resnet18": (64, 2),
    "resnet18:weights": (16, 1),
    "vgg16": (24, 2),
    "mobilenetv3": (64, 2),
    "distilbert": (48, 1),
    "keras-signs": (2000, 3),
}
spent = Counter()


def timed(owner, name, account):
    real = getattr(owner, name)

    @wraps(real)
    def run(*arguments):
        started = time.perf_counter()
        try:
            return real(*arguments)
        finally:
            spent[account] += time.perf_counter() - started
            if account == "clean":
                spent["clean samples"] += len(arguments[1])

    setattr(owner, name, run)


def measure(row, data):
    name, _, target = row.partition(":")
    count, stages = RUNS.get(row, (8, 1))
    subject = Subject(*models.load(name, data, count))
    spent.clear()
    started = time.perf_counter()
    campaign = run_campaign(subject, target=target or "activations")
    campaign.stages.ensure(stages)
    trials = len(campaign.so_far().evidence.trials)
    total = time.perf_counter() - started
    share = (spent["trials"] + spent["identity"]) / (total - spent["clean"])
    print(
        f"{row}: {trials:,} trials in {total:.1f} s; {spent['clean samples'] / len(subject):.2f} passes a sample "
        f"({spent['clean']:.1f} s), replayed trials {spent['trials']:.2f} s and identity {spent['identity']:.2f} s, "
        f"together {share:.1%} of the rest; fallback: {campaign.fallback}",
        flush=True,
    )


if __name__ == "__main__":
    parser = models.parser(__doc__)
    parser.add_argument(
        "rows", nargs="*", default=list(RUNS), help="also any timm or keras.applications name"
    )
    options = parser.parse_args()
    timed(Witness, "ask", "clean")
    timed(Witness, "confirm", "trials")
    timed(Witness, "confirm_all", "trials")
    timed(Identity, "of", "identity")
    for each in options.rows:
        measure(each, options.data)
