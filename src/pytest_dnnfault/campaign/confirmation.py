"""Puts trials that were not just run here before the witness, and reads their values again."""

from dataclasses import replace

import numpy as np

from ..analysis.evidence import Setting
from ..analysis.trials import Trials
from ..engine.claims import Claims
from ..engine.strikes import Ints, Strikes, groups
from ..faults import FaultKind
from .examination import Examination

# The witness picks among this many of a shard's trials.
_CANDIDATES = 4096


def confirm_trials(
    examination: Examination, setting: Setting, kind: FaultKind, trials: Trials, source: str
) -> None:
    """Raises Refuted unless the model gives the same results for some of them, and at least one."""
    if not len(trials):
        return
    count = len(trials)
    if count > _CANDIDATES:
        trials = trials[np.sort(np.random.default_rng(0).choice(count, _CANDIDATES, replace=False))]
    claims = Claims(
        samples=trials.sample.astype(np.int64),
        strikes=_strikes(setting, kind, trials),
        predicted=trials.predicted.astype(np.int64),
        finite=trials.finite,
        scores=None,
    )
    witness = examination.witness
    witness.confirm(claims, max(witness.picks_due(claims.strikes, count), 1), source)


def with_values(examination: Examination, setting: Setting, kind: FaultKind, trials: Trials) -> Trials:
    """The trials with `before` and `after`, which no cache holds."""
    strikes = _strikes(setting, kind, trials)
    samples = trials.sample.astype(np.int64)[strikes.trial]
    for _, rows in groups(samples // examination.runner.chunk_size):
        _read_values(examination, strikes[rows], trials.sample.astype(np.int64))
    before, after = strikes.values.T
    return replace(trials, before=before.reshape(trials.index.shape), after=after.reshape(trials.index.shape))


def _read_values(examination: Examination, strikes: Strikes, sample_of_trial: Ints) -> None:
    chunk = examination.chunk(np.unique(sample_of_trial[strikes.trial]))
    for site, here in strikes.by_site():

        def read(places: Ints, site=site):  # type: ignore[no-untyped-def]
            trials, index = np.divmod(places, site.size)
            return chunk.read(site, np.searchsorted(chunk.numbers, sample_of_trial[trials]), index)

        here.corrupt(here.trial * site.size + here.index, read)


def _strikes(setting: Setting, kind: FaultKind, trials: Trials) -> Strikes:
    trial = np.repeat(np.arange(len(trials)), trials.index.shape[1])
    site = trials.site.astype(np.int64)[trial]
    columns = (trial, site, trials.index.ravel(), trials.bit.ravel().astype(np.int64), np.zeros_like(trial))
    return Strikes.of(columns, setting.sites, [kind])
