"""Everything that can be found wrong before weights load."""

from collections.abc import Callable, Collection, Sequence

from driftline import progress
from driftline.environments.base import Environment
from driftline.errors import BadInputError
from driftline.models.chat import Chat
from driftline.models.policy import Policy
from driftline.recipe.sections import Recipe
from driftline.records import Message, Task
from driftline.rollouts.dialogue import RolloutSpec, open_conversation, require_room
from driftline.scorers.base import in_threads
from driftline.sources.splits import plain_text
from driftline.sources.templates import columns_in
from driftline.stages import evaluate

_SHOWN = 5


def check_gold_answers(recipe: Recipe, tasks: Sequence[Task]) -> None:
    askers: list[Callable[[Task], str | None]] = [recipe.sample.environment.gold_problem]
    askers += [verifier.gold_problem for verifier in recipe.scorers.values()]
    if recipe.evaluate.environment:
        askers.append(recipe.evaluate.environment.gold_problem)

    def problem(task: Task) -> str | None:
        found = next(filter(None, (ask(task) for ask in askers)), None)
        return found and f"\n  task {task.task_id}, answer {task.answer[:80]!r}: {found}"

    threads = recipe.scorers[recipe.reward_scorer].threads
    if problems := list(filter(None, in_threads(threads, problem, tasks))):
        raise BadInputError(
            f"{len(problems)} of {len(tasks)} gold answers are unreadable. Point tasks.answer at "
            f"the final answer, or mend these rows:{''.join(problems[:_SHOWN])}"
        )


def check_splits(recipe: Recipe, tasks: Sequence[Task], stages: Collection[str]) -> None:
    splits = {task.split for task in tasks}
    if "evaluate" in stages and (split := recipe.evaluate.split) not in splits:
        raise BadInputError(
            f"None of the {len(tasks)} tasks is in the {split} split, so there is nothing to "
            f"evaluate on. Raise tasks.{split}, add tasks, or run with --until train."
        )
    if "train" in stages and recipe.train.keep_best and "validation" not in splits:
        raise BadInputError("train.keep_best needs validation tasks. Raise tasks.validation.")
    training, rounds = [task for task in tasks if task.split == "train"], recipe.rounds
    if rounds.tasks == "disjoint" and rounds.count > len(training):
        raise BadInputError(
            f"{len(training)} training task(s) cannot fill {rounds.count} disjoint rounds. Lower "
            "rounds.count, or set rounds.tasks=same."
        )
    if "pair" in stages and recipe.train.method == "mkto" and len(rounds.tasks_of(1, training)) < 2:
        raise BadInputError(
            "M-KTO estimates its baseline by giving each prompt the replies to another, so a round "
            "needs at least two training tasks. Add tasks, or use fewer rounds."
        )


def check_warm_start(tasks: Sequence[Task], trained_on: Sequence[Task]) -> None:
    seen = {plain_text(task.prompt) for task in trained_on}
    if leaked := sum(task.split == "holdout" and plain_text(task.prompt) in seen for task in tasks):
        progress.warn(
            f"The recipe in policy.model trains on {leaked} of this one's holdout prompts, which "
            "flatters both models. Give the two recipes the same tasks.holdout."
        )


def check_models(
    recipe: Recipe, policy: Policy, tasks: Sequence[Task], stages: Collection[str]
) -> None:
    """The template, the prompts' lengths, the samplers and TRL's arguments. Imports torch."""
    if "sample" in stages:
        recipe.sample.sampler.check(policy)
        recipe.sample.environment.check()
        _check_sampling(recipe)
    if "evaluate" in stages:
        evaluate.sampler(recipe).check(policy)
        (recipe.evaluate.environment or recipe.sample.environment).check()
    chat = Chat.load(policy)
    _check_prompts(recipe.sample, chat, tasks)
    _check_template(recipe.sample.environment, chat, tasks[0])
    if "train" in stages:
        from driftline.training.arguments import check_arguments
        from driftline.training.lora import check_lora

        for name in sorted(recipe.train.unused & recipe.train.model_fields_set):
            progress.warn(f"train.{name} has no effect on the method {recipe.train.method}.")
        check_arguments(recipe.train)
        if recipe.train.lora:
            check_lora(policy, recipe.train)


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


def _check_template(environment: Environment, chat: Chat, task: Task) -> None:
    """A template can drop a message without a word, and the policy would never see it."""
    tools = environment.tools()
    roles = [message["role"] for message in environment.opening(task)]
    roles += ["assistant", environment.feedback_role] if environment.max_turns > 1 else []
    if "tool" in roles and not chat.tool_rendering(tools).has_tool_role:
        progress.warn(
            "The chat template drops or refuses tool messages, so a tool's output is rendered as "
            "a user message inside <tool_response> tags."
        )
    if tools and not chat.tool_rendering(tools).has_native_calls:
        progress.warn(
            "The chat template teaches no tool call that Driftline can read, so the first user "
            "message lists the tools and asks for JSON inside <tool_call> tags."
        )
    probe = [Message(role=role, content=f"probe-{i}-text") for i, role in enumerate(roles)]
    rendered = chat.render(probe, tools)
    for message in probe:
        if message["content"] not in rendered:
            raise BadInputError(
                f"The chat template leaves out a {message['role']} message. Set "
                "policy.chat_template to one that renders it."
            )


def _check_sampling(recipe: Recipe) -> None:
    sample, method = recipe.sample, recipe.train.method
    plain = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
    changed = [f"sample.{name}" for name in plain if getattr(sample, name) != plain[name]]
    if method == "drift" and changed:
        progress.warn(
            f"DRIFT's weights assume plain samples from the policy. With {' and '.join(changed)} "
            "as set, training aims at a tilt of that narrower or wider distribution instead."
        )
    if method == "drift" and sample.per_task == 1:
        progress.warn("With sample.per_task at 1 every weight is 1. Sample several for each task.")
    pairs = recipe.train.uses_pairs or (method == "mkto" and recipe.pair.labels == "pairs")
    if pairs and recipe.pair.rule != "expert" and (sample.per_task == 1 or not sample.temperature):
        raise BadInputError(
            f"The method {method} pairs a task's rollouts, so it needs several that differ. Set "
            "sample.per_task above 1 and sample.temperature above 0, or pair.rule=expert."
        )
    if method == "on_policy_sft" and recipe.rounds.count == 1:
        progress.warn("One round of on_policy_sft is rejection-sampling SFT. Set `rounds` higher.")
    shown = columns_in(f"{recipe.tasks.prompt or ''} {recipe.tasks.system or ''}")
    gold = columns_in(recipe.tasks.answer or "{answer}")
    if leaked := {name.lower() for name in shown} & {name.lower() for name in gold}:
        progress.warn(
            f"The prompt shows the gold answer's column '{min(leaked)}' to the policy. If the "
            "braces are meant literally, write each of them twice."
        )
