"""One trajectory, from its opening messages to a named ending."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Annotated

from pydantic import Field

from driftline.environments import AnyEnvironment
from driftline.environments.base import Environment, Response
from driftline.errors import BadInputError, DriftlineError, one_line
from driftline.hashing import seed_from
from driftline.models.chat import Chat
from driftline.models.conversation import Conversation
from driftline.records import StopReason, Task, Trajectory, Turn, Verdict
from driftline.samplers.base import Completion, Distribution, Engine, Request
from driftline.spec import RUNTIME


class RolloutSpec(Distribution):
    environment: AnyEnvironment = Field(default="retry", validate_default=True)
    per_task: int = Field(default=8, ge=1)
    max_tokens: int = Field(default=512, ge=1)
    max_total_tokens: int | None = Field(default=None, ge=1)
    environment_threads: Annotated[int | None, RUNTIME] = Field(default=None, ge=1)


@dataclass
class Player:
    """Plays trajectories. Each advances on its own, and waits for no other between turns."""

    spec: RolloutSpec
    chat: Chat
    engine: Engine
    stream: tuple[object, ...]
    """Seeds derive from this, and from the task, sample and turn."""
    round: int = 1
    origin: str | None = None
    """Sets these trajectories' ids and seeds apart from the round's other samples."""
    verdicts: list[Verdict] = field(default_factory=list)
    """The environment's verdicts on recent turns."""

    @property
    def context_limit(self) -> int:
        return min(self.chat.context_limit, self.engine.context_limit or self.chat.context_limit)

    @cached_property
    def _distribution(self) -> Distribution:
        """Without the environment, whose settings need not be hashable."""
        return Distribution(**self.spec.model_dump(include=set(Distribution.model_fields)))

    @cached_property
    def _seats(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self.engine.concurrency)

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.spec.environment_threads)

    async def play(self, task: Task, sample: int) -> Trajectory:
        async with self._seats:
            return await self._play(task, sample)

    async def _play(self, task: Task, sample: int) -> Trajectory:
        name = trajectory_name(task, self.round, self.origin, str(sample))
        stream = self.stream if self.round == 1 else (*self.stream, self.round, self.origin)
        conversation = open_conversation(self.chat, self.spec.environment, task)
        require_room(task, len(conversation.context), self.context_limit)
        turns: list[Turn] = []
        end_reason = None
        while end_reason is None:
            seed = seed_from(*stream, task.task_id, sample, len(turns) + 1)
            turns.append(await self._take_turn(name, conversation, turns, seed))
            messages = list(conversation.messages)  # feedback that is never read is not recorded
            response = await self._respond(task, turns)
            turns[-1] = replace(turns[-1], tool_status=response.tool_status)
            end_reason = response.end_reason or self._cap_reached(turns)
            if end_reason is None:
                conversation.add_feedback(response.feedback)
                if len(conversation.context) >= self.context_limit:
                    end_reason = "context_limit"
        self.engine.forget(name)
        return Trajectory(name, task.task_id, messages, turns, end_reason)

    async def _take_turn(
        self, name: str, conversation: Conversation, earlier: list[Turn], seed: int
    ) -> Turn:
        caps: dict[StopReason, int] = {}
        if self.spec.max_total_tokens is not None:
            caps["max_total_tokens"] = self.spec.max_total_tokens - _tokens(earlier)
        caps["context_limit"] = self.context_limit - len(conversation.context)
        caps["max_tokens"] = self.spec.max_tokens
        tightest = min(caps, key=caps.__getitem__)
        context, stop_ids = conversation.context, self.chat.stop_ids
        request = Request(name, context, caps[tightest], stop_ids, seed, self._distribution)
        completion = await self.engine.generate(request)
        return Turn(
            turn=len(earlier) + 1,
            stop_reason="stop" if _stopped(request, completion) else tightest,
            text=conversation.add_reply(completion.token_ids),
            token_ids=completion.token_ids,
            logprobs=completion.logprobs,
            context_kept=conversation.kept,
            context_added=context[conversation.kept :],
            seed=seed,
        )

    async def _respond(self, task: Task, turns: list[Turn]) -> Response:
        respond = partial(self.spec.environment.respond, task, tuple(turns))
        try:
            response = await asyncio.wrap_future(self._threads.submit(respond))
        except Exception as error:
            raise DriftlineError(
                f"The environment failed on task {task.task_id} ({one_line(error)}). Mend it and "
                "run again."
            ) from error
        if response.verdict is not None:
            self.verdicts.append(response.verdict)
        return response

    def _cap_reached(self, turns: list[Turn]) -> str | None:
        if turns[-1].stop_reason in ("context_limit", "max_total_tokens"):
            return turns[-1].stop_reason
        if len(turns) == self.spec.environment.max_turns:
            return "max_turns"
        return "max_total_tokens" if _tokens(turns) == self.spec.max_total_tokens else None


def open_conversation(chat: Chat, environment: Environment, task: Task) -> Conversation:
    return Conversation(chat, environment.opening(task), environment.tools())


def trajectory_name(task: Task, round_number: int, *parts: str | None) -> str:
    """Such as `task/3`, or in a later round, `task/r2-previous-3`."""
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


def _tokens(turns: list[Turn]) -> int:
    return sum(len(turn.token_ids) for turn in turns)


def _stopped(request: Request, completion: Completion) -> bool:
    """Whether the policy ended the reply itself. The ids decide, not an engine's label."""
    ids = completion.token_ids
    if 0 < len(ids) == len(completion.logprobs) <= request.max_tokens:
        if ids[-1] in request.stop_ids:
            return True
        if len(ids) == request.max_tokens:
            return False
    raise DriftlineError(
        f"The sampler returned {len(ids)} tokens and {len(completion.logprobs)} log-probabilities "
        f"for {request.trajectory_id}. A reply must end on one of the stop ids {request.stop_ids} "
        f"or at its cap of {request.max_tokens}. Check that the sampler runs the policy's model "
        "and sets no limit of its own."
    )
