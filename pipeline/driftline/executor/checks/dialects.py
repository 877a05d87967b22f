"""Reports the policy's chat dialect, and warns of each workaround that its template needs."""

from collections.abc import Collection, Iterable
from contextlib import suppress

from driftline.core import progress
from driftline.core.errors import BadInputError
from driftline.core.logs import Log
from driftline.core.records import Task
from driftline.environments.base import Environment
from driftline.models.chat import Chat
from driftline.models.dialects.probes import said
from driftline.models.dialects.rendering import Repair
from driftline.recipe.sections import Recipe
from driftline.rollouts.dialogue import open_conversation
from driftline.rollouts.tokenizing import tokenize_log, with_new_features
from driftline.store.artifacts import Artifact
from driftline.store.rows import stream_logs, stream_tasks


def check_dialect(recipe: Recipe, chat: Chat, task_set: Artifact, stages: Collection[str]) -> None:
    progress.say(f"dialect: {chat.dialect}")
    repairs: set[Repair] = set()
    if "sample" in stages or not recipe.trajectories:
        task, environment = next(stream_tasks(task_set)), recipe.sample.environment
        repairs |= _environment_repairs(chat, environment, task)
        if "evaluate" in stages and recipe.evaluate.environment:
            repairs |= _environment_repairs(chat, recipe.evaluate.environment, task)
        if recipe.has_demonstrations and task_set.shards("demonstrations"):
            rows = task_set.read("demonstrations").to_pylist()
            shown = (environment.opening(task) + row["messages"] for row in rows)
            tools = environment.tools()
            repairs |= _log_repairs(
                chat, (Log("", "", list(map(dict, one)), tools) for one in shown)
            )
    elif "tokenize" in stages:
        repairs |= _log_repairs(chat, stream_logs(task_set))
    for repair in Repair:
        if repair in repairs:
            progress.warn(repair)
    if chat.has_date:
        progress.say("The chat template asks for today's date, and gets policy.template_date.")
    if not chat.dialect.endings.stop_token:
        progress.warn(
            "The chat template shows no token that ends a turn, so the end-of-text token is "
            "taken for it. If the model has another, set policy.chat_template."
        )


def _environment_repairs(chat: Chat, environment: Environment, task: Task) -> set[Repair]:
    """Renders a dummy turn with feedback, and with a tool call if there are tools."""
    tools, role = environment.tools(), environment.feedback_role
    roles = [message["role"] for message in environment.opening(task)]
    has_feedback = environment.max_turns > 1
    chat.require_rendered([*roles, "assistant", role] if has_feedback else roles, tools)
    conversation = open_conversation(chat, environment, task)
    if has_feedback:
        calls = [{"function": {"name": tool["function"]["name"]}} for tool in tools[:1]]
        conversation.write(said("assistant", "" if calls else "?") | {"tool_calls": calls}, role)
        conversation.add_feedback([said(role, "?")])
    return conversation.repairs


def _log_repairs(chat: Chat, logs: Iterable[Log]) -> set[Repair]:
    repairs: set[Repair] = set()
    for log in with_new_features(logs):
        with suppress(BadInputError):  # the stage names such a log, or skips it
            repairs |= tokenize_log(chat, log)[1]
    return repairs
