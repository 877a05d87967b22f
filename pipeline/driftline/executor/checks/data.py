"""Checks of the tasks, the logs and what the scorers need of them."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import polars as pl

from driftline.core import progress
from driftline.core.errors import BadInputError
from driftline.core.plugins import plugins_in
from driftline.core.pool import WorkerError
from driftline.core.records import SPLITS, Task
from driftline.environments import Environment, verifier_of
from driftline.methods.datasets.groups import Outcomes
from driftline.methods.datasets.imitation import Successes
from driftline.recipe.sections import Recipe
from driftline.scorers.base import NO_GOLD, Scorer
from driftline.scorers.given import Given
from driftline.scorers.judges.writer import writer_of
from driftline.sources.kinds import Released
from driftline.sources.splits import normalise_prompt
from driftline.stages.filter.conditions import check_conditions
from driftline.stages.shared.gold import Reader, evaluators_of, gold_problems
from driftline.store.artifacts import Artifact
from driftline.store.lineage import Lineage
from driftline.store.lookups import Lookups
from driftline.store.rows import read_tasks, scan

_MAX_SHOWN = 5
_MAX_READ = 100
_FEW_UNREADABLE = 0.02
"""With `skip_bad_rows`, where rows cannot be skipped, as in a release, this share only warns."""


def check_logs(recipe: Recipe, task_set: Artifact, stages: Collection[str]) -> None:
    counts = task_set.manifest.counts
    reads_rewards = any(isinstance(scorer, Given) for scorer in recipe.scorers.values())
    is_scored = "score" in stages and ("train" not in stages or recipe.scores("sample"))
    if is_scored and reads_rewards and not counts["given_rewards"]:
        raise BadInputError(
            "The logs come with no reward, label, pair or gold answer. Name its column under "
            "`trajectories`, add a scorer, or imitate them all with train.method=sft."
        )
    if recipe.rewrite and recipe.rewrite.takes_failures and recipe.imitates_demonstrations:
        raise BadInputError(
            f"rewrite: {recipe.rewrite.kind} tells successes from failures, and the logs come with "
            "no reward. Name its column under `trajectories`, or add a scorer."
        )
    if is_scored and not recipe.release:
        _check_reward_scale(recipe, task_set)
    if "train" in stages and not counts["train"]:
        raise BadInputError(
            "None of the logs' tasks is in the training split. Lower trajectories.validation and "
            "trajectories.holdout."
        )
    if "train" in stages and recipe.dataset.is_online and reads_rewards:
        raise BadInputError(
            f"{recipe.train.method.name} plays the logs' prompts itself, so their rewards are of "
            "no use to it. Name a scorer in score.scorers."
        )


def _check_reward_scale(recipe: Recipe, task_set: Artifact) -> None:
    """Success starts at 1 unless the recipe says otherwise, which would pass a one-star rating."""
    scorer, pair, data = recipe.outcome_scorer, recipe.pair, recipe.dataset
    if not isinstance(scorer, Given) or scorer.pass_at is not None:
        return
    reward = pl.col("reward")
    found = scan("logs", {"": task_set}).select(
        least=reward.min(), most=reward.max(), passing=reward.filter(reward >= 1).n_unique()
    )
    least, most, passing = found.collect().row(0)
    if passing < 2:
        return
    by_threshold = ("pair" in data.needs and pair.rule == "random") or (
        "labels" in data.needs and pair.labels == "threshold"
    )
    decides = isinstance(data, Successes | Outcomes) or (by_threshold and pair.threshold == 1)
    message = (
        f"The logs' rewards run from {least:g} to {most:g}, so it is unclear which are successes. "
        "Give the threshold: trajectories.pass_at turns a source's rewards into 1 and 0, and "
        "`score.scorers: {correct: {kind: given, pass_at: N}}` keeps them as they are."
    )
    if decides or recipe.weigh.drop_unsolved or recipe.credit.drop_unsolved:
        raise BadInputError(message)
    progress.warn(f"{message} Here only the counts of successes depend on it.")


def check_plugins(recipe: Recipe) -> None:
    """Keys hold the digest of a user's file as `source`. Another name would sample all anew."""
    own = {type(part) for part in plugins_in(recipe) if part.is_users_own}
    for name in sorted(kind.__name__ for kind in own if "source" in kind.model_fields):
        progress.warn(
            f"{name} has a setting named `source`, which no stage's key can hold, so a change of "
            "it repeats no work. Rename it."
        )


def check_filter(recipe: Recipe, lookups: Lookups) -> None:
    check_conditions(recipe)
    for evaluation_set in recipe.filter.contamination:
        evaluation_set.questions(lookups)


def check_scoring(
    recipe: Recipe,
    lookups: Lookups,
    tasks: Iterable[Task],
    evaluated: Sequence[Task],
    stages: Collection[str],
) -> None:
    """Checks each scorer's and environment's setup, and that they can read every gold answer."""
    readers: list[Reader] = [recipe.sample.environment] if "sample" in stages else []
    readers += recipe.scorers.values() if {"sample", "score"} & set(stages) else ()
    for stage, reader in {"sample": recipe.sample.branching, "rewrite": recipe.rewriter}.items():
        if reader and stage in stages:
            readers.append(reader)
    for stage, asking in {"rewrite": recipe.rewriter, "curriculum": recipe.variants}.items():
        if stage in stages and (writer := writer_of(asking)):
            writer.check_setup(lookups)
    evaluators = evaluators_of(recipe) if "evaluate" in stages else []
    for part in (*readers, *evaluators):
        if isinstance(part, Environment):
            part.check_setup(lookups)
    parts = (one for part in (*readers, *evaluators) for one in (part, verifier_of(part)))
    for scorer in {id(part): part for part in parts if isinstance(part, Scorer)}.values():
        scorer.check_setup(lookups)
        if {"sample", "evaluate"} & set(stages):
            scorer.warn_if_unreachable()
    for name in sorted({"repeat_penalty", "format_penalty"} & recipe.reward.model_fields_set):
        if getattr(recipe.reward, name) and recipe.resolved_reward.answers is None:
            progress.warn(
                f"reward.{name} has no effect. It counts the answers that a verifier reads in each "
                "turn, so name one in weigh.scorer."
            )
    limit = _FEW_UNREADABLE if recipe.origin.skip_bad_rows else 0
    held_out = [task for task in evaluated if task.split == recipe.evaluate.split]
    scored, played = _check_gold(tasks, readers, limit), _check_gold(held_out, evaluators, limit)
    _show_readings(scored, readers)
    _show_readings(played if recipe.evaluate.tasks or not scored else [], evaluators)


def _check_gold(tasks: Iterable[Task], readers: Sequence[Reader], limit: float) -> list[Task]:
    """Returns the first tasks whose answers are readable."""
    shown: list[tuple[Task, str]] = []
    readable: list[Task] = []
    total, unreadable, has_gold = 0, 0, False
    for task, why in gold_problems(tasks, readers):
        has_gold |= bool(task.answer) or why not in (None, NO_GOLD)
        total, unreadable = total + 1, unreadable + bool(why)
        if why and len(shown) < _MAX_SHOWN:
            shown.append((task, why))
        elif not why and len(readable) < _MAX_READ:
            readable.append(task)
    if shown and not has_gold:
        raise BadInputError(
            f"No column holds the gold answer. The rows have {', '.join(shown[0][0].columns)}. "
            "Name it in the source's `answer` setting. Where there is none, name a judge in "
            "score.scorers and set sample.environment=single."
        )
    if shown:
        lines = (f"\n  task {t.task_id}, answer {t.answer[:80]!r}: {why}" for t, why in shown)
        found_out, listed = f"{unreadable} of {total} gold answers are unreadable.", "".join(lines)
        if unreadable > limit * total:
            raise BadInputError(
                f"{found_out} Point the source's `answer` setting at the final answer, leave "
                f"them out with its `skip_bad_rows`, or mend these rows:{listed}"
            )
        progress.warn(f"{found_out} Their tasks are kept, and may never be solved:{listed}")
    return readable


def _show_readings(tasks: Sequence[Task], readers: Sequence[Reader]) -> None:
    """A readable answer may still be misread, so a few are shown, the altered ones first."""
    parts = (verifier_of(reader) or reader for reader in readers)
    scorers = [part for part in parts if isinstance(part, Scorer)]
    readings = {}
    for task in (task for task in tasks if task.derived_as != "verify"):
        with suppress(WorkerError):
            if read := next(filter(None, (one.gold_reading(task) for one in scorers)), None):
                readings[task.answer] = read
    if shown := sorted(readings.items(), key=lambda pair: pair[0] == pair[1])[:_MAX_SHOWN]:
        listed = ", ".join(f"{written[-40:]!r} as {read[:40]}" for written, read in shown)
        progress.say(f"gold answers are read: {listed}")


def check_splits(recipe: Recipe, counts: Mapping[str, int], stages: Collection[str]) -> None:
    splits = {name: counts[name] for name in SPLITS if counts[name]}
    section, split = "trajectories" if recipe.trajectories else "tasks", recipe.evaluate.split
    if isinstance(recipe.origin.sources.get("source"), Released):
        for name in ("holdout", "validation"):
            if name in recipe.origin.model_fields_set - recipe.origin.sources.keys():
                progress.warn(f"{section}.{name} has no effect: a release keeps its splits.")
    if "evaluate" in stages and not recipe.evaluate.tasks and split not in splits:
        raise BadInputError(
            f"None of the {sum(splits.values())} tasks is in the {split} split, so there is "
            f"nothing to evaluate on. Raise {section}.{split}, set evaluate.tasks, or run with "
            "--until train."
        )
    if "train" in stages and recipe.train.keep_best and "validation" not in splits:
        raise BadInputError(f"train.keep_best needs validation tasks. Raise {section}.validation.")
    training, rounds = counts["train"], recipe.rounds
    if rounds.tasks == "disjoint" and rounds.count > max(1, training):
        raise BadInputError(
            f"{training} training task(s) cannot fill {rounds.count} disjoint rounds. Lower "
            "rounds.count, or set rounds.tasks=same."
        )
    first_round = rounds.tasks_of(1, range(training))
    if "pair" in stages and "labels" in recipe.dataset.needs and len(first_round) < 2:
        raise BadInputError(
            "M-KTO estimates its baseline by giving each prompt the replies to another, so a round "
            "needs at least two training tasks. Add tasks, or use fewer rounds."
        )


def tasks_behind(release: Artifact, store: Path) -> Iterator[Task]:
    """The training tasks of a released model and its ancestors, where the store still has them."""
    for manifest in Lineage.within(release).manifests:
        if manifest.stage == "tasks" and (found := Artifact.open(store / manifest.name)):
            yield from read_tasks(found, "train")


def count_seen(tasks: Iterable[Task], trained_on: Iterable[Task]) -> int:
    """Identities are compared where both tasks have one, and prompts otherwise."""
    wanted = [(normalise_prompt(task.prompt), task.identity) for task in tasks]
    seen = {prompt: set[str | None]() for prompt, _ in wanted}
    for task in trained_on:
        if (prompt := normalise_prompt(task.prompt)) in seen:
            seen[prompt].add(task.identity)
    return sum(bool(seen[prompt] & {own, None} if own else seen[prompt]) for prompt, own in wanted)


def check_unseen(tasks: Sequence[Task], trained_on: Iterable[Task], trainer: str) -> None:
    if leaked := count_seen((task for task in tasks if task.split == "holdout"), trained_on):
        progress.warn(
            f"{trainer} trains on {leaked} of the held-out prompts, which flatters the result. "
            "Hold out the same tasks in both places."
        )
