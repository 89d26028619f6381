"""The report's plots, as Matplotlib figures."""

from textwrap import shorten
from typing import Any

import numpy as np
from matplotlib import colormaps, colors, ticker
from matplotlib.figure import Figure

from ..campaign.campaign import Campaign
from ..repair.result import Repair
from .campaigns import describe_campaign
from .record import Description
from .repairs import describe_repair

_NAMED = 5
_CLEAN, _FAULTY, _SINK = "#b4bac2", "#1f6fb2", "#c62828"


def figures(result: Campaign | Repair) -> dict[str, Figure]:
    """A campaign's "misclassification", "bits" and "histogram <site>" plots, or a repair's "rounds"."""
    if isinstance(result, Repair):
        return {"rounds": rounds_figure(describe_repair(result))}
    campaign = describe_campaign(result, detailed=True)
    histograms = {f"histogram {site}": figure for site, figure in histogram_figures(campaign).items()}
    return {"misclassification": curves_figure(campaign), "bits": bits_figure(campaign), **histograms}


def _text(name: object, width: int = 28) -> str:
    """Matplotlib would read dollar signs as mathematics, and hide a label that starts with an underscore."""
    line = " ".join(str(name).split())
    line = (
        line
        if len(line) <= width
        else f"…{line[1 - width :]}"
        if " " not in line
        else shorten(line, width, placeholder="…")
    )
    return (" " if line.startswith("_") else "") + line.replace("$", r"\$")


def _axes(width: float, height: float, **settings: Any) -> tuple[Figure, Any]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.add_subplot(**settings)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def curves_figure(campaign: Description) -> Figure:
    details = campaign["details"]
    curves = details["curves"]
    figure, axes = _axes(
        5.6, 4, xscale="log", xlabel="chance of a fault per inference", ylabel="1 - trustworthiness"
    )
    risks = np.array(curves["risks"], float)
    if (risks > 0).any():
        axes.set_yscale("log", nonpositive="mask")
    axes.plot(curves["totals"], risks[_NAMED:].T, color=_CLEAN, linewidth=0.6)
    for number, risk in zip(curves["classes"][:_NAMED], risks, strict=False):
        axes.plot(curves["totals"], risk, label=_text(details["classes"][number]))
    axes.legend(title="least trustworthy", frameon=False)
    return figure


def bits_figure(campaign: Description) -> Figure:
    rates, names = np.array(campaign["details"]["bits"], float), [site["site"] for site in campaign["sites"]]
    figure, axes = _axes(5.6, min(max(4, 1 + 0.16 * len(names)), 14), xlabel="bit")
    palette = colormaps["YlOrRd"].with_extremes(bad="#e4e6ea", under="white")
    image = axes.imshow(
        np.maximum(rates, 1e-9), palette, colors.LogNorm(1e-4, 1), aspect="auto", interpolation="nearest"
    )
    shown = range(0, len(names), len(names) // 80 + 1)
    axes.set_yticks(shown, [_text(names[row]) for row in shown], fontsize="small")
    figure.colorbar(image, label="failure rate (grey: no trials)")
    return figure


def histogram_figures(campaign: Description) -> dict[str, Figure]:
    details, found = campaign["details"], {}
    clean = details["histograms"]["clean"]
    edges = np.arange(len(clean) + 1) - 0.5
    for site in details["histograms"]["sites"]:
        figure, axes = _axes(3.6, 2.2, title=_text(site["site"], 36), xlabel="class")
        axes.stairs(clean, edges, fill=True, color=_CLEAN)
        axes.stairs(site["faulty"], edges, color=_FAULTY)
        for rank, sink in enumerate(site["sinks"]):
            axes.plot(sink, site["faulty"][sink], "v", color=_SINK)
            if rank < 3:
                name = _text(details["classes"][sink], 18)
                axes.text(
                    0.99,
                    0.99 - 0.11 * rank,
                    name,
                    color=_SINK,
                    ha="right",
                    va="top",
                    transform=axes.transAxes,
                )
        axes.margins(y=0.45)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        found[site["site"]] = figure
    return found


def rounds_figure(repair: Description) -> Figure:
    figure, axes = _axes(5.6, 4, xlabel="round", ylabel="validation accuracy")
    for number, (name, history) in enumerate(repair["history"].items()):
        style = {"color": "black", "linewidth": 2.5} if number == 0 else {"linewidth": 1}
        axes.plot(history, label=_text(name) if number <= 10 else None, **style)
    if repair["control_history"]:
        axes.plot(repair["control_history"], "--", color="black", label="control")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.legend(frameon=False, fontsize="small")
    return figure
