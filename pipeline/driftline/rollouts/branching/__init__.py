"""Ways to sample a task's trajectories from shared histories. docs/methods.md describes each."""

from typing import Annotated

from pydantic import SerializeAsAny

from driftline.core.plugins import by_kind
from driftline.rollouts.branching.base import Branching

BUILT_IN = {
    "two_ways": "driftline.rollouts.branching.two_ways:TwoWays",
    "best_of_n": "driftline.rollouts.branching.best_of_n:BestOfN",
    "tree": "driftline.rollouts.branching.tree:Tree",
}

AnyBranching = Annotated[SerializeAsAny[Branching], by_kind(Branching, BUILT_IN)]
