"""A network that knows its campaigns, so that its gates can draw more trials."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ..analysis import gates
from ..analysis.classes import ClassChoice, ClassRef, Threshold
from ..analysis.conditions import same_subject
from ..analysis.confusions import confusion_of
from ..analysis.evidence import Evidence
from ..analysis.explanation import Judgement
from ..analysis.gated import Gated
from ..analysis.gates import Exposure
from ..analysis.network import BayesianNetwork
from ..analysis.probability import Part, Probability
from ..analysis.verdict import Verdict
from .gating import JointGate, run_gate
from .stages import Reading, Stages


@dataclass(frozen=True)
class Origin:
    """A campaign at a fault probability. `note` is told that a gate uses it, and then what that gate holds."""

    stages: Stages
    p: Probability
    note: Callable[[str, Gated | None], None]


class NetworkGates:
    """The gates on the network of these campaigns. `Network` documents them."""

    def __init__(self, origins: Sequence[Origin], image_weights: ArrayLike | None = None) -> None:
        self.origins = tuple(origins)
        self._exposure = Exposure([origin.p for origin in origins], image_weights)

    def trustworthy(
        self, minimum: Threshold, classes: ClassChoice, against: str, confidence: float | None
    ) -> Verdict:
        __tracebackhide__ = True
        classes = reusable(classes)

        def judge(evidences: Sequence[Evidence], alpha: float) -> Judgement:
            judgement = gates.judge_trustworthy(evidences, alpha, minimum, self._exposure, classes, against)
            for origin in self.origins:
                origin.note(
                    "trustworthy", gates.gated_classes(evidences[0], minimum, origin.p, classes, against)
                )
            return judgement

        return self._run("trustworthy", judge, confidence)

    def confusion(
        self,
        actual: ClassRef,
        predicted: ClassRef | None,
        maximum: float,
        against: str,
        confidence: float | None,
    ) -> Verdict:
        __tracebackhide__ = True

        def judge(evidences: Sequence[Evidence], alpha: float) -> Judgement:
            confusion = confusion_of(evidences[0].classes, actual, predicted)
            judgement = gates.judge_confusion(evidences, alpha, confusion, maximum, self._exposure, against)
            for origin in self.origins:
                origin.note("confusion", Gated(origin.p, confusions=frozenset([confusion])))
            return judgement

        return self._run("confusion", judge, confidence)

    def _run(self, name: str, judge: JointGate, confidence: float | None) -> Verdict:
        __tracebackhide__ = True
        for origin in self.origins:
            origin.note(name, None)
        return run_gate([Reading(origin.stages) for origin in self.origins], judge, confidence, name)


class Network(BayesianNetwork):
    """How likely each answer is, for each sample and fault site. Get one from `campaign.network(p)` or `combine`.

    Its tables have the columns `estimate`, `lower` and `upper`. Where an answer holds any number of classes, as a
    detector's does, a sample belongs to those of its clean answer, and a class that a fault adds is a ghost.

    Args:
        origins: One for each kind of fault, all on the same model and data.
        parts: Their trials, as estimates read them.
        alpha: The chance that an interval misses the truth: one minus the confidence.
        image_weights: How often each sample occurs, on any scale. By default all occur equally often.
    """

    def __init__(
        self, origins: Sequence[Origin], parts: Sequence[Part], alpha: float, image_weights: ArrayLike | None
    ) -> None:
        super().__init__(parts, alpha, image_weights)
        self._gates = NetworkGates(origins, self.prior)

    def assert_trustworthy(
        self,
        minimum: Threshold,
        *,
        classes: ClassChoice = None,
        against: str = "clean",
        confidence: float | None = None,
    ) -> Verdict:
        """As `Campaign.assert_trustworthy`, under all of the network's faults. It draws trials as it needs them.

        Args:
            minimum: A probability, or a mapping of them by class.
            classes: One class, several, or "present" for those with samples. By default all, or the mapping's.
            against: A sample belongs to its fault-free answer ("clean"), or to its label ("labels").
            confidence: Of the verdict. By default the network's.
        """
        __tracebackhide__ = True
        return self._gates.trustworthy(minimum, classes, against, self._confidence(confidence))

    def assert_confusion(
        self,
        actual: ClassRef,
        predicted: ClassRef | None,
        maximum: float,
        *,
        against: str = "clean",
        confidence: float | None = None,
    ) -> Verdict:
        """As `Campaign.assert_confusion`, under all of the network's faults. It draws trials as it needs them.

        Args:
            actual: The sample's class, by name or number.
            predicted: The answer, or None for any other class or any miss.
            maximum: A probability per inference on a sample of `actual`.
            against: A sample belongs to its fault-free answer ("clean"), or to its label ("labels").
            confidence: Of the verdict. By default the network's.
        """
        __tracebackhide__ = True
        return self._gates.confusion(actual, predicted, maximum, against, self._confidence(confidence))

    def _confidence(self, given: float | None) -> float:
        return 1 - self._alpha if given is None else given


def combine(*networks: Network) -> Network:
    """Join several kinds of fault on one model and data set. An inference meets at most one of them.

    Args:
        networks: One from `campaign.network(p)` for each kind of fault.
    """
    if not networks:
        raise ValueError("combine needs at least one network.")
    parts = [part for network in networks for part in network.parts]
    prior = networks[0].prior
    same_weights = all(
        len(each.prior) == len(prior) and np.allclose(each.prior, prior, atol=0) for each in networks
    )
    if not (same_weights and same_subject([part.evidence for part in parts])):
        raise ValueError(
            "Networks can be combined only for the same model, data and image weights, and the same task."
        )
    origins = [origin for network in networks for origin in network._gates.origins]
    return Network(origins, parts, min(network._alpha for network in networks), prior)


def reusable(classes: ClassChoice) -> ClassChoice:
    """A gate reads its classes at every look, which would exhaust an iterator."""
    return list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str) else classes
