"""The runs behind success against turn budget, as in MINT."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from driftline.rollouts.dialogue import RolloutSpec


@dataclass(frozen=True)
class BudgetRun:
    spec: RolloutSpec
    budgets: Sequence[int]
    """Those that it stands for, when it is cut after so many turns."""
    has_feedback: bool

    @property
    def name(self) -> str:
        return f"budget {max(self.budgets)}{'' if self.has_feedback else ' without feedback'}"


def budget_runs(spec: RolloutSpec, budgets: Sequence[int], *, can_cut: bool) -> Iterator[BudgetRun]:
    """`can_cut` says that each turn has a verdict. A budget that the policy is told needs a run."""
    variants = {True: spec.environment, False: spec.environment.without_feedback()}
    for has_feedback, environment in variants.items():
        if environment is None or not budgets:
            continue
        is_one_run = can_cut and environment.hides_budget
        for some in [budgets] if is_one_run else [[budget] for budget in budgets]:
            limited = spec.model_copy(update={"environment": environment.with_budget(max(some))})
            yield BudgetRun(limited, some, has_feedback)
