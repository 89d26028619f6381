"""The report's plots, as Matplotlib figures."""

import base64
import io
import warnings
from textwrap import shorten
from typing import Any

import numpy as np
from matplotlib import colormaps, colors, ticker
from matplotlib.figure import Figure
from PIL import Image

from ..campaign.campaign import Campaign
from ..columns import Floats
from ..repair.result import Repair
from ..safety.safety import Plan
from .campaigns import describe_campaign
from .record import Description
from .repairs import describe_repair

_GREY = "#b4bac2"
_LIGHT_GREY = "#e4e6ea"
_BLUE = "#1f6fb2"
_RED = "#c62828"
_DARK = "#3b434d"
# None is near the red of NaN, or the grey of all the rest.
_FLOW_COLOURS = (
    _BLUE,
    "#2a9d8f",
    "#e9a820",
    "#7b52ab",
    "#5a9e3a",
    "#17becf",
    "#8c564b",
    "#b5b522",
    "#e377c2",
)

# Sizes in inches. Two large plots or a wide one fill the width of the page.
_LARGE = (5.6, 4.0)
_WIDE = (11.2, 4.8)
_SITE_HEIGHT = 0.16
_AXIS_HEIGHT = 1
_TALLEST = 14
_DOTS_PER_INCH = 130
# A palette makes a plot a third of the size.
_PALETTE_COLOURS = 128

# More names than these would overlap.
_NAMED_CURVES = 5
_NAMED_CLIENTS = 10
_NAMED_SITES = 80
# In shares of all failures.
_LINE_HEIGHT = 0.055
_FLOW_GAP = 0.015
_BAR_WIDTH = 0.015
# Lower failure rates are white in the map of bits.
_FAINTEST_RATE = 1e-4


def figures(result: Campaign | Plan | Repair) -> dict[str, Figure]:
    """The plots of a report, by name.

    Args:
        result: A campaign gives "bits", "misclassification" under a task with classes, and "flows" if a trial
            failed. A plan gives "curve", and a repair "rounds".
    """
    if isinstance(result, Repair):
        return {"rounds": rounds_figure(describe_repair(result))}
    if isinstance(result, Plan):
        return {"curve": plan_figure(result)}
    campaign = describe_campaign(result, details=True)
    drawn = {"bits": bits_figure(campaign)}
    if campaign["details"]["curves"]:
        drawn["misclassification"] = curves_figure(campaign)
    if campaign["details"]["flows"]:
        drawn["flows"] = flows_figure(campaign)
    return drawn


def data_address(figure: Figure) -> str:
    """A figure as a PNG that a page can hold itself."""
    full = io.BytesIO()
    with warnings.catch_warnings():
        # A class name may be in a script that Matplotlib's font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(full, format="png", dpi=_DOTS_PER_INCH)
    image = Image.open(full).convert("RGB").quantize(_PALETTE_COLOURS, Image.Quantize.FASTOCTREE)
    small = io.BytesIO()
    image.save(small, "PNG")
    return f"data:image/png;base64,{base64.b64encode(small.getvalue()).decode()}"


def _label(name: object, width: int = 28) -> str:
    """A user's name for something, at most `width` long, in a form that Matplotlib shows as it is."""
    line = " ".join(str(name).split())
    if len(line) > width and " " in line:
        line = shorten(line, width, placeholder="…")
    elif len(line) > width:
        # Layer names differ at their end.
        line = "…" + line[1 - width :]
    # A legend leaves out a label that starts with an underscore.
    if line.startswith("_"):
        line = " " + line
    # Dollar signs would enclose mathematics.
    return line.replace("$", r"\$")


def _axes(size: tuple[float, float], **properties: Any) -> tuple[Figure, Any]:
    figure = Figure(size, layout="constrained")
    axes = figure.add_subplot(**properties)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def curves_figure(campaign: Description) -> Figure:
    """Each class's risk against the chance of a fault."""
    details = campaign["details"]
    curves = details["curves"]
    risks = np.array(curves["risks"], float).reshape(-1, len(curves["totals"]))
    figure, axes = _axes(
        _LARGE, xscale="log", xlabel="chance of a fault per inference", ylabel="1 - trustworthiness"
    )
    if (risks > 0).any():
        axes.set_yscale("log", nonpositive="mask")
    axes.plot(curves["totals"], risks[_NAMED_CURVES:].T, color=_GREY, linewidth=0.6)
    for number, risk in zip(curves["classes"][:_NAMED_CURVES], risks, strict=False):
        axes.plot(curves["totals"], risk, label=_label(details["classes"][number]))
    if curves["classes"]:
        axes.legend(title="least trustworthy", frameon=False)
    return figure


def bits_figure(campaign: Description) -> Figure:
    """A map of the failure rate, by site and bit."""
    names = [site["site"] for site in campaign["sites"]]
    width, least_height = _LARGE
    wanted_height = _AXIS_HEIGHT + _SITE_HEIGHT * len(names)
    height = min(max(least_height, wanted_height), _TALLEST)
    figure, axes = _axes((width, height), xlabel="bit")
    # On a logarithmic scale, a rate of 0 would get the colour of a bit without trials.
    rates = np.maximum(np.array(campaign["details"]["bits"], float), np.finfo(float).eps)
    palette = colormaps["YlOrRd"].with_extremes(bad=_LIGHT_GREY, under="white")
    image = axes.imshow(
        rates, cmap=palette, norm=colors.LogNorm(_FAINTEST_RATE, 1), aspect="auto", interpolation="nearest"
    )
    named = range(0, len(names), len(names) // _NAMED_SITES + 1)
    axes.set_yticks(named, [_label(names[row]) for row in named], fontsize="small")
    figure.colorbar(image, label="failure rate (grey: no trials)")
    return figure


def flows_figure(campaign: Description) -> Figure:
    """Bands from the sites to the endings, each as wide as its share of the failures."""
    flows = campaign["details"]["flows"]
    shares = np.array(flows["shares"])
    figure, axes = _axes(_WIDE, xlim=(-0.02, 1.02))
    axes.set_axis_off()
    axes.invert_yaxis()
    starts = _column(axes, 0, flows["sites"], shares.sum(1))[:, None] + shares.cumsum(1) - shares
    ends = _column(axes, 1, flows["endings"], shares.sum(0)) + shares.cumsum(0) - shares
    across = np.linspace(0, 1)
    eased = across**2 * (3 - 2 * across)
    for site, ending in zip(*np.nonzero(shares), strict=True):
        top = starts[site, ending] + (ends[site, ending] - starts[site, ending]) * eased
        colour = _ending_colour(flows, ending)
        axes.fill_between(across, top, top + shares[site, ending], color=colour, alpha=0.55, linewidth=0)
    return figure


def _ending_colour(flows: Description, ending: int) -> Any:
    if ending in flows["nonfinite"]:
        return _RED
    return _FLOW_COLOURS[ending] if ending < flows["named_endings"] else _GREY


def _column(axes: Any, side: int, names: list[str], shares: Floats) -> Floats:
    """Draw one end of the bands, and tell where each of its bars starts. Gaps leave room for the names."""
    slots = np.maximum(shares, _LINE_HEIGHT) + _FLOW_GAP
    middles = slots.cumsum() - slots / 2 - slots.sum() / 2
    axes.bar(side, shares, _BAR_WIDTH, middles - shares / 2, color=_DARK, zorder=3)
    for name, share, middle in zip(names, shares, middles, strict=True):
        text = f"{_label(name, width=44)}  {share:.1%}"
        offset, alignment = (8, "left") if side else (-8, "right")
        axes.annotate(
            text, (side, middle), (offset, 0), textcoords="offset points", ha=alignment, va="center"
        )
    return np.asarray(middles - shares / 2)


def plan_figure(plan: Plan) -> Figure:
    """The FIT against the cost of protection, with the plan's own."""
    curve = plan.curve
    figure, axes = _axes(
        _LARGE, xlabel="check bits, as a share of the stored bits", ylabel="FIT", yscale="log"
    )
    axes.fill_between(curve.index, curve["lower"], curve["upper"], color=_LIGHT_GREY, step="post")
    axes.step(curve.index, curve["estimate"], color=_BLUE, where="post")
    axes.plot(plan.memory, plan.safety.fit()["upper"].item(), "o", color=_RED, label="the plan's upper bound")
    # Full protection leaves so little that all else would be one line.
    axes.set_ylim(curve["upper"].max() * _FAINTEST_RATE, curve["upper"].max() * 2)
    axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.legend(frameon=False)
    return figure


def rounds_figure(repair: Description) -> Figure:
    """Validation accuracy by round, for the server, each client and the control."""
    figure, axes = _axes(_LARGE, xlabel="round", ylabel="validation accuracy")
    clients = dict(repair["history"])
    axes.plot(clients.pop("server"), label="server", color="black", linewidth=2.5)
    for number, (name, history) in enumerate(clients.items()):
        axes.plot(history, label=_label(name) if number < _NAMED_CLIENTS else None, linewidth=1)
    if repair["control_history"]:
        axes.plot(repair["control_history"], "--", color="black", label="control")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.legend(frameon=False, fontsize="small")
    return figure
