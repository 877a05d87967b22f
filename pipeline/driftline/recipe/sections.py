"""The settings of a recipe. docs/recipes.md describes each one."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from driftline.derive.drift import WeighSpec
from driftline.derive.pairs import PairSpec
from driftline.environments import AnyEnvironment
from driftline.errors import suggest
from driftline.models.policy import PolicySpec
from driftline.recipe.rounds import RoundsSpec
from driftline.rollouts.dialogue import RolloutSpec
from driftline.samplers import AnySampler
from driftline.scorers import AnyVerifier
from driftline.sources.tasks import TasksSpec
from driftline.spec import RUNTIME, Spec
from driftline.training.settings import Method, TrainSpec


class SampleSpec(RolloutSpec):
    sampler: AnySampler = Field(default="auto", validate_default=True)
    tasks_per_shard: int = Field(default=32, ge=1)

    def rollout_spec(self, **changes: object) -> RolloutSpec:
        return RolloutSpec.model_validate(
            {name: getattr(self, name) for name in RolloutSpec.model_fields} | changes
        )


class ScoreSpec(Spec):
    scorers: dict[str, AnyVerifier] = {}
    max_failure_rate: Annotated[float, RUNTIME] = Field(default=0.1, ge=0, le=1)


class EvaluateSpec(Spec):
    """Settings left as None are those of `sample`."""

    split: Literal["holdout", "validation"] = "holdout"
    metric: str | None = None
    per_task: int = Field(default=1, ge=1)
    greedy: bool = True
    temperature: float | None = Field(default=None, ge=0, le=2)
    max_tokens: int | None = Field(default=None, ge=1)
    environment: AnyEnvironment | None = None
    sampler: AnySampler | None = None


class Recipe(Spec):
    name: Annotated[str, RUNTIME] = Field(min_length=1)
    seed: int = 0
    policy: PolicySpec = PolicySpec()
    tasks: TasksSpec
    sample: SampleSpec = Field(default_factory=SampleSpec)
    score: ScoreSpec = ScoreSpec()
    weigh: WeighSpec = WeighSpec()
    pair: PairSpec = PairSpec()
    train: TrainSpec = TrainSpec()
    rounds: RoundsSpec = RoundsSpec()
    evaluate: EvaluateSpec = EvaluateSpec()
    methods: Annotated[dict[Method, dict[str, Any] | None] | None, RUNTIME] = None
    """Settings for each method. Those of `train.method` are already in the sections above."""

    @property
    def scorers(self) -> dict[str, AnyVerifier]:
        """The recipe's scorers, or else the environment's own verifier under the name `correct`."""
        own = getattr(self.sample.environment, "verifier", None)
        return self.score.scorers or ({"correct": own} if own else {})

    @property
    def reward_scorer(self) -> str:
        usual = "correct" if "correct" in self.scorers else next(iter(self.scorers))
        return self.weigh.scorer or usual

    @property
    def metric(self) -> str:
        return self.evaluate.metric or self.reward_scorer

    @property
    def imitates_demonstrations(self) -> bool:
        usual = "demonstrations" if self.tasks.demonstration else "successes"
        data = usual if self.train.data == "auto" else self.train.data
        return self.train.method == "sft" and data == "demonstrations"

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

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if not self.scorers:
            raise ValueError("score.scorers: this environment has no verifier, so name a scorer")
        for setting, name in (
            ("weigh.scorer", self.reward_scorer),
            ("evaluate.metric", self.metric),
        ):
            if name not in self.scorers:
                hint = suggest(name, self.scorers)
                raise ValueError(f"{setting}: there is no scorer named '{name}'. {hint}")
        if self.evaluate.sampler and not self.evaluate.sampler.loads_weights:
            raise ValueError("evaluate.sampler: it must load the trained model. Use vllm or auto")
        return self

    @model_validator(mode="after")
    def _the_method_has_what_it_needs(self) -> Self:
        method, rounds = self.train.method, self.rounds
        if not self.tasks.demonstration and (
            self.imitates_demonstrations or self.pairs_with_experts
        ):
            setting = "train.data" if method == "sft" else "pair.rule"
            raise ValueError(f"{setting}: this needs demonstrations. Set tasks.demonstration")
        if (
            rounds.count > 1 or method == "on_policy_sft"
        ) and not self.sample.sampler.loads_weights:
            raise ValueError("sample.sampler: it must load each round's model. Use vllm or auto")
        if rounds.previous and method in ("drift", "on_policy_sft"):
            raise ValueError(
                f"rounds.previous: {method} holds only for samples of the model that it trains. "
                "Set it to 0"
            )
        return self
