"""How often the bounds miss a known truth, in simulated campaigns with lopsided sites and rare failures."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import simulated_strata
from simulation import LOOKS, designs, simulate, simulate_precision

ALPHAS = (0.05, 0.01, 0.001)
# How many failures the largest site expects in its first stage.
RARE = (0.03, 1, 3, 5, 8)
PRECISION = 0.2


def rows(found, design, runs):
    for (use, alpha), (lower, upper) in found.items():
        yield {
            "use": use,
            "confidence": 1 - alpha,
            "design": design,
            "lower": 100 * lower / runs,
            "upper": 100 * upper / runs,
            "either": 100 * (lower + upper) / runs,
        }


def weighted(runs):
    rng = np.random.default_rng(0)
    for rare in RARE:
        for design, sites in designs(rare).items():
            found = simulate(sites, ALPHAS, runs, rng)
            for alpha in ALPHAS:
                found["precision", alpha] = simulate_precision(sites, alpha, PRECISION, runs, rng)
            yield from rows(found, f"{design} ({rare} failures)", runs)


def stratified(runs):
    rng = np.random.default_rng(0)
    for design, sites in simulated_strata.DESIGNS.items():
        yield from rows(simulated_strata.simulate(sites, ALPHAS, runs, rng, LOOKS, PRECISION), design, runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=40_000, help="campaigns for each design")
    parser.add_argument("--only", choices=["weighted", "stratified"], help="one of the two sets of designs")
    options = parser.parse_args()
    for measure in (weighted, stratified):
        if options.only in (None, measure.__name__):
            table = pd.DataFrame(measure(options.runs))
            by_use = table.groupby(["use", "confidence"])
            print(f"Percent of runs that missed, in the worst of {table['design'].nunique()} designs:")
            print(by_use[["lower", "upper", "either"]].max().to_string())
            print("The designs whose upper bound missed most:")
            print(table.loc[by_use["upper"].idxmax()].to_string(index=False))
