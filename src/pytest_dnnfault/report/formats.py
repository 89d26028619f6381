"""Writes a run's verdicts as JSON, Markdown or one HTML file."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2

from ..analysis.verdict import Verdict
from ..files import replacing
from . import terminal
from .overview import commit_at, models_of, with_gates_of
from .record import Description, Record, campaigns_of, repairs_of, safeties_of

_VERSION = 3
_MOST_ROWS = 10
_VISIBLE_SHARE = 1e-3
_SURE_SHARE = 0.15
# It shows as nothing, and keeps addresses and mentions from becoming links.
_WORD_JOINER = "&#8288;"


def write_report(path: Path, records: Sequence[Record], errors: Sequence[str], project: Path) -> None:
    """Write a report in one step, so that it is never half there.

    Args:
        path: Its suffix chooses the format.
        records: What each test found.
        errors: The run's failures that have no verdict, such as a crash.
        project: The folder whose commit it names.
    """
    document = _document(records, errors, project)
    suffix = path.suffix.lower()
    if suffix == ".json":
        text = json.dumps(_without_nan(document), indent=1, ensure_ascii=False, allow_nan=False)
    else:
        text = _templates().get_template(f"report{suffix}.jinja").render(document)
    with replacing(path) as file:
        file.write(text.encode())


def _document(records: Sequence[Record], errors: Sequence[str], project: Path) -> Description:
    """The JSON report, from which the others are rendered."""
    gates = [_gate(record, verdict) for record in records for verdict in record.verdicts]
    gates.sort(key=lambda gate: gate["status"] not in ("failed", "undecided"))
    if errors or any(record.failed for record in records):
        status = "failed"
    elif gates:
        status = "passed"
    else:
        status = "no gates"
    campaigns = [_timeless(each) for each in campaigns_of(records)]
    safeties = [_timeless(each) for each in safeties_of(records)]
    repairs = [_timeless(each) for each in repairs_of(records)]
    gated_campaigns = [with_gates_of(repairs, each) for each in campaigns]
    return {
        "format": "pytest-dnnfault report",
        "version": _VERSION,
        "status": status,
        "date": datetime.now(UTC).date().isoformat(),
        "commit": commit_at(project),
        "models": models_of(gated_campaigns, safeties, {record.test for record in records if record.failed}),
        "errors": list(errors),
        "notes": [] if gates else [terminal.NO_GATE],
        "gates": gates,
        "safety": safeties,
        "campaigns": campaigns,
        "repairs": repairs,
    }


def _gate(record: Record, verdict: Verdict) -> Description:
    telling = set(verdict.telling())
    checks = [
        asdict(check) | {"status": check.status, "text": str(check), "telling": check in telling}
        for check in verdict.worst_first()
    ]
    return {"test": record.test, "status": record.status_of(verdict), **verdict.to_dict(), "checks": checks}


def _timeless(description: Description) -> Description:
    """Timings are left out, so that equal runs give equal reports."""
    return {key: value for key, value in description.items() if key not in ("work", "key")}


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        md=markdown_text,
        percent=terminal.percent,
        clean_measure=terminal.clean_measure,
        sink_verb=terminal.sink_verb,
        uncovered=terminal.uncovered,
        campaign_title=terminal.campaign_title,
        repair_title=terminal.repair_title,
        risk_title=terminal.risk_title,
        risk_change=terminal.risk_change,
        figure=terminal.figure,
        gain=terminal.gain,
        hardware=terminal.hardware,
        safety_title=terminal.safety_title,
        real_sinks=terminal.real_sinks,
        nan_sinks=terminal.nan_sinks,
        telling=_telling,
        plot=_plot,
    )
    environment.globals["no_fit"] = "not assessed. With the figures of a data sheet, assess() gives it"
    return environment


def _telling(rows: Sequence[Description], estimate: str, lower: str) -> list[Description]:
    """The first few of these falling figures, without those that are tiny or rest on a failure or two."""
    least = _VISIBLE_SHARE * rows[0][estimate] if rows else 0
    return [row for row in rows if row[estimate] > least and row[lower] > _SURE_SHARE * row[estimate]][
        :_MOST_ROWS
    ]


def markdown_text(value: object) -> str:
    """Text that Markdown, with GitHub's tables, mentions and links, leaves as it is."""
    line = " ".join(str(value).split())
    escaped = re.sub(r"([\\`*_\[\]<>|~&$#!])", r"\\\1", line)
    return re.sub(r"@|://|www\.", lambda found: found[0][0] + _WORD_JOINER + found[0][1:], escaped)


def _plot(description: Description, name: str) -> str:
    """What the function of that name in `plots` draws, as a data address."""
    # Matplotlib is slow to import, and only a page with a campaign or a repair needs it.
    from . import plots

    return plots.data_address(getattr(plots, name)(description))
