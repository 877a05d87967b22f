"""Trains a candidate model, and evaluates it against the champion."""

from dataclasses import dataclass, field, replace
from typing import get_args

from driftline.core import progress
from driftline.core.records import Split
from driftline.executor.checks.data import count_seen, tasks_behind
from driftline.executor.plan import Project, artifacts_of
from driftline.executor.runner import Runner
from driftline.releases.making import model_name, publish
from driftline.releases.retraining import fingerprints, gate
from driftline.releases.retraining.ledger import Outcome, Record, State
from driftline.stages.evaluate import with_all_figures
from driftline.stages.shared.planning import Step
from driftline.store.artifacts import Artifact
from driftline.store.claims import forget_runs
from driftline.store.lineage import inputs_in
from driftline.store.releases import Releases
from driftline.store.rows import read_tasks


@dataclass(frozen=True)
class GateDecision:
    outcome: Outcome
    reasons: list[str] = field(default_factory=list)
    release: str | None = None
    """The new champion's release, after a promotion."""


@dataclass(frozen=True)
class CandidateRun:
    runner: Runner
    state: State
    record: Record
    """The cycle's log record. It is filled in step by step, to show how far a failure got."""
    _parts: list[str] = field(default_factory=list)

    def run(self) -> GateDecision:
        project, name = self.runner.project, self.state.champion
        champion = Releases(project.store.root).find(name) if name else None
        against = project  # until there is a champion, the starting model stands in for one
        if champion and project.recipe.retrain.start_from == "champion":
            against = project = _starting_from(project, champion)
            self.record["start"] = name
        if champion and (project.recipe.evaluate.against or not self.record["start"]):
            against = project.amended({"evaluate.against": name, "evaluate.greedy": False})
        sets = fingerprints.extra_evaluations(against)
        for further in sets.values():  # before any sampling is paid for
            replace(self.runner, project=further).check(["evaluate"])

        steps = self._run_stages(project, "candidate")
        candidate = artifacts_of(steps, "train")[-1]
        counts = artifacts_of(steps, "tasks")[-1].manifest.counts
        self.record["candidate"] = candidate.manifest.name
        self.record["tasks"] = {split: counts[split] for split in get_args(Split)}
        if champion and champion.manifest.spec["weights"] == candidate.manifest.weights:
            return GateDecision("unchanged", ["The candidate has the champion's own weights."])
        if candidate.manifest.weights in self.state.withdrawn:
            return GateDecision("refused", ["This very model has been rolled back before."])

        main = self.record["evaluation"] = self._evaluate(against, "gate", champion)
        for label, further in sets.items():
            self.record["sets"][label] = self._evaluate(further, f"set {label}", champion)
        forget_runs(project.store, self._owner, but=self._parts)
        if reasons := list(gate.objections(project.recipe.retrain, main, self.record["sets"])):
            return GateDecision("refused", reasons)
        release = publish(project, steps, model_name(project), None, model=True)
        return GateDecision("promoted", release=release.manifest.key)

    @property
    def _owner(self) -> object:
        return "retrain", self.record["name"]

    def _run_stages(self, project: Project, part: str) -> list[Step]:
        self._parts.append(part)
        runner = replace(self.runner, project=project, owner=(self._owner, part))
        runner.run()
        return runner.hold(project.steps)

    def _evaluate(self, project: Project, part: str, champion: Artifact | None) -> gate.Result:
        stored = artifacts_of(self._run_stages(project, part), "evaluate")[-1]
        evaluation = with_all_figures(stored, project.recipe).manifest
        inputs = inputs_in(project.store.root, evaluation)
        task_sets = (artifact for artifact in inputs if artifact.manifest.stage == "tasks")
        tasks = [task for one in task_sets for task in read_tasks(one, evaluation.spec["split"])]
        if leaked := champion and count_seen(tasks, tasks_behind(champion, project.store.root)):
            warning = (
                f"The champion was trained on {leaked} of the {len(tasks)} tasks of the {part}."
            )
            progress.warn(warning)
            self.record["warnings"].append(warning)
        return gate.result_of(evaluation)


def _starting_from(project: Project, champion: Artifact) -> Project:
    stale = (name for name in ("revision", "adapter") if getattr(project.recipe.policy, name))
    overrides = {f"policy.{name}": None for name in stale}
    return project.amended({"policy.model": champion.manifest.key, **overrides})
