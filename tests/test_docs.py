"""The manual's examples run, and its tables match the code."""

import re
from pathlib import Path

import yaml

from driftline import environments, methods, scorers
from driftline.core.plugins import load_member
from driftline.core.spec import Spec
from driftline.derive import credit
from driftline.executor.runner import Runner
from driftline.executor.worker_request import WorkerRequest
from driftline.models import samplers
from driftline.recipe.loading import RecipeText
from driftline.releases.retraining.fingerprints import further_sets
from driftline.rollouts import branching
from driftline.store.schemas import SCHEMAS
from support.models import save_tiny
from support.sandboxes import needs_bubblewrap
from support.workspace import sums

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
    advantages = workspace.sql("SELECT DISTINCT advantage FROM advantages ORDER BY 1", overrides)
    assert [row["advantage"] for row in advantages] == [-1, 0, 1]


def test_the_catalogue_lists_every_objective_and_rule():
    page = (DOCS / "catalogue.md").read_text()
    assert [name for name in (*methods.BUILT_IN, *credit.BUILT_IN) if f"{name}`" not in page] == []


def test_the_examples_of_environments_and_turns_are_valid(workspace):
    workspace.write_tasks([], "passages.jsonl")
    for page in ("environments.md", "turns.md"):
        for example in re.findall(r"(?ms)^```yaml\n(.*?)^```", (DOCS / page).read_text()):
            settings = {"name": "x", "tasks": {"source": "tasks.jsonl"}} | yaml.safe_load(example)
            assert RecipeText(workspace.recipe, settings).validate().scorers


def test_every_setting_is_documented():
    pages = ("recipes", "scorers", "logs", "environments", "turns")
    manual = "".join((DOCS / f"{page}.md").read_text() for page in pages)
    parts = (methods, environments, samplers, credit, branching)
    for package in (*(part.BUILT_IN for part in parts), scorers.SCORERS):
        assert [
            kind
            for kind, name in package.items()
            if load_member(name) and f"`{kind}`" not in manual
        ] == []

    def specs(base):
        own = (one for one in base.__subclasses__() if one.__module__.startswith("driftline."))
        return [spec for one in own for spec in (one, *specs(one))]

    names = {
        field.alias or name for spec in specs(Spec) for name, field in spec.model_fields.items()
    }
    assert {name for name in names if not re.search(rf"[`{{ .]{name}[`:]", manual)} == set()


def test_the_examples_of_scorers_and_logs_are_valid(logs):
    (logs.folder / "mine.py").write_text(block("scorers.md", "python"))
    for page in ("scorers.md", "logs.md"):
        for example in re.findall(r"(?ms)^```yaml\n(.*?)^```", (DOCS / page).read_text()):
            settings = {"name": "x", "trajectories": "logs.jsonl"} | yaml.safe_load(example)
            logs.write_tasks([], "logs.jsonl")
            assert RecipeText(logs.recipe, settings).validate().scorers


def test_the_nightly_recipe_passes_check_with_its_further_sets(workspace, model_folder):
    (workspace.folder / "tasks").mkdir()
    for name in ("tasks/monday.jsonl", "fractions.jsonl"):
        workspace.write_tasks(sums(20), name)
    (workspace.folder / "trivia.csv").write_text("question,answer\nWho?,Me\n")
    workspace.recipe.write_text(block("operations.md", "yaml"))
    sets = yaml.safe_load(
        re.findall(r"(?ms)^```yaml\n(.*?)^```", (DOCS / "recipes.md").read_text())[-1]
    )
    project = workspace.project({"policy.model": str(model_folder)} | sets)
    further = further_sets(project)
    assert list(further) == ["fractions", "trivia"]
    assert all(Runner(one, WorkerRequest.execute).check() for one in (project, *further.values()))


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
