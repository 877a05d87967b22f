"""Runs one trajectory turn by turn, from the task's opening messages until it ends."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy as shallow_copy
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field

from driftline.core.errors import BadInputError
from driftline.core.hashing import seed_from
from driftline.core.records import (
    NEW_CONTEXTS,
    Message,
    Step,
    StopReason,
    Task,
    Trajectory,
    Turn,
    Verdict,
    tokens_in,
)
from driftline.core.spec import RUNTIME
from driftline.environments import (
    AnyEnvironment,
    Context,
    Environment,
    EnvironmentFailedError,
    FeedbackModel,
    FeedbackRequest,
    Response,
    verifier_of,
)
from driftline.environments.instances.driver import Opening
from driftline.environments.retry import Retry
from driftline.models.chat import Chat
from driftline.models.conversation import Conversation
from driftline.models.endpoint import NoReplyError
from driftline.models.samplers import Distribution, Engine, Request, context_on
from driftline.models.samplers.teacher import Teacher
from driftline.rollouts.episodes import Episode, Episodes
from driftline.rollouts.given_turns import teachers_turn
from driftline.rollouts.states import DialogueState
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
        verifier = verifier_of(self.environment)
        assert verifier, "a recipe whose curriculum derives tasks is refused without one"
        return Retry(kind="retry", verifier=verifier, max_turns=1)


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
    is_branching: bool = False
    """Whether several trajectories may go on from one state, so that instances are copied."""
    verdicts: list[Verdict] = field(default_factory=list)
    """The environment's verdicts on recent turns."""
    second: "RolloutRunner | None" = None
    """Plays the same environment on another engine, for a branching that has a teacher."""

    def __post_init__(self) -> None:
        self.context_limit = context_on(self.engine, self.chat.context_limit)
        self._in_flight = asyncio.Semaphore(self.engine.concurrency)
        self._episodes = Episodes(self.spec.environment_threads, keeps_copies=self.is_branching)
        # The sampling settings alone: engines hash them, and an environment may be unhashable.
        settings = self.spec.model_dump(include=set(Distribution.model_fields))
        self._distribution = Distribution(**settings)

    async def play(self, task: Task, sample: int) -> Trajectory:
        return (await self.play_from(task, sample)).trajectory(self.name(task, sample))

    async def play_from(
        self,
        start: Task | DialogueState,
        sample: int | str,
        until: int | None = None,
        *,
        past_calls: bool = False,
    ) -> DialogueState:
        """Samples until the dialogue ends or has `until` turns. `sample` goes into the seeds.

        With `past_calls` it goes on while the last turn is a tool call. An environment's instance
        lives only within one call of this, so no trajectory waits while it holds one.
        """
        task = start if isinstance(start, Task) else start.task

        def is_far_enough(turns: Sequence[Turn]) -> bool:
            is_open = past_calls and turns and turns[-1].tool_status
            return until is not None and len(turns) >= until and not is_open

        async with self._in_flight, self._episodes.of(self.spec.environment_for(task)) as episode:
            state = await self._begin(episode, task) if isinstance(start, Task) else start
            while state.end_reason is None and not is_far_enough(state.turns):
                if state.pending:
                    state = await self.add_feedback(state)
                else:
                    state = await self._advance(episode, state, sample)
            self.engine.forget(self.name(task, sample))
        return state

    async def add_feedback(self, state: DialogueState) -> DialogueState:
        """The state with the pending feedback added, which may call the feedback model."""
        if (response := state.pending) is None:
            return state
        environment = self.spec.environment_for(state.task)
        if self.feedback_model and not environment.judges_with_its_model:
            response = await self.feedback_model(_request(state, response))
        if response.end_reason:
            return replace(state, end_reason=response.end_reason).with_events(response.events)
        try:
            with _as_its_own_fault(environment):
                conversation = self._next_conversation(state, response)
        except EnvironmentFailedError as failure:
            return state.failed(failure)
        ending = "context_limit" if len(conversation.context) >= self.context_limit else None
        state = replace(state, conversation=conversation, end_reason=ending)
        return state.with_events({**response.events, NEW_CONTEXTS: int(bool(response.context))})

    async def initial_state(self, task: Task) -> DialogueState:
        return await self.play_from(task, "", 0)

    def on(self, engine: Engine) -> "RolloutRunner":
        """A runner with another engine, which shares this one's instances and its limit on them."""
        other = shallow_copy(self)
        other.engine, other.verdicts = engine, []
        return other

    def close(self) -> None:
        """Ends the processes of the environment's instances."""
        self._episodes.close()

    def name(self, task: Task, sample: int | str) -> str:
        return trajectory_name(task, self.round, self.origin, str(sample))

    def seed(self, task: Task, *parts: object) -> int:
        stream = self.stream if self.round == 1 else (*self.stream, self.round, self.origin)
        return seed_from(*stream, task.task_id, *parts)

    async def _begin(self, episode: Episode, task: Task) -> DialogueState:
        try:
            opening, copy = await episode.open(task)
            with _as_its_own_fault(self.spec.environment_for(task)):
                conversation = self._conversation_in(opening.context)
                require_room(task, len(conversation.context), self.context_limit)
        except EnvironmentFailedError as failure:
            context = Context(task.opening)
            state = DialogueState(task, self._conversation_in(context), Opening(context))
            return _without_a_reply(state).failed(failure)
        return DialogueState(task, conversation, opening, copy=copy)

    async def _advance(
        self, episode: Episode, state: DialogueState, sample: int | str
    ) -> DialogueState:
        environment, conversation = self.spec.environment_for(state.task), state.conversation.copy()
        try:
            turn = await self._take_turn(state, sample, conversation)
        except NoReplyError as failure:
            return _without_a_reply(state).failed(f"the teacher gave no reply ({failure})")
        new = replace(state, conversation=conversation, replied=conversation, previous=state)
        new = replace(new, turns=(*state.turns, turn), messages=conversation.messages)
        try:
            response, copy = await episode.respond(state, turn)
            if self.feedback_model and environment.judges_with_its_model:
                response = await self.feedback_model(_request(new, response))
        except EnvironmentFailedError as failure:
            return new.failed(failure)
        if response.verdict is not None:
            self.verdicts.append(response.verdict)
        turns = (*state.turns, replace(turn, tool_status=response.tool_status))
        step = Step(turn.turn, response.reward, state.heard.state_key)
        steps = state.steps if step == Step(turn.turn) else (*state.steps, step)
        end_reason = response.end_reason or self._cap_reached(environment, turns)
        new = replace(new, heard=response, turns=turns, steps=steps, copy=copy)
        return (
            replace(new, end_reason=end_reason).with_events(response.events) if end_reason else new
        )

    def _next_conversation(self, state: DialogueState, response: Response) -> Conversation:
        context = response.context
        if context and not context.after_turn:
            conversation = self._conversation_in(context)
        else:
            earlier = state.before_turn(context.after_turn + 1) if context else state
            assert earlier.replied
            conversation = earlier.replied.copy()
            conversation.add_feedback(context.messages if context else response.feedback)
        if context:
            conversation.succeed(state.conversation, response.feedback)
        return conversation

    def _conversation_in(self, context: Context) -> Conversation:
        return Conversation(self.chat, context.messages, context.tools)

    async def _take_turn(
        self, state: DialogueState, sample: int | str, conversation: Conversation
    ) -> Turn:
        task, number = state.task, len(state.turns) + 1
        name, seed = self.name(task, sample), self.seed(task, sample, number)
        caps: dict[StopReason, int] = {}
        if self.spec.max_total_tokens is not None:
            caps["max_total_tokens"] = self.spec.max_total_tokens - tokens_in(state.turns)
        caps["context_limit"] = self.context_limit - len(conversation.context)
        caps["max_tokens"] = self.spec.max_tokens
        tightest = min(caps, key=caps.__getitem__)
        context, stop_ids = conversation.context, self.chat.stop_ids
        request = Request(name, context, caps[tightest], stop_ids, seed, self._distribution)
        stop_texts = self.spec.environment_for(task).stop_texts
        if isinstance(self.engine, Teacher):
            return await teachers_turn(
                self.engine, conversation, request, number, tightest, stop_texts
            )
        completion = await self.engine.generate(request)
        ids, stopped = completion.token_ids, completion.has_stopped(request)
        size = conversation.length_to_stop_text(ids, stop_texts)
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

    def _cap_reached(self, environment: Environment, turns: Sequence[Turn]) -> str | None:
        if turns[-1].stop_reason in ("context_limit", "max_total_tokens"):
            return turns[-1].stop_reason
        if len(turns) == environment.max_turns:
            return "max_turns"
        most = self.spec.max_total_tokens  # a teacher counts its own tokens, and so may pass it
        return "max_total_tokens" if most and tokens_in(turns) >= most else None


def _without_a_reply(state: DialogueState) -> DialogueState:
    """A trajectory needs a turn, so one that has none gets a blank."""
    if state.turns:
        return state
    messages = [*state.conversation.messages, Message(role="assistant", content="")]
    return replace(state, turns=(Turn.unsampled(),), messages=messages)


def _request(state: DialogueState, response: Response) -> FeedbackRequest:
    assert state.previous
    seed, before = state.turns[-1].seed, state.previous.heard.state_key
    return FeedbackRequest(state.task, state.turns, state.messages, response, seed, before)


@contextmanager
def _as_its_own_fault(environment: Environment) -> Iterator[None]:
    """What an instance says cannot be checked beforehand, so a refusal of it stops no run."""
    try:
        yield
    except BadInputError as error:
        if environment.has_state:
            raise EnvironmentFailedError(str(error)) from error
        raise


def open_conversation(chat: Chat, environment: Environment, task: Task) -> Conversation:
    return Conversation(chat, environment.opening(task), environment.tools())


def leaves_no_room(chat: Chat, spec: RolloutSpec, task: Task) -> bool:
    """Whether the task's prompt alone fills the context."""
    opening = open_conversation(chat, spec.environment_for(task), task)
    return len(opening.context) >= chat.context_limit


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
