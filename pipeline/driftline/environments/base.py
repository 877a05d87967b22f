"""The environment interface."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from pydantic import Field

from driftline.core.plugins import Plugin
from driftline.core.records import Message, Task, ToolSchema, ToolStatus, Turn, Verdict
from driftline.store.lookups import Lookups


@dataclass(frozen=True)
class Response:
    """What follows a turn: `feedback` for the policy to read, or the reason for ending."""

    feedback: Sequence[Message] = ()
    end_reason: str | None = None
    verdict: Verdict | None = None
    """How the turn was judged, if it was. It feeds the early warnings of a run."""
    tool_status: ToolStatus | None = None
    """Set where the turn called a tool instead of answering."""
    events: Mapping[str, int] = field(default_factory=dict)
    """Counts for the `events` table, by name."""

    def __post_init__(self) -> None:
        if bool(self.feedback) == bool(self.end_reason):
            raise ValueError("a Response needs either feedback or an end_reason")


@dataclass(frozen=True)
class FeedbackRequest:
    """A dialogue that goes on, with the `response` that the rules gave to its last turn."""

    task: Task
    turns: Sequence[Turn]
    messages: Sequence[Message]
    response: Response
    seed: int


FeedbackModel = Callable[[FeedbackRequest], Awaitable[Response]]
"""Has the last word on feedback. It is asked only where the policy will read that."""


class Environment(Plugin):
    """Answers each turn of the policy, and is called from several threads.

    It holds no state, so a dialogue can be taken up again at any turn.
    """

    feedback_role: ClassVar[str] = "user"
    """The role that `check` tries the chat template with."""
    stop_texts: ClassVar[tuple[str, ...]] = ()
    """A reply ends with the first of these, outside its reasoning."""
    hides_budget: ClassVar[bool] = False
    """Nothing depends on `max_turns`, so a dialogue's start is one with fewer turns."""

    max_turns: int = Field(default=3, ge=1)

    def opening(self, task: Task) -> list[Message]:
        """The messages that the first turn replies to."""
        return task.opening

    @abstractmethod
    def respond(self, task: Task, turns: Sequence[Turn]) -> Response:
        """Answers the last of `turns`. The caps on turns and tokens are applied for you."""

    def tools(self) -> list[ToolSchema]:
        """The functions that the policy is told it can call."""
        return []

    def check(self) -> None:
        """Raises BadInputError if `respond` is bound to fail. Asked before sampling."""

    def check_setup(self, lookups: Lookups) -> None:
        """The same for a model that it runs. Loads no weights."""

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        """All that changes its responses."""
        return self.identity()

    def started(self, lookups: Lookups) -> AbstractAsyncContextManager[FeedbackModel | None]:
        """Holds what it needs while dialogues are played, such as a model."""
        return nullcontext()

    def with_budget(self, turns: int) -> Self:
        return self.model_copy(update={"max_turns": turns})

    def without_feedback(self) -> "Environment | None":
        """If it tells the policy more than that a turn was wrong, one that tells only that."""
        return None

    def gold_problem(self, task: Task) -> str | None:
        """Why this task's gold answer cannot be used, if it cannot. Asked before sampling."""
        return None

    def columns_read(self, task: Task) -> Any:
        """What it takes from the task's row, so that a change to the rest resamples nothing."""
        if self.is_users_own:
            return task.columns
        verifier = getattr(self, "verifier", None)
        return verifier.columns_read(task) if verifier else None
