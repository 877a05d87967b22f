"""The train stage of an on-policy method, which samples and scores each of its rounds itself.

A round is stored as one shard before it is trained on. A resumed run trains on the stored rounds
that follow its checkpoint, which leads to the weights that sampled the next one.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import polars as pl

from driftline.core import progress
from driftline.core.errors import BadInputError
from driftline.core.hashing import uniform_from
from driftline.core.records import Task, Trajectory, token_sequences
from driftline.derive.outcomes import is_solved, outcomes, sft_drop_reason
from driftline.recipe.sections import Recipe
from driftline.rollouts.collection import in_sampling_order
from driftline.rollouts.gpu_shares import gpu_shares
from driftline.rollouts.health import count_trajectories
from driftline.rollouts.live_sampling import LiveSampler
from driftline.scorers.base import Scorer, Scoring
from driftline.scorers.cases import Case
from driftline.scorers.judges.base import Judge
from driftline.scorers.results import limiting_failures, score_table, usage_counts
from driftline.stages.shared.planning import Context
from driftline.store.artifacts import Draft, shard_path
from driftline.store.rows import read_tasks, read_trajectories, scan_shards
from driftline.training.examples import Examples, as_row, warn_of_long_rows

if TYPE_CHECKING:
    from driftline.training.on_policy import Round


def sampling_spec(context: Context) -> dict[str, Any]:
    """What the train stage's key must also cover, since the stage samples and scores."""
    recipe, lookups = context.recipe, context.store.lookups
    return {
        "rounds": recipe.rounds.identity(),
        "sample": recipe.sample.rollout_spec().contents(lookups),
        "sampler": recipe.sample.sampler.identity(),
        "scorer": {recipe.reward_scorer: recipe.outcome_scorer.contents(lookups)},
        "passing": _passing(recipe.outcome_scorer),
    }


def _passing(scorer: Scorer) -> float | None:
    """The method keeps any reward above 0, which on a judge's scale would be every rollout."""
    return scorer.passing if scorer.is_graded else scorer.pass_at


def build(context: Context, draft: Draft) -> None:
    from driftline.training.fit import Fit
    from driftline.training.on_policy import LiveModel, empty_steps

    recipe, policy, tasks = context.recipe, context.policy, context.inputs["tasks"]
    settings, sample, count = recipe.train, recipe.sample, recipe.rounds.count
    training = in_sampling_order(read_tasks(tasks, "train"))
    most_tasks = max(len(recipe.rounds.tasks_of(n, training)) for n in range(1, count + 1))
    steps_per_round = math.ceil(most_tasks * sample.per_task / settings.batch_size)
    longest = sample.max_total_tokens or sample.max_tokens * sample.environment.max_turns
    fit = Fit(
        policy, settings, settings.method, recipe.seed_of_training, 1, longest, is_online=True
    )
    models = sample.sampler, sample.environment, recipe.outcome_scorer
    fit = replace(fit, gpu_share=gpu_shares(*models, trainer_keeps=0)["trainer"])
    trainer = fit.trainer(empty_steps(count * steps_per_round), (), draft.scratch)
    model = LiveModel(trainer, settings, policy, draft.scratch / "snapshot")
    usage: Counter[str] = Counter()
    validation = read_tasks(tasks, "validation")
    scorer, shares = (
        recipe.outcome_scorer,
        gpu_shares(*models, trainer_keeps=model.gpu_share_kept()),
    )
    rollouts = context.rollouts("train", "sample", sample.per_task).with_gpu_shares(shares)
    if "scorer" in shares and isinstance(scorer, Judge):
        scorer = scorer.with_gpu_share(shares["scorer"])

    with (
        LiveSampler(rollouts, model) as live_sampler,
        scorer.opened(context.store, usage) as scoring,
    ):
        rounds = _Rounds(recipe, training, validation, live_sampler, scoring, draft)
        trainer.steps_per_round, trainer.play = steps_per_round, rounds.play
        trainer.batch_size = settings.batch_size
        fit.run(trainer, draft)
    rounds.account()
    draft.counts |= usage_counts(usage)
    draft.details["sampling_seconds"] = round(live_sampler.seconds, 3)
    draft.details["engines_started"] = live_sampler.engines_started


@dataclass(frozen=True)
class _Rounds:
    recipe: Recipe
    training: list[Task]
    validation: list[Task]
    live_sampler: LiveSampler
    scoring: Scoring
    draft: Draft

    def play(self, number: int) -> "Round":
        from driftline.training.on_policy import Round

        recipe = self.recipe
        trajectories = self._sample(number)
        self._score(number, trajectories)
        rows = self._outcomes(number)
        examples = Examples(recipe.train.method.share, recipe.train.max_length)
        training = rows.filter(~pl.col("is_validation"))
        examples.dropped |= training.drop_nulls("reason").select("trajectory_id", "reason").rows()
        names = set(training["trajectory_id"]) - examples.dropped.keys()
        kept = [trajectory for trajectory in trajectories if trajectory.trajectory_id in names]
        kept.sort(key=lambda t: uniform_from("step", recipe.seed_of_training, number, t.task_id))
        whole = ({one.trajectory_id: as_row(token_sequences(one.turns))} for one in kept)
        made = list(filter(None, map(examples.add, whole)))
        self.draft.write_dropped("train", examples.dropped.items(), number - 1)

        figures = _figures(rows)
        rate = f"{figures['solved']:.1%}" if "solved" in figures else "an unknown share"
        progress.say(
            f"train: round {number} of {recipe.rounds.count} solved {rate} at "
            f"{figures['tokens']:.1f} tokens an attempt, and keeps {len(made)} of {training.height}"
        )
        return Round(made, {f"sample/{name}": value for name, value in figures.items()})

    def account(self) -> None:
        """Counts the rounds from their stored shards, since a resumed run has not seen them all."""
        draft = self.draft
        dropped = scan_shards(draft.path, "dropped").collect()
        kept: Counter[str] = Counter()
        validated = 0
        draft.details["rounds"] = []
        for number in range(1, self.recipe.rounds.count + 1):
            rows = self._outcomes(number)
            trained = rows.filter(~pl.col("is_validation")).join(
                dropped, left_on="trajectory_id", right_on="id", how="anti"
            )
            kept.update(rows=trained.height, trained_tokens=int(trained["tokens"].sum()))
            validated += int(rows["is_validation"].sum())
            draft.details["rounds"].append(_figures(rows) | {"kept": trained.height})
        if not kept["rows"] and not self.recipe.train.allow_no_signal:
            raise BadInputError(
                "There is no signal: no round kept a trajectory, so the model did not change. "
                "Check tasks.answer, raise sample.max_tokens or sample.per_task, or choose a "
                "stronger policy.model. To go on all the same, set train.allow_no_signal=true."
            )
        sampled = count_trajectories(draft.path)
        draft.counts |= {"trajectories": sampled["trajectories"], "tokens": sampled["tokens"]}
        draft.counts |= kept
        draft.details |= {"trained": kept["rows"], "validated": validated}
        draft.count_dropped()
        warn_of_long_rows(draft)

    def _sample(self, number: int) -> list[Trajectory]:
        recipe, index = self.recipe, number - 1
        if not self.draft.has_shard(index, "turns", "trajectories"):
            is_validated = index % (recipe.train.validate_every or 1) == 0
            rollouts = dict.fromkeys(self.validation if is_validated else (), 1)
            training = recipe.rounds.tasks_of(number, self.training)
            rollouts |= dict.fromkeys(training, recipe.sample.per_task)
            self.live_sampler.sample(rollouts, number, self.draft)
        return read_trajectories(shard_path(self.draft.path, "trajectories", index))

    def _score(self, number: int, trajectories: list[Trajectory]) -> None:
        if self.draft.has_shard(number - 1, "scores"):
            return
        name, limit = self.recipe.reward_scorer, self.recipe.score.max_failure_rate
        tasks = {task.task_id: task for task in (*self.training, *self.validation)}
        cases = [Case(tasks[one.task_id], one) for one in trajectories]
        with limiting_failures(self.scoring, name, limit) as score:
            verdicts = score(cases)
        table = score_table(self.recipe.outcome_scorer, name, zip(cases, verdicts, strict=True))
        self.draft.write_shard(number - 1, {"scores": table})

    def _outcomes(self, number: int) -> pl.DataFrame:
        tables = (
            pl.scan_parquet(shard_path(self.draft.path, table, number - 1), glob=False)
            for table in ("trajectories", "turns", "scores")
        )
        scorer, validation = self.recipe.outcome_scorer, [task.task_id for task in self.validation]
        rows = outcomes(*tables).with_columns(
            reason=sft_drop_reason(_passing(scorer)),
            passes=is_solved(scorer.passing),
            is_validation=pl.col("task_id").is_in(validation),
        )
        return rows.collect()


def _figures(rows: pl.DataFrame) -> dict[str, float]:
    """A round's success rates and mean lengths. A rate is left out if no score of it is known."""
    figures: dict[str, float] = {}
    for prefix, is_validation in (("", False), ("validation_", True)):
        part = rows.filter(pl.col("is_validation") == is_validation)
        means = part.select(
            solved=pl.col("passes").filter(pl.col("score").is_not_null()).mean(),
            tokens=pl.col("tokens").mean(),
        )
        figures |= {prefix + k: v for k, v in means.row(0, named=True).items() if v is not None}
    return figures
