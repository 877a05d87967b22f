"""Adds up the cost of each stage of a recipe, over all of its rounds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from driftline.distributed.placement import Count
from driftline.environments.partners.base import partner_of
from driftline.executor.estimate.costs import Cost, ModelCosts
from driftline.executor.estimate.workload import Dialogues, played, trained_on
from driftline.executor.plan import Project
from driftline.models.hardware import Hardware
from driftline.models.samplers import Sampler
from driftline.recipe.sections import Recipe
from driftline.rollouts.dialogue import RolloutSpec
from driftline.rollouts.gpu_shares import gpu_shares
from driftline.scorers.judges.settings import ChatModel, ModelScorer
from driftline.stages.evaluate import attempts
from driftline.store.artifacts import Artifact

_SECONDS_FOR_A_ROW = 1e-4
"""In a stage that runs no model."""


@dataclass(frozen=True)
class StageCosts:
    project: Project
    task_set: Artifact
    hardware: Hardware

    def of(self, stage: str) -> Cost:
        rows = Cost(seconds=self._dialogues.count * _SECONDS_FOR_A_ROW)
        return self.with_a_model.get(stage, Cost)() + rows

    @property
    def with_a_model(self) -> dict[str, Callable[[], Cost]]:
        return {
            "curriculum": self._pilot,
            "sample": self._sample,
            "score": self._score,
            "reference": self._reference,
            "train": self._train,
            "evaluate": self._evaluate,
        }

    @cached_property
    def _recipe(self) -> Recipe:
        return self.project.settled(self.task_set)

    @cached_property
    def _policy(self) -> ModelCosts:
        return ModelCosts(self.project.nearest_policy, self.hardware)

    @cached_property
    def _dialogues(self) -> Dialogues:
        """Those of all rounds."""
        rounds = self._recipe.rounds
        work = trained_on(self._recipe, self.task_set, self._policy.context)
        numbers = range(1, rounds.count + 1)
        return replace(work, tasks=sum(len(rounds.tasks_of(n, range(work.tasks))) for n in numbers))

    @cached_property
    def _examples(self) -> Dialogues:
        recipe, work = self._recipe, self._dialogues
        if len(recipe.dataset.sides) == 1 or recipe.trajectories:
            return work
        return replace(work, per_task=2 * min(recipe.pair.per_task, work.per_task))

    def _pilot(self) -> Cost:
        sample, variants = self._recipe.sample, self._recipe.variants
        attempts = (self._recipe.curriculum.pilot or 0) + (variants.attempts if variants else 0)
        work = replace(self._dialogues, per_task=attempts)
        return self._rollouts(sample.sampler, sample, work) if attempts else Cost()

    def _sample(self) -> Cost:
        recipe = self._recipe
        if recipe.trajectories or recipe.imitates_demonstrations:
            return Cost()
        return self._rollouts(recipe.sample.sampler, recipe.sample, self._dialogues)

    def _score(self) -> Cost:
        total = Cost()
        for scorer in self._recipe.scorers.values():
            if scorer.runs_policy:
                total += self._policy.reading(self._dialogues)
            elif isinstance(scorer, ModelScorer) and scorer.holds_model:
                judge = ModelCosts(scorer.pinned(self.project.store.lookups), self.hardware)
                sampler = scorer.sampler if isinstance(scorer, ChatModel) else None
                total += judge.reading(self._dialogues, sampler)
        return total

    def _reference(self) -> Cost:
        return self._policy.reference(self._recipe.train, self._examples)

    def _train(self) -> Cost:
        recipe = self._recipe
        training = partial(
            self._policy.training, recipe.train, self._examples, len(recipe.dataset.sides)
        )
        if not recipe.dataset.is_online:
            return training()
        sampler = recipe.sample.sampler
        models = sampler, recipe.sample.environment, recipe.outcome_scorer
        shares = gpu_shares(*models, trainer_keeps=0)
        sampling = self._policy.sampling(sampler, self._dialogues, shares["policy"], 1)
        return training(shares["trainer"]) + sampling

    def _evaluate(self) -> Cost:
        recipe, split, total = self._recipe, self._recipe.evaluate.split, Cost()
        has_its_own = recipe.evaluate.tasks is not None
        tasks = self.project.build_tasks(of_evaluation=True) if has_its_own else self.task_set
        for spec in attempts.decodings(recipe).values():
            work = played(tasks, split, spec, self._policy.context)
            total += self._rollouts(attempts.sampler(recipe), spec, work)
        trained_models = 1 if recipe.dataset.is_online else recipe.rounds.count
        return total.times(1 + trained_models)

    def _rollouts(self, sampler: Sampler, spec: RolloutSpec, work: Dialogues) -> Cost:
        shares = gpu_shares(sampler, spec.environment)
        copies = self._copies(self._recipe.replicas.sample, sampler)
        cost = self._policy.sampling(sampler, work, shares.get("policy", 1), copies)
        if "partner" in shares and (partner := partner_of(spec.environment)):
            model = ModelCosts(partner.pinned(self.project.store.lookups), self.hardware)
            cost += model.sampling(partner.sampler, work, shares["partner"], copies)
        return cost

    def _copies(self, count: Count | None, sampler: Sampler) -> int:
        room = self.hardware.gpus // max(1, sampler.gpus_per_replica)
        return max(1, room if count == "auto" else min(count or 1, room or count or 1))
