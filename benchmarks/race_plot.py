"""Draws held-out success against seconds and against sampled tokens."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from benchmarks.harness import Figures
from driftline.reports.html.charts import BLUE, ORANGE, STYLE

_COSTS = {"seconds": "seconds from start-up", "tokens_sampled": "tokens sampled"}


def draw(curves: Mapping[str, Sequence[Figures]], file: Path) -> None:
    """Each curve starts from the reference. A bar is the 95% interval of a point's gain over it."""
    with mpl.rc_context(STYLE):
        figure = Figure(figsize=(8, 3.2), layout="constrained")
        panels = figure.subplots(1, len(_COSTS), sharey=True)
        for axes, (cost, label) in zip(panels, _COSTS.items(), strict=True):
            for (name, points), colour in zip(curves.items(), (BLUE, ORANGE), strict=True):
                start = points[0]["reference"]
                spent, solved = ([p[key] for p in points] for key in (cost, "trained"))
                low, high = ([start + p["gain"][end] for p in points] for end in ("low", "high"))
                axes.plot([0, *spent], [start, *solved], "o-", color=colour, label=name, ms=4)
                axes.vlines(spent, low, high, color=colour, alpha=0.35)
            axes.set_xlabel(label)
            axes.xaxis.set_major_locator(MaxNLocator(5))
            axes.xaxis.set_major_formatter("{x:,.0f}")
        panels[0].set_ylabel("held-out problems solved")
        panels[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        panels[0].legend(loc="upper left")
        figure.savefig(file, facecolor="white", metadata=dict.fromkeys(("Date", "Creator")))
