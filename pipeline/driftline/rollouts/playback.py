"""Token ids for a dialogue that was written down, as if the policy had sampled it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from driftline.logs import LogMessage, as_message, calls_of, text_of
from driftline.models.conversation import Conversation
from driftline.records import Turn, shared_prefix


def play_back(
    conversation: Conversation, messages: Sequence[LogMessage], turns: Mapping[int, Turn]
) -> list[Turn]:
    """Gives ids and contexts to `turns`, which are keyed by their places in `messages`.

    `messages` follow the conversation's opening, and start with a reply. The other replies among
    them are spelled the same way, and become context.
    """
    replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    played: list[Turn] = []
    before: list[int] = []
    for place, following in pairwise([*replies, len(messages)]):
        context = conversation.context
        ids = conversation.write(text_of(messages[place]), calls_of(messages[place]))
        if turn := turns.get(place):
            kept, text = shared_prefix(before, context), conversation.chat.decode(ids[:-1])
            ids = ids[:-1] or ids if turn.cut_off else ids  # it never wrote its stop token
            played.append(
                replace(
                    turn, text=text, token_ids=ids, context_kept=kept, context_added=context[kept:]
                )
            )
            before = context + ids
        if len(played) == len(turns):
            break
        conversation.add_feedback(list(map(as_message, messages[place + 1 : following])))
    return played
