"""Tree sampling, as in AT2PO: new branches start at the turns with the highest uncertainty."""

from collections import Counter
from dataclasses import dataclass
from itertools import cycle, islice

from pydantic import Field

from driftline.core.concurrency import together
from driftline.core.records import Branch, Task, Trajectory
from driftline.rollouts.branching import Branching
from driftline.rollouts.dialogue import RolloutRunner
from driftline.rollouts.states import DialogueState


@dataclass(frozen=True)
class _Leaf:
    name: str
    end: DialogueState
    branch: Branch


class Tree(Branching):
    expansions: int = Field(default=2, ge=1)
    width: int = Field(default=6, ge=1)
    sibling_penalty: float = Field(default=0.05, ge=0)

    async def grow(self, runner: RolloutRunner, task: Task, count: int) -> list[Trajectory]:
        async def leaf(start: DialogueState, sample: int, branch: Branch) -> _Leaf:
            return _Leaf(runner.name(task, sample), await runner.play_from(start, sample), branch)

        root = await runner.initial_state(task)
        leaves = await together(leaf(root, sample, Branch()) for sample in range(count))
        for _ in range(self.expansions):
            chosen = enumerate(self._most_uncertain(leaves), start=len(leaves))
            leaves += await together(
                leaf(old.end.before_turn(turn), sample, Branch(old.name, turn))
                for sample, (old, turn) in chosen
            )
        return [one.end.trajectory(one.name, one.branch) for one in leaves]

    def _most_uncertain(self, leaves: list[_Leaf]) -> list[tuple[_Leaf, int]]:
        """Picks `width` turns to resample, repeating some if there are too few."""
        nodes = [(one, t.turn) for one in leaves for t in one.end.turns[one.branch.turn - 1 :]]
        children = Counter(id(one.end.before_turn(turn)) for one, turn in nodes)

        def priority(node: tuple[_Leaf, int]) -> float:
            end, turn = node[0].end, node[1]
            siblings = children[id(end.before_turn(turn))] - 1
            return end.turns[turn - 1].uncertainty - self.sibling_penalty * siblings

        return list(islice(cycle(sorted(nodes, key=priority, reverse=True)), self.width))
