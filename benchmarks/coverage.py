"""How often the bounds miss a known truth, in simulated campaigns with lopsided sites and rare failures."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from simulation import designs, simulate, simulate_precision

ALPHAS = (0.05, 0.01, 0.001)
# How many failures the largest site expects in its first stage.
RARE = (0.03, 1, 3, 5, 8)
PRECISION = 0.2


def measure(runs):
    rng = np.random.default_rng(0)
    for rare in RARE:
        for design, sites in designs(rare).items():
            found = simulate(sites, ALPHAS, runs, rng)
            for alpha in ALPHAS:
                found["precision", alpha] = simulate_precision(sites, alpha, PRECISION, runs, rng)
            for (use, alpha), (lower, upper) in found.items():
                yield {
                    "use": use,
                    "confidence": 1 - alpha,
                    "design": design,
                    "rare": rare,
                    "lower": 100 * lower / runs,
                    "upper": 100 * upper / runs,
                    "either": 100 * (lower + upper) / runs,
                }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=40_000, help="campaigns for each design")
    table = pd.DataFrame(measure(parser.parse_args().runs))
    print(f"Percent of runs that missed, in the worst of {len(RARE) * len(designs(1))} designs:")
    print(table.groupby(["use", "confidence"])[["lower", "upper", "either"]].max().to_string())
    print("The designs whose upper bound missed most:")
    print(table.loc[table.groupby(["use", "confidence"])["upper"].idxmax()].to_string(index=False))
