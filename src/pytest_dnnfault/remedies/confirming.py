"""Checks a copy with bounds before `harden` hands it out."""

from collections.abc import Iterable

import numpy as np

from ..backends.bounds import MONITOR, Bounded
from ..backends.copies import Forward, check_copy, same_outputs
from ..columns import Array
from ..data.samples import Batch
from ..engine.engine import Engine
from ..errors import listing
from ..subject.subject import Subject
from ..tasks.clean import clean_answers
from ..tasks.rulings import Rulings

# Of the subject's answers. One may always change, since any sample can be an odd one.
_MOST_CHANGED = 0.01


def confirm_copy(original: Engine, hardened: Subject, copy: Bounded, batches: Iterable[Batch]) -> None:
    """No bound is active on these batches, so any change in the scores is a fault of the copy."""
    try:
        live = [site.name for site in hardened.sites if not site.by_name_only]
    except Exception as error:
        raise ValueError(
            f"The model does not run with bounds at these layers ({type(error).__name__}: {error}). "
            "Choose other sites=."
        ) from error
    with hardened.examiner.examined() as examination:
        check_copy(original.forward, examination.engine.forward, batches, "The hardened model")
    idle = [bound for bound in copy.bounds if not _has_site(bound, live)]
    if idle:
        raise ValueError(
            f"In the hardened model, {listing(idle)} would not affect the scores. Choose other sites=."
        )


def _has_site(layer: str, sites: Iterable[str]) -> bool:
    """Whether one of the sites is the output of one of the layer's calls."""
    return any(name == layer or name.startswith(f"{layer}#") for name in sites)


def confirm_flag(monitored: Subject) -> None:
    """With every monitor raising its flag, the output must show one."""

    def flag(values: Array) -> None:
        values[...] = np.nan

    with monitored.examiner.examined() as examination:
        engine = examination.engine
        batch = monitored.samples.take(examination.numbers[:1])
        with engine.adapter.tampered({site.name: flag for site in engine.sites if site.kind == MONITOR}):
            flagged = engine.forward(batch)
    # Minus infinity may only rule a class out.
    if np.all(flagged < np.inf):
        raise ValueError(
            "The monitor's flag, NaN, would not reach the output: an argmax, a comparison or a conversion to "
            "integers drops it. Monitor a model that gives the scores, or harden this one without a monitor."
        )


def confirm_answers(original: Subject, hardened: Subject) -> None:
    """Bounds that are too narrow would give a model that is safe from faults, and wrong without them."""
    with hardened.examiner.examined() as examination:
        changed = _changed_answers(original, examination.engine.forward)
    count = len(original.samples)
    if changed > max(_MOST_CHANGED * count, 1):
        raise ValueError(
            f"The bounds change or flag {changed:,} of the subject's {count:,} answers without any fault. "
            "Calibrate on more data that is like the subject's, or raise margin."
        )


def _changed_answers(original: Subject, forward: Forward) -> int:
    samples = original.samples
    changed = 0
    with original.examiner.surveyed() as survey:
        engine = survey.lead.engine
        by_shape = np.argsort(samples.shape_of, kind="stable")
        for numbers, batch in samples.batches_among(by_shape, engine.batch_size):
            expected = engine.forward(batch)
            found = forward(batch)
            if same_outputs(expected, found):
                continue
            examination = survey.of_shape(samples.shape_of[numbers[0]])
            judge = examination.judge
            shaped = examination.engine.shaped
            clean = clean_answers(judge, shaped(expected), batch, numbers)
            rulings = Rulings.of(judge, clean, shaped(found))
            changed += int(np.sum(rulings.failed | ~rulings.finite))
    return changed
