"""The manual's examples run, its tables match the code, and its links resolve."""

import inspect
import re
from pathlib import Path

import pytest
import yaml

import driftline
from driftline import environments, methods, scorers
from driftline.core.plugins import load_member
from driftline.core.spec import Spec
from driftline.derive import credit
from driftline.executor.runner import Runner
from driftline.executor.worker import WorkerRequest
from driftline.methods import rewrites, variants
from driftline.models import samplers
from driftline.recipe.loading import RecipeText
from driftline.recipe.sections import Recipe
from driftline.releases.retraining.fingerprints import extra_evaluations
from driftline.rollouts import branching
from driftline.store.schemas import SCHEMAS
from support.manual import blocks
from support.models import save_tiny
from support.sandboxes import needs_bubblewrap
from support.workspace import sums

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
EXAMPLES = sorted([*ROOT.glob("examples/*.yaml"), *ROOT.glob("examples/methods/*.yaml")])
CODE_BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
SETTINGS_PAGES = ("recipes.md", "scorers.md", "logs.md", "environments.md", "turns.md")
SETTINGS_PAGES += ("state.md", "adapters.md", "agent.md", "games.md", "filter.md", "code-tests.md")
SETTINGS_PAGES += ("rewriting.md",)


def block(page, language):
    return blocks(page, language)[0]


def prose(file):
    return CODE_BLOCK.sub("", file.read_text())


def code_words(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", text))))


def settings_sections():
    """The words in code type under each second-level heading of the pages on settings."""
    pages = (prose(DOCS / page) for page in SETTINGS_PAGES)
    return [code_words(section) for page in pages for section in re.split(r"(?m)^## ", page)]


def built_in_kinds():
    parts = (methods, environments, samplers, credit, branching, rewrites, variants)
    tables = (*(part.BUILT_IN for part in parts), scorers.SCORERS)
    return [(kind, load_member(name)) for table in tables for kind, name in table.items()]


def specs_under(base):
    own = (one for one in base.__subclasses__() if one.__module__.startswith("driftline."))
    return {spec for one in own for spec in (one, *specs_under(one))}


def declared_settings(spec):
    own = inspect.get_annotations(spec)
    return {field.alias or name for name, field in spec.model_fields.items() if name in own}


def anchors(file):
    """The headings of a page, as GitHub names them in links."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(file))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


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
    parts = (methods, credit, rewrites, variants)
    assert {kind for part in parts for kind in part.BUILT_IN} - code_words(page) == set()


@pytest.mark.parametrize("page", SETTINGS_PAGES[3:])
def test_the_examples_of_environments_and_turns_are_valid(workspace, page):
    workspace.write_tasks([], "passages.jsonl")
    for example in blocks(page, "yaml"):
        settings = {"name": "x", "tasks": {"source": "tasks.jsonl"}} | yaml.safe_load(example)
        assert RecipeText(workspace.recipe, settings).validate().scorers


@pytest.mark.parametrize("recipe", EXAMPLES, ids=lambda p: p.stem)
def test_the_recipes_in_examples_are_valid(recipe):
    assert RecipeText.read(recipe, {}).validate().scorers


def test_every_setting_is_documented_beside_the_others_of_its_class():
    """Many classes have a `beta` or a `timeout`, so a mention just anywhere would prove nothing."""
    kinds, sections = built_in_kinds(), settings_sections()
    specs = specs_under(Spec)  # after the kinds, whose modules are imported on demand
    assert {Recipe, *(spec for _, spec in kinds)} <= specs
    top_level = declared_settings(Recipe)  # each of these has a section of its own
    assert top_level.difference(*sections) == set()
    wanted = {spec: declared_settings(spec) for spec in specs}
    wanted |= {spec: {kind, *wanted[spec]} for kind, spec in kinds}
    missing = {
        spec: min((names - words for words in sections), key=len)
        for spec, names in wanted.items()
        if not names <= top_level
    }
    assert {spec.__name__: names for spec, names in missing.items() if names} == {}


@pytest.mark.parametrize("page", ["scorers.md", "logs.md"])
def test_the_examples_of_scorers_and_logs_are_valid(logs, page):
    (logs.folder / "mine.py").write_text(block("scorers.md", "python"))
    logs.write_tasks([], "logs.jsonl")
    for example in blocks(page, "yaml"):
        settings = {"name": "x", "trajectories": "logs.jsonl"} | yaml.safe_load(example)
        assert RecipeText(logs.recipe, settings).validate().scorers


def test_the_nightly_recipe_passes_check_with_its_further_sets(workspace, model_folder):
    (workspace.folder / "tasks").mkdir()
    for name in ("tasks/monday.jsonl", "fractions.jsonl"):
        workspace.write_tasks(sums(20), name)
    (workspace.folder / "trivia.csv").write_text("question,answer\nWho?,Me\n")
    workspace.recipe.write_text(block("operations.md", "yaml"))
    sets = yaml.safe_load(blocks("recipes.md", "yaml")[-1])
    project = workspace.project({"policy.model": str(model_folder)} | sets)
    further = extra_evaluations(project)
    assert list(further) == ["fractions", "trivia"]
    assert all(Runner(one, WorkerRequest.execute).check() for one in (project, *further.values()))


def test_every_table_and_column_is_documented():
    page = (DOCS / "commands.md").read_text()
    for table, schema in SCHEMAS.items():
        like = "evaluations" if table.endswith("evaluations") else table.removeprefix("rewritten_")
        starts = (f"| `{table}` |", f"| `{like}` |")
        rows = "".join(line for line in page.splitlines() if line.startswith(starts))
        assert f"`{table}`" in page
        assert set(schema.names) - set(re.findall(r"\w+", rows)) == set(), table


@needs_bubblewrap
def test_the_tool_examples_pass_check(workspace, tmp_path):
    roomy = save_tiny(tmp_path / "model", max_position_embeddings=2048)
    (workspace.folder / "shop.py").write_text(block("tools.md", "python"))
    for example in blocks("tools.md", "yaml"):
        environment = yaml.safe_load(example)["sample"]["environment"]
        overrides = {"sample.environment": environment}
        assert workspace.check(overrides | {"policy.model": str(roomy)})


def test_every_public_name_is_documented():
    assert set(driftline.__all__) - code_words(prose(DOCS / "commands.md")) == set()


def test_every_relative_link_and_anchor_resolves():
    links = [
        (page, target)
        for page in (ROOT / "README.md", *sorted(DOCS.glob("*.md")))
        for target in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", prose(page))
    ]
    assert (ROOT / "README.md", "docs/tutorial.md") in links

    def resolves(page, target):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        return file.exists() and (not anchor or anchor in anchors(file))

    assert [f"{page.name}: {target}" for page, target in links if not resolves(page, target)] == []
