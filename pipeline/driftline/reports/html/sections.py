"""One section of the page, as plain text and images. The template escapes all of it."""

from dataclasses import dataclass, field

from driftline.core.tables import Table
from driftline.reports.html.charts import Chart


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    charts: list[Chart] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    headlines: dict[str, str] = field(default_factory=dict)
    """Figures for the top of the page, keyed by their captions."""
