"""Environments with state: each trajectory gets a live instance, which is stepped once a turn."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field

from driftline.core.hashing import seed_from
from driftline.core.records import Message, Task, Turn
from driftline.core.spec import IF_SET, RUNTIME
from driftline.environments import Context, Environment, Response, saying
from driftline.scorers.columns import column
from driftline.sources.generators import seed_label
from driftline.sources.templates import as_text

_SEEDS = 2**31
"""NumPy takes no seed of more than 32 bits, and Java's are signed."""


class Instance(ABC):
    """One trajectory's world, from its first observation until it is closed."""

    observation: str = ""
    """The first observation, which the policy reads after the task's prompt."""
    state_key: str | None = None
    """Names the present state, for credit rules that compare turns taken in equal states."""
    can_be_copied: bool = False
    """True if pickling keeps all of its state. A branch then needs no replay."""

    @abstractmethod
    def step(self, turn: Turn) -> Response:
        """Acts on one reply of the policy, even one that was cut off."""

    def close(self) -> None:  # noqa: B027
        """Frees what it holds. It is called after an error too, and when the run is killed."""


class StatefulEnvironment(Environment):
    """Opens an `Instance` for each trajectory. An instance's fault fails only that trajectory."""

    has_state: ClassVar[bool] = True
    gives_rewards: ClassVar[bool] = True
    reads_whole_task: ClassVar[bool] = True
    is_isolated: ClassVar[bool] = True
    """Whether each instance gets a process. Only our own games are trusted to do without."""

    max_turns: int = Field(default=20, ge=1)
    revision: Annotated[str | None, IF_SET] = None
    max_instances: Annotated[int, RUNTIME] = Field(default=64, ge=1)
    step_timeout: Annotated[float, RUNTIME] = Field(default=60, gt=0)
    max_output_mb: Annotated[float, RUNTIME] = Field(default=1, gt=0)
    reuse_processes: Annotated[bool, RUNTIME] = False

    @abstractmethod
    def open(self, task: Task, seed: int) -> Instance:
        """A fresh instance. Equal seeds and equal replies must give equal observations."""

    def preload(self) -> None:
        """Imports what instances need, once, in the process that they are forked from."""

    def first_context(self, task: Task, instance: Instance) -> Context:
        """What the first turn replies to: the task's prompt, and then the first observation."""
        *earlier, last = self.opening(task)
        # A task that is only a seed has nothing to say, and the seed gives the game away.
        prompt = "" if last["content"] == seed_label(task.columns.get("seed")) else last["content"]
        text = "\n\n".join(filter(None, (prompt, instance.observation)))
        if not text:
            raise ValueError("the task has no prompt, and the instance no first observation")
        return Context([*earlier, Message(role=last["role"], content=text)], self.tools())

    def respond(self, task: Task, turns: Sequence[Turn]) -> Response:
        raise NotImplementedError("its instances respond")


def observed(text: str, reward: float | None) -> Response:
    """The response of an episode that goes on."""
    return saying(text or "(no output)", reward=reward)


def seed_of(task: Task) -> int:
    """The seed that all of a task's rollouts share: its `seed` column, or else a hash."""
    given = as_text(column(task, "seed", None, "seed")).strip().removesuffix(".0")
    drawn = seed_from("instance", task.identity or task.task_id) % _SEEDS
    return int(given) if given.isdecimal() else drawn
