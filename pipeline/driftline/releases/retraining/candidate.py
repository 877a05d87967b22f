"""Trains a candidate model, and evaluates it against the champion."""

from dataclasses import dataclass, field, replace

from driftline.core import progress
from driftline.core.hashing import digest
from driftline.core.records import by_split
from driftline.derive.gains import main_table
from driftline.executor.checks.data import count_seen, tasks_behind
from driftline.executor.plan import Project, artifacts_of
from driftline.executor.runner import Runner
from driftline.recipe.evaluation import PLAIN
from driftline.releases.making import model_name, publish
from driftline.releases.retraining import fingerprints, gate
from driftline.releases.retraining.ledger import Outcome, Record, State
from driftline.stages.evaluate import main_rows, with_all_figures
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
    evidence: str | None = None
    """The digest of the evaluation that the gate judged."""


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
        self.record["tasks"] = by_split(counts)
        if champion and champion.manifest.spec["weights"] == candidate.manifest.weights:
            return GateDecision("unchanged", ["The candidate has the champion's own weights."])
        if candidate.manifest.weights in self.state.withdrawn:
            return GateDecision("refused", ["This very model has been rolled back before."])

        evidence = self._judge(against, sets, champion)
        forget_runs(project.store, self._owner, but=self._parts)
        main, further_results = self.record["evaluation"], self.record["sets"]
        if reasons := list(gate.objections(project.recipe.retrain, main, further_results)):
            return GateDecision("refused", reasons, evidence=evidence)
        release = publish(project, steps, model_name(project), None, model=True)
        return GateDecision("promoted", release=release.manifest.key)

    def _judge(self, project: Project, sets: dict[str, Project], champion: Artifact | None) -> str:
        """Fills in the record's results, and returns a digest of the attempts' scores."""
        spec, results = project.recipe.retrain, self.record["sets"]
        evaluation = self._evaluate(project, "gate", champion)
        first = self.record["evaluation"] = gate.result_of(evaluation)
        for label, further in sets.items():
            results[label] = gate.result_of(self._evaluate(further, f"set {label}", champion))

        def look_again() -> gate.Result:
            progress.say("gate: the gain may be luck, so both models play more attempts")
            attempts = gate.MORE_ATTEMPTS * project.recipe.evaluate.per_task
            longer = project.amended(
                PLAIN | {"evaluate.per_task": attempts, "evaluate.budgets": []}
            )
            return gate.result_of(self._evaluate(longer, "second look", None))

        decoding = evaluation.manifest.spec["tables"][main_table(evaluation.manifest)]
        is_sampled = decoding["temperature"] > 0
        can_help = is_sampled and not any(gate.over_limits(spec, first, results))
        evidence = digest(main_rows(evaluation).select("model", "trajectory_id", "reward").rows())
        decision = self.state.decision_on(evidence)
        self.record["evaluation"] = gate.within_budget(
            spec, decision, first, look_again if can_help else None
        )
        return evidence

    @property
    def _owner(self) -> object:
        return "retrain", self.record["name"]

    def _run_stages(self, project: Project, part: str) -> list[Step]:
        self._parts.append(part)
        runner = replace(self.runner, project=project, owner=(self._owner, part))
        runner.run()
        return runner.hold(project.steps)

    def _evaluate(self, project: Project, part: str, champion: Artifact | None) -> Artifact:
        stored = artifacts_of(self._run_stages(project, part), "evaluate")[-1]
        evaluation = stored.manifest
        inputs = inputs_in(project.store.root, evaluation)
        task_sets = (artifact for artifact in inputs if artifact.manifest.stage == "tasks")
        tasks = [task for one in task_sets for task in read_tasks(one, evaluation.spec["split"])]
        if leaked := champion and count_seen(tasks, tasks_behind(champion, project.store.root)):
            self._warn(
                f"The champion was trained on {leaked} of the {len(tasks)} tasks of the {part}."
            )
        if unscored := main_rows(stored)["reward"].null_count():
            self._warn(
                f"{unscored} attempt(s) of the {part} could not be scored. Each counts against the "
                "candidate."
            )
        return with_all_figures(stored, project.recipe)

    def _warn(self, warning: str) -> None:
        progress.warn(warning)
        self.record["warnings"].append(warning)


def _starting_from(project: Project, champion: Artifact) -> Project:
    stale = (name for name in ("revision", "adapter") if getattr(project.recipe.policy, name))
    overrides = {f"policy.{name}": None for name in stale}
    return project.amended({"policy.model": champion.manifest.key, **overrides})
