"""The artifacts that a recipe stands for, and which of them each is made from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import NamedTuple

from driftline.models.policy import Policy
from driftline.recipe.sections import Recipe
from driftline.stages import (
    Context,
    demonstrations,
    evaluate,
    on_policy,
    pair,
    reference,
    sample,
    score,
    train,
    weigh,
)
from driftline.store.artifacts import Artifact
from driftline.store.jobs import Job, Store

_Inputs = dict[str, Artifact | None]
"""None stands for an artifact that is not done yet."""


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


class _Source(NamedTuple):
    """Where some of a round's trajectories come from."""

    name: str
    make: Callable[[Context], Job]
    policy: Policy | None
    is_needed: bool


@dataclass
class Graph:
    recipe: Recipe
    store: Store
    tasks: Artifact | None
    start: Policy | None
    """None while the recipe that trains it has not run."""
    _steps: list[Step] = field(default_factory=list)
    _round: int = 1

    def steps(self) -> list[Step]:
        """All that follows the tasks, in running order, as the store stands now."""
        if self.recipe.train.method == "on_policy_sft":  # its rounds are inside one stage
            self._evaluate(self._add("train", on_policy.job, self.start), is_last=True)
            return self._steps
        policy, previous, count = self.start, None, self.recipe.rounds.count
        for number in range(1, count + 1):
            self._round = number
            samples, scores = self._sample_and_score(list(self._sources(policy, previous)))
            model = self._add("train", train.job, policy, self._derive(policy, samples, scores))
            self._evaluate(model, is_last=number == count)
            previous, policy = policy, policy.trained_in(model) if policy and model else None
        return self._steps

    def _sources(self, policy: Policy | None, previous: Policy | None) -> Iterator[_Source]:
        recipe = self.recipe
        plays = not recipe.imitates_demonstrations
        yield _Source("sample", sample.job, policy, plays)
        if recipe.rounds.previous and self._round > 1:
            yield _Source("previous", partial(sample.job, previous=True), previous, plays)
        meets_experts = recipe.pair.rule == "expert" and recipe.train.method != "sft"
        if recipe.tasks.demonstration and (meets_experts or not plays):
            needed = not plays or recipe.pairs_with_experts
            yield _Source("demonstrations", demonstrations.job, self.start, needed)

    def _sample_and_score(self, sources: list[_Source]) -> tuple[_Inputs, _Inputs]:
        """Adds each source and its scores. Returns the samples, and the scores of the reward."""
        recipe, samples, rewards = self.recipe, {}, {}
        for name, make, policy, needed in sources:
            label = None if name == "sample" else name
            samples[name] = self._add("sample", make, policy, name=label, needed=needed)
        for (name, _, policy, needed), scorer in product(sources, recipe.scorers):
            suffix = "" if name == "sample" else f" of {name}"
            make, inputs = partial(score.job, name=scorer), {"sample": samples[name]}
            needed &= not recipe.imitates_demonstrations  # those are trained on as they are
            scores = self._add("score", make, policy, inputs, scorer + suffix, needed=needed)
            if scorer == recipe.reward_scorer:
                rewards[f"score{suffix}"] = scores
        return samples, rewards

    def _derive(self, policy: Policy | None, samples: _Inputs, scores: _Inputs) -> _Inputs:
        """Adds what lies between scoring and training, and returns the inputs of training."""
        recipe, method = self.recipe, self.recipe.train.method
        own = {"sample": samples["sample"]}
        scored = own | {"score": scores["score"]}
        weights = self._add("weigh", weigh.job, policy, scored, needed=method == "drift")
        if method == "mkto" and recipe.pair.labels == "threshold":
            labelled = self._labels(policy, samples, samples | scores)
            return labelled | self._reference(policy, labelled, "labels", "mismatches")

        needed = recipe.train.uses_reference
        pairs = {"pair": self._add("pair", pair.job, policy, samples | scores, needed=needed)}
        if method == "drift":
            return own | {"weigh": weights}
        if recipe.imitates_demonstrations:
            return {"demonstrations": samples["demonstrations"]}
        if method == "sft":
            return samples | scores
        if recipe.train.uses_pairs:
            return samples | pairs | self._reference(policy, samples | pairs, "pairs")
        labelled = self._labels(policy, samples, pairs)
        shared = self._reference(policy, samples | pairs, "pairs")  # M-DPO's and DMPO's own
        return labelled | shared | self._reference(policy, labelled, "mismatches")

    def _labels(self, policy: Policy | None, samples: _Inputs, source: _Inputs) -> _Inputs:
        return samples | {"labels": self._add("pair", pair.label_job, policy, source, "labels")}

    def _reference(self, policy: Policy | None, inputs: _Inputs, *parts: reference.Part) -> _Inputs:
        return {
            f"reference of {part}": self._add(
                "reference", partial(reference.job, part=part), policy, inputs, part
            )
            for part in parts
        }

    def _evaluate(self, model: Artifact | None, *, is_last: bool) -> None:
        inputs = {"train": model}
        if context := self._context(self.start, inputs):
            for name, job in evaluate.attempt_jobs(context, is_last=is_last).items():
                inputs[name] = found = self.store.find(job)
                self._steps.append(
                    Step("evaluate", job, found, name, self._round, is_preparation=True)
                )
        self._add("evaluate", partial(evaluate.job, is_last=is_last), self.start, inputs)

    def _add(
        self,
        stage: str,
        make: Callable[[Context], Job],
        policy: Policy | None,
        inputs: _Inputs | None = None,
        name: str | None = None,
        *,
        needed: bool = True,
    ) -> Artifact | None:
        """Adds a step, and returns its artifact if that is done."""
        context = self._context(policy, inputs or {})
        job = make(context) if context else None
        artifact = self.store.find(job) if job else None
        self._steps.append(Step(stage, job, artifact, name, self._round, is_needed=needed))
        return artifact

    def _context(self, policy: Policy | None, inputs: _Inputs) -> Context | None:
        wanted = {"tasks": self.tasks} | inputs
        done = {name: artifact for name, artifact in wanted.items() if artifact}
        is_ready = len(done) == len(wanted)
        return Context(self.recipe, policy, self._round, done) if policy and is_ready else None
