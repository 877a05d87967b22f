"""SWEET-RL: a critic that sees hidden information ranks candidates for each turn.

It takes two recipes. One trains the critic, and the other names that one in a `critic` scorer.
"""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from driftline.core.records import Task, Trajectory
from driftline.methods.base import Method
from driftline.methods.datasets.preferences import Pairs
from driftline.methods.mdpo import Mdpo
from driftline.methods.rewrites import Original, Rewriter, Workbench
from driftline.scorers.columns import problem_in
from driftline.scorers.critic import Privileged
from driftline.training.batches import Batch, PairBatch, Tensor, logsigmoid


class _Reveal(Privileged, Rewriter):
    edits_the_prompt: ClassVar[bool] = True

    def gold_problem(self, task: Task) -> str | None:
        return problem_in(lambda: self.revealing(task))

    def rewrite(self, originals: Sequence[Original], bench: Workbench) -> list[Trajectory | str]:
        return [bench.with_system(one.case, self.revealing(one.case.task)) for one in originals]


class _PrivilegedPairs(Pairs):
    """Training reads them with what is hidden, and the reference has read them without."""

    @property
    def rewriter(self) -> Rewriter:
        assert isinstance(self.objective, SweetCritic)
        return _Reveal(kind="reveal", hidden=self.objective.hidden)


class SweetCritic(Privileged, Method):
    """-log sigmoid(beta (sum of S_t in the chosen - the same in the rejected)).

    S_t is the mean, over turn t's tokens, of log critic(a | h, hidden) - log reference(a | h).
    """

    dataset = _PrivilegedPairs
    needs_reference = True
    defaults = {"learning_rate": 2e-7, "batch_size": 32}

    beta: float = Field(default=0.1, gt=0)

    def implicit_reward(self, rows: Batch) -> Tensor:
        return self.beta * (rows.turn_log_ratios / rows.turn_tokens.clamp(min=1)).sum(dim=1)

    def loss(self, batch: PairBatch) -> Tensor:
        return -logsigmoid(
            self.implicit_reward(batch.chosen) - self.implicit_reward(batch.rejected)
        )


class SweetRl(Mdpo):
    """DPO on pairs of candidates for one turn, with a little SFT on the better one."""

    branching = "candidates"
    credit = {"rule": "critic"}
    defaults = {"learning_rate": 2e-7, "batch_size": 32}

    nll_coef: float = Field(default=0.01, ge=0)
