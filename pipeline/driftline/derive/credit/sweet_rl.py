"""SWEET-RL's credit rule: the critic was trained to give advantages, which its scores are."""

from collections.abc import Sequence
from typing import ClassVar

from driftline.derive.credit import Advantages, CreditRule, Rollout


class CriticScore(CreditRule):
    reads_a_probe: ClassVar[bool] = True
    probe_kind: ClassVar[str] = "critic"

    scorer: str = "critic"

    def advantages(self, group: Sequence[Rollout]) -> Advantages:
        """A branch has no score for the turns that it shares, which get its parent's."""
        return [
            [own[turn.turn].value if turn.turn in own else None for turn in one.turns]
            for one in group
            for own in [one.scores[self.scorer]]
        ]

    def reads(self) -> list[str]:
        return [self.scorer]
