"""The manual's examples run, and its tables match the code."""

import re
from pathlib import Path

import yaml

from driftline.store.schemas import SCHEMAS

DOCS = Path(__file__).parents[1] / "docs"


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def test_the_plug_in_example_runs(workspace):
    (workspace.folder / "parts.py").write_text(block("plugins.md", "python"))
    sections = yaml.safe_load(block("plugins.md", "yaml"))
    overrides = {f"{name}.{k}": v for name, section in sections.items() for k, v in section.items()}
    workspace.run("evaluate", overrides)
    endings = workspace.sql("SELECT DISTINCT end_reason FROM trajectories ORDER BY 1", overrides)
    assert [row["end_reason"] for row in endings] == ["confirmed", "max_turns"]


def test_every_table_and_column_is_documented():
    page = (DOCS / "commands.md").read_text()
    for table, schema in SCHEMAS.items():
        name = "evaluations" if table.endswith("evaluations") else table
        row = next(line for line in page.splitlines() if line.startswith(f"| `{name}` |"))
        assert f"`{table}`" in page
        assert [column for column in schema.names if column not in row] == []
