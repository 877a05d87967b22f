"""Plans the evaluation runs that measure success against the turn budget, as in MINT."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from driftline.rollouts.dialogue import RolloutSpec


@dataclass(frozen=True)
class BudgetRun:
    spec: RolloutSpec
    budgets: Sequence[int]
    """The budgets that this run measures, each by cutting its dialogues after that many turns."""
    has_feedback: bool

    @property
    def name(self) -> str:
        return f"budget {max(self.budgets)}{'' if self.has_feedback else ' without feedback'}"


def budget_runs(spec: RolloutSpec, budgets: Sequence[int], *, can_cut: bool) -> Iterator[BudgetRun]:
    """One run serves all budgets if they are hidden and each turn has a verdict (`can_cut`)."""
    variants = {True: spec.environment, False: spec.environment.without_feedback()}
    for has_feedback, environment in variants.items():
        if environment is None or not budgets:
            continue
        is_one_run = can_cut and environment.hides_budget
        for covered in [budgets] if is_one_run else [[budget] for budget in budgets]:
            limited = spec.model_copy(update={"environment": environment.with_budget(max(covered))})
            yield BudgetRun(limited, covered, has_feedback)
