"""Checks that need the policy's tokenizer or torch, and so run in a worker."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import islice

from driftline.core import progress
from driftline.core.errors import BadInputError
from driftline.core.logs import Log, role_of
from driftline.core.records import Task
from driftline.environments import Context, Environment
from driftline.models.chat import Chat
from driftline.models.conversation import Conversation
from driftline.models.dialects.probes import said
from driftline.models.dialects.rendering import Repair
from driftline.models.policy import Policy
from driftline.models.reprompting import has_a_default_system_prompt
from driftline.models.samplers import Distribution
from driftline.recipe.sections import Recipe
from driftline.rollouts.dialogue import RolloutSpec, open_conversation, require_room
from driftline.rollouts.openings import first_opening
from driftline.rollouts.tokenizing import tokenize_log, with_new_features
from driftline.sources.templates import columns_in
from driftline.stages.evaluate import attempts
from driftline.store.artifacts import Artifact
from driftline.store.rows import read_tasks, stream_logs, stream_tasks


def check_models(
    recipe: Recipe, policy: Policy, task_set: Artifact, stages: Collection[str]
) -> None:
    """Checks the template, the prompts' lengths, the samplers and TRL's arguments."""
    if "sample" in stages:
        recipe.sample.environment.check()
        if recipe.teacher:
            recipe.teacher.check_with(recipe.sample.environment.tools())
        else:
            recipe.sample.sampler.check(policy)
        if recipe.sample.branching and (teacher := recipe.sample.branching.second_sampler):
            teacher.check_with(recipe.sample.environment.tools())
        _check_sampling(recipe)
    if "evaluate" in stages:
        attempts.sampler(recipe).check(policy)
        recipe.evaluation_environment.check()
        for benchmark in recipe.evaluate.benchmarks:
            benchmark.check()
    chat = Chat.load(policy)
    if recipe.edits_the_prompt:
        _check_system_prompts(chat, task_set)
    if ("sample" in stages or not recipe.trajectories) and not recipe.sample.environment.has_state:
        _check_prompts(recipe.sample, chat, read_tasks(task_set))
    _check_dialect(recipe, chat, task_set, stages)
    if "train" in stages:
        from driftline.methods.loss_check import check_loss
        from driftline.training.arguments import check_arguments
        from driftline.training.lora import check_lora

        method = recipe.train.method
        for name in sorted(recipe.train.unused):
            progress.warn(f"train.{name} has no effect on the method {method.name}.")
        _check_credit(recipe)
        method.check()
        check_loss(method)
        check_arguments(recipe.train)
        progress.say(f"Training will run on {_training_path(recipe, policy)}.")
        if recipe.train.lora:
            check_lora(policy, recipe.train)


def _check_system_prompts(chat: Chat, task_set: Artifact) -> None:
    chat.require_rendered(["system", "user"])
    if has_a_default_system_prompt(chat) and not all(t.system for t in stream_tasks(task_set)):
        progress.warn(
            "This method adds to the system prompt, and some tasks have none. Its note then takes "
            "the place of the template's own, which changes more than it should. Set tasks.system."
        )


def _training_path(recipe: Recipe, policy: Policy) -> str:
    from driftline.models.loading import model_without_weights
    from driftline.training.choosing import expected_path

    if recipe.train.forward == "padded":
        return "padded rows, as train.forward says"
    return expected_path(model_without_weights(policy))


def _check_credit(recipe: Recipe) -> None:
    rule = recipe.resolved_credit.rule
    assert rule
    if recipe.credit.model_fields_set and not recipe.uses_credit:
        progress.warn(
            f"`credit` has no effect here on the method {recipe.train.method.name}. It serves "
            "awr, rise, the pair rules siblings and halves, and pair.labels=credit."
        )
    is_unread = recipe.uses_credit and not (rule.reads_the_return or rule.is_users_own)
    if is_unread and recipe.reward.model_fields_set - {"gamma"}:
        progress.warn(
            f"`reward` has no effect on the credit rule {rule.kind}, which reads scores turn by "
            "turn. Name a scorer in credit.rule, or choose the rule `tree`, which reads the return."
        )


def _check_prompts(spec: RolloutSpec, chat: Chat, tasks: Sequence[Task]) -> None:
    cramped = 0
    for task in tasks:
        length = len(open_conversation(chat, spec.environment, task).context)
        require_room(task, length, chat.context_limit)
        cramped += length + spec.max_tokens > chat.context_limit
    if cramped:
        progress.warn(
            f"{cramped} prompt(s) leave less than sample.max_tokens in the context of "
            f"{chat.context_limit} tokens, so their replies may be cut off."
        )


def _check_sampling(recipe: Recipe) -> None:
    sample, data = recipe.sample, recipe.dataset
    plain = Distribution().model_dump()
    changed = [f"sample.{name}" for name in plain if getattr(sample, name) != plain[name]]
    if changed and recipe.needs_plain_samples and not data.is_online:
        progress.warn(
            f"{data.assuming_plain_samples} assume plain samples from the policy. With "
            f"{' and '.join(changed)} as set, training aims at a tilt of that narrower or wider "
            "distribution instead."
        )
    data.check_sampling()
    if recipe.tasks is None:
        return
    shown = columns_in(f"{recipe.tasks.prompt or ''} {recipe.tasks.system or ''}")
    gold = columns_in(recipe.tasks.answer or "{answer}")
    if leaked := {name.lower() for name in shown} & {name.lower() for name in gold}:
        progress.warn(
            f"The prompt shows the gold answer's column '{min(leaked)}' to the policy. If the "
            "braces are meant literally, write each of them twice."
        )


def _check_dialect(recipe: Recipe, chat: Chat, task_set: Artifact, stages: Collection[str]) -> None:
    """Reports the policy's chat dialect, and warns of each workaround that its template needs."""
    progress.say(f"dialect: {chat.dialect}")
    repairs: set[Repair] = set()
    if "sample" in stages or not recipe.trajectories:
        tasks, environment = list(islice(stream_tasks(task_set), 100)), recipe.sample.environment
        opening = Context(tasks[0].opening)
        if "sample" in stages or not environment.has_state:  # or its server need not be running
            task, opening = first_opening(environment, tasks)
            repairs |= _environment_repairs(chat, environment, task, opening)
        other = recipe.evaluate.environment if "evaluate" in stages else None
        if other and not (other.has_state and recipe.evaluate.tasks):  # whose columns it may need
            repairs |= _environment_repairs(chat, other, *first_opening(other, tasks))
        if recipe.has_demonstrations and task_set.shards("demonstrations"):
            rows = task_set.read("demonstrations").to_pylist()
            shown = ([*opening.messages, *row["messages"]] for row in rows)
            tools = list(opening.tools)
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


def _environment_repairs(
    chat: Chat, environment: Environment, task: Task, opening: Context
) -> set[Repair]:
    """Renders a dummy turn with feedback, and with a tool call if there are tools."""
    tools, role = opening.tools, environment.feedback_role
    roles = list(map(role_of, opening.messages))
    has_feedback = environment.max_turns > 1
    chat.require_rendered([*roles, "assistant", role] if has_feedback else roles, tools)
    conversation = Conversation(chat, opening.messages, tools)
    if environment.has_state:  # the prompts of the others have all been measured
        require_room(task, len(conversation.context), chat.context_limit)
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
