"""The state of a dialogue between two turns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from driftline.core.records import (
    ENVIRONMENT_FAILED,
    Branch,
    Event,
    Message,
    Step,
    Task,
    Trajectory,
    Turn,
    Verdict,
)
from driftline.core.secrets import hidden
from driftline.environments import Response
from driftline.environments.instances.driver import Copy, Opening
from driftline.models.conversation import Conversation


@dataclass(frozen=True)
class DialogueState:
    """A dialogue between two turns. Immutable, so any number of branches can start from it."""

    task: Task
    conversation: Conversation
    heard: Opening | Response
    """The last that the environment said: its opening, or its response to the last turn."""
    previous: "DialogueState | None" = None
    turns: tuple[Turn, ...] = ()
    messages: Sequence[Message] = ()
    """The messages up to the last reply. Feedback that the policy never reads is left out."""
    events: tuple[Event, ...] = ()
    steps: tuple[Step, ...] = ()
    end_reason: str | None = None
    replied: Conversation | None = None
    """`conversation` as it was when it ended with the last reply."""
    copy: Copy = None
    """The environment's instance in this state, if branches may need it."""

    @property
    def pending(self) -> Response | None:
        """The response to the last turn, until `RolloutRunner.add_feedback` adds it."""
        is_due = self.conversation is self.replied and not self.end_reason
        return self.heard if is_due and isinstance(self.heard, Response) else None

    @property
    def verdict(self) -> Verdict | None:
        """The last turn's verdict, or else its reward. It is null if the environment failed."""
        if self.end_reason == ENVIRONMENT_FAILED:
            return Verdict(None, "error")
        if not isinstance(heard := self.heard, Response):
            return None
        return heard.verdict or (None if heard.reward is None else Verdict(heard.reward))

    def lineage(self) -> Iterator["DialogueState"]:
        """This state, and each one before it, back to the opening."""
        state: DialogueState | None = self
        while state:
            yield state
            state = state.previous

    def at_horizon(self) -> "DialogueState":
        """Ends the dialogue here, unless it has ended."""
        return replace(self, end_reason=self.end_reason or "horizon")

    def before_turn(self, number: int) -> "DialogueState":
        return next(s for s in self.lineage() if len(s.turns) < number or not s.previous)

    def with_events(self, counts: Mapping[str, int]) -> "DialogueState":
        added = (Event(len(self.turns), name, count) for name, count in counts.items() if count)
        return replace(self, events=(*self.events, *added))

    def failed(self, reason: object) -> "DialogueState":
        """The dialogue, ended at its last turn by a fault of the environment."""
        steps = {step.turn: step for step in self.steps}
        last = steps.get(number := len(self.turns), Step(number))
        steps[number] = replace(last, failure=hidden(str(reason)).encode(errors="replace").decode())
        return replace(self, steps=tuple(steps.values()), end_reason=ENVIRONMENT_FAILED)

    def trajectory(self, name: str, branch: Branch | None = None) -> Trajectory:
        assert self.end_reason
        own = tuple(event for event in self.events if not branch or event.turn >= branch.turn)
        parts = list(self.messages), list(self.turns), self.end_reason
        return Trajectory(name, self.task.task_id, *parts, branch, own, self.steps)
