"""The `score` section of a recipe, and how its scorers make up the reward."""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import Field, model_validator

from driftline.core.errors import suggest
from driftline.core.spec import RUNTIME, Spec
from driftline.derive.reward import Aggregation, Reward, RewardSpec, Term
from driftline.environments import Environment, verifier_of
from driftline.scorers import AnyScorer
from driftline.scorers.base import Scorer, Verifier, verifies_turns
from driftline.scorers.environment import EnvironmentReward
from driftline.scorers.judges.base import Judge
from driftline.scorers.math.verifier import MathVerifier

USUAL_VERIFIER = MathVerifier(kind="math")
_USUAL_AGGREGATION: dict[str, Aggregation] = {
    "drift": "discounted",
    "ufo": "first_success",
    "attempts": "attempts",
}


class ScoreSpec(Spec):
    scorers: dict[str, AnyScorer] = {}
    max_failure_rate: Annotated[float, RUNTIME] = Field(default=0.1, ge=0, le=1)

    @model_validator(mode="after")
    def _a_name_means_one_model(self) -> Self:
        """Replies are cached by the model's name, so one server would answer for the other."""
        places: dict[tuple[str, str | None], str] = {}
        for judge in self.scorers.values():
            if not (isinstance(judge, Judge) and (url := judge.base_url)):
                continue
            if places.setdefault((judge.model, judge.revision), url) != url:
                raise ValueError(
                    f"two servers have a judge named '{judge.model}'. Give one a `revision`, which "
                    "can be any text, to tell them apart"
                )
        return self


def own_scorers(environment: Environment) -> dict[str, Scorer]:
    """What scores an environment's trajectories if the recipe names no scorer."""
    if verifier := verifier_of(environment):
        return {"correct": verifier}
    rewards = suited_to(environment, EnvironmentReward(kind="environment"))
    return {"reward": rewards} if environment.gives_rewards else {}


def suited_to(environment: Environment, scorer: Scorer) -> Scorer:
    """The `environment` scorer takes its defaults from the environment whose rewards it reads."""
    is_its_own = isinstance(scorer, EnvironmentReward)
    return scorer.with_defaults(**environment.reward_scoring) if is_its_own else scorer


def with_verifier(environment: Environment, verifier: Verifier) -> Environment:
    """The environment, or the one that it wraps, with this verifier unless the recipe names one."""
    if isinstance(inner := vars(environment).get("environment"), Environment):
        return environment.model_copy(update={"environment": with_verifier(inner, verifier)})
    is_verified = vars(environment).get("verifier")
    return environment.with_defaults(verifier=verifier) if is_verified else environment


def rewards_among(scorers: Mapping[str, Scorer]) -> list[str]:
    """The names of those that measure a reply's worth, and not the policy."""
    return [name for name, scorer in scorers.items() if not scorer.runs_policy]


def resolve_reward(
    spec: RewardSpec,
    scorers: Mapping[str, Scorer],
    outcome: str | None,
    max_turns: int | None = None,
) -> Reward:
    """`outcome` is `weigh.scorer`, and `max_turns` the environment's, which logs do not have.

    Raises ValueError where the settings do not fit the scorers.
    """
    candidates = spec.terms or rewards_among(scorers) or scorers
    outcome = outcome or ("correct" if "correct" in candidates else next(iter(candidates)))
    terms = dict(spec.terms) or {outcome: Term()}
    named = dict.fromkeys(terms, "reward.terms") | {outcome: "weigh.scorer"}
    named |= {gate: f"reward.terms.{name}.gate" for name in terms for gate in terms[name].gate}
    for name in named.keys() - scorers.keys():
        setting = "reward.terms" if name in spec.terms else named[name]
        raise ValueError(f"{setting}: there is no scorer named '{name}'. {suggest(name, scorers)}")

    for name, term in terms.items():
        if term.turns not in ("whole", None) and not scorers[name].scores_turns:
            raise ValueError(
                f"reward.terms.{name}.turns: that scorer scores no turns. Give it `per: turn`"
            )
        if term.turns == "peak" and not (term.max_turns or max_turns):
            raise ValueError(f"reward.terms.{name}.max_turns: logs do not tell it, so set it here")
        if term.turns == "peak" and not term.max_turns:
            terms[name] = term.model_copy(update={"max_turns": max_turns})
    answers = outcome if verifies_turns(scorers[outcome]) else None
    usual = _USUAL_AGGREGATION[spec.preset]
    filled = {
        name: term.model_copy(
            update={"turns": term.turns or (usual if verifies_turns(scorers[name]) else "whole")}
        )
        for name, term in terms.items()
    }
    passing = {name: scorers[name].passing for name in sorted(named)}
    return Reward(spec.model_copy(update={"terms": filled}), outcome, answers, passing)
