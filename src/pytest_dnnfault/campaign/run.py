"""Checks a campaign's options, and starts it."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import asdict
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
from .stages import StageRunner, Stages, stage_sizes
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

    with subject.running() as runner:
        patterns = [sites] if isinstance(sites, str) else list(sites)
        chosen = select_sites(runner.sites, patterns, target)
        choice = list(bits) if isinstance(bits, Iterable) and not isinstance(bits, str) else bits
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
            coverage=_coverage(runner.sites, chosen, site_bits),
        )
        sizes = _sizes(setting, len(subject), trials, max_trials, precision)
        provenance = _provenance(subject, runner, chosen)
        shards = _shard_cache(subject, setting, fault, sizes, provenance, cache)
        provenance["selection"] = {"sites": sorted(patterns), "bits": sorted(map(_ranges, set(site_bits)))}
        run = StageRunner(subject, setting, fault, sizes, shards, executor, subject.identity)
        stages = Stages(
            setting,
            subject.classes,
            subject.labels,
            provenance,
            len(sizes),
            [],
            run,
            subject.samples,
            run.work,
        )
    campaign = Campaign(stages)
    announce(Used(campaign))
    if precision is not None:
        campaign.refine(precision)
    return campaign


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


def _coverage(every: Sequence[Site], chosen: Sequence[Site], bits: Sequence[Sequence[int]]) -> float:
    counted = {site for site in every if site.target == chosen[0].target and not site.by_name_only}
    total = sum(site.size * site.format.width for site in counted.union(chosen))
    return sum(site.size * len(own) for site, own in zip(chosen, bits, strict=True)) / total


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
    hidden = [site.name for site in sites if runner.needs_plain(site)]
    return {
        "model": type(subject.model).__name__,
        "weights": subject.weights_digest,
        "structure": fingerprint.structure_digest(runner.adapter) if runner.program else None,
        "data": fingerprint.data_digest(subject.samples),
        "versions": fingerprint.versions(runner.adapter),
        "partial_fallback": f"these sites lie inside custom layers: {listing(hidden)}" if hidden else None,
    }


def _shard_cache(
    subject: Subject,
    setting: Setting,
    fault: FaultKind,
    sizes: Sequence[int],
    provenance: dict[str, Any],
    cache: str | PathLike[str] | Store | None,
) -> ShardCache:
    store = cache if isinstance(cache, Store) else Store(None if cache is None else Path(cache))
    # These two change only how trials are read.
    drawn = {**asdict(setting), "nonfinite": None, "confidence": None}
    key = (drawn, sizes, provenance, subject.options["threshold"], fingerprint.own_digest())
    if provenance["structure"] is not None and not callable(fault):
        return ShardCache(store.lasting or store.shared, fingerprint.digest(key), store.memory)
    # The model or the function may depend on code that the key does not see, so nothing lasts.
    if callable(fault):
        store.functions.append(fault)
        return ShardCache(None, fingerprint.digest(key, subject.identity, id(fault)), store.memory)
    return ShardCache(store.shared, fingerprint.digest(key, store.scope or subject.identity), store.memory)
