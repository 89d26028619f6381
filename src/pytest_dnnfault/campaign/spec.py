"""A campaign's options, checked once and frozen."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ..analysis.evidence import BOUNDS, MONITOR, Setting
from ..analysis.intervals import alpha_of
from ..analysis.sizes import Sizes
from ..backends import bounds
from ..columns import Ints
from ..errors import check_choice, check_integer
from ..faults.formats import BitChoice
from ..faults.kinds import FLIP, KINDS, FaultKind, kind_name
from ..faults.sites import ACTIVATIONS, Site, SiteChoice, select_sites
from ..subject.survey import Survey
from .sampling import EXHAUSTIVE, GUIDED, SAMPLINGS, STRATIFIED, UNIFORM, WEIGHT_CAPS
from .task_title import task_title

# The trial table has a column for each of a trial's faults.
_MOST_FAULTS_PER_TRIAL = 256
# A smaller sample is allotted trials as if it had this share of the mean size. `Sizes` tells why.
_LEAST_SAMPLE_SHARE = 0.5


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The options of `run_campaign`, which documents them. What depends on the model is checked by `setting_for`."""

    sites: SiteChoice = "*"
    target: str = ACTIVATIONS
    fault: FaultKind = FLIP
    bits: BitChoice = None
    bits_per_fault: int = 1
    faults_per_trial: int = 1
    trials: int | None = None
    max_trials: int | None = None
    precision: float | None = None
    sampling: str | None = None
    seed: int = 0
    nonfinite: str = "argmax"
    confidence: float = 0.95

    def __post_init__(self) -> None:
        for name in ("sites", "bits"):
            choice = getattr(self, name)
            if isinstance(choice, Iterable) and not isinstance(choice, str):
                object.__setattr__(self, name, tuple(choice))
        self._check_fault()
        self._check_sampling()
        self._check_size()
        check_integer("seed", self.seed, 0)
        check_choice("value of nonfinite", self.nonfinite, ("argmax", "detected"))
        alpha_of(self.confidence)

    @property
    def patterns(self) -> list[str]:
        """The names and globs of the sites."""
        return [self.sites] if isinstance(self.sites, str) else list(self.sites)

    @property
    def faults_together(self) -> int:
        """The bits that one trial strikes."""
        return self.bits_per_fault * self.faults_per_trial

    @property
    def chosen_sampling(self) -> str:
        """The one given, or else the best one that works.

        Guided trials tell the most for their number, and stratified ones for their time.
        """
        if self.sampling is not None:
            return self.sampling
        if callable(self.fault) or self.faults_together > 1:
            return UNIFORM
        return STRATIFIED if self.trials is None else GUIDED

    def setting_for(self, survey: Survey) -> Setting:
        """The sites and bits that these options select in a model."""
        sites = select_sites(survey.sites(), self.patterns, self.target)
        sizes = survey.sizes(sites, self.patterns)
        bits = [site.format.select(self.bits) for site in sites]
        for site, own, by_shape in zip(sites, bits, sizes, strict=True):
            check_integer(f"bits_per_fault at {site.name!r}", self.bits_per_fault, 1, len(own))
            fewest = int(by_shape[by_shape > 0].min())
            check_integer(f"faults_per_trial at {site.name!r}", self.faults_per_trial, 1, fewest)
        uncovered = chain.from_iterable(each.uncovered for each in survey.findings())
        return Setting(
            sites=tuple(sites),
            bits=tuple(bits),
            fault=kind_name(self.fault),
            bits_per_fault=int(self.bits_per_fault),
            faults_per_trial=int(self.faults_per_trial),
            sampling=self.chosen_sampling,
            weight_cap=WEIGHT_CAPS[self.chosen_sampling],
            seed=int(self.seed),
            nonfinite=self.nonfinite,
            confidence=float(self.confidence),
            coverage=_coverage(survey, sites, sizes, bits),
            uncovered=tuple(dict.fromkeys(each.name for each in uncovered if each.target == self.target)),
            task=survey.definition.task_name,
            task_title=task_title(survey.definition.task),
            sizes=self._varying(sizes, survey.definition.samples.shape_of),
            defence=_defence_of(survey.sites()),
        )

    def _varying(self, sizes: Ints, shape_of: Ints) -> Sizes | None:
        if (sizes == sizes[:, :1]).all():
            return None
        least_share = 0.0 if self.chosen_sampling == EXHAUSTIVE else _LEAST_SAMPLE_SHARE
        return Sizes(tuple(map(tuple, sizes.tolist())), tuple(shape_of.tolist()), least_share)

    def _check_fault(self) -> None:
        if not callable(self.fault):
            check_choice("fault", self.fault, KINDS)
        elif self.bits is not None or self.bits_per_fault != 1:
            raise ValueError(
                "A corruption function replaces whole values, so it takes no bits or bits_per_fault."
            )
        check_integer("bits_per_fault", self.bits_per_fault, 1)
        check_integer("faults_per_trial", self.faults_per_trial, 1)
        check_integer(
            "bits_per_fault times faults_per_trial", self.faults_together, 1, _MOST_FAULTS_PER_TRIAL
        )

    def _check_sampling(self) -> None:
        sampling = self.chosen_sampling
        check_choice("sampling", sampling, SAMPLINGS)
        if sampling != UNIFORM and self.faults_together > 1:
            raise ValueError(
                f"sampling={sampling!r} does not work with several faults at once. Use 'uniform'."
            )
        if sampling in (STRATIFIED, GUIDED) and callable(self.fault):
            raise ValueError(
                f"sampling={sampling!r} does not work with a corruption function. Use 'uniform'."
            )

    def _check_size(self) -> None:
        given = [name for name in ("trials", "max_trials", "precision") if getattr(self, name) is not None]
        if self.sampling == EXHAUSTIVE and given:
            raise ValueError(f"Exhaustive sampling runs every fault, so it takes no {given[0]}.")
        if self.trials is not None and len(given) > 1:
            raise ValueError(f"trials fixes the campaign's size, so it cannot go with {given[1]}.")
        if self.precision is not None and not self.precision > 0:
            raise ValueError(f"precision must be above 0, not {self.precision!r}.")


def _defence_of(sites: Sequence[Site]) -> str | None:
    kinds = {site.kind for site in sites}
    if bounds.MONITOR in kinds:
        return MONITOR
    return BOUNDS if bounds.BOUND in kinds else None


def _coverage(survey: Survey, chosen: Sequence[Site], sizes: Ints, bits: Sequence[Sequence[int]]) -> float:
    """The share of the model's stored bits of this target, over all samples, that a fault can be drawn at."""
    target = chosen[0].target
    names = {site.name for site in chosen}
    stored = np.array([site.format.width for site in chosen]) @ sizes
    for shape, findings in enumerate(survey.findings()):
        others = [site for site in findings.sites if site.target == target and site.name not in names]
        stored[shape] += sum(site.size * site.format.width for site in others if not site.by_name_only)
        stored[shape] += sum(each.bits for each in findings.uncovered if each.target == target)
    selected = np.array([len(own) for own in bits]) @ sizes
    samples = np.bincount(survey.definition.samples.shape_of)
    return int(selected @ samples) / int(stored @ samples)
