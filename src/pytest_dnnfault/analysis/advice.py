"""The steps that would remove the most risk, as far as the trials tell."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..columns import Floats, Mask
from ..errors import listing
from ..faults.sites import ACTIVATIONS, WEIGHTS
from .evidence import BOUNDS, MONITOR
from .explanation import Blame
from .sinks import SinkEvidence, SinkLine

_ACTIONS = 3
_SITES_NAMED = 3
_LEAST_SHARE = 0.01
_FEWEST_FAILURES = 10


@dataclass(frozen=True)
class Action:
    """It would remove about this `share` of the risk or, if that `is_limit`, at most that."""

    text: str
    share: float
    is_limit: bool = False


def best_actions(blames: Sequence[Blame], *, reloads: bool = False) -> list[Action]:
    """For the failures of one model's campaigns. With `reloads`, weight faults last until the next."""
    if not sum(blame.harms.sum() for blame in blames):
        return []
    advice = _Advice(blames)
    actions = [*advice.on_values(), advice.on_sites(), advice.on_sinks()]
    if reloads:
        in_weights = [np.full(len(each.failures), each.evidence.setting.target == WEIGHTS) for each in blames]
        actions.append(Action("Reload the weights ten times as often", 0.9 * advice.share(in_weights)))
    worthwhile = [action for action in actions if action.share >= _LEAST_SHARE]
    return sorted(worthwhile, key=lambda action: -action.share)[:_ACTIONS]


class _Advice:
    def __init__(self, blames: Sequence[Blame]) -> None:
        self._blames = blames
        self._risk = sum(blame.harms.sum() for blame in blames)

    def share(self, chosen: Sequence[Mask]) -> float:
        """Of some of each campaign's failures."""
        pairs = zip(self._blames, chosen, strict=True)
        return float(sum(blame.harms[own].sum() for blame, own in pairs) / self._risk)

    def on_values(self) -> Iterator[Action]:
        nonfinite = [~blame.evidence.trials.finite[blame.failures.row] for blame in self._blames]
        yield Action(
            'Check each output for NaN and infinity, and gate with nonfinite="detected"',
            self.share(nonfinite),
        )
        defence = self._blames[0].evidence.setting.defence
        if defence != MONITOR:
            text = "Harden the model with harden(), which zeroes huge values"
            if defence == BOUNDS:
                text = "Flag huge values in place of zeroing them, with harden(monitor=True)"
            yield Action(text, self.share(list(map(_in_exponent, self._blames))), is_limit=True)

    def on_sites(self) -> Action:
        names = [name for blame in self._blames for name in blame.evidence.site_index]
        bits = np.concatenate([blame.evidence.setting.stored_bits for blame in self._blames])
        harms = np.concatenate(list(map(_harm_by_site, self._blames)))
        worst = np.argsort(-harms, kind="stable")[:_SITES_NAMED]
        worst = worst[harms[worst] > _LEAST_SHARE * harms.max()]
        sites = listing(names[site] for site in worst)
        text = (
            f"Protect {sites} with ECC or parity: {100 * bits[worst].sum() / bits.sum():.3g}% of these bits"
        )
        # The sites are picked by their results, so with few failures they are merely the unlucky ones.
        each = np.concatenate([blame.harms for blame in self._blames]) / self._risk
        is_known = np.square(each).sum() <= 1 / _FEWEST_FAILURES
        return Action(text, float(harms[worst].sum() / self._risk) if is_known else 0.0)

    def on_sinks(self) -> Action:
        labels: list[object] = []
        chosen = []
        for blame in self._blames:
            evidence = blame.evidence
            chosen.append(np.zeros(len(blame.failures), bool))
            if evidence.gives_one_class and evidence.setting.target == ACTIVATIONS:
                sinks = SinkEvidence(evidence, SinkLine()).table(evidence.alpha(None))
                own = sinks["class"][~sinks["only_through_nan"]].unique().tolist()
                rows = blame.failures.row
                in_sink = np.isin(evidence.trials.predicted[rows], list(map(evidence.classes.number, own)))
                chosen[-1] = in_sink & evidence.trials.finite[rows]
                labels += own
        text = f"Compute the answers {listing(dict.fromkeys(labels))} again, with SinkGuard"
        return Action(text, self.share(chosen), is_limit=True)


def _harm_by_site(blame: Blame) -> Floats:
    return np.bincount(blame.failures.site, blame.harms, len(blame.chances)).astype(float)


def _in_exponent(blame: Blame) -> Mask:
    """Only those flips can make a value huge."""
    formats = [site.format for site in blame.evidence.setting.sites]
    # An integer has no exponent, so its range is empty.
    first = np.array([each.mantissa_bits or each.width for each in formats])[blame.failures.site, None]
    sign = np.array([each.width - 1 for each in formats])[blame.failures.site, None]
    bits = blame.evidence.trials.bit[blame.failures.row]
    return np.asarray(((first <= bits) & (bits < sign)).any(1))
