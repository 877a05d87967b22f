"""The environment interface."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import Field

from driftline.plugins import Plugin
from driftline.records import Message, Task, ToolSchema, ToolStatus, Turn, Verdict


@dataclass(frozen=True)
class Response:
    """What follows a turn: `feedback` for the policy to read, or the reason for ending."""

    feedback: Sequence[Message] = ()
    end_reason: str | None = None
    verdict: Verdict | None = None
    """How the turn was judged, if it was. It feeds the early warnings of a run."""
    tool_status: ToolStatus | None = None
    """Set where the turn called a tool instead of answering."""

    def __post_init__(self) -> None:
        if bool(self.feedback) == bool(self.end_reason):
            raise ValueError("a Response needs either feedback or an end_reason")


class Environment(Plugin):
    """Answers each turn of the policy. It holds no state, and is called from several threads."""

    feedback_role: ClassVar[str] = "user"
    """The role that `check` tries the chat template with."""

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

    def gold_problem(self, task: Task) -> str | None:
        """Why this task's gold answer cannot be used, if it cannot. Asked before sampling."""
        return None

    def columns_read(self, task: Task) -> Any:
        """What it takes from the task's row, so that a change to the rest resamples nothing."""
        if self.is_users_own:
            return task.columns
        verifier = getattr(self, "verifier", None)
        return verifier.columns_read(task) if verifier else None
