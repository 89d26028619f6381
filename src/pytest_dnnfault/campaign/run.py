"""Starts a campaign."""

from collections.abc import Sequence
from concurrent.futures import Executor
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from ..analysis.evidence import Setting
from ..errors import check_keywords, listing
from ..events import Used, announce
from ..faults.formats import BitChoice
from ..faults.kinds import FLIP, FaultKind
from ..faults.sites import ACTIVATIONS, SiteChoice
from ..subject.identity import Identity
from ..subject.subject import Subject
from ..subject.survey import Survey
from .cache import Store, cache_for
from .campaign import Campaign
from .plan import Plan
from .results import Results
from .runner import Runner, SubjectChangedError
from .shards import Job
from .spec import Spec


def run_campaign(
    subject: Subject,
    *,
    sites: SiteChoice = "*",
    target: str = ACTIVATIONS,
    fault: FaultKind = FLIP,
    bits: BitChoice = None,
    bits_per_fault: int = 1,
    faults_per_trial: int = 1,
    trials: int | None = None,
    max_trials: int | None = None,
    precision: float | None = None,
    sampling: str | None = None,
    seed: int = 0,
    nonfinite: str = "argmax",
    confidence: float = 0.95,
    executor: Executor | None = None,
    cache: str | PathLike[str] | Store | None = None,
    **misspelt: Any,
) -> Campaign:
    """Inject faults, and return the results. Without `trials`, one stage runs now, and gates run more as they need.

    Args:
        subject: The model and its data.
        sites: Names or globs, among `subject.sites`.
        target: "activations" or "weights".
        fault: "flip", "stuck-at-0", "stuck-at-1", or a function that maps a NumPy array of values.
        bits: Bit numbers, or the fields "sign", "exponent" and "mantissa". By default all.
        bits_per_fault: Distinct bits that are struck in each value.
        faults_per_trial: Distinct values that are struck at the trial's site.
        trials: A fixed number of trials per site.
        max_trials: The budget per site, on average. By default four million over all sites.
        precision: Run until the failure rate's interval is at most this share of its value.
        sampling: "stratified", "guided", "uniform" or "exhaustive". By default stratified, or guided with
            `trials`, or uniform for a function or several faults at once.
        seed: The same seed gives the same trials.
        nonfinite: An output with NaN or infinity counts as the class that "argmax" gives, or as "detected".
        confidence: The default of all bounds and gates.
        executor: Runs the trials on its workers.
        cache: A folder for finished trials. Beyond a gigabyte, the campaigns used longest ago are dropped.
        misspelt: Any other keyword is an error that names the nearest option.
    """
    check_keywords("option", misspelt, run_campaign)
    if not isinstance(subject, Subject):
        raise TypeError(f"A campaign needs a Subject(model, inputs, labels), not {type(subject).__name__}.")
    spec = Spec(
        sites=sites,
        target=target,
        fault=fault,
        bits=bits,
        bits_per_fault=bits_per_fault,
        faults_per_trial=faults_per_trial,
        trials=trials,
        max_trials=max_trials,
        precision=precision,
        sampling=sampling,
        seed=seed,
        nonfinite=nonfinite,
        confidence=confidence,
    )
    store = cache if isinstance(cache, Store) else Store(None if cache is None else Path(cache))
    try:
        campaign = _started(subject, spec, store, executor)
    except SubjectChangedError:
        # The first stage showed that some samples take another path, so there are other sites.
        campaign = _started(subject, spec, store, executor)
    announce(Used(campaign))
    if spec.precision is not None:
        campaign.refine(spec.precision)
    return campaign


def _started(subject: Subject, spec: Spec, store: Store, executor: Executor | None) -> Campaign:
    with subject.examiner.surveyed(anew=True) as survey:
        findings = survey.findings(checked=True)
        setting = spec.setting_for(survey)
        plan = Plan.of(spec, setting, subject.samples.shape_of, [each.sample_bytes for each in findings])
        provenance = _provenance(survey, spec, setting)
        results = Results(setting, survey.lead.classes, subject.labels, provenance, planned=len(plan.sizes))
        job = Job.of(survey, setting, spec.fault)
        cache = cache_for(store, survey, job, provenance["versions"])
        runner = Runner(subject.examiner, plan, job, cache, executor)
        survey.lead.witness.begin()
        if executor is None:
            # The model is still held, which spares the first stage a check for changes.
            return Campaign(results, runner, depth=1)
    return Campaign(results, runner, depth=1)


def _provenance(survey: Survey, spec: Spec, setting: Setting) -> dict[str, Any]:
    identity = Identity.joined(survey.identities())
    definition = survey.definition
    plain_sites = survey.plain_among(setting.sites)
    return {
        "model": definition.name,
        "weights": identity.weights,
        "structure": identity.computation.digest if identity.computation.complete else None,
        "data": identity.data,
        "versions": {
            "pytest-dnnfault": __version__,
            "numpy": np.__version__,
            "framework": definition.backend.version,
        },
        "partial_fallback": f"the fast engine cannot follow faults at {listing(plain_sites)}"
        if plain_sites
        else None,
        "selection": {"sites": sorted(spec.patterns), "bits": sorted(map(_as_ranges, set(setting.bits)))},
    }


def _as_ranges(bits: Sequence[int]) -> str:
    if bits[-1] - bits[0] == len(bits) - 1:
        return f"{bits[0]}-{bits[-1]}"
    return ",".join(map(str, bits))
