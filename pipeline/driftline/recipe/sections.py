"""The settings of a recipe. docs/recipes.md describes each one."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    model_validator,
)

from driftline.core.errors import suggest
from driftline.core.spec import IF_SET, RUNTIME, Spec
from driftline.derive.credit.weights import CreditSpec
from driftline.derive.curriculum import CurriculumSpec
from driftline.derive.pairs import PairSpec
from driftline.derive.reward import Reward, RewardSpec
from driftline.derive.weights import WeighSpec
from driftline.distributed.placement import ReplicasSpec
from driftline.models.policy import PolicySpec
from driftline.models.samplers import AnySampler
from driftline.recipe import turn_level
from driftline.recipe.evaluation import EvaluateSpec
from driftline.recipe.retraining import RetrainSpec
from driftline.recipe.rounds import RoundsSpec
from driftline.recipe.scoring import USUAL_VERIFIER, ScoreSpec, resolve_reward
from driftline.rollouts.branching import AnyBranching
from driftline.rollouts.dialogue import RolloutSpec
from driftline.scorers import SCORERS
from driftline.scorers.base import Scorer
from driftline.scorers.given import Given
from driftline.sources.log_columns import LogsSpec
from driftline.sources.tasks import TasksSpec
from driftline.store.artifacts import Artifact
from driftline.store.lineage import steps_of
from driftline.training.settings import Method, TrainSpec

_ALSO_UNDER_WEIGH = ("gamma", "repeat_penalty", "format_penalty")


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
    policy: PolicySpec = PolicySpec()
    tasks: TasksSpec | None = None
    trajectories: LogsSpec | None = None
    sample: SampleSpec = Field(default_factory=SampleSpec)
    score: ScoreSpec = ScoreSpec()
    reward: RewardSpec = RewardSpec()
    weigh: WeighSpec = WeighSpec()
    credit: Annotated[CreditSpec, IF_SET] = CreditSpec()
    pair: PairSpec = PairSpec()
    train: TrainSpec = TrainSpec()
    rounds: RoundsSpec = RoundsSpec()
    curriculum: Annotated[CurriculumSpec, IF_SET] = CurriculumSpec()
    evaluate: EvaluateSpec = EvaluateSpec()
    replicas: Annotated[ReplicasSpec, RUNTIME] = ReplicasSpec()
    retrain: Annotated[RetrainSpec, RUNTIME] = RetrainSpec()
    methods: Annotated[dict[Method, dict[str, Any] | None] | None, RUNTIME] = None
    """Settings for each method. Those of `train.method` are already in the sections above."""

    @property
    def origin(self) -> TasksSpec | LogsSpec:
        """The section that names the source."""
        section = self.tasks or self.trajectories
        assert section
        return section

    @property
    def release(self) -> Artifact | None:
        """The one that its trajectories come from, if any."""
        return self.trajectories.release if self.trajectories else None

    @property
    def scorers(self) -> dict[str, Scorer]:
        """Without any, one named `correct`: the logs' rewards, or the environment's verifier."""
        own = getattr(self.sample.environment, "verifier", None)
        passing = self.release.manifest.spec["passing"] if self.release else None
        usual = Given(kind="given", pass_at=passing) if self.trajectories else own
        return self.score.scorers or ({"correct": usual} if usual else {})

    @property
    def resolved_reward(self) -> Reward:
        return resolve_reward(self.reward, self.scorers, self.weigh.scorer)

    @property
    def resolved_credit(self) -> CreditSpec:
        is_rise = self.train.method == "rise"
        usual = "rise" if is_rise else "tree" if self.branching_kind == "tree" else "trloo"
        defaults = CreditSpec.model_validate({"rule": usual} | ({"beta": 0.4} if is_rise else {}))
        own = {name: value for name, value in self.credit if name in self.credit.model_fields_set}
        return defaults.model_copy(update=own | {"rule": self.credit.rule or defaults.rule})

    @property
    def uses_credit(self) -> bool:
        if self.train.method == "mkto" and self.pair.labels != "pairs":
            return self.pair.labels == "credit"
        return self.train.weighs_turns or (
            self.train.uses_reference and self.pair.rule == "siblings"
        )

    @property
    def branching_kind(self) -> str | None:
        if self.sample.branching:
            return self.sample.branching.kind
        kind: str | None = self.released_spec("sample").get("branching", {}).get("kind")
        return kind

    def released_spec(self, stage: str) -> Mapping[str, Any]:
        """How the release that its trajectories come from, if any, ran this stage."""
        steps = steps_of(self.release) if self.release else ()
        return next((step.spec for step in steps if step.stage == stage), {})

    @property
    def is_branched(self) -> bool:
        return bool(self.sample.branching or (self.release and self.release.shards("branches")))

    @property
    def reward_scorer(self) -> str:
        """The one that decides success."""
        return self.resolved_reward.outcome

    @property
    def pairwise_judge(self) -> str | None:
        names = (self.reward_scorer, *self.scorers)
        return next((name for name in names if self.scorers[name].compares), None)

    @property
    def pair_scorer(self) -> str:
        """The one whose scores pairs and labels are drawn by."""
        return (self.pair.rule == "judge" and self.pairwise_judge) or self.reward_scorer

    @property
    def metric(self) -> Scorer:
        """New attempts come with no rewards, so a verifier stands in for `given`."""
        metric = self.evaluate.metric or self.reward_scorer
        named = self.scorers[metric] if isinstance(metric, str) else metric
        if not isinstance(named, Given):
            return named
        environment = self.evaluate.environment or self.sample.environment
        return getattr(environment, "verifier", None) or USUAL_VERIFIER

    @property
    def evaluates(self) -> bool:
        return not self.trajectories or bool(self.evaluate.tasks or self.evaluate.environment)

    @property
    def has_demonstrations(self) -> bool:
        return bool(self.tasks and self.tasks.demonstration)

    @property
    def imitates_demonstrations(self) -> bool:
        usual = "demonstrations" if self.has_demonstrations else "successes"
        data = usual if self.train.data == "auto" else self.train.data
        return self.train.method == "sft" and data == "demonstrations"

    @property
    def has_its_own_weighing(self) -> bool:
        return bool(
            self.score.scorers or self.reward.model_fields_set or self.weigh.model_fields_set
        )

    @property
    def has_its_own_credit(self) -> bool:
        was_rise = self.released_spec("credit").get("rule", {}).get("kind") == "rise"
        is_set = self.score.scorers or self.reward.model_fields_set or self.credit.model_fields_set
        return bool(is_set) or was_rise != (self.train.method == "rise")

    @property
    def derives_from_tokens(self) -> bool:
        """Whether imported logs need their token ids before they are weighed or paired."""
        limits = (self.pair.max_length, self.pair.max_length_gap)
        return bool(self.reward.length_penalty) or limits != (None, None)

    @property
    def pairs_with_experts(self) -> bool:
        return self.train.uses_reference and self.pair.rule == "expert"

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
    def _put_settings_in_their_places(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = dict(turn_level.with_the_methods_sampling(given))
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

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if (self.tasks is None) == (self.trajectories is None):
            raise ValueError(
                "tasks.source: a recipe needs either this, to sample, or trajectories.source, to "
                "import logs. Tasks for evaluating an import go in evaluate.tasks"
            )
        if not self.scorers:
            raise ValueError("score.scorers: this environment has no verifier, so name a scorer")
        if not self.trajectories and any(isinstance(s, Given) for s in self.scorers.values()):
            raise ValueError("score.scorers: `given` reads imported logs, and this recipe samples")
        outcome = self.reward_scorer  # which also checks the reward against the scorers
        if isinstance(name := self.evaluate.metric or outcome, str) and name not in self.scorers:
            hint = f"Write {{kind: {name}}}." if name in SCORERS else suggest(name, self.scorers)
            raise ValueError(f"evaluate.metric: there is no scorer named '{name}'. {hint}")
        if self.pair.rule == "judge" and not self.pairwise_judge:
            raise ValueError("pair.rule: `judge` needs a scorer of the kind pairwise")
        if self.evaluate.sampler and not self.evaluate.sampler.loads_weights:
            raise ValueError("evaluate.sampler: it must load the trained model. Use vllm or auto")
        return self

    @model_validator(mode="after")
    def _the_method_has_what_it_needs(self) -> Self:
        method, rounds = self.train.method, self.rounds
        imitates = self.imitates_demonstrations and not self.trajectories
        if not self.has_demonstrations and (imitates or self.pairs_with_experts):
            setting = "train.data" if method == "sft" else "pair.rule"
            raise ValueError(f"{setting}: this needs demonstrations. Set tasks.demonstration")
        if (
            rounds.count > 1 or method == "on_policy_sft"
        ) and not self.sample.sampler.loads_weights:
            raise ValueError("sample.sampler: it must load each round's model. Use vllm or auto")
        if self.trajectories and rounds.count > 1 and method != "on_policy_sft":
            raise ValueError("rounds: a later round samples, so it needs `tasks` and not logs")
        for name in ("rule", "labels"):
            if getattr(self.pair, name) == "given" and not self.trajectories:
                raise ValueError(
                    f"pair.{name}: `given` reads imported logs, and this recipe samples"
                )
        if rounds.previous and method in ("drift", "on_policy_sft"):
            raise ValueError(
                f"rounds.previous: {method} holds only for samples of the model that it trains. "
                "Set it to 0"
            )
        for problem in turn_level.problems(self):
            raise ValueError(problem)
        return self
