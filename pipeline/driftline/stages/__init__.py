"""The stages, in running order. Each has a module of its name, whose `plan` adds its jobs.

The graph, `status`, `--until`, the SQL views, the funnel and releases all read `STAGES`. This
file imports no stage, so that the command line can list them and still start quickly.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from driftline.store.artifacts import Artifact
    from driftline.store.manifests import Manifest


@dataclass(frozen=True)
class Stage:
    name: str
    inputs: tuple[str, ...]
    """The round's earlier stages whose artifacts this stage may read. All may read the tasks."""
    tables: tuple[str, ...]
    """The tables that the stage writes. store/schemas.py has their columns."""
    is_data: bool = True
    """True for a stage of a released data set. `--until` runs it even if the method needs none."""
    keeps: tuple[str, ...] = ()
    """For a stage that filters trajectories, the names of its manifest's counts of kept ones."""
    replaces: str | None = None
    """The input whose tables this stage writes again, with more or less in them."""


UNFILTERED = "unfiltered"
"""The input of one of the filter's copies that it is a copy of."""
_TASKS = ("tasks", "task_columns", "logs", "demonstrations", "dropped")
_SAMPLED = ("trajectories", "turns", "branches", "events", "steps")
_SCORED = ("sample", "score", "filter", "tokenize")
_DERIVED = (*_SCORED, "weigh", "credit", "pair", "group")
_EVALUATED = (
    *("evaluations", "greedy_evaluations", "round_evaluations", "budget_evaluations"),
    *("validation_evaluations", "greedy_validation_evaluations", "evaluation_tasks"),
    "benchmarks",
)
_ROWS = (
    Stage("tasks", (), _TASKS),
    Stage("curriculum", (), ("pilot", "tasks", "task_columns", "dropped")),
    Stage("sample", ("curriculum",), (*_SAMPLED, "dropped")),
    Stage("score", ("sample",), ("scores", "comparisons")),
    Stage(
        "filter",
        ("sample", "score"),
        (*_TASKS, *_SAMPLED, "scores", "comparisons"),
        keeps=("kept",),
        replaces=UNFILTERED,
    ),
    Stage("tokenize", ("sample", "filter"), _SAMPLED, is_data=False, replaces="sample"),
    Stage("weigh", _SCORED, ("weights", "dropped"), keeps=("weighted",)),
    Stage("credit", _SCORED, ("advantages", "dropped"), keeps=("credited",)),
    Stage(
        "pair",
        (*_SCORED, "credit"),
        ("pairs", "labels", "dropped"),
        keeps=("paired", "labelled", "desirable", "undesirable"),
    ),
    Stage("group", _SCORED, ("groups", "dropped"), keeps=("grouped",)),
    Stage(
        "rewrite",
        _DERIVED,
        ("rewritten_trajectories", "rewritten_turns", "dropped"),
        is_data=False,
        keeps=("rewritten",),
    ),
    Stage("reference", _DERIVED, ("reference_logprobs", "reference_token_logprobs"), is_data=False),
    Stage(
        "train",
        (*_DERIVED, "rewrite", "reference"),
        ("training_log", "dropped", *_SAMPLED, "scores"),  # the last ones if it samples itself
        is_data=False,
    ),
    Stage("evaluate", ("train",), _EVALUATED, is_data=False),
)
STAGES = {stage.name: stage for stage in _ROWS}
LAST = _ROWS[-1].name


def up_to(name: str) -> list[str]:
    """That stage, and all that run before it."""
    return list(STAGES)[: list(STAGES).index(name) + 1]


def upstream(name: str) -> set[str]:
    """That stage, and all whose artifacts it may read, directly or not."""
    return {name}.union(*map(upstream, STAGES[name].inputs))


def original_of(manifest: "Manifest") -> Mapping[str, str] | None:
    """The link to the artifact whose rows this one repeats, if it is such a copy."""
    stage = STAGES.get(manifest.stage)
    return manifest.inputs.get(stage.replaces) if stage and stage.replaces else None


def without_replaced(artifacts: Iterable["Artifact"]) -> list["Artifact"]:
    """Each artifact once, except those whose rows a later stage's artifact repeats."""
    finished = {artifact.manifest.name: artifact for artifact in artifacts}.values()
    links = (link for artifact in finished if (link := original_of(artifact.manifest)))
    replaced = {(link["stage"], link["digest"]) for link in links}
    return [one for one in finished if (one.manifest.stage, one.manifest.digest) not in replaced]
