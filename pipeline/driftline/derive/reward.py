"""The `reward` section of a recipe, and a trajectory's return from its stored scores.

The default is the return of DRIFT (arXiv 2605.31455). Its penalty for malformed turns follows the
authors' code; the paper's figure leaves it out.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl
from pydantic import Field, field_validator, model_validator

from driftline.core.spec import Spec
from driftline.derive.outcomes import score_passes
from driftline.derive.peak import PeakSettings

Aggregation = Literal[
    "whole", "discounted", "first_success", "attempts", "sum", "last", "mean", "tcsr", "peak"
]
_PRESETS: dict[str, dict[str, float]] = {
    "ufo": {"gamma": 0.5},
    "attempts": {"gamma": 1.0, "repeat_penalty": 0.0, "format_penalty": 0.0},
}
OVERRULED = "the environment took this for wrong, and went on"
"""The `detail` of a turn that passes only since its verifier was corrected. It earns nothing."""


class Term(PeakSettings):
    shorthand = "weight"

    weight: float = 1.0
    turns: Aggregation | None = None
    gate: list[str] = []
    worst_share: float = Field(default=0.3, ge=0, le=1)

    @field_validator("gate", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given


class RewardSpec(Spec):
    preset: Literal["drift", "ufo", "attempts"] = "drift"
    terms: dict[str, Term] = {}
    gamma: float = Field(default=0.9, ge=0, le=1)
    repeat_penalty: float = Field(default=0.5, ge=0)
    format_penalty: float = Field(default=0.1, ge=0)
    length_penalty: float = Field(default=0.0, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _take_the_presets_defaults(cls, given: Any) -> Any:
        given = {"preset": given} if isinstance(given, str) else given
        is_a_section = isinstance(given, dict)
        return _PRESETS.get(str(given.get("preset")), {}) | given if is_a_section else given


@dataclass(frozen=True)
class Reward:
    """A `reward` section, with the defaults that depend on its scorers filled in."""

    spec: RewardSpec
    outcome: str
    """The scorer that decides success."""
    answers: str | None
    """The verifier whose answers the penalties for repetition and format count."""
    passing: dict[str, float]
    """The lowest passing value of each scorer that the reward reads."""

    def identity(self) -> dict[str, Any]:
        return vars(self) | {"spec": self.spec.identity()}


def normalised_answer() -> pl.Expr:
    return pl.col("answer").str.to_lowercase().str.replace_all(r"\s", "")


def worst_values(scores: pl.LazyFrame, reward: Reward) -> dict[str, float | None]:
    """The value that an unfinished reply counts as, for each scorer.

    It is the worst value seen. With negative scores or weights, a 0 would reward not finishing.
    """
    value, costs = pl.col("value"), [name for name, t in reward.spec.terms.items() if t.weight < 0]
    extremes = scores.group_by("scorer").agg(
        most=value.max(), least=value.min().clip(upper_bound=0)
    )
    rows = extremes.collect(engine="streaming").iter_rows()
    return {name: most if name in costs else least for name, most, least in rows}


def is_overruled() -> pl.Expr:
    return pl.col("detail").eq_missing(OVERRULED)


def as_earned(scores: pl.LazyFrame, worst: Mapping[str, float | None]) -> pl.LazyFrame:
    """The scores with 0 for an overruled turn, and with `worst_values` for an unfinished one."""
    unfinished = pl.col("scorer").replace_strict(worst, default=None, return_dtype=pl.Float64)
    value = pl.when(pl.col("status") == "truncated").then(unfinished)
    return scores.with_columns(value=value.when(is_overruled()).then(0.0).otherwise("value"))


def returns(
    scores: pl.LazyFrame,
    turns: pl.LazyFrame,
    reward: Reward,
    worst: Mapping[str, float | None] | None = None,
) -> pl.LazyFrame:
    """R = sum of weight * gate * aggregate, - lambda (1 - u/m) - kappa f - length_penalty * tokens.

    Gives each trajectory's `solved` and `total_return`, which is null if a score that it needs is.
    When passing only part of the stored tables, pass the `worst_values` of the whole too.
    """
    spec, passing = reward.spec, pl.col("scorer").replace_strict(reward.passing, default=None)
    rows = as_earned(scores, worst or worst_values(scores, reward)).with_columns(
        passes=score_passes(passing), answer=normalised_answer()
    )
    # Not sum_horizontal, which reads null as zero.
    total = sum((_term(name, term, spec.gamma) for name, term in spec.terms.items()), pl.lit(0.0))
    if reward.answers:
        solved = _by_turn(reward.answers, "passes").any()
    else:
        solved = _whole(reward.outcome, "passes")
    totals = rows.group_by("trajectory_id").agg(
        total_return=total - _penalties(reward), solved=solved.fill_null(False)
    )
    if not spec.length_penalty:
        return totals
    tokens = turns.group_by("trajectory_id").agg(tokens=pl.col("token_ids").list.len().sum())
    charged = pl.col("total_return") - spec.length_penalty * pl.col("tokens")
    return totals.join(tokens, on="trajectory_id").with_columns(charged).drop("tokens")


def _term(name: str, term: Term, gamma: float) -> pl.Expr:
    """One weighted term. As in G-RA, it is 0 unless every scorer in its `gate` passes."""
    is_open = pl.lit(True)
    for gate in term.gate:
        is_known = _whole(gate, "value").is_not_null()
        is_open &= pl.when(is_known).then(_whole(gate, "passes"))
    weighted = term.weight * _aggregate(name, term, gamma)
    return pl.when(is_open).then(weighted).when(~is_open).then(0.0)


def _aggregate(name: str, term: Term, gamma: float) -> pl.Expr:
    whole = _whole(name, "value")
    if term.turns in ("whole", None):
        return whole
    value, turn = _by_turn(name, "value"), _by_turn(name, "turn")
    discount = pl.lit(gamma, pl.Float64).pow(turn - 1)  # untyped, it makes polars 2.0 panic
    passes, has_answered = _by_turn(name, "passes"), _by_turn(name, "answer").count() > 0
    aggregates = {
        "discounted": (discount * value).sum(),
        "first_success": (discount * passes).max(),
        "attempts": pl.when(passes.any())
        .then(gamma * (discount * passes).max())
        .otherwise(pl.when(has_answered).then(-0.5).otherwise(-1.0)),
        "sum": value.sum(),
        "last": value.last(),
        "mean": value.mean(),
        "tcsr": term.worst_share * value.min() + (1 - term.worst_share) * value.mean(),
    }
    aggregate = term.peak(value, turn) if term.turns == "peak" else aggregates[str(term.turns)]
    # polars skips nulls in aggregates, but only TCSR is defined to skip failed scores.
    is_known = pl.lit(True) if term.turns in ("tcsr", "last") else value.null_count() == 0
    return pl.when(turn.len() == 0).then(whole).when(is_known).then(aggregate)


def _penalties(reward: Reward) -> pl.Expr:
    if reward.answers is None:
        return pl.lit(0.0)
    answer = _by_turn(reward.answers, "answer")
    parsed, distinct = answer.count(), answer.drop_nulls().n_unique()
    repetition = pl.when(parsed > 0).then(1 - distinct / parsed).otherwise(0.0)
    malformed = answer.null_count()
    return reward.spec.repeat_penalty * repetition + reward.spec.format_penalty * malformed


def _whole(scorer: str, column: str) -> pl.Expr:
    return pl.col(column).filter(pl.col("scorer") == scorer, pl.col("turn").is_null()).first()


def _by_turn(scorer: str, column: str) -> pl.Expr:
    return pl.col(column).filter(pl.col("scorer") == scorer, pl.col("turn").is_not_null())
