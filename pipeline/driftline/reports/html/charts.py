"""The page's sections and their SVG charts. An image holds no user's text, only fixed labels."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from driftline.core.tables import Table

BLUE, ORANGE, GREY = "#2563a8", "#d9772b", "#8a94a0"
_INK = "#4a5560"
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "driftline",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.edgecolor": "#c5ccd3",
    "grid.color": "#e8ecef",
    "ytick.left": False,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}

Series = tuple[Sequence[float], Sequence[float | None]]


@dataclass
class Chart:
    title: str
    caption: str = ""
    image: str = ""
    """A data URL."""


@dataclass(frozen=True)
class Section:
    """One section of the page, as plain text and images. The template escapes all of it."""

    title: str
    text: str = ""
    charts: list[Chart] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    headlines: dict[str, str] = field(default_factory=dict)
    """Figures for the top of the page, keyed by their captions."""


@contextmanager
def _drawn(chart: Chart, x_label: str, *, is_share: bool = False) -> Iterator[Any]:
    with mpl.rc_context(STYLE):
        figure = Figure(figsize=(3.7, 2.5), layout="constrained")
        axes = figure.add_subplot()
        axes.set_xlabel(x_label)
        yield axes
        if is_share:
            axes.set_ylim(0, 1.04)
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        if len(axes.get_legend_handles_labels()[0]) > 1:
            axes.legend(
                loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0, columnspacing=1
            )
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator")))
    chart.image = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def lines(
    chart: Chart, x_label: str, series: Mapping[str, Series], *, is_share: bool = False
) -> Chart:
    """Draws a line for each series, over whole numbers such as turns or steps."""
    colours = (GREY, BLUE) if "reference" in series else (BLUE, ORANGE, GREY)
    with _drawn(chart, x_label, is_share=is_share) as axes:
        for (name, (x, y)), colour in zip(series.items(), colours, strict=False):
            marker = "o" if len(x) <= 30 else None
            axes.plot(x, np.array(y, dtype=float), color=colour, label=name, marker=marker, ms=4)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return chart


def across_beta(chart: Chart, series: Series, own: tuple[float, float], *, is_share: bool) -> Chart:
    with _drawn(chart, "β", is_share=is_share) as axes:
        axes.plot(*series, color=BLUE)
        axes.plot(*own, "o", color=ORANGE)
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_ylim(bottom=0)
    return chart


def histogram(
    chart: Chart, labels: tuple[str, str], values: Sequence[float], *, steps: int | None = None
) -> Chart:
    """Draws a histogram with (x, y) `labels`. With `steps`, values are multiples of 1 / steps."""
    with _drawn(chart, labels[0]) as axes:
        bins = 24 if steps is None else (np.arange(steps + 2) - 0.5) / steps
        axes.hist(values, bins=bins, color=BLUE, rwidth=0.88)
        axes.set_ylabel(labels[1])
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, nbins=5, steps=[1, 2, 5, 10]))
        if steps:
            axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return chart


def concentration(chart: Chart, weights: Sequence[float]) -> Chart:
    held = np.cumsum([0, *sorted(weights, reverse=True)]) / sum(weights)
    shares = np.linspace(0, 1, 101)
    with _drawn(chart, "heaviest rows", is_share=True) as axes:
        axes.plot(shares, np.interp(shares, np.linspace(0, 1, len(held)), held), color=BLUE)
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return chart


def bars(chart: Chart, shares: Mapping[str, float]) -> Chart:
    """Draws two bars: the reference's share, and then the trained model's."""
    with _drawn(chart, "", is_share=True) as axes:
        drawn = axes.bar(list(shares), list(shares.values()), 0.5, color=(GREY, BLUE))
        axes.bar_label(drawn, fmt="{:.1%}", padding=2)
    return chart


def intervals(
    chart: Chart, x_label: str, gains: Mapping[str, Sequence[float]], line: float = 0
) -> Chart:
    """Draws each gain, given as (low, mean, high), as a dot on its interval, beside a line."""
    with _drawn(chart, x_label) as axes:
        axes.grid(visible=False)
        axes.axvline(line, color=GREY, linewidth=1)
        for place, (low, mean, high) in enumerate(gains.values()):
            axes.plot([low, high], [place, place], color=BLUE, linewidth=2)
            axes.plot(mean, place, "o", color=BLUE)
        axes.set_yticks(range(len(gains)), list(gains))
        axes.set_ylim(len(gains) - 0.4, -0.6)
    return chart
