"""The manual's examples run, and its tables match the code."""

import re
from pathlib import Path

import yaml

from driftline.store.schemas import SCHEMAS
from support.models import save_tiny
from support.sandboxes import needs_bubblewrap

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
        is_variant = table.endswith("evaluations")
        starts = (f"| `{table}` |", "| `evaluations` |") if is_variant else f"| `{table}` |"
        rows = "".join(line for line in page.splitlines() if line.startswith(starts))
        assert f"`{table}`" in page
        assert [column for column in schema.names if column not in rows] == []


@needs_bubblewrap
def test_the_tool_examples_pass_check(workspace, tmp_path):
    roomy = save_tiny(tmp_path / "model", max_position_embeddings=2048)
    page = (DOCS / "tools.md").read_text()
    (workspace.folder / "shop.py").write_text(re.search(r"(?s)# shop.py\n(.*?)```", page)[1])
    examples = re.findall(r"(?ms)^```yaml\n(.*?)^```", page)
    assert len(examples) == 2
    for example in examples:
        environment = yaml.safe_load(example)["sample"]["environment"]
        overrides = {"sample.environment": environment}
        assert workspace.check(overrides | {"policy.model": str(roomy)})
