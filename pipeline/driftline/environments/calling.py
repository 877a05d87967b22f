"""The base of tool environments: runs a reply's tool calls, or else takes it as the answer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from driftline.core.errors import suggest
from driftline.core.records import Message, Task, Turn
from driftline.core.sandbox.running import Execution
from driftline.core.spec import Spec
from driftline.environments import Response
from driftline.environments.instances import Instance, StatefulEnvironment
from driftline.models.dialects.call_formats import typed
from driftline.models.tool_calls import ToolCall, read_calls
from driftline.scorers import AnyVerifier
from driftline.scorers.base import Verifier, judge

MAX_CALLS = 16
"""Bounds the time that one reply can take."""


class ExampleMessage(Spec):
    role: str = Field(pattern="^(user|assistant|tool)$")
    content: str


def with_examples(opening: Sequence[Message], examples: Sequence[ExampleMessage]) -> list[Message]:
    *system, question = opening
    return [*system, *(Message(role=m.role, content=m.content) for m in examples), question]


def final_answer(verifier: Verifier | None, task: Task, turn: Turn) -> Response:
    """Ends the dialogue on this turn, with the verifier's verdict if there is a verifier."""
    verdict = judge(verifier, task, turn) if verifier else None
    ending = "solved" if verifier and verdict and verifier.passes(verdict) else "answered"
    return Response(end_reason=turn.stop_reason if turn.cut_off else ending, verdict=verdict)


class Toolbox(ABC):
    """Runs one trajectory's calls."""

    @abstractmethod
    def run(self, call: ToolCall) -> Execution:
        """Runs one call. Its name has been checked against `tools()`."""

    def close(self) -> None:  # noqa: B027
        pass


class ToolEnvironment(StatefulEnvironment):
    """It opens instances only where its tools have state."""

    feedback_role: ClassVar[str] = "tool"
    has_state: ClassVar[bool] = False
    gives_rewards: ClassVar[bool] = False
    reads_whole_task: ClassVar[bool] = False

    max_turns: int = Field(default=6, ge=2)
    verifier: AnyVerifier | None = Field(default="math", validate_default=True)
    examples: list[ExampleMessage] = []

    @abstractmethod
    def toolbox(self) -> Toolbox: ...

    def calls_in(self, reply: str) -> list[ToolCall]:
        return read_calls(reply)

    def opening(self, task: Task) -> list[Message]:
        return with_examples(super().opening(task), self.examples)

    def open(self, task: Task, seed: int) -> Instance:
        return _Caller(self, task)

    def respond(self, task: Task, turns: Sequence[Turn]) -> Response:
        return self.respond_with(self.toolbox(), task, turns[-1])

    def respond_with(self, toolbox: Toolbox, task: Task, turn: Turn) -> Response:
        problem = None
        try:
            # A block in a reply that was cut off may be a draft inside its reasoning.
            calls = [] if turn.cut_off else self.calls_in(turn.reply)
        except ValueError as error:
            calls, problem = [], f"The call cannot be read: {error}."
        if not calls and not problem:
            return final_answer(self.verifier, task, turn)
        if turn.turn == self.max_turns:  # nobody would read its output
            return Response(end_reason="max_turns", tool_status="not_run")
        if len(calls) > MAX_CALLS:
            problem = f"Make at most {MAX_CALLS} calls in one reply."
        runs = (self._try_call(toolbox, call) for call in calls)
        outcomes = [Execution("error", problem)] if problem else list(runs)
        feedback = [Message(role="tool", content=o.output or "(no output)") for o in outcomes]
        failures = (outcome.status for outcome in outcomes if outcome.status != "ok")
        return Response(feedback, tool_status=next(failures, "ok"))

    def gold_problem(self, task: Task) -> str | None:
        return self.verifier.gold_problem(task) if self.verifier else None

    def _try_call(self, toolbox: Toolbox, call: ToolCall) -> Execution:
        names = [tool["function"]["name"] for tool in self.tools()]
        if names and call.name not in names:
            hint = suggest(call.name, names)
            return Execution("error", f"There is no tool named {call.name!r}. {hint}")
        if call.is_untyped:
            call = ToolCall(**typed({"name": call.name, "arguments": call.arguments}, self.tools()))
        return toolbox.run(call)


class _Caller(Instance):
    def __init__(self, environment: ToolEnvironment, task: Task) -> None:
        self._environment, self._task, self._toolbox = environment, task, environment.toolbox()

    def step(self, turn: Turn) -> Response:
        return self._environment.respond_with(self._toolbox, self._task, turn)

    def close(self) -> None:
        self._toolbox.close()
