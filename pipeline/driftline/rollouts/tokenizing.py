"""Tokenises logged dialogues and demonstrations as if the policy had sampled them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from driftline.core.errors import BadInputError
from driftline.core.logs import (
    Log,
    LogMessage,
    calls_of,
    in_call_order,
    reasoning_and_content,
    role_of,
    turn_indices,
)
from driftline.core.records import COMMON_TAGS, Turn, reply_indices, shared_prefix
from driftline.models.chat import Chat
from driftline.models.conversation import Conversation
from driftline.models.dialects.rendering import Repair
from driftline.models.window import WINDOW, NeedsHistoryError, WindowedConversation
from driftline.rollouts.given_turns import as_written


def tokenize_dialogue(
    conversation: Conversation, messages: Sequence[LogMessage], turns: Mapping[int, Turn]
) -> list[Turn]:
    """Fills in the token ids and contexts of `turns`, which are keyed by index in `messages`.

    `messages` follow the conversation's opening, and start with a reply. The other replies among
    them are tokenised the same way, and become context. `conversation` gets their `messages` and
    `repairs`, and cannot be continued afterwards.
    """
    if len(reply_indices(messages)) > 2 * WINDOW:
        with suppress(NeedsHistoryError, BadInputError):  # only the whole dialogue can be refused
            windowed = WindowedConversation(conversation)
            tokenized = _turn_by_turn(windowed, messages, turns)
            windowed.verify()
            conversation.messages, conversation.repairs = windowed.messages, windowed.repairs
            return tokenized
    return _turn_by_turn(conversation, messages, turns)


def _turn_by_turn(
    conversation: Conversation, messages: Sequence[LogMessage], turns: Mapping[int, Turn]
) -> list[Turn]:
    tokenized: list[Turn] = []
    before: list[int] = []  # the last turn's context and reply
    kept = 0  # so many ids of `before` are known to begin the context, and are not compared again
    for place, following in pairwise([*reply_indices(messages), len(messages)]):
        feedback = messages[place + 1 : following]
        ids = conversation.write(messages[place], feedback[0]["role"] if feedback else None)
        context, kept = conversation.context, min(kept, conversation.kept)
        if turn := turns.get(place):
            kept += shared_prefix(before[kept:], context[kept:])
            text, ids = as_written(conversation.chat, ids, is_cut_off=turn.cut_off)
            added = context[kept:]
            turn = replace(turn, text=text, token_ids=ids)
            tokenized.append(replace(turn, context_kept=kept, context_added=added))
            before[kept:] = added + ids
            kept = len(before)
        if len(tokenized) == len(turns):
            break
        conversation.add_feedback(feedback)
    return tokenized


def tokenize_log(
    chat: Chat, log: Log, turns: Sequence[Turn] | None = None
) -> tuple[list[Turn], set[Repair]]:
    """A log's tokenised turns and the repairs made. Raises BadInputError if it cannot render."""
    messages, places = in_call_order(log.messages), turn_indices(log.messages)
    roles = list(map(role_of, messages))
    start = roles.index("assistant", roles.index("user"))
    turns = turns or [Turn.unsampled(turn=n) for n in range(1, len(places) + 1)]
    chat.require_rendered(roles[: places[-1]], log.tools)
    conversation = Conversation(chat, messages[:start], log.tools)
    by_place = {place - start: turn for place, turn in zip(places, turns, strict=True)}
    return tokenize_dialogue(conversation, messages[start:], by_place), conversation.repairs


def with_new_features(logs: Iterable[Log]) -> Iterator[Log]:
    """Yields a few logs that between them cover every kind of message that `logs` contain."""
    seen: set[object] = set()
    for log in logs:
        features = set(_features(log))
        if not features <= seen:
            seen |= features
            yield log


def _features(log: Log) -> Iterator[object]:
    yield "in order", in_call_order(log.messages) == log.messages
    for message, following in zip(log.messages, [*log.messages[1:], None], strict=True):
        thought, content = reasoning_and_content(message)
        calls = message.get("tool_calls", ())
        yield (
            (message["role"], following and following["role"], bool(log.tools)),
            (bool(thought), bool(content), content == content.strip(), min(len(calls), 2)),
            (bool(COMMON_TAGS.search(thought + content)), message.get("finish_reason") == "length"),
            all(isinstance(call["arguments"], dict) for call in calls_of(message)),
        )
