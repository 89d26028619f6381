"""The experiment of Morozov et al. at reduced size: sinks by layer, and misclassification against p."""

from pathlib import Path

import models
import numpy as np
from matplotlib.figure import Figure
from speed import sites_of

from pytest_dnnfault import Subject, run_campaign

RUNS = {"signs": (2000, 100_000), "vgg16": (60, 1200)}


def class_names(name, data):
    if name == "signs":
        return list(np.load(data / "gtsrb.npz")["class_names"])
    return (data / "imagenet" / "classes.txt").read_text().splitlines()


def experiment(name, data, axes):
    samples, trials = RUNS[name]
    subject = Subject(*models.load(name, data, samples), class_names=class_names(name, data))
    sites = [site.name for site in sites_of(name, subject)]
    campaign = run_campaign(subject, sites=sites, trials=trials, cache=models.CACHE)
    campaign.save(models.CACHE / f"{name}.npz")
    sinks, rates = campaign.sinks(), campaign.failure_rate("site")["estimate"]
    print(name, campaign, campaign.accuracy(), sep="\n")
    for site in sites:
        own = sinks[sinks["site"] == site]
        found = [
            f"{c} ({subject.classes.number(c)}) {s:.0%}, {n:.0%} NaN"
            for c, s, n in own[["class", "share", "nonfinite"]].values
        ]
        print(f"{site}: fails {rates[site]:.2%}; {'; '.join(found)}")

    # As in the paper, p is per layer.
    ps = np.geomspace(1e-7, 1 / len(sites), 25)
    curves, worst = campaign.sweep(ps), campaign.network(ps[0]).weakest(5)
    for label, curve in curves.groupby("class"):
        style = {"label": str(label), "zorder": 3} if label in worst else {"color": "0.8", "linewidth": 0.6}
        axes.loglog(ps, 1 - curve["estimate"], **style)
    axes.set(title=name, xlabel="p, per layer", ylabel="1 - trustworthiness")
    axes.legend(fontsize="small")
    print((1 - campaign.network(1e-4).trustworthiness()["estimate"]).describe(), worst, flush=True)


if __name__ == "__main__":
    parser = models.parser(__doc__)
    parser.add_argument("--figure", type=Path, default=Path("misclassification.png"))
    options = parser.parse_args()
    figure = Figure((11, 4), layout="constrained")
    for model, panel in zip(RUNS, figure.subplots(1, 2), strict=True):
        experiment(model, options.data, panel)
    figure.savefig(options.figure, dpi=90)
