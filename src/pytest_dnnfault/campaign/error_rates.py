"""Accuracy against a bit error rate over the weights."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from ..analysis.intervals import Estimate, Tally, alpha_of, weighted_sum
from ..engine.strikes import Strikes, weights_struck
from ..errors import check_choice, check_integer, check_probability
from ..faults import FLIP, KINDS
from ..formats import BitChoice
from ..progress import progress
from ..sites import WEIGHTS, Site, SiteChoice, select_sites
from .subject import Subject

_MOST_ERRORS = 20_000_000


def accuracy_under_errors(
    subject: Subject,
    rates: Iterable[float],
    *,
    sites: SiteChoice = "*",
    bits: BitChoice = None,
    fault: str = FLIP,
    repeats: int = 50,
    against: str = "labels",
    seed: int = 0,
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Mean accuracy on the subject's samples when each weight bit is faulty with probability `rate`.

    Each repeat draws one faulty model and runs all samples on it. Those share its faults, so the
    bounds count a repeat as one observation. `against="clean"` measures agreement with the clean model.
    """
    check_choice("fault", fault, KINDS)
    check_choice("value of against", against, ("clean", "labels"))
    rates, alpha = [check_probability("A rate", rate) for rate in rates], alpha_of(confidence)
    repeats, seed = check_integer("repeats", repeats, 1), check_integer("seed", seed, 0)
    if not rates:
        raise ValueError("rates is empty.")
    if against == "labels" and subject.labels is None:
        raise ValueError('Accuracy needs labels. Give them to Subject, or use against="clean".')
    rows = []
    with subject.running() as runner, progress("Bit error rates", len(rates) * repeats, "models") as advance:
        chosen = select_sites(runner.sites, sites, WEIGHTS)
        site_bits = [site.format.select(bits) for site in chosen]
        stored = sum(site.size * len(own) for site, own in zip(chosen, site_bits, strict=True))
        if max(rates) * stored > _MOST_ERRORS:
            raise ValueError(
                f"A rate of {max(rates)} means more than {_MOST_ERRORS:,} faulty bits at once. "
                f"The largest valid rate is about {_MOST_ERRORS / stored:.2g}."
            )

        clean = subject.clean_outcomes()[0]
        truth = subject.labels if against == "labels" else clean
        for rate in rates:
            accuracies = np.full(repeats, np.mean(clean == truth))
            for repeat in range(repeats):
                rng = np.random.default_rng([seed, repeat, int(np.float64(rate).view(np.uint64))])
                if len(strikes := _errors(chosen, site_bits, fault, rate, rng)):
                    with weights_struck(runner.adapter, strikes):
                        accuracies[repeat] = np.mean(
                            runner.decider.predict(runner.forward_all(subject.samples)) == truth
                        )
                advance(1)
            rows.append(_mean_bounds(accuracies, alpha, exact=rate == 0))
    return Estimate(*np.concatenate(rows, axis=1)).frame(pd.Index(rates, name="rate"))


def _errors(
    sites: Sequence[Site],
    bits: Sequence[Sequence[int]],
    kind: str,
    rate: float,
    rng: np.random.Generator,
) -> Strikes:
    columns = []
    for number, (site, own) in enumerate(zip(sites, bits, strict=True)):
        stored = site.size * len(own)
        index, which = np.divmod(rng.choice(stored, rng.binomial(stored, rate), replace=False), len(own))
        columns.append((np.full(len(index), number), index, np.array(own)[which]))
    site_numbers, index, bit = (np.concatenate(column) for column in zip(*columns, strict=True))
    return Strikes.of((index * 0, site_numbers, index, bit, index * 0), sites, [kind])


def _mean_bounds(values: np.ndarray, alpha: float, exact: bool) -> np.ndarray:
    shares = values / len(values)
    tally = Tally(shares.sum(keepdims=True), np.square(shares).sum(keepdims=True))
    return np.minimum(weighted_sum(tally, len(values), 0 if exact else 1 / len(values), alpha), 1)
