"""The summary at the end of a pytest run, and the phrases that reports share with it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..analysis.verdict import three_digits
from ..errors import listing
from .record import WHOLE, Description, Record, campaigns_of, repairs_of, safeties_of

Line = tuple[str, dict[str, bool]]
"""A line's text, and its markup for pytest's terminal."""

NO_GATE = "No gate was judged, so this run says nothing about the model."
# The terminal gives the worst few. Reports have the rest.
_SITES_SHOWN = 3
_SINKS_SHOWN = 3
_CLASSES_SHOWN = 10
# A smaller share would be printed as 0%.
_VISIBLE_SHARE = 0.005


def summary_lines(records: Sequence[Record]) -> Iterator[Line]:
    """A paragraph for each campaign, assessment and repair, and then every verdict."""
    for campaign in campaigns_of(records):
        yield from _paragraph(campaign_title(campaign), _campaign_lines(campaign))
    for safety in safeties_of(records):
        yield from _paragraph(safety_title(safety), _safety_lines(safety))
    for repair in repairs_of(records):
        yield from _paragraph(repair_title(repair), _repair_lines(repair))
    for record in records:
        yield from _verdict_lines(record)


def _paragraph(title: str, lines: Iterator[str]) -> Iterator[Line]:
    yield title, {"bold": True}
    for line in lines:
        yield f"  {line}", {}
    yield "", {}


def _verdict_lines(record: Record) -> Iterator[Line]:
    for verdict in record.verdicts:
        if verdict.passed:
            colour = "green"
        elif record.failed:
            colour = "red"
        else:
            colour = "yellow"
        yield f"{record.status_of(verdict).upper()} {verdict.gate}: {record.test}", {colour: True}
        _heading, *details = str(verdict).split("\n")
        for line in details:
            yield line, {}


def percent(row: dict[str, Any]) -> str:
    """An estimate with its bounds, such as "1.2% [0.9%, 1.5%]"."""
    estimate, lower, upper = (f"{100 * row[name]:.3g}%" for name in ("estimate", "lower", "upper"))
    return f"{estimate} [{lower}, {upper}]"


def campaign_title(campaign: Description) -> str:
    """The model, the faults and the coverage."""
    return (
        f"{campaign['provenance']['model']}, {campaign['fault']} in {campaign['target']} at "
        f"{len(campaign['sites'])} sites ({campaign['coverage']:.1%} of their bits)"
    )


def uncovered(campaign: Description) -> str:
    """What the model stores, but no fault can strike."""
    return listing(campaign["uncovered"])


def clean_measure(campaign: Description) -> dict[str, str]:
    """By its title, the measure without faults or why it is not known. Empty for a task that nothing measured."""
    quality = campaign["quality"]
    if quality is None:
        return {"Clean accuracy": "unknown, without labels"} if campaign["answer"] == "one class" else {}
    if quality["obstacle"]:
        text = f"unknown. {quality['obstacle']}"
    elif quality["is_error"]:
        # JSON has no infinity.
        upper = math.inf if quality["upper"] is None else quality["upper"]
        text = f"{quality['estimate']:.3g} [{quality['lower']:.3g}, {upper:.3g}]"
    else:
        text = percent(quality)
    return {f"Clean {quality['name']}": text}


def _campaign_lines(campaign: Description) -> Iterator[str]:
    if campaign["uncovered"]:
        yield f"No fault can strike: {uncovered(campaign)}"
    work = campaign["work"]
    spent = f"{work['trials']:,} run in {work['seconds']:.1f} s" if work["trials"] else "all from the cache"
    yield (
        f"{campaign['trials']:,} {campaign['sampling']} trials on {campaign['samples']:,} samples, "
        f"seed {campaign['seed']}; {spent}"
    )
    if campaign["fallback"]:
        yield f"Ran on the slow, plain executor, because {campaign['fallback']}"
    if campaign["answer"] != "one class":
        yield f"Task: {campaign['task']}"
    for title, text in clean_measure(campaign).items():
        yield f"{title}: {text}"
    failing = [site for site in campaign["sites"] if site["estimate"]]
    worst = sorted(failing, key=lambda site: -site["estimate"])[:_SITES_SHOWN]
    highest = ", ".join(f"{site['site']} ({100 * site['estimate']:.3g}%)" for site in worst)
    yield f"Failure rate by bit: {percent(campaign['failure_rate'])}{highest and f'; highest at {highest}'}"
    yield from _sink_lines(campaign)


def sink_verb(campaign: Description) -> str:
    """What a sink does with a share of the failures."""
    return "takes" if campaign["answer"] == "one class" else "is a ghost in"


def real_sinks(campaign: Description) -> list[Description]:
    """Those that NaN and infinity alone do not explain."""
    return [sink for sink in campaign["sinks"] if not sink["only_through_nan"]]


def nan_sinks(campaign: Description) -> list[str]:
    """One sentence for all the others, whose rows would differ only in their site."""
    sinks = [sink for sink in campaign["sinks"] if sink["only_through_nan"]]
    if not sinks:
        return []
    classes = listing(dict.fromkeys(sink["class"] for sink in sinks))
    sites = len({sink["site"] for sink in sinks})
    where = f"{sites} sites" if sites > 1 else sinks[0]["site"]
    return [f"A sink only through NaN or infinity, at {where}: {classes}. Remedy: {sinks[0]['remedy']}."]


def _sink_lines(campaign: Description) -> Iterator[str]:
    yield from nan_sinks(campaign)
    sinks = real_sinks(campaign)
    for sink in sinks[:_SINKS_SHOWN]:
        line = f"Sink: class {sink['class']!r} {sink_verb(campaign)} {sink['share']:.0%} of the failures at {sink['site']}"
        if sink["nonfinite"] >= _VISIBLE_SHARE:
            line += f", {sink['nonfinite']:.0%} of them through NaN or infinity"
        yield line
    if len(sinks) > _SINKS_SHOWN:
        yield f"and {len(sinks) - _SINKS_SHOWN} more sinks"


def figure(row: dict[str, Any]) -> str:
    """An estimate with its bounds, such as "12 [9.1, 15]"."""
    return "{} [{}, {}]".format(*(three_digits(row[name]) for name in ("estimate", "lower", "upper")))


def gain(action: Description, risk: str) -> str:
    """What an action would do."""
    return f"It would remove {'up to' if action['is_limit'] else 'about'} {math.floor(100 * action['share'])}% of {risk}."


def safety_title(safety: Description) -> str:
    return f"{safety['provenance']['model']}, safety figures at {len(safety['sites'])} sites"


def hardware(safety: Description) -> str:
    """What a FIT rests on."""
    given = safety["hardware"]
    parts = [
        f"{given['fit_per_megabit']:,g} FIT per megabit",
        f"{given['inferences_per_hour']:,g} inferences an hour, of {given['inference_seconds']:g} s each",
    ]
    if given["reload_seconds"]:
        parts.append(f"weights reloaded every {given['reload_seconds']:,g} s")
    parts += [f"{mechanism} at {count} of the sites" for mechanism, count in safety["protection"].items()]
    if safety["guarded"]:
        parts.append("a sink guard")
    for target, share in safety["coverage"].items():
        if share < WHOLE:
            parts.append(f"only {share:.1%} of the {target}' bits" if share else f"without the {target}")
    return "; ".join(parts)


def _safety_lines(safety: Description) -> Iterator[str]:
    yield hardware(safety)
    yield f"FIT: {figure(safety['fit'])}"
    if safety["diagnostic_coverage"]["estimate"]:
        yield f"Diagnostic coverage: {percent(safety['diagnostic_coverage'])}"
    for action in safety["actions"]:
        yield f"{action['text']}. {gain(action, 'the FIT')}"


def repair_title(repair: Description) -> str:
    """The model, the method and the size of the federation."""
    # The history starts before the first round.
    rounds = len(repair["history"]["server"]) - 1
    size = f"{_counted(rounds, 'round')} on {_counted(repair['clients'], 'client')}"
    title = f"{repair['model']}, {repair['method']} repair in {size}"
    return f"{title}, hardened" if repair["hardened"] else title


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _repair_lines(repair: Description) -> Iterator[str]:
    work = repair["work"]
    yield f"{work['seconds']:.1f} s, {work['bytes_sent'] / 1e6:,.1f} MB sent; {repair['diagnosis']}"
    yield from repair["notes"]
    models = list(repair["accuracy"])
    yield "".join(f"{name:>9}" for name in models) + "  test accuracy, weakest classes first"
    overall = repair["accuracy"] | {"class": "all"}
    weakest = sorted(repair["classes"], key=lambda row: row["before"])[:_CLASSES_SHOWN]
    for row in [overall, *weakest]:
        yield "".join(f"{row[name]:9.1%}" for name in models) + f"  {row['class']}"
    for title, risks in repair["risks"].items():
        yield f"{'before':>9}{'after':>9}  risk under faults, worst change first ({title})"
        for row in risks[: 1 + _CLASSES_SHOWN]:
            yield f"{row['before']:9.2e}{row['after']:9.2e}  {risk_title(row)}, {risk_change(row)}"


def risk_title(row: Description) -> str:
    """Of a row among a repair's risks."""
    return "any failure" if row["class"] is None else str(row["class"])


def risk_change(row: Description) -> str:
    """After minus before, with its bounds."""
    return f"{row['estimate']:+.2g} [{row['lower']:+.2g}, {row['upper']:+.2g}]"
