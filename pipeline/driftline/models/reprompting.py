"""Puts a dialogue's replies, id for id, after another prompt than the one that they answered."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from driftline.core.errors import BadInputError
from driftline.core.logs import role_of, text_of
from driftline.core.records import NEW_CONTEXTS, ToolSchema, Trajectory
from driftline.models.chat import Chat
from driftline.models.conversation import Conversation

OWN_CONTEXTS = "this changes a dialogue's prompt, and the environment builds each turn's own"


def appended(system: str | None, note: str) -> str:
    return f"{system}\n\n{note}" if system else note


def with_system_edited(
    messages: Sequence[Mapping[str, Any]], edit: Callable[[str], str]
) -> list[dict[str, Any]]:
    """`edit` gets the text of the system message, or "" where there is none yet."""
    first, *rest = map(dict, messages)
    if role_of(first) == "system":
        return [first | {"content": edit(text_of(first))}, *rest]
    return [{"role": "system", "content": edit("")}, first, *rest]


def with_system(
    chat: Chat, tools: Sequence[ToolSchema], trajectory: Trajectory, edit: Callable[[str], str]
) -> Trajectory:
    opening = with_system_edited(trajectory.messages[: trajectory.places[0]], edit)
    return after(Conversation(chat, opening, tools), trajectory)


def has_a_default_system_prompt(chat: Chat) -> bool:
    """Whether the template writes one of its own, which any system message takes the place of."""
    user = {"role": "user", "content": "?"}
    return len(chat.render([user])) > len(chat.render([{"role": "system", "content": "?"}, user]))


def after(conversation: Conversation, trajectory: Trajectory) -> Trajectory:
    """Continues a conversation that has only its opening. Turns lose their log-probabilities."""
    if any(event.event == NEW_CONTEXTS for event in trajectory.events):
        raise BadInputError(f"Trajectory {trajectory.trajectory_id}: {OWN_CONTEXTS}. Use another.")
    said, places = trajectory.messages, trajectory.places
    messages, turns = [*conversation.messages, *said[places[0] :]], []
    for turn, (place, following) in zip(trajectory.turns, pairwise([*places, 0]), strict=True):
        kept, added = conversation.kept, conversation.context[conversation.kept :]
        turns.append(replace(turn, logprobs=[], context_kept=kept, context_added=added))
        if following:
            conversation.add_reply(turn.token_ids, is_cut_off=turn.cut_off)
            conversation.add_feedback(said[place + 1 : following])
    return replace(trajectory, messages=messages, turns=turns)
