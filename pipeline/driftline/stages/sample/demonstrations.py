"""The tasks' demonstrations as trajectories, in the context that the policy would have had."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from driftline.core.concurrency import batched
from driftline.core.errors import BadInputError
from driftline.core.failures import limit_failures
from driftline.core.hashing import digest
from driftline.core.logs import Log
from driftline.core.records import (
    DEMONSTRATION,
    ENVIRONMENT_FAILED,
    Message,
    Task,
    Trajectory,
    Turn,
    reply_indices,
    token_sequences,
)
from driftline.models.chat import Chat
from driftline.rollouts.demonstrating import Demonstrations, demonstrated
from driftline.rollouts.dialogue import open_conversation, trajectory_name
from driftline.rollouts.tokenizing import tokenize_dialogue, with_new_features
from driftline.stages.shared.planning import Context
from driftline.store.artifacts import Artifact, Draft
from driftline.store.jobs import Job
from driftline.store.rows import TrajectoryIndex, stream_groups, write_groups

_EXPLANATIONS = {
    ENVIRONMENT_FAILED: "on which the environment failed, first with: {!a}",
    "max_turns": "with more replies than the environment's max_turns",
}


def job(context: Context) -> Job:
    recipe = context.recipe
    spec = {
        "demonstrations": recipe.sample.environment.identity(),
        "policy": context.policy.identity(),
        "round": context.round,
        "tasks": recipe.rounds.selection(),
        "tasks_per_shard": recipe.sample.tasks_per_shard,
    }
    usual = Job("sample", 3, spec, partial(_build, context), context.inputs, holds_model=True)
    return context.store.rekey_if_wrong(usual, "dialect", partial(_has_other_ids, context))


def _build(context: Context, draft: Draft) -> None:
    settings, chat = context.recipe.sample, Chat.load(context.policy)
    given, tasks = _given(context), context.tasks_of_the_round()
    shown = [task for task in tasks if task.task_id in given]
    if not any(task.split == "train" for task in shown):
        raise BadInputError("No training task has a demonstration. Check tasks.demonstration.")
    dropped, failures = [], list[str]()
    events = Counter[str]()
    for index, shard in enumerate(batched(shown, settings.tasks_per_shard)):
        groups = []
        for played in _played(context, chat, {task: given[task.task_id] for task in shard}):
            is_too_long = (
                max(turn.length_with_context for turn in played.turns) > chat.context_limit
            )
            if is_too_long or played.end_reason != DEMONSTRATION:
                reason = "too_long" if is_too_long else played.end_reason
                dropped.append((played.trajectory_id, reason))
                failures += filter(None, [played.failure])
            else:
                groups.append((digest(played.trajectory_id), [played]))
        write_groups(draft, index, groups, context.round)
        for event in (event for _, [one] in groups for event in one.events):
            events[event.event] += event.count
    limit_failures("The environment", failures, len(shown), context.recipe.score.max_failure_rate)
    draft.write_dropped("sample", dropped)
    for reason, count in Counter(reason for _, reason in dropped).items():
        why = _EXPLANATIONS.get(reason, "longer than the model's context")
        draft.warn(f"Left out {count} demonstration(s) {why.format(*failures)}.")
    draft.counts |= dict(events) | {
        "demonstrations": len(shown) - len(dropped),
        "tasks_without_one": len(tasks) - len(shown),
    }
    draft.details["dialect"] = str(chat.dialect)
    draft.count_dropped()


def _given(context: Context) -> dict[str, list[Message]]:
    rows = context.inputs["tasks"].read("demonstrations").to_pylist()
    return {row["task_id"]: row["messages"] for row in rows}


def _has_other_ids(context: Context, done: Artifact) -> bool:
    """Tokenises a dialogue of each kind again, to see if an older version got the ids wrong."""
    chat, given = Chat.load(context.policy), _given(context)
    tasks = {task.task_id: task for task in context.tasks_of_the_round()}
    stored = (one for group in stream_groups(done) for one in group)
    logs = (Log(one.trajectory_id, one.task_id, list(map(dict, one.messages))) for one in stored)
    index = TrajectoryIndex({"": done})
    for log in with_new_features(logs):
        turns = _tokenize(context, chat, tasks[log.task_id], given[log.task_id]).turns
        if token_sequences(turns) != token_sequences(index[log.trajectory_id].turns):
            return True
    return False


def _played(context: Context, chat: Chat, given: Demonstrations) -> list[Trajectory]:
    if context.recipe.sample.environment.has_state:
        return demonstrated(context.recipe.sample.rollout_spec(), chat, given, context.round)
    return [_tokenize(context, chat, task, messages) for task, messages in given.items()]


def _tokenize(context: Context, chat: Chat, task: Task, messages: Sequence[Message]) -> Trajectory:
    """`messages` start and end with a reply, and no two replies are adjacent."""
    roles = [*(message["role"] for message in messages), None]
    without_ids = {
        at: replace(Turn.unsampled(turn=n), tool_status="ok" if roles[at + 1] == "tool" else None)
        for n, at in enumerate(reply_indices(messages), start=1)
    }
    conversation = open_conversation(chat, context.recipe.sample.environment, task)
    turns = tokenize_dialogue(conversation, list(map(dict, messages)), without_ids)
    name = trajectory_name(task, context.round, "expert")
    return Trajectory(name, task.task_id, conversation.messages, turns, DEMONSTRATION)
