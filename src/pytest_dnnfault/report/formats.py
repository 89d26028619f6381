"""Writes a run's verdicts as JSON, Markdown or one HTML file."""

import base64
import io
import json
import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from ..files import replacing
from . import terminal
from .record import Description, Record, campaigns_of, repairs_of

_VERSION = 1


def write_report(path: Path, records: Sequence[Record], errors: Sequence[str]) -> None:
    """`errors` are the run's failures that have no verdict, such as a crash."""
    document = _document(records, errors)
    if path.suffix.lower() == ".json":
        text = json.dumps(_without_nan(document), indent=1, ensure_ascii=False, allow_nan=False)
    else:
        text = _templates().get_template(f"report{path.suffix.lower()}.jinja").render(document)
    with replacing(path) as file:
        file.write(text.encode())


def _document(records: Sequence[Record], errors: Sequence[str]) -> Description:
    """Timings are left out, so that equal runs give equal reports."""
    gates = [
        {
            "test": record.test,
            "status": record.status_of(verdict),
            **verdict.to_dict(),
            "checks": [
                {**vars(check), "status": check.status, "text": str(check)} for check in verdict.worst_first()
            ],
        }
        for record in records
        for verdict in record.verdicts
    ]
    gates.sort(key=lambda gate: gate["status"] not in ("failed", "undecided"))
    failed = bool(errors) or any(record.outcome == "failed" for record in records)
    return {
        "format": "pytest-dnnfault report",
        "version": _VERSION,
        "status": "failed" if failed else "passed" if gates else "no gates",
        "errors": list(errors),
        "gates": gates,
        "campaigns": [_timeless(each) for each in campaigns_of(records)],
        "repairs": [_timeless(each) for each in repairs_of(records)],
    }


def _timeless(description: Description) -> Description:
    return {key: value for key, value in description.items() if key not in ("work", "key")}


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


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
        campaign_title=terminal.campaign_title,
        repair_title=terminal.repair_title,
        plot=_plot,
    )
    return environment


def markdown_text(value: object) -> str:
    """Text that Markdown, with GitHub's tables, mentions and links, leaves as it is."""
    line = re.sub(r"([\\`*_\[\]<>|~&$#!])", r"\\\1", " ".join(str(value).split()))
    # A word joiner, which shows as nothing, keeps addresses and mentions from becoming links.
    return re.sub(r"(@|://|www\.)", lambda found: f"{found[0][0]}&#8288;{found[0][1:]}", line)


def _plot(description: Description, name: str) -> Any:
    """A plot of that name, or a mapping of them, as data addresses."""
    from . import plots

    def address(figure: Any) -> str:
        from PIL import Image

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(full := io.BytesIO(), format="png", dpi=130)
        # A palette makes a plot a third of the size.
        Image.open(full).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(
            small := io.BytesIO(), "PNG"
        )
        return f"data:image/png;base64,{base64.b64encode(small.getvalue()).decode()}"

    drawn = getattr(plots, name)(description)
    return (
        {key: address(figure) for key, figure in drawn.items()} if isinstance(drawn, dict) else address(drawn)
    )
