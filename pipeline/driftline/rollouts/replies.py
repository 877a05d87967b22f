"""Finds where a sampled reply ends: at a stop token, at its token cap, or at a stop text."""

from bisect import bisect_left
from collections.abc import Sequence

from driftline.core.errors import DriftlineError
from driftline.core.records import without_reasoning
from driftline.models.conversation import Conversation
from driftline.models.samplers import Completion, Request


def has_stopped(request: Request, completion: Completion) -> bool:
    """Whether the reply ends on a stop token. Goes by the ids, not the engine's finish reason."""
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


def cut_at_stop_text(
    completion: Completion, texts: Sequence[str], conversation: Conversation
) -> Completion | None:
    """Cuts a reply after the first stop text outside its reasoning. None if it has none.

    Cutting after sampling gives the same distribution on every engine. A stop token that follows
    the stop text directly is kept.
    """
    ids, chat = completion.token_ids, conversation.chat
    visible = without_reasoning(conversation.read(ids)) if texts else ""
    if not (ends := [visible.find(text) + len(text) for text in texts if text in visible]):
        return None
    reply = chat.decode(ids)
    if (start := reply.rfind(visible)) < 0:  # an answer in several sections
        return None
    wanted = reply[: start + min(ends)]
    size = bisect_left(range(len(ids)), True, key=lambda n: chat.decode(ids[:n]).startswith(wanted))
    size += size < len(ids) and ids[size] in chat.stop_ids
    return Completion(ids[:size], completion.logprobs[:size])
