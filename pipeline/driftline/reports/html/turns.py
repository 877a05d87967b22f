"""The page's sections on the credit of single turns, and on a pilot."""

from collections.abc import Iterator

import polars as pl

from driftline.core.tables import Table, percent
from driftline.reports.html import charts
from driftline.reports.html.charts import Chart
from driftline.reports.html.sections import Section


def credit_section(turns: pl.DataFrame) -> Iterator[Section]:
    """From the training split's `advantages`."""
    advantage, weights = pl.col("advantage"), turns["weight"].drop_nulls().to_list()
    if (known := turns.drop_nulls("advantage")).is_empty():
        return
    by_turn = known.group_by("turn").agg(
        pl.len(), better=(advantage > 0).mean(), worse=(advantage < 0).mean()
    )
    rows = [
        (str(turn), f"{count:,}", percent(better), percent(worse))
        for turn, count, better, worse in by_turn.sort("turn").iter_rows()
    ]
    drawn = [charts.histogram(Chart("Advantages"), ("advantage", "turns"), [*known["advantage"]])]
    if weights:
        caption = "A turn that was cut off or filtered out has none."
        drawn.append(charts.histogram(Chart("Weights", caption), ("weight", "turns"), weights))
    yield Section(
        "Credit by turn",
        f"{known.height:,} training turns, of which {len(weights):,} have a weight. A turn that "
        "branches share counts once.",
        drawn,
        [Table(("Turn", "Turns", "Advantage above 0", "Below 0"), rows, range(1, 4))],
    )


def pilot_section(tasks: pl.DataFrame) -> Section:
    by_success = tasks.group_by("success").agg(pl.len(), pl.col("rollouts").sum()).sort("success")
    rows = [(percent(share), f"{n:,}", f"{total:,}") for share, n, total in by_success.iter_rows()]
    return Section(
        "The pilot",
        "Its own rollouts are not trained on. They only decide where the sample is spent.",
        tables=[Table(("Success in the pilot", "Tasks", "Rollouts given"), rows, range(1, 3))],
    )
