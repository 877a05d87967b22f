"""Environments: they respond to each turn of the policy with feedback, or end the dialogue."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field

from driftline.core.plugins import Plugin, by_kind
from driftline.core.records import Message, Task, ToolSchema, ToolStatus, Turn, Verdict
from driftline.store.lookups import Lookups

if TYPE_CHECKING:  # an instance's process starts sooner without the scorers
    from driftline.scorers.base import Verifier


class EnvironmentFailedError(Exception):
    """A fault that ends one trajectory, with a null score, while the others go on."""


@dataclass(frozen=True)
class Context:
    """All that the policy reads before a turn."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[ToolSchema] = ()
    after_turn: int = 0
    """If not 0, `messages` follow that turn's own context and reply, id for id."""


@dataclass(frozen=True)
class Response:
    """An environment's response to a turn: `feedback` for the policy, or an `end_reason`."""

    feedback: Sequence[Message] = ()
    end_reason: str | None = None
    verdict: Verdict | None = None
    """The verifier's verdict on the turn, if there is one. A run's early warnings use it."""
    tool_status: ToolStatus | None = None
    """Set where the turn called a tool instead of answering."""
    events: Mapping[str, int] = field(default_factory=dict)
    """Counts for the `events` table, by name."""
    reward: float | None = None
    """The turn's own reward, which the `environment` scorer adds up."""
    state_key: str | None = None
    """Names the state that the turn has led to."""
    context: Context | None = None
    """What the policy reads next, where that is not the dialogue so far and then `feedback`."""

    def __post_init__(self) -> None:
        if bool(self.feedback) == bool(self.end_reason):
            raise ValueError("a Response needs either feedback or an end_reason")


def saying(text: str, **more: Any) -> Response:
    """A response whose feedback is one message from the user."""
    return Response([Message(role="user", content=text)], **more)


@dataclass(frozen=True)
class FeedbackRequest:
    """A `FeedbackModel`'s input: the dialogue so far, and the environment's own `response`."""

    task: Task
    turns: Sequence[Turn]
    messages: Sequence[Message]
    response: Response
    seed: int
    state_key: str | None = None
    """Names the state that the last turn was taken in."""


FeedbackModel = Callable[[FeedbackRequest], Awaitable[Response]]
"""Rewrites an environment's feedback with a model. Skipped if the policy would not read it."""


class Environment(Plugin):
    """Responds to each turn of the policy. Its methods are called from several threads.

    It holds no state, so a dialogue can be resumed from any turn. See `StatefulEnvironment`.
    """

    feedback_role: ClassVar[str] = "user"
    """The role of the feedback messages. `check` tests the chat template with it."""
    stop_texts: ClassVar[tuple[str, ...]] = ()
    """Stop strings: a reply is cut after the first one that is outside its reasoning."""
    hides_budget: ClassVar[bool] = False
    """True if no message depends on `max_turns`, so one run can measure all smaller budgets."""
    has_state: ClassVar[bool] = False
    """True if each trajectory gets an instance, which responds in the environment's place."""
    gives_rewards: ClassVar[bool] = False
    """True if responses carry rewards. The `environment` scorer is then the default."""
    reward_scoring: ClassVar[Mapping[str, Any]] = {}
    """The settings of the `environment` scorer that suit those rewards."""
    reads_whole_task: ClassVar[bool] = False
    """True if tasks with one prompt may differ in hidden state, in any of their columns."""
    judges_with_its_model: ClassVar[bool] = False
    """True if the feedback model decides rewards, and so must see even a dialogue's last turn."""
    builds_contexts: ClassVar[bool] = False
    """True if the policy may read something other than the dialogue so far."""

    max_turns: int = Field(default=3, ge=1)

    @property
    def may_have_tools(self) -> bool:
        """False if it is known that the policy calls no tool in it."""
        return self.feedback_role == "tool" or self.is_users_own or self.builds_contexts

    def opening(self, task: Task) -> list[Message]:
        """The messages that the first turn replies to."""
        return task.opening

    @abstractmethod
    def respond(self, task: Task, turns: Sequence[Turn]) -> Response:
        """Responds to the last of `turns`. The caller enforces the caps on turns and tokens."""

    def tools(self) -> list[ToolSchema]:
        """The functions that the policy is told it can call."""
        return []

    def check(self) -> None:
        """Raises BadInputError if `respond` is bound to fail. Called before sampling."""

    def check_setup(self, lookups: Lookups) -> None:
        """Like `check`, for any model that the environment runs. Loads no weights."""

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        """Everything that affects the responses. It is hashed into the key of the samples."""
        return self.identity()

    def started(self, lookups: Lookups) -> AbstractAsyncContextManager[FeedbackModel | None]:
        """A context that holds resources during sampling, and may give a feedback model."""
        return nullcontext()

    def with_budget(self, turns: int) -> Self:
        return self.model_copy(update={"max_turns": turns})

    def without_feedback(self) -> "Environment | None":
        """A variant that only says that a turn was wrong. None if there are no hints to drop."""
        return None

    def gold_problem(self, task: Task) -> str | None:
        """Why the task's gold answer is unusable, or None. Called before sampling."""
        return None

    def columns_read(self, task: Task) -> Any:
        """The values read from the task's row. Editing other columns resamples nothing."""
        if self.is_users_own or self.reads_whole_task:
            return task.columns
        return verifier.columns_read(task) if (verifier := verifier_of(self)) else None


def verifier_of(part: object) -> "Verifier | None":
    """The verifier that an environment or a scorer holds, if it has one."""
    return getattr(part, "verifier", None)


def has_scores(environment: Environment) -> bool:
    """Whether its responses say how good a turn was, by a verdict or a reward."""
    return environment.gives_rewards or verifier_of(environment) is not None


def opening_context(environment: Environment, task: Task) -> Context:
    """What the policy reads first, in an environment without state."""
    return Context(environment.opening(task), environment.tools())


BUILT_IN = {
    "retry": "driftline.environments.retry:Retry",
    "single": "driftline.environments.single:Single",
    "python": "driftline.environments.python:Python",
    "tools": "driftline.environments.tools:Tools",
    "attempts": "driftline.environments.attempts:Attempts",
    "search": "driftline.environments.search:Search",
    "teacher": "driftline.environments.partners.teacher:Teacher",
    "simulated_user": "driftline.environments.partners.user:SimulatedUser",
    "requirements": "driftline.environments.partners.requirements:Requirements",
    "gym": "driftline.environments.adapters.gym:Gym",
    "mcp": "driftline.environments.adapters.mcp:Mcp",
    "openenv": "driftline.environments.adapters.openenv:OpenEnv",
    "agent": "driftline.environments.agent:Agent",
    "maze": "driftline.environments.games.maze:Maze",
    "wordle": "driftline.environments.games.wordle:Wordle",
    "hidden_rule": "driftline.environments.games.hidden_rule:HiddenRule",
    "memory": "driftline.environments.wrappers.memory:Memory",
    "reflections": "driftline.environments.wrappers.reflections:Reflections",
}

AnyEnvironment = Annotated[Environment, by_kind(Environment, BUILT_IN)]
