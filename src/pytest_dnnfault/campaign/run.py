"""Checks a campaign's options, and starts it."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from ..analysis.evidence import Setting
from ..analysis.intervals import alpha_of
from ..engine.runner import Runner
from ..errors import check_choice, check_integer, check_keywords, listing
from ..events import Used, announce
from ..faults import FLIP, KINDS, FaultKind, kind_name
from ..formats import BitChoice
from ..sites import ACTIVATIONS, Site, SiteChoice, select_sites
from . import fingerprint
from .cache import ShardCache, Store
from .campaign import Campaign
from .sampling import EXHAUSTIVE, GUIDED, SAMPLINGS, UNIFORM, WEIGHT_CAPS
from .stage_runner import StageRunner, SubjectChangedError
from .stages import Stages, stage_sizes
from .subject import Subject

_MOST_FAULTS, _MOST_FAULTS_PER_TRIAL = 100_000_000, 256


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
    """Inject faults at the matching sites, and return the results.

    `trials` and `max_trials` count per site. Without `trials`, the first stage runs now and gates run
    more as they need, up to `max_trials` (two million over all sites by default). `precision` runs
    stages until the failure rate's interval is at most that share of its value.

    `sampling` is "guided" by default, and "uniform" for a corruption function or several faults at once.
    `cache` is a folder for finished shards.
    """
    check_keywords("option", misspelt, run_campaign)
    if not isinstance(subject, Subject):
        raise TypeError(f"A campaign needs a Subject(model, inputs, labels), not {type(subject).__name__}.")
    if not callable(fault):
        check_choice("fault", fault, KINDS)
    elif bits is not None or bits_per_fault != 1:
        raise ValueError(
            "A corruption function replaces whole values, so it takes no bits or bits_per_fault."
        )
    check_choice("value of nonfinite", nonfinite, ("argmax", "detected"))
    alpha_of(confidence)
    together = check_integer("bits_per_fault", bits_per_fault, 1) * check_integer(
        "faults_per_trial", faults_per_trial, 1
    )
    check_integer("bits_per_fault times faults_per_trial", together, 1, _MOST_FAULTS_PER_TRIAL)
    sampling = _sampling(sampling, callable(fault), together)

    patterns = [sites] if isinstance(sites, str) else list(sites)
    choice = list(bits) if isinstance(bits, Iterable) and not isinstance(bits, str) else bits

    def planned(runner: Runner) -> Stages:
        chosen = select_sites(runner.sites, patterns, target)
        site_bits = [site.format.select(choice) for site in chosen]
        for site, own in zip(chosen, site_bits, strict=True):
            check_integer(f"bits_per_fault at {site.name!r}", bits_per_fault, 1, len(own))
            check_integer(f"faults_per_trial at {site.name!r}", faults_per_trial, 1, site.size)
        setting = Setting(
            sites=tuple(chosen),
            bits=tuple(site_bits),
            fault=kind_name(fault),
            bits_per_fault=int(bits_per_fault),
            faults_per_trial=int(faults_per_trial),
            sampling=sampling,
            weight_cap=WEIGHT_CAPS[sampling],
            seed=check_integer("seed", seed, 0),
            nonfinite=nonfinite,
            confidence=float(confidence),
            coverage=_coverage(runner, chosen, site_bits),
            uncovered=tuple(each.name for each in runner.adapter.uncovered if each.target == target),
            task="classification" if subject.has_task else None,
        )
        sizes = _sizes(setting, len(subject), trials, max_trials, precision)
        provenance = _provenance(subject, runner, chosen)
        shards = _shard_cache(subject, setting, fault, sizes, provenance, cache)
        provenance["selection"] = {"sites": sorted(patterns), "bits": sorted(map(_ranges, set(site_bits)))}
        source = StageRunner(subject, setting, fault, sizes, shards, executor)
        return Stages(
            setting=setting,
            classes=subject.classes,
            labels=subject.labels,
            provenance=provenance,
            planned=len(sizes),
            done=[],
            source=source,
            samples=subject.samples,
            work=source.work,
        )

    try:
        campaign = _started(subject, planned, executor)
    except SubjectChangedError:
        # The first stage showed that some samples take another path, so there are other sites.
        campaign = _started(subject, planned, executor)
    announce(Used(campaign))
    if precision is not None:
        campaign.refine(precision)
    return campaign


def _started(subject: Subject, planned: Callable[[Runner], Stages], executor: Executor | None) -> Campaign:
    with subject.running(anew=True) as runner:
        subject.examination.witness.begin()
        stages = planned(runner)
        if executor is None:
            return Campaign(stages)
    return Campaign(stages)


def _sampling(sampling: str | None, custom: bool, together: int) -> str:
    if sampling is None:
        return UNIFORM if custom or together > 1 else GUIDED
    check_choice("sampling", sampling, SAMPLINGS)
    if (sampling == GUIDED and custom) or (sampling != UNIFORM and together > 1):
        what = "a corruption function" if together == 1 else "several faults at once"
        raise ValueError(f"sampling={sampling!r} does not work with {what}. Use 'uniform'.")
    return sampling


def _ranges(bits: Sequence[int]) -> str:
    return f"{bits[0]}-{bits[-1]}" if bits[-1] - bits[0] == len(bits) - 1 else ",".join(map(str, bits))


def _coverage(runner: Runner, chosen: Sequence[Site], bits: Sequence[Sequence[int]]) -> float:
    target = chosen[0].target
    counted = {site for site in runner.sites if site.target == target and not site.by_name_only}
    stored = sum(site.size * site.format.width for site in counted.union(chosen))
    stored += sum(each.bits for each in runner.adapter.uncovered if each.target == target)
    return sum(site.size * len(own) for site, own in zip(chosen, bits, strict=True)) / stored


def _sizes(
    setting: Setting, samples: int, trials: int | None, max_trials: int | None, precision: float | None
) -> list[int]:
    """Trials per site in each stage."""
    given = {"trials": trials, "max_trials": max_trials, "precision": precision}
    named = [name for name, value in given.items() if value is not None]
    if setting.sampling == EXHAUSTIVE:
        total = samples * sum(s.size * len(bits) for s, bits in zip(setting.sites, setting.bits, strict=True))
        if named:
            raise ValueError(f"Exhaustive sampling runs every fault, so it takes no {named[0]}.")
        if total > _MOST_FAULTS:
            raise ValueError(
                f"Exhaustive sampling would take {total:,} trials, and the limit is {_MOST_FAULTS:,}. "
                "Choose fewer sites, bits or samples, or use guided sampling."
            )
        return [0]
    if trials is not None and len(named) > 1:
        raise ValueError(f"trials fixes the campaign's size, so it cannot go with {named[1]}.")
    if precision is not None and not precision > 0:
        raise ValueError(f"precision must be above 0, not {precision!r}.")
    most = _MOST_FAULTS // (len(setting.sites) * setting.bits_per_fault * setting.faults_per_trial)
    if trials is not None:
        return [check_integer("trials", trials, 1, most)]
    budget = None if max_trials is None else check_integer("max_trials", max_trials, 1, most)
    return stage_sizes(len(setting.sites), samples, budget)


def _provenance(subject: Subject, runner: Runner, sites: Sequence[Site]) -> dict[str, Any]:
    identity = subject.examination.identity
    hidden = [site.name for site in sites if runner.needs_plain(site)]
    return {
        "model": type(subject.model).__name__,
        "weights": identity.weights,
        "structure": identity.computation.digest if identity.computation.complete else None,
        "data": identity.data,
        "versions": fingerprint.versions(runner.adapter),
        "partial_fallback": f"no graph shows what faults do at {listing(hidden)}" if hidden else None,
    }


def _shard_cache(
    subject: Subject,
    setting: Setting,
    fault: FaultKind,
    sizes: Sequence[int],
    provenance: dict[str, Any],
    cache: str | PathLike[str] | Store | None,
) -> ShardCache | None:
    """A cache only where the key decides the trials: running them again would give the very same."""
    runner = subject.examination.runner
    identity = subject.examination.identity
    if callable(fault) or runner.refutation or not identity.computation.complete:
        return None
    # The engine follows the traced path, whatever the sample. The plain executor may take one that was not seen.
    if identity.computation.steered and any(map(runner.needs_plain, setting.sites)):
        return None
    store = cache if isinstance(cache, Store) else Store(None if cache is None else Path(cache))
    # These change only how trials are read.
    drawn = replace(setting, nonfinite="", confidence=0, task=None)
    decided = (runner.decider.threshold, runner.fallback)
    key = fingerprint.digest(
        identity, drawn, sizes, decided, provenance["versions"], fingerprint.own_digest()
    )
    return ShardCache(store, key)
