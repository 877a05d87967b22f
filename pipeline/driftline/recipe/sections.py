"""The settings of a recipe. docs/recipes.md describes each one."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator, model_validator

from driftline.core.plugins import load_plugin
from driftline.core.spec import IF_SET, RUNTIME, Spec, refuse_unknown
from driftline.derive.credit.weights import CreditSpec
from driftline.derive.curriculum import CurriculumSpec
from driftline.derive.filters import FilterSpec
from driftline.derive.groups import GroupSpec
from driftline.derive.pairs import PairSpec
from driftline.derive.reward import Reward, RewardSpec
from driftline.derive.weights import WeighSpec
from driftline.distributed.placement import ReplicasSpec
from driftline.environments import Environment
from driftline.methods import BUILT_IN
from driftline.methods.datasets.base import Dataset, Setup
from driftline.methods.datasets.imitation import Demonstrations
from driftline.methods.datasets.preferences import Preferences
from driftline.methods.rewrites import AnyRewriter, Rewriter
from driftline.methods.variants import AnyTaskTransform
from driftline.models.policy import PolicySpec
from driftline.models.samplers import AnySampler
from driftline.models.samplers.teacher import ChatSampler
from driftline.recipe.evaluation import EvaluateSpec
from driftline.recipe.retraining import RetrainSpec
from driftline.recipe.rounds import RoundsSpec
from driftline.recipe.scoring import (
    USUAL_VERIFIER,
    ScoreSpec,
    own_scorers,
    resolve_reward,
    rewards_among,
    suited_to,
    with_verifier,
)
from driftline.recipe.training import TrainSection, method_of
from driftline.rollouts.branching import AnyBranching
from driftline.rollouts.dialogue import RolloutSpec
from driftline.scorers import VERIFIERS
from driftline.scorers.base import Scorer, Verifier
from driftline.scorers.critic import Critic
from driftline.scorers.given import Given
from driftline.sources.log_columns import LogsSpec
from driftline.sources.mix import AnyLogs, Mix
from driftline.sources.tasks import TasksSpec
from driftline.store.artifacts import Artifact
from driftline.store.lineage import steps_of

_ALSO_UNDER_WEIGH = ("gamma", "repeat_penalty", "format_penalty")
_USUAL_CREDIT = {"tree": "tree", "candidates": "critic"}
"""By the kind of branching."""


class SampleSpec(RolloutSpec):
    sampler: AnySampler = Field(default="auto", validate_default=True)
    tasks_per_shard: int = Field(default=32, ge=1)
    branching: Annotated[AnyBranching | None, IF_SET] = None

    def rollout_spec(self, **changes: object) -> RolloutSpec:
        return RolloutSpec.model_validate(
            {name: getattr(self, name) for name in RolloutSpec.model_fields} | changes
        )


class Recipe(Spec):
    name: Annotated[str, RUNTIME] = Field(min_length=1)
    seed: int = 0
    training_seed: Annotated[int | None, IF_SET] = None
    policy: PolicySpec = PolicySpec()
    tasks: TasksSpec | None = None
    trajectories: AnyLogs | None = None
    sample: SampleSpec = Field(default_factory=SampleSpec, validate_default=True)
    score: ScoreSpec = ScoreSpec()
    filter: Annotated[FilterSpec, IF_SET] = FilterSpec()
    reward: RewardSpec = RewardSpec()
    weigh: WeighSpec = WeighSpec()
    credit: Annotated[CreditSpec, IF_SET] = CreditSpec()
    pair: PairSpec = PairSpec()
    group: Annotated[GroupSpec, IF_SET] = GroupSpec()
    train: TrainSection = Field(default={}, validate_default=True)
    rounds: RoundsSpec = RoundsSpec()
    curriculum: Annotated[CurriculumSpec, IF_SET] = CurriculumSpec()
    variants: Annotated[AnyTaskTransform | None, IF_SET] = None
    rewrite: Annotated[AnyRewriter | None, IF_SET] = None
    evaluate: EvaluateSpec = EvaluateSpec()
    replicas: Annotated[ReplicasSpec, RUNTIME] = ReplicasSpec()
    allow_too_large: Annotated[bool, RUNTIME] = False
    retrain: Annotated[RetrainSpec, RUNTIME] = RetrainSpec()
    methods: Annotated[dict[str, dict[str, Any] | None] | None, RUNTIME] = None
    """Settings for each method. Those of `train.method` are already in the sections above."""

    @property
    def origin(self) -> TasksSpec | LogsSpec | Mix:
        """The section that names the source."""
        section = self.tasks or self.trajectories
        assert section
        return section

    @property
    def seed_of_training(self) -> int:
        return self.seed if self.training_seed is None else self.training_seed

    @property
    def release(self) -> Artifact | None:
        """The release that the recipe's trajectories come from, if any."""
        return self.trajectories.release if self.trajectories else None

    @property
    def teacher(self) -> ChatSampler | None:
        """The model that plays in the policy's place, if any."""
        return sampler if isinstance(sampler := self.sample.sampler, ChatSampler) else None

    @property
    def source_weights(self) -> dict[str, float]:
        """Those of a mix, also if a release holds it. Empty for any other recipe."""
        if isinstance(self.trajectories, Mix):
            return self.trajectories.weights
        return dict(self.release.manifest.spec.get("mix", {})) if self.release else {}

    @property
    def scorers(self) -> dict[str, Scorer]:
        """By default one scorer: the logs' rewards, or the environment's verifier or rewards."""
        environment = self.sample.environment
        if self.score.scorers:
            return {name: suited_to(environment, one) for name, one in self.score.scorers.items()}
        if self.trajectories:
            passing = self.release.manifest.spec["passing"] if self.release else None
            return {"correct": Given(kind="given", pass_at=passing)}
        return own_scorers(environment)

    @property
    def resolved_reward(self) -> Reward:
        max_turns = None if self.trajectories else self.sample.environment.max_turns
        return resolve_reward(self.reward, self.scorers, self.weigh.scorer, max_turns)

    @property
    def resolved_credit(self) -> CreditSpec:
        usual = {"rule": _USUAL_CREDIT.get(self.branching_kind or "", "trloo")}
        defaults = CreditSpec.model_validate(usual | self.train.method.credit)
        own = {name: value for name, value in self.credit if name in self.credit.model_fields_set}
        return defaults.model_copy(update=own | {"rule": self.credit.rule or defaults.rule})

    @property
    def dataset(self) -> Dataset:
        """The data set that the recipe's method trains on."""
        outcome = self.outcome_scorer
        setup = Setup(
            method=self.train.method.name,
            seed=self.seed_of_training,
            sample=self.sample,
            pair=self.pair,
            train=self.train,
            rounds=self.rounds.count,
            scorer=self.reward_scorer,
            passing=outcome.passing,
            is_graded=outcome.is_graded or len(self.reward.terms) > 1,
            is_imported=bool(self.trajectories),
            is_branched=self.is_branched,
            has_demonstrations=self.has_demonstrations,
            has_pilot=bool(self.curriculum.pilot),
            objectives=self.objectives,
            rewrite=self.rewrite,
        )
        return self.train.method.dataset_in(setup)

    @property
    def objectives(self) -> tuple[str, ...]:
        """The scorers of the pair rules that take several. By default, all that are rewards."""
        rewards = rewards_among(self.scorers)
        goals = self.variants.reads() if self.variants else ()
        return self.pair.objectives or tuple(self.released_objectives or goals or rewards)

    @property
    def released_objectives(self) -> list[str]:
        """Those of a release whose pairs each name one, unless this recipe makes its own."""
        spec = self.released_spec("pair")
        is_taken = spec.get("rule") == "by_objective" and not (self.score.scorers or self.filter)
        return list(spec["objectives"]) if is_taken else []

    @property
    def evaluation_environment(self) -> Environment:
        return self.evaluate.environment or self.sample.environment

    @property
    def rewriter(self) -> Rewriter | None:
        return self.dataset.rewriter

    @property
    def edits_the_prompt(self) -> bool:
        """Whether replies are trained or scored after another system prompt than they answered."""
        rewriter, branching = self.rewriter, self.sample.branching
        edits = (rewriter and rewriter.edits_the_prompt, branching and branching.edits_the_prompt)
        return bool(self.critics) or any(edits)

    @property
    def critics(self) -> dict[str, Critic]:
        return {name: one for name, one in self.scorers.items() if isinstance(one, Critic)}

    @property
    def uses_credit(self) -> bool:
        return "credit" in self.dataset.needs

    @property
    def needs_plain_samples(self) -> bool:
        return self.train.method.needs_plain_samples or self.dataset.needs_plain_samples

    @property
    def branching_kind(self) -> str | None:
        if self.sample.branching:
            return self.sample.branching.kind
        kind: str | None = self.released_spec("sample").get("branching", {}).get("kind")
        return kind

    def released_spec(self, stage: str) -> Mapping[str, Any]:
        """The settings with which `release` ran this stage, or none without a release."""
        steps = steps_of(self.release) if self.release else ()
        return next((step.spec for step in steps if step.stage == stage), {})

    @property
    def is_branched(self) -> bool:
        return bool(self.sample.branching or (self.release and self.release.shards("branches")))

    @property
    def reward_scorer(self) -> str:
        """The name of the scorer that decides success."""
        return self.resolved_reward.outcome

    @property
    def outcome_scorer(self) -> Scorer:
        """The scorer that `reward_scorer` names."""
        return self.scorers[self.reward_scorer]

    @property
    def pairwise_judge(self) -> str | None:
        names = (self.reward_scorer, *self.scorers)
        return next((name for name in names if self.scorers[name].compares), None)

    @property
    def pair_scorer(self) -> str:
        """The name of the scorer that pairs and labels are made from."""
        return (self.pair.rule == "judge" and self.pairwise_judge) or self.reward_scorer

    @property
    def metric(self) -> Scorer:
        """The evaluation's scorer. New attempts have no rewards, so a verifier replaces `given`."""
        metric = self.evaluate.metric or self.reward_scorer
        named = self.scorers[metric] if isinstance(metric, str) else metric
        environment = self.evaluation_environment
        if not isinstance(named, Given):
            return suited_to(environment, named)
        return next(iter(own_scorers(environment).values()), USUAL_VERIFIER)

    @property
    def evaluates(self) -> bool:
        return not self.trajectories or bool(self.evaluate.tasks or self.evaluate.environment)

    @property
    def has_demonstrations(self) -> bool:
        return bool(self.tasks and self.tasks.demonstration)

    @property
    def imitates_demonstrations(self) -> bool:
        return isinstance(self.dataset, Demonstrations)

    def trains_on(self, sample: str) -> bool:
        """Whether the method takes that one of a round's samples, such as `demonstrations`."""
        if self.imitates_demonstrations:
            return sample == ("sample" if self.trajectories else "demonstrations")
        return sample != "demonstrations" or self.pairs_with_experts

    def scores(self, sample: str) -> bool:
        """Whether a run scores it. What is imitated needs no score, unless the filter reads one."""
        is_filtered = self.filter.reads_scores and bool(self.score.scorers)
        return self.trains_on(sample) and (is_filtered or not self.imitates_demonstrations)

    @property
    def has_its_own_weighing(self) -> bool:
        return bool(
            self.score.scorers or self.reward.model_fields_set or self.weigh.model_fields_set
        )

    @property
    def has_its_own_credit(self) -> bool:
        was_rise = self.released_spec("credit").get("rule", {}).get("kind") == "rise"
        is_set = self.score.scorers or self.reward.model_fields_set or self.credit.model_fields_set
        return bool(is_set) or was_rise != (self.train.method.credit.get("rule") == "rise")

    @property
    def derives_from_tokens(self) -> bool:
        """Whether imported logs need their token ids before they are weighed or paired."""
        limits = (self.pair.max_length, self.pair.max_length_gap)
        return bool(self.reward.length_penalty) or limits != (None, None)

    @property
    def pairs_with_experts(self) -> bool:
        return isinstance(self.dataset, Preferences) and self.pair.rule == "expert"

    @model_validator(mode="before")
    @classmethod
    def _inherit_the_environment(cls, given: Any) -> Any:
        """`evaluate.environment` amends that of `sample`, unless it names another kind."""
        match given:
            case {
                "sample": {"environment": dict() | str() as usual},
                "evaluate": {"environment": dict() as own},
            }:
                usual = {"kind": usual} if isinstance(usual, str) else {"kind": "retry"} | usual
                if own.get("kind", usual["kind"]) == usual["kind"]:
                    return given | {"evaluate": given["evaluate"] | {"environment": usual | own}}
        return given

    @model_validator(mode="before")
    @classmethod
    def _take_the_methods_kinds(cls, given: Any, info: ValidationInfo) -> Any:
        """A method may bring a branching and a credit rule, whose settings are the recipe's."""
        train = given.get("train") if isinstance(given, dict) else None
        if not isinstance(train, dict) or given.get("trajectories"):
            return given
        with suppress(ValueError):  # `train` reports it
            method = method_of(train, info)[1]
            if method.branching and isinstance(sample := given.get("sample") or {}, dict):
                given = given | {"sample": _with_kind(sample, "branching", method.branching)}
            if (rule := method.credit.get("rule")) and isinstance(given.get("credit"), dict):
                given = given | {"credit": _with_kind(given["credit"], "rule", rule)}
        return given

    @field_validator("sample", "evaluate")
    @classmethod
    def _suit_the_tasks(cls, section: SampleSpec | EvaluateSpec, info: ValidationInfo) -> Spec:
        """Tasks that bring their own verifier give it to an environment that has only the usual."""
        tasks = getattr(section, "tasks", None) or info.data.get("tasks")
        if not (tasks and tasks.verifier and section.environment):
            return section
        verifier = load_plugin(Verifier, VERIFIERS, tasks.verifier)
        return section.model_copy(
            update={"environment": with_verifier(section.environment, verifier)}
        )

    @field_validator("train")
    @classmethod
    def _suit_the_sample(cls, train: TrainSection, info: ValidationInfo) -> TrainSection:
        sample = None if info.data.get("trajectories") else info.data.get("sample")
        temperature = sample and sample.temperature
        return train.with_method(train.method.sampled_at(temperature)) if temperature else train

    @field_validator("methods")
    @classmethod
    def _name_methods(cls, given: dict[str, Any] | None) -> dict[str, Any] | None:
        refuse_unknown((name for name in given or () if ":" not in name), list(BUILT_IN))
        return given

    @model_validator(mode="before")
    @classmethod
    def _put_settings_in_their_places(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = dict(given)
        weigh, reward = given.get("weigh"), given.get("reward") or {}
        reward = {"preset": reward} if isinstance(reward, str) else reward
        if isinstance(weigh, dict) and isinstance(reward, dict):
            moved = {name: weigh[name] for name in _ALSO_UNDER_WEIGH if name in weigh}
            for name in moved.keys() & reward.keys():
                raise ValueError(f"weigh.{name} is another name for reward.{name}. Set only one")
            given["weigh"] = {name: value for name, value in weigh.items() if name not in moved}
            given["reward"] = reward | moved
        if given.get("trajectories") and isinstance(sample := given.get("sample") or {}, dict):
            given["sample"] = {"environment": "single"} | sample  # for evaluation alone
        return given


def _with_kind(section: dict[str, Any], name: str, kind: str) -> dict[str, Any]:
    part = section.get(name, {})
    return section | {name: {"kind": kind} | part} if isinstance(part, dict) else section
