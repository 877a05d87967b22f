"""Turns that the policy did not sample: those of a demonstration, and those of a teacher."""

from collections.abc import Sequence

from driftline.core.errors import BadInputError
from driftline.core.logs import LogMessage
from driftline.core.records import StopReason, Turn, end_of_stop_text, split_reasoning
from driftline.models.chat import Chat
from driftline.models.conversation import Conversation
from driftline.models.endpoint import NoReplyError
from driftline.models.samplers import Request
from driftline.models.samplers.teacher import Teacher
from driftline.models.tool_calls import split_calls


def as_written(chat: Chat, ids: list[int], *, is_cut_off: bool) -> tuple[str, list[int]]:
    """The text and the ids of a rendered reply. One that was cut off never wrote its stop token."""
    return chat.decode(ids[:-1]), (ids[:-1] or ids) if is_cut_off else ids


def given_turn(
    conversation: Conversation,
    reply: LogMessage,
    next_role: str | None,
    number: int,
    seed: int = 0,
    stop_reason: StopReason = "stop",
) -> Turn:
    """Adds a reply in the ids that the policy would have sampled. It has no log-probabilities."""
    written, kept = conversation.write(reply, next_role), conversation.kept
    text, ids = as_written(conversation.chat, written, is_cut_off=stop_reason != "stop")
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
    if (end := end_of_stop_text(visible, stop_texts)) is not None:
        reply |= {"content": thought + visible[:end], "finish_reason": "stop"}
    # A server without a parser for calls leaves them in the text.
    has_calls = "tool_calls" in reply or (conversation.tools and split_calls(reply["content"])[1])
    ending = cap if reply.get("finish_reason") == "length" else "stop"
    try:
        role = "tool" if has_calls else "user"
        return given_turn(conversation, reply, role, number, request.seed, ending)
    except BadInputError as error:
        raise NoReplyError(f"the student's template cannot write its reply: {error}") from error
