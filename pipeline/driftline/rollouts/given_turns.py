"""Turns that the policy did not sample: those of a demonstration, and those of a teacher."""

from collections.abc import Sequence
from contextlib import suppress

from driftline.core.errors import BadInputError
from driftline.core.logs import LogMessage
from driftline.core.records import StopReason, Turn, split_reasoning
from driftline.models.conversation import Conversation
from driftline.models.endpoint import NoReplyError
from driftline.models.samplers import Request
from driftline.models.samplers.teacher import Teacher
from driftline.models.tool_calls import read_calls


def given_turn(
    conversation: Conversation,
    reply: LogMessage,
    next_role: str | None,
    number: int,
    seed: int = 0,
    stop_reason: StopReason = "stop",
) -> Turn:
    """Adds a reply in the ids that the policy would have sampled. It has no log-probabilities."""
    ids = conversation.write(reply, next_role)
    text, kept = conversation.chat.decode(ids[:-1]), conversation.kept
    ids = ids if stop_reason == "stop" else ids[:-1] or ids
    turn = Turn(number, text, ids, [], stop_reason, kept, conversation.context[kept:], seed)
    return turn.stored_as(conversation.messages[-1])


async def teachers_turn(
    teacher: Teacher,
    conversation: Conversation,
    request: Request,
    number: int,
    cap: StopReason,
    stop_texts: Sequence[str],
) -> Turn:
    """`cap` is the limit that `request` has. Raises NoReplyError if the teacher gives no turn."""
    reply = await teacher.reply(conversation.said, conversation.tools, request)
    thought, visible, _ = split_reasoning(reply["content"])
    if ends := [visible.find(text) + len(text) for text in stop_texts if text in visible]:
        reply |= {"content": thought + visible[: min(ends)], "finish_reason": "stop"}
    has_calls = "tool_calls" in reply
    with suppress(ValueError):  # a server without a parser for calls leaves them in the text
        has_calls = has_calls or bool(conversation.tools and read_calls(reply["content"]))
    ending = cap if reply.get("finish_reason") == "length" else "stop"
    try:
        role = "tool" if has_calls else "user"
        return given_turn(conversation, reply, role, number, request.seed, ending)
    except BadInputError as error:
        raise NoReplyError(f"the student's template cannot write its reply: {error}") from error
