"""The summary at the end of a pytest run."""

from collections.abc import Iterator, Sequence
from typing import Any

from .record import Description, Record, campaigns_of, repairs_of

Line = tuple[str, dict[str, bool]]
_SHOWN, _CLASSES_SHOWN = 3, 10


def summary_lines(records: Sequence[Record]) -> Iterator[Line]:
    for title, *details in [
        *map(campaign_lines, campaigns_of(records)),
        *map(repair_lines, repairs_of(records)),
    ]:
        yield title, {"bold": True}
        yield from ((f"  {line}", {}) for line in details)
        yield "", {}
    for record in records:
        for verdict in record.verdicts:
            status = record.status_of(verdict)
            colour = "green" if verdict.passed else "red" if status == verdict.status else "yellow"
            yield f"{status.upper()} {verdict.gate}: {record.test}", {colour: True}
            yield from ((line, {}) for line in str(verdict).split("\n")[1:])


def percent(row: dict[str, Any]) -> str:
    estimate, lower, upper = (f"{100 * row[name]:.3g}%" for name in ("estimate", "lower", "upper"))
    return f"{estimate} [{lower}, {upper}]"


def campaign_title(campaign: Description) -> str:
    return (
        f"{campaign['provenance']['model']}, {campaign['fault']} in {campaign['target']} at "
        f"{len(campaign['sites'])} sites ({campaign['coverage']:.1%} of their bits)"
    )


def campaign_lines(campaign: Description) -> Iterator[str]:
    work, accuracy = campaign["work"], campaign["accuracy"]
    spent = f"{work['trials']:,} run in {work['seconds']:.1f} s" if work["trials"] else "all from the cache"
    yield campaign_title(campaign)
    yield (
        f"{campaign['trials']:,} {campaign['sampling']} trials on {campaign['samples']:,} samples, "
        f"seed {campaign['seed']}; {spent}"
    )
    if campaign["fallback"]:
        yield f"Ran on the slow, plain executor, because {campaign['fallback']}"
    yield f"Clean accuracy: {percent(accuracy) if accuracy else 'unknown, without labels'}"
    worst = sorted(campaign["sites"], key=lambda site: -site["estimate"])[:_SHOWN]
    highest = ", ".join(f"{site['site']} ({site['estimate']:.2%})" for site in worst)
    yield f"Failure rate: {percent(campaign['failure_rate'])}; highest at {highest}"
    for sink in campaign["sinks"][:_SHOWN]:
        how = (
            f", {sink['nonfinite']:.0%} of them through NaN or infinity" if sink["nonfinite"] >= 0.005 else ""
        )
        yield f"Sink: class {sink['class']!r} takes {sink['share']:.0%} of the failures at {sink['site']}{how}"
    if len(campaign["sinks"]) > _SHOWN:
        yield f"and {len(campaign['sinks']) - _SHOWN} more sinks"


def repair_title(repair: Description) -> str:
    rounds, clients = len(repair["history"]["server"]) - 1, len(repair["history"]) - 1
    return f"{repair['model']}, {repair['method']} repair in {rounds} rounds on {clients} clients"


def repair_lines(repair: Description) -> Iterator[str]:
    work, models = repair["work"], list(repair["accuracy"])
    yield repair_title(repair)
    yield f"{work['seconds']:.1f} s, {work['bytes_sent'] / 1e6:,.1f} MB sent; {repair['diagnosis']}"
    worst = sorted(repair["classes"], key=lambda row: row["before"])[:_CLASSES_SHOWN]
    yield "".join(f"{name:>9}" for name in models) + "  test accuracy, weakest classes first"
    for row in [{**repair["accuracy"], "class": "all"}, *worst]:
        yield "".join(f"{row[name]:9.1%}" for name in models) + f"  {row['class']}"
