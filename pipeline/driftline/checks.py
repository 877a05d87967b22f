"""Everything that can be found wrong before weights load."""

from collections.abc import Callable, Collection, Sequence

from driftline import progress
from driftline.errors import BadInputError
from driftline.models.chat import Chat, Conversation
from driftline.models.policy import Policy
from driftline.recipe.sections import Recipe
from driftline.records import Message, Task
from driftline.rollouts.dialogue import RolloutSpec, require_room
from driftline.scorers.base import in_threads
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


def check_models(
    recipe: Recipe, policy: Policy, tasks: Sequence[Task], stages: Collection[str]
) -> None:
    """The template, the prompts' lengths, the samplers and TRL's arguments. Imports torch."""
    if "sample" in stages:
        recipe.sample.sampler.check(policy)
        _warn_about_sampling(recipe)
    if "evaluate" in stages:
        evaluate.sampler(recipe).check(policy)
    _check_prompts(recipe.sample, Chat.load(policy), tasks)
    if "train" in stages:
        from driftline.training.arguments import check_arguments
        from driftline.training.lora import check_lora

        check_arguments(recipe.train)
        if recipe.train.lora:
            check_lora(policy, recipe.train)


def _check_prompts(spec: RolloutSpec, chat: Chat, tasks: Sequence[Task]) -> None:
    cramped = 0
    for task in tasks:
        length = len(Conversation(chat, spec.environment.opening(task)).context)
        require_room(task, length, chat.context_limit)
        cramped += length + spec.max_tokens > chat.context_limit
    if cramped:
        progress.warn(
            f"{cramped} prompt(s) leave less than sample.max_tokens in the context of "
            f"{chat.context_limit} tokens, so their replies may be cut off."
        )
    # A template can drop a message without a word, and the policy would never see it.
    roles = [message["role"] for message in spec.environment.opening(tasks[0])]
    roles += ["assistant", "user"] if spec.environment.max_turns > 1 else []
    probe = [Message(role=role, content=f"probe-{i}-text") for i, role in enumerate(roles)]
    rendered = chat.render(probe)
    for message in probe:
        if message["content"] not in rendered:
            raise BadInputError(
                f"The chat template leaves out a {message['role']} message. Set "
                "policy.chat_template to one that renders it."
            )


def _warn_about_sampling(recipe: Recipe) -> None:
    sample = recipe.sample
    plain = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
    if changed := [f"sample.{name}" for name in plain if getattr(sample, name) != plain[name]]:
        progress.warn(
            f"DRIFT's weights assume plain samples from the policy. With {' and '.join(changed)} "
            "as set, training aims at a tilt of that narrower or wider distribution instead."
        )
    if sample.per_task == 1:
        progress.warn("With sample.per_task at 1 every weight is 1. Sample several for each task.")
    shown = columns_in(f"{recipe.tasks.prompt or ''} {recipe.tasks.system or ''}")
    gold = columns_in(recipe.tasks.answer or "{answer}")
    if leaked := {name.lower() for name in shown} & {name.lower() for name in gold}:
        progress.warn(
            f"The prompt shows the gold answer's column '{min(leaked)}' to the policy. If the "
            "braces are meant literally, write each of them twice."
        )
