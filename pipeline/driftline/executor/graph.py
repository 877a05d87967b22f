"""The artifacts that a recipe stands for, and which of them each is made from."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Literal, NamedTuple

from driftline.models.policy import Policy
from driftline.recipe.sections import Recipe
from driftline.stages import (
    Context,
    credit,
    demonstrations,
    evaluate,
    logs,
    on_policy,
    pair,
    pilot,
    reference,
    released,
    revisions,
    sample,
    score,
    tasks,
    tokenize,
    train,
    translation,
    weigh,
)
from driftline.store.artifacts import Artifact
from driftline.store.jobs import Job, Store

_Inputs = dict[str, Artifact | None]
"""None stands for an artifact that is not done yet."""
_Scores = dict[tuple[str, str], Artifact | None]
"""By sample and scorer."""
_Needed = Policy | Literal[False] | None
"""The policy that a job runs: None if that is not known yet, and False if it runs none."""
_Make = Callable[[Context], Job]


@dataclass(frozen=True)
class Step:
    """One artifact of a stage. `job` is None until its inputs are done."""

    stage: str
    job: Job | None = None
    artifact: Artifact | None = None
    name: str | None = None
    round: int = 1
    is_preparation: bool = False
    """True for an artifact that the stage's own is made from."""
    is_needed: bool = True
    """False where the recipe's method does without it, so that it runs only when asked for."""

    def label(self, rounds: int) -> str:
        own = f"{self.stage} {self.name}" if self.name else self.stage
        return f"round {self.round}, {own}" if rounds > 1 and self.stage != "tasks" else own


class _Sample(NamedTuple):
    """Some of a round's trajectories."""

    artifact: Artifact | None
    is_needed: bool


@dataclass
class Graph:
    recipe: Recipe
    store: Store
    tasks: Artifact | None
    start: Policy | None
    """None while the recipe that trains it has not run, or while nothing has needed it."""
    _steps: list[Step] = field(default_factory=list)
    _round: int = 1
    _derived: _Inputs = field(default_factory=dict)
    """The round's own tasks, if it has any. Its jobs read them beside the recipe's."""

    def steps(self) -> list[Step]:
        """All that follows the tasks, in running order, as the store stands now."""
        if self.recipe.train.method == "on_policy_sft":  # its rounds are inside one stage
            self._evaluate(self._add("train", on_policy.job, policy=self.start), is_last=True)
            return self._steps
        policy, previous, count = self.start, None, self.recipe.rounds.count
        earlier: _Inputs = {}
        for number in range(1, count + 1):
            self._round = number
            self._derive_tasks(policy, earlier)
            samples = self._import() if self.recipe.trajectories else self._sample(policy, previous)
            readable = self._readable(samples, policy)
            scores = self._score(policy, readable)
            inputs = self._derive(policy, samples, scores)
            model = self._add("train", train.job, inputs, policy=policy)
            outcome = scores["sample", self.recipe.reward_scorer]
            earlier = {"sample": readable["sample"].artifact, "scores": outcome, **self._derived}
            self._derived = {}
            self._evaluate(model, is_last=number == count)
            previous, policy = policy, policy.trained_in(model) if policy and model else None
        return self._steps

    def _derive_tasks(self, policy: Policy | None, earlier: _Inputs) -> None:
        if earlier and self.recipe.curriculum.derives_tasks:
            made = self._add("curriculum", revisions.job, earlier, "revisions", policy=policy)
            self._derived = {"derived tasks": made}

    def _pilot(self, policy: Policy | None) -> _Inputs:
        if not self.recipe.curriculum.pilot or self.recipe.imitates_demonstrations:
            return {}
        context, attempts = self._context({}, policy), None
        if context:
            attempts = self._prepare("curriculum", "pilot attempts", pilot.attempts_job(context))
        return {"pilot": self._add("curriculum", pilot.job, {"attempts": attempts}, "pilot")}

    def _import(self) -> dict[str, _Sample]:
        release = self.recipe.release
        make = partial(released.sample_job, release) if release else logs.sample_job
        return {"sample": _Sample(self._add("sample", make), is_needed=True)}

    def _given_or(self, make: _Make, table: released.Derived, is_wanted: bool) -> _Make:
        """A release's own table, where the recipe wants it and the release has one."""
        release = self.recipe.release
        is_given = is_wanted and release and release.shards(table)
        return partial(released.table_job, release, table) if release and is_given else make

    def _sample(self, policy: Policy | None, previous: Policy | None) -> dict[str, _Sample]:
        recipe, samples = self.recipe, {}

        def add(
            name: str,
            make: _Make,
            player: Policy | None,
            needed: bool,
            inputs: _Inputs | None = None,
        ) -> None:
            label = None if name == "sample" else name
            artifact = self._add("sample", make, inputs, label, policy=player, needed=needed)
            samples[name] = _Sample(artifact, needed)

        plays = not recipe.imitates_demonstrations
        add("sample", sample.job, policy, plays, self._pilot(policy))
        if recipe.rounds.previous and self._round > 1:
            add("previous", partial(sample.job, previous=True), previous, plays)
        meets_experts = recipe.pair.rule == "expert" and recipe.train.method != "sft"
        if recipe.has_demonstrations and (meets_experts or not plays):
            add(
                "demonstrations",
                demonstrations.job,
                self.start,
                not plays or recipe.pairs_with_experts,
            )
        return samples

    def _readable(self, samples: dict[str, _Sample], policy: Policy | None) -> dict[str, _Sample]:
        return {
            name: _Sample(self._translated("score", name, artifact, policy), needed)
            if needed
            else _Sample(artifact, needed)
            for name, (artifact, needed) in samples.items()
        }

    def _translated(
        self, stage: str, name: str, played: Artifact | None, policy: Policy | None
    ) -> Artifact | None:
        """What scorers are to read of it, which is the artifact itself unless it is an old one."""
        job = translation.job(played, policy, self.store) if played and policy else None
        return self._prepare(stage, f"{name}, translated", job) if job else played

    def _score(self, policy: Policy | None, samples: dict[str, _Sample]) -> _Scores:
        recipe, scores = self.recipe, {}
        for (source, (artifact, needed)), scorer in product(samples.items(), recipe.scorers):
            name = scorer if source == "sample" else f"{scorer} of {source}"
            needed &= not recipe.imitates_demonstrations  # those are trained on as they are
            make, inputs = partial(score.job, name=scorer), {"sample": artifact}
            probed: _Needed = policy if recipe.scorers[scorer].runs_policy else False
            scores[source, scorer] = self._add(
                "score", make, inputs, name, policy=probed, needed=needed
            )
        return scores

    def _derive(
        self, policy: Policy | None, sources: dict[str, _Sample], scores: _Scores
    ) -> _Inputs:
        """Adds what lies between sampling and training, and returns the inputs of training."""
        recipe, method = self.recipe, self.recipe.train.method
        samples: _Inputs = {name: source.artifact for name, source in sources.items()}
        tokenized = samples
        if recipe.trajectories:
            tokenized = {"sample": self._add("tokenize", tokenize.job, samples, policy=policy)}
            samples = tokenized if recipe.derives_from_tokens else samples

        rewarding = recipe.resolved_reward.passing.keys()
        scored = {"sample": samples["sample"]} | _pick(scores, rewarding, only="sample")
        weighing = self._given_or(weigh.job, "weights", not recipe.has_its_own_weighing)
        weights = self._add("weigh", weighing, scored, needed=method == "drift")
        ranking = {recipe.pair_scorer, *(rewarding if recipe.pair.rank_by == "return" else ())}
        ranked = samples | _pick(scores, ranking)
        credited = self._credit(samples["sample"], scores)
        if method == "mkto" and recipe.pair.labels != "pairs":
            basis = {"given": {}, "credit": credited}.get(recipe.pair.labels, ranked)
            labelled = tokenized | self._labels(basis)
            return labelled | self._reference(policy, labelled, "labels", "mismatches")

        by_turn = {"sample": samples["sample"]} | credited
        source = {"given": {}, "siblings": by_turn}.get(recipe.pair.rule, ranked)
        pairing = self._given_or(pair.job, "pairs", recipe.pair.rule == "given")
        pairs = {"pair": self._add("pair", pairing, source, needed=recipe.train.uses_reference)}
        if method == "drift":
            return {"sample": tokenized["sample"], "weigh": weights}
        if recipe.train.weighs_turns:
            return {"sample": tokenized["sample"]} | credited
        if recipe.imitates_demonstrations:
            return {
                "demonstrations": tokenized["sample" if recipe.trajectories else "demonstrations"]
            }
        if method == "sft":
            return tokenized | _pick(scores, [recipe.reward_scorer])
        if recipe.train.uses_pairs:
            return tokenized | pairs | self._reference(policy, tokenized | pairs, "pairs")
        labelled = tokenized | self._labels(pairs)
        shared = self._reference(policy, tokenized | pairs, "pairs")  # M-DPO's and DMPO's own
        return labelled | shared | self._reference(policy, labelled, "mismatches")

    def _credit(self, played: Artifact | None, scores: _Scores) -> _Inputs:
        recipe = self.recipe
        is_asked_for = recipe.credit.model_fields_set or recipe.pair.rule == "siblings"
        if not (recipe.uses_credit or is_asked_for):
            return {}
        inputs = {"sample": played} | _pick(scores, recipe.scorers, only="sample")
        make = self._given_or(credit.job, "advantages", not recipe.has_its_own_credit)
        return {"credit": self._add("credit", make, inputs, needed=recipe.uses_credit)}

    def _labels(self, source: _Inputs) -> _Inputs:
        make = self._given_or(pair.label_job, "labels", self.recipe.pair.labels == "given")
        return {"labels": self._add("pair", make, source, "labels")}

    def _reference(self, policy: Policy | None, inputs: _Inputs, *parts: reference.Part) -> _Inputs:
        return {
            f"reference of {part}": self._add(
                "reference", partial(reference.job, part=part), inputs, part, policy=policy
            )
            for part in parts
        }

    def _evaluate(self, model: Artifact | None, *, is_last: bool) -> None:
        if not self.recipe.evaluates:
            return
        inputs = {"train": model}
        if own := evaluation_tasks(self.recipe, self.store):
            inputs["tasks"] = self._prepare("evaluate", "tasks", own)
        if context := self._context(inputs, self.start):
            for name, job in evaluate.attempt_jobs(context, is_last=is_last).items():
                attempts = self._prepare("evaluate", name, job)
                inputs[name] = self._translated("evaluate", name, attempts, self.start)
        self._add("evaluate", partial(evaluate.job, is_last=is_last), inputs, policy=self.start)

    def _prepare(self, stage: str, name: str, job: Job) -> Artifact | None:
        found = self.store.find(job)
        self._steps.append(Step(stage, job, found, name, self._round, is_preparation=True))
        return found

    def _add(
        self,
        stage: str,
        make: _Make,
        inputs: _Inputs | None = None,
        name: str | None = None,
        *,
        policy: _Needed = False,
        needed: bool = True,
    ) -> Artifact | None:
        """Adds a step, and returns its artifact if that is done."""
        context = self._context(inputs or {}, policy)
        job = make(context) if context else None
        artifact = self.store.find(job) if job else None
        self._steps.append(Step(stage, job, artifact, name, self._round, is_needed=needed))
        return artifact

    def _context(self, inputs: _Inputs, policy: _Needed) -> Context | None:
        wanted = {"tasks": self.tasks} | self._derived | inputs
        done = {name: artifact for name, artifact in wanted.items() if artifact}
        if len(done) < len(wanted) or policy is None:
            return None
        return Context(self.recipe, self.store, self._round, done, policy or None)


def first_job(recipe: Recipe, store: Store) -> Job:
    """The one that reads the recipe's source."""
    if recipe.release:
        return released.tasks_job(recipe.release)
    if recipe.trajectories:
        return logs.tasks_job(recipe.trajectories, store.lookups)
    assert recipe.tasks
    return tasks.job(recipe.tasks, store.lookups)


def evaluation_tasks(recipe: Recipe, store: Store) -> Job | None:
    own = recipe.evaluate.tasks
    return tasks.job(own, store.lookups, only=recipe.evaluate.split) if own else None


def _pick(scores: _Scores, scorers: Collection[str], only: str | None = None) -> _Inputs:
    return {
        f"score {scorer} of {source}": artifact
        for (source, scorer), artifact in scores.items()
        if scorer in scorers and only in (None, source)
    }
