"""Clamps activations to the ranges that clean data gives them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..campaign.subject import Subject
from ..engine.runner import Runner
from ..engine.strikes import widened
from ..frameworks import framework_of, part
from ..frameworks.samples import Samples, read_samples
from ..sites import ACTIVATIONS, SiteChoice, select_sites


def harden(
    subject: Subject, calibration: Any, *, sites: SiteChoice | None = None, margin: float = 0.1
) -> Subject:
    """A subject on the same data, whose model is a copy that clamps activations and turns NaN into zero.

    `calibration` is clean data, other than the subject's, in any form that Subject takes. `sites` are the
    layers to clamp; by default the activation functions and pools. Each range is widened by `margin`
    times its own ends. The model needs only its framework to be saved, loaded and run.
    """
    if not margin >= 0:
        raise ValueError(f"margin must be 0 or more, not {margin!r}.")
    rewriting = part(framework_of(subject.model), "rewriting")
    samples = _inputs_of(calibration, subject)
    with subject.running() as runner:
        if sites is None:
            chosen = [
                s
                for s in runner.sites
                if s.target == ACTIVATIONS and not s.by_name_only and rewriting.wants_clamp(runner.adapter, s)
            ]
            if not chosen:
                raise ValueError(
                    "The model has no activation function or pool to clamp. Name layers with sites=."
                )
        else:
            chosen = select_sites(runner.sites, sites, ACTIVATIONS)
        ranges = _ranges(runner, samples, [site.name for site in chosen])
        limits = {
            name: (low - margin * abs(low), high + margin * abs(high)) for name, (low, high) in ranges.items()
        }
        model = rewriting.clamped(runner.adapter, limits)
    return Subject(model, subject.samples, class_names=subject.class_names, **subject.options)


def _inputs_of(calibration: Any, subject: Subject) -> Samples:
    if isinstance(calibration, Subject):
        return calibration.samples
    inputs = len(subject.samples.take([0]).arrays)
    if isinstance(calibration, tuple) and len(calibration) == inputs + 1:
        # The last part holds labels, which calibration does not need.
        calibration = calibration[:-1]
    return read_samples(calibration, None, subject.model)


def _ranges(runner: Runner, samples: Samples, names: list[str]) -> dict[str, tuple[float, float]]:
    ranges: dict[str, tuple[float, float]] = {}

    def note(name: str, values: NDArray[Any]) -> None:
        low, high = widened(np.array([values.min(), values.max()])).tolist()
        if not np.isfinite([low, high]).all():
            raise ValueError(f"On the calibration data, {name!r} holds NaN or infinity.")
        earlier = ranges.get(name, (low, high))
        ranges[name] = min(low, earlier[0]), max(high, earlier[1])

    with runner.adapter.tampered({name: lambda values, name=name: note(name, values) for name in names}):
        for batch in samples.batches(runner.batch_size):
            runner.adapter.scores(batch)
    return ranges
