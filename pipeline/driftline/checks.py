"""Everything that can be found wrong before weights load."""

from collections.abc import Callable, Collection, Mapping, Sequence

from driftline import progress
from driftline.concurrency import in_threads
from driftline.environments.base import Environment
from driftline.errors import BadInputError
from driftline.models.chat import Chat
from driftline.models.policy import Policy
from driftline.recipe.sections import Recipe
from driftline.records import Task
from driftline.rollouts.dialogue import RolloutSpec, open_conversation, require_room
from driftline.scorers.base import NO_GOLD, Scorer
from driftline.scorers.given import Given
from driftline.sources.splits import plain_text
from driftline.sources.templates import columns_in
from driftline.stages import evaluate
from driftline.store.lookups import Lookups

_SHOWN = 5
_THREADS = 4


def check_logs(recipe: Recipe, counts: Mapping[str, int], stages: Collection[str]) -> None:
    reads_rewards = any(isinstance(scorer, Given) for scorer in recipe.scorers.values())
    is_scored = "score" in stages and not ("train" in stages and recipe.imitates_demonstrations)
    if is_scored and reads_rewards and not counts["given_rewards"]:
        raise BadInputError(
            "The logs come with no reward, label, pair or gold answer. Name its column under "
            "`trajectories`, add a scorer, or imitate them all with train.method=sft."
        )
    if "train" in stages and not counts["train"]:
        raise BadInputError(
            "None of the logs' tasks is in the training split. Lower trajectories.validation and "
            "trajectories.holdout."
        )
    if "train" in stages and recipe.train.method == "on_policy_sft" and reads_rewards:
        raise BadInputError(
            "on_policy_sft plays the logs' prompts itself, so their rewards are of no use to it. "
            "Name a scorer in score.scorers."
        )


def check_scoring(
    recipe: Recipe,
    lookups: Lookups,
    tasks: Sequence[Task],
    played: Sequence[Task],
    stages: Collection[str],
) -> None:
    """Each scorer's own needs, and every gold answer. `played` holds the evaluation's tasks."""
    readers: list[Scorer | Environment] = [recipe.sample.environment] if "sample" in stages else []
    readers += recipe.scorers.values() if {"sample", "score"} & set(stages) else ()
    evaluators: list[Scorer | Environment] = []
    if "evaluate" in stages:
        evaluators = [recipe.evaluate.environment or recipe.sample.environment, recipe.metric]
    parts = (getattr(part, "verifier", part) for part in (*readers, *evaluators))
    for scorer in {id(part): part for part in parts if isinstance(part, Scorer)}.values():
        scorer.check_setup(lookups)
        if {"sample", "evaluate"} & set(stages):
            scorer.warn_if_unreachable()
    _check_gold(tasks, [part.gold_problem for part in readers])
    held_out = [task for task in played if task.split == recipe.evaluate.split]
    _check_gold(held_out, [part.gold_problem for part in evaluators])


def _check_gold(tasks: Sequence[Task], askers: Sequence[Callable[[Task], str | None]]) -> None:
    def problem(task: Task) -> str | None:
        return next(filter(None, (ask(task) for ask in askers)), None)

    found = zip(tasks, in_threads(_THREADS, problem, tasks), strict=True)
    problems = [(task, problem) for task, problem in found if problem]
    if (
        problems
        and all(problem == NO_GOLD for _, problem in problems)
        and not any(t.answer for t in tasks)
    ):
        raise BadInputError(
            f"No column holds the gold answer. The rows have {', '.join(tasks[0].columns)}. Name "
            "it in the source's `answer` setting. Where there is none, name a judge in "
            "score.scorers and set sample.environment=single."
        )
    if problems:
        lines = (
            f"\n  task {t.task_id}, answer {t.answer[:80]!r}: {why}" for t, why in problems[:_SHOWN]
        )
        raise BadInputError(
            f"{len(problems)} of {len(tasks)} gold answers are unreadable. Point the source's "
            f"`answer` setting at the final answer, or mend these rows:{''.join(lines)}"
        )


def check_splits(recipe: Recipe, tasks: Sequence[Task], stages: Collection[str]) -> None:
    splits = {task.split for task in tasks}
    section, split = "trajectories" if recipe.trajectories else "tasks", recipe.evaluate.split
    if "evaluate" in stages and not recipe.evaluate.tasks and split not in splits:
        raise BadInputError(
            f"None of the {len(tasks)} tasks is in the {split} split, so there is nothing to "
            f"evaluate on. Raise {section}.{split}, set evaluate.tasks, or run with --until train."
        )
    if "train" in stages and recipe.train.keep_best and "validation" not in splits:
        raise BadInputError(f"train.keep_best needs validation tasks. Raise {section}.validation.")
    training, rounds = [task for task in tasks if task.split == "train"], recipe.rounds
    if rounds.tasks == "disjoint" and rounds.count > max(1, len(training)):
        raise BadInputError(
            f"{len(training)} training task(s) cannot fill {rounds.count} disjoint rounds. Lower "
            "rounds.count, or set rounds.tasks=same."
        )
    if "pair" in stages and recipe.train.method == "mkto" and len(rounds.tasks_of(1, training)) < 2:
        raise BadInputError(
            "M-KTO estimates its baseline by giving each prompt the replies to another, so a round "
            "needs at least two training tasks. Add tasks, or use fewer rounds."
        )


def check_unseen(tasks: Sequence[Task], trained_on: Sequence[Task], trainer: str) -> None:
    seen = {plain_text(task.prompt) for task in trained_on}
    if leaked := sum(task.split == "holdout" and plain_text(task.prompt) in seen for task in tasks):
        progress.warn(
            f"{trainer} trains on {leaked} of the held-out prompts, which flatters the result. "
            "Hold out the same tasks in both places."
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
    if "sample" in stages or not recipe.trajectories:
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
    chat.require_rendered(roles, tools)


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
    if recipe.tasks is None:
        return
    shown = columns_in(f"{recipe.tasks.prompt or ''} {recipe.tasks.system or ''}")
    gold = columns_in(recipe.tasks.answer or "{answer}")
    if leaked := {name.lower() for name in shown} & {name.lower() for name in gold}:
        progress.warn(
            f"The prompt shows the gold answer's column '{min(leaked)}' to the policy. If the "
            "braces are meant literally, write each of them twice."
        )
