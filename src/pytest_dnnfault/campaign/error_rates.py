"""Accuracy against a bit error rate over the weights."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from ..analysis.evidence import check_against
from ..analysis.intervals import Estimate, alpha_of, mean
from ..columns import Array
from ..engine.weights import weights_struck
from ..errors import check_choice, check_integer, check_probability
from ..faults.formats import BitChoice
from ..faults.kinds import FLIP, KINDS
from ..faults.protection import ECC, WORD_BITS, Protection, ProtectionChoice, check_word_bits, mechanisms_of
from ..faults.sites import WEIGHTS, Site, SiteChoice, select_sites
from ..faults.strikes import Strikes
from ..progress import progress
from ..subject.examination import Examination
from ..subject.subject import Subject
from ..tasks.rulings import Rulings, gives_one_class
from .task_title import task_title

# The faults of one model are all held in memory.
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
    protection: ProtectionChoice = None,
    word_bits: int = WORD_BITS,
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Mean accuracy on the subject's samples when each weight bit is faulty with probability `rate`.

    Each repeat draws one faulty model and runs all samples on it. Those share its faults, so the
    bounds count a repeat as one observation.

    Args:
        subject: The model and its samples.
        rates: The chances that a bit is faulty. The table has a row for each.
        sites: Names or globs of the weights that meet errors.
        bits: Bit numbers and field names; by default all.
        fault: "flip", "stuck-at-0" or "stuck-at-1".
        repeats: How many faulty models to draw at each rate.
        against: "labels", or "clean" for the share of samples that do not fail, which works for any task.
        seed: Fixes the faults.
        protection: "ecc" by the names or globs of weights. It corrects a word with one flip, in its data or its
            check bits. A word with more keeps them all.
        word_bits: The data bits of such a word.
        confidence: Of each row's interval.
    """
    check_choice("fault", fault, KINDS)
    check_against(against)
    rates = [check_probability("A rate", rate) for rate in rates]
    alpha = alpha_of(confidence)
    repeats = check_integer("repeats", repeats, 1)
    seed = check_integer("seed", seed, 0)
    if not rates:
        raise ValueError("rates is empty.")
    rows = []
    bar = progress("Bit error rates", len(rates) * repeats * subject.samples.shape_count, "passes")
    with subject.examiner.surveyed() as survey, bar as advance:
        if against == "labels" and not gives_one_class(survey.lead.judge):
            raise ValueError(
                f"Accuracy needs one class for each sample, which {task_title(survey.definition.task)} "
                'does not give. With against="clean", the table has the share of samples that do not fail.'
            )
        if against == "labels" and subject.labels is None:
            raise ValueError('Accuracy needs labels. Give them to Subject, or use against="clean".')
        chosen = select_sites(survey.sites(), sites, WEIGHTS)
        site_bits = [site.format.select(bits) for site in chosen]
        stored = sum(site.size * len(own) for site, own in zip(chosen, site_bits, strict=True))
        codes = _codes_of(chosen, protection, fault, word_bits)
        if max(rates) * stored > _MOST_ERRORS:
            raise ValueError(
                f"A rate of {max(rates)} means more than {_MOST_ERRORS:,} faulty bits at once. "
                f"The largest valid rate is about {_MOST_ERRORS / stored:.2g}."
            )

        right = np.zeros((len(rates), repeats))
        labels = subject.labels if against == "labels" else None
        # No shape may be examined while the model holds faults, so each meets all the faulty models in turn.
        for examination, numbers in survey.by_shape():
            clean = examination.witness.answers(numbers)
            truth = clean if labels is None else labels[numbers]
            without_faults = len(numbers) if labels is None else np.count_nonzero(clean == truth)
            for row, repeat in np.ndindex(right.shape):
                strikes = _errors(
                    chosen, site_bits, codes, fault, rates[row], _generator(seed, repeat, rates[row])
                )
                right[row, repeat] += (
                    _count_right(examination, strikes, truth) if len(strikes) else without_faults
                )
                advance(1)
    for rate, accuracies in zip(rates, right / len(subject), strict=True):
        if rate == 0:
            exact = accuracies[:1]
            rows.append(Estimate(exact, exact, exact))
        else:
            rows.append(mean(accuracies, np.zeros(repeats, np.int64), 1, alpha))
    return Estimate(*np.concatenate(rows, axis=1)).frame(pd.Index(rates, name="rate"))


def _codes_of(
    sites: Sequence[Site], choice: ProtectionChoice, fault: str, word_bits: int
) -> list[Protection]:
    mechanisms = mechanisms_of(sites, choice)
    if set(mechanisms) - {ECC, None}:
        raise ValueError(
            'Only "ecc" corrects a flip. Parity and duplication would leave the accuracy as it is.'
        )
    if ECC in mechanisms and fault != FLIP:
        raise ValueError(f"ECC is modelled for flips, not for fault={fault!r}.")
    return [Protection(mechanism, check_word_bits(word_bits)) for mechanism in mechanisms]


def _generator(seed: int, repeat: int, rate: float) -> np.random.Generator:
    """Seeded by the rate's own bits, so that a row does not depend on which other rates were asked for."""
    return np.random.default_rng([seed, repeat, int(np.float64(rate).view(np.uint64))])


def _errors(
    sites: Sequence[Site],
    bits: Sequence[Sequence[int]],
    codes: Sequence[Protection],
    kind: str,
    rate: float,
    rng: np.random.Generator,
) -> Strikes:
    """The faults of one faulty model: each selected bit with probability `rate`, unless it is corrected."""
    indices = []
    struck_bits = []
    # The check bits have their own draws, so that protection meets the same faults as none does.
    (for_check_bits,) = rng.spawn(1)
    for site, own, code in zip(sites, bits, codes, strict=True):
        stored = site.size * len(own)
        count = rng.binomial(stored, rate)
        struck = rng.choice(stored, count, replace=False)
        index, which = np.divmod(struck, len(own))
        bit = np.array(own)[which]
        words = (index * site.format.width + bit) // code.word_bits
        _, word, flips = np.unique(words, return_inverse=True, return_counts=True)
        flips += for_check_bits.binomial(code.check_bits, rate, len(flips))
        stays = ~code.corrects(flips)[word]
        indices.append(index[stays])
        struck_bits.append(bit[stays])
    numbers = np.repeat(np.arange(len(sites)), [len(index) for index in indices])
    index = np.concatenate(indices)[:, None]
    bit = np.concatenate(struck_bits)[:, None]
    strikes = Strikes.of_one_kind(kind, sites, numbers, index, bit)
    # All belong to one trial.
    return strikes.renumbered(np.zeros(len(index), np.int64))


def _count_right(examination: Examination, strikes: Strikes, truth: Array) -> int:
    """Of the examination's samples, with these faults in the model. The outputs of only one batch are held."""
    adapter = examination.engine.adapter
    right = 0
    with adapter.preserved(), weights_struck(adapter, strikes):
        for numbers, outputs in examination.forward_all():
            expected = truth[np.searchsorted(examination.numbers, numbers)]
            right += int(np.count_nonzero(~Rulings.of(examination.judge, expected, outputs).failed))
    return right
