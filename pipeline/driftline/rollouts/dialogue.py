"""Runs one trajectory turn by turn, from the task's opening messages until it ends."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field

from driftline.core.errors import BadInputError, DriftlineError, one_line
from driftline.core.hashing import seed_from
from driftline.core.records import (
    Branch,
    Event,
    Message,
    StopReason,
    Task,
    Trajectory,
    Turn,
    Verdict,
)
from driftline.core.spec import RUNTIME
from driftline.environments import (
    AnyEnvironment,
    Environment,
    FeedbackModel,
    FeedbackRequest,
    Response,
)
from driftline.environments.retry import Retry
from driftline.models.chat import NO_LIMIT, Chat
from driftline.models.conversation import Conversation
from driftline.models.samplers import Distribution, Engine, Request
from driftline.store.lookups import Lookups


class RolloutSpec(Distribution):
    environment: AnyEnvironment = Field(default="retry", validate_default=True)
    per_task: int = Field(default=8, ge=1)
    max_tokens: int = Field(default=512, ge=1)
    max_total_tokens: int | None = Field(default=None, ge=1)
    environment_threads: Annotated[int | None, RUNTIME] = Field(default=None, ge=1)

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return self.identity() | {"environment": self.environment.contents(lookups)}

    def environment_for(self, task: Task) -> Environment:
        """The task's environment. A task made from earlier replies gets a single attempt."""
        if not task.derived_as:
            return self.environment
        return Retry(kind="retry", verifier=vars(self.environment)["verifier"], max_turns=1)


@dataclass(frozen=True)
class DialogueState:
    """A dialogue between two turns. Immutable, so any number of branches can start from it."""

    task: Task
    conversation: Conversation
    previous: "DialogueState | None" = None
    turns: tuple[Turn, ...] = ()
    messages: Sequence[Message] = ()
    """The messages up to the last reply. Feedback that the policy never reads is left out."""
    events: tuple[Event, ...] = ()
    verdict: Verdict | None = None
    end_reason: str | None = None
    pending: Response | None = None
    """The environment's response to the last turn, until `RolloutRunner.add_feedback` adds it."""

    def before_turn(self, number: int) -> "DialogueState":
        state = self
        while len(state.turns) >= number and state.previous:
            state = state.previous
        return state

    def with_events(self, counts: Mapping[str, int]) -> "DialogueState":
        added = (Event(len(self.turns), name, count) for name, count in counts.items() if count)
        return replace(self, events=(*self.events, *added))

    def trajectory(self, name: str, branch: Branch | None = None) -> Trajectory:
        assert self.end_reason
        own = tuple(event for event in self.events if not branch or event.turn >= branch.turn)
        parts = list(self.messages), list(self.turns), self.end_reason
        return Trajectory(name, self.task.task_id, *parts, branch, own)


@dataclass
class RolloutRunner:
    """Samples trajectories concurrently. No trajectory waits for another between turns."""

    spec: RolloutSpec
    chat: Chat
    engine: Engine
    stream: tuple[object, ...]
    """The root of the seeds. A turn's seed also depends on its task, sample and turn number."""
    round: int = 1
    origin: str | None = None
    """A label that keeps these ids and seeds distinct from the round's other samples."""
    feedback_model: FeedbackModel | None = None
    verdicts: list[Verdict] = field(default_factory=list)
    """The environment's verdicts on recent turns."""

    def __post_init__(self) -> None:
        self.context_limit = min(self.chat.context_limit, self.engine.context_limit or NO_LIMIT)
        self._in_flight = asyncio.Semaphore(self.engine.concurrency)
        self._threads = ThreadPoolExecutor(self.spec.environment_threads)
        # The sampling settings alone: engines hash them, and an environment may be unhashable.
        settings = self.spec.model_dump(include=set(Distribution.model_fields))
        self._distribution = Distribution(**settings)

    async def play(self, task: Task, sample: int) -> Trajectory:
        return (await self.play_from(task, sample)).trajectory(self.name(task, sample))

    async def play_from(
        self, start: Task | DialogueState, sample: int | str, until: int | None = None
    ) -> DialogueState:
        """Samples until the dialogue ends or has `until` turns. `sample` goes into the seeds."""
        name = self.name(start if isinstance(start, Task) else start.task, sample)
        async with self._in_flight:
            state = self.initial_state(start) if isinstance(start, Task) else start
            while state.end_reason is None and len(state.turns) != until:
                if state.pending:
                    state = await self.add_feedback(state)
                else:
                    state = await self._advance(state, sample)
            self.engine.forget(name)
        return state

    async def add_feedback(self, state: DialogueState) -> DialogueState:
        """The state with the pending feedback added, which may call the feedback model."""
        if (response := state.pending) is None:
            return state
        task, turns, conversation = state.task, state.turns, state.conversation.copy()
        if self.feedback_model:
            request = FeedbackRequest(task, turns, state.messages, response, turns[-1].seed)
            response = await self.feedback_model(request)
        if (ending := response.end_reason) is None:
            conversation.add_feedback(response.feedback)
            ending = "context_limit" if len(conversation.context) >= self.context_limit else None
        state = replace(state, conversation=conversation, end_reason=ending, pending=None)
        return state.with_events(response.events)

    def initial_state(self, task: Task) -> DialogueState:
        conversation = open_conversation(self.chat, self.spec.environment_for(task), task)
        require_room(task, len(conversation.context), self.context_limit)
        return DialogueState(task, conversation)

    def name(self, task: Task, sample: int | str) -> str:
        return trajectory_name(task, self.round, self.origin, str(sample))

    def seed(self, task: Task, *parts: object) -> int:
        stream = self.stream if self.round == 1 else (*self.stream, self.round, self.origin)
        return seed_from(*stream, task.task_id, *parts)

    async def _advance(self, state: DialogueState, sample: int | str) -> DialogueState:
        task, conversation = state.task, state.conversation.copy()
        environment = self.spec.environment_for(task)
        turn = await self._take_turn(state, sample, conversation)
        response = await self._respond(environment, task, (*state.turns, turn))
        turns = (*state.turns, replace(turn, tool_status=response.tool_status))
        end_reason = response.end_reason or self._cap_reached(environment, turns)
        new = DialogueState(task, conversation, state, turns, conversation.messages, state.events)
        new = replace(new, verdict=response.verdict, end_reason=end_reason)
        return new.with_events(response.events) if end_reason else replace(new, pending=response)

    async def _take_turn(
        self, state: DialogueState, sample: int | str, conversation: Conversation
    ) -> Turn:
        task, number = state.task, len(state.turns) + 1
        name, seed = self.name(task, sample), self.seed(task, sample, number)
        caps: dict[StopReason, int] = {}
        if self.spec.max_total_tokens is not None:
            caps["max_total_tokens"] = self.spec.max_total_tokens - _sampled_tokens(state.turns)
        caps["context_limit"] = self.context_limit - len(conversation.context)
        caps["max_tokens"] = self.spec.max_tokens
        tightest = min(caps, key=caps.__getitem__)
        context, stop_ids = conversation.context, self.chat.stop_ids
        request = Request(name, context, caps[tightest], stop_ids, seed, self._distribution)
        completion = await self.engine.generate(request)
        ids, stopped = completion.token_ids, completion.has_stopped(request)
        size = conversation.length_to_stop_text(ids, self.spec.environment_for(task).stop_texts)
        if size is not None:
            ids, stopped = ids[:size], True
        turn = Turn(
            turn=number,
            stop_reason="stop" if stopped else tightest,
            text=conversation.add_reply(ids, is_cut_off=not stopped),
            token_ids=ids,
            logprobs=completion.logprobs[:size],
            context_kept=conversation.kept,
            context_added=context[conversation.kept :],
            seed=seed,
        )
        return turn.stored_as(conversation.messages[-1])

    async def _respond(
        self, environment: Environment, task: Task, turns: Sequence[Turn]
    ) -> Response:
        try:
            call = self._threads.submit(environment.respond, task, turns)
            response = await asyncio.wrap_future(call)
        except Exception as error:
            raise DriftlineError(
                f"The environment failed on task {task.task_id} ({one_line(error)}). Mend it and "
                "run again."
            ) from error
        if response.verdict is not None:
            self.verdicts.append(response.verdict)
        return response

    def _cap_reached(self, environment: Environment, turns: Sequence[Turn]) -> str | None:
        if turns[-1].stop_reason in ("context_limit", "max_total_tokens"):
            return turns[-1].stop_reason
        if len(turns) == environment.max_turns:
            return "max_turns"
        return "max_total_tokens" if _sampled_tokens(turns) == self.spec.max_total_tokens else None


def open_conversation(chat: Chat, environment: Environment, task: Task) -> Conversation:
    return Conversation(chat, environment.opening(task), environment.tools())


def trajectory_name(task: Task, round_number: int, *parts: str | None) -> str:
    """A trajectory's id, such as `task/3` or, in a later round, `task/r2-previous-3`."""
    marks = (f"r{round_number}" if round_number > 1 else None, *parts)
    return f"{task.task_id}/{'-'.join(filter(None, marks))}"


def require_room(task: Task, prompt_tokens: int, context_limit: int) -> None:
    if prompt_tokens >= context_limit:
        raise BadInputError(
            f"The prompt of task {task.task_id} has {prompt_tokens} tokens, which leaves no room "
            f"for a reply in a context of {context_limit}. Shorten it, leave long prompts out with "
            "tasks.max_prompt_chars, or allow a longer context (policy.max_context, or the "
            "server's --max-model-len)."
        )


def _sampled_tokens(turns: Sequence[Turn]) -> int:
    return sum(len(turn.token_ids) for turn in turns)
