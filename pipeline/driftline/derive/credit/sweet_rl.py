"""SWEET-RL's credit rule: the critic was trained to give advantages, which its scores are."""

from collections.abc import Sequence
from typing import ClassVar

from driftline.derive.credit import Advantages, Rollout
from driftline.derive.credit.baselines import RewardRule


class CriticScore(RewardRule):
    reads_a_probe: ClassVar[bool] = True
    probe_kind: ClassVar[str] = "critic"

    scorer: str = "critic"

    def advantages(self, group: Sequence[Rollout]) -> Advantages:
        return list(map(self._scores, group))

    def _scores(self, rollout: Rollout) -> list[float | None]:
        """A branch has none for the turns that it shares, which get its parent's."""
        own = rollout.scores[self.scorer]
        return [own[turn.turn].value if turn.turn in own else None for turn in rollout.turns]
