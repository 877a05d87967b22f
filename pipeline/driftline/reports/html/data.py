"""The page's sections on the data, which need no training."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean

import numpy as np
import polars as pl

from driftline.core.records import DEMONSTRATION
from driftline.core.tables import Table, number, percent
from driftline.derive.metrics import solved_by_turn
from driftline.derive.outcomes import score_passes
from driftline.derive.reward import returns
from driftline.derive.statistics import lengths, longer_side, with_length_gaps
from driftline.derive.weights import WeighSpec, beta_for, effective_share, tilted, with_weights
from driftline.executor.plan import as_released
from driftline.methods.datasets.weighted import WeightedTurns
from driftline.recipe.sections import Recipe
from driftline.reports.html import charts
from driftline.reports.html.charts import Chart, Section
from driftline.reports.summaries import length_bias_text, weights_text
from driftline.scorers.base import Verifier
from driftline.stages import without_replaced
from driftline.store.artifacts import Artifact
from driftline.store.manifests import Manifest
from driftline.store.rows import has_table, scan

_TABULATED = (0.03, 0.1, 0.3, 1.0, 3.0)


def data_sections(recipe: Recipe, stored: Sequence[Artifact]) -> Iterator[Section]:
    """Describes the training split of one round."""
    artifacts = {one.manifest.name: one for one in without_replaced(stored)}
    training = scan("tasks", artifacts).filter(split="train").select("task_id")
    has = partial(has_table, artifacts=artifacts)

    def trained(rows: pl.LazyFrame) -> pl.DataFrame:
        return rows.join(training, on="task_id", maintain_order="left").collect()

    unit, sizes = lengths(scan("turns", as_released(stored)))
    played = scan("trajectories", artifacts).filter(pl.col("end_reason") != DEMONSTRATION)
    rows = trained(played.select("trajectory_id", "task_id")).join(sizes, on="trajectory_id")
    scores = scan("scores", artifacts) if has("scores") else pl.LazyFrame({"scorer": []})
    scorers = set(scores.select("scorer").unique().collect()["scorer"])
    reward = recipe.resolved_reward
    if reward.outcome in scorers and (outcomes := _outcomes(recipe, rows, scores)).height:
        yield _sample(outcomes, unit, is_branched=recipe.is_branched)
    is_plain = not recipe.dataset.is_online and not recipe.is_branched
    # A method that weights turns does not use DRIFT's weights, so showing them would mislead.
    shows_drift = not isinstance(recipe.dataset, WeightedTurns)
    if scorers >= reward.passing.keys() and is_plain and shows_drift:
        totals = returns(scores, scan("turns", artifacts), reward).drop_nulls().collect()
        weighing = recipe.weigh
        for taken in (a.manifest for a in artifacts.values() if "released" in a.manifest.spec):
            if taken.stage == "weigh":  # a release's own weights, from its own returns
                given = scan("weights", artifacts).select("trajectory_id", "total_return").collect()
                totals = totals.drop("total_return").join(given, on="trajectory_id")
                weighing = WeighSpec(beta=taken.details["beta"])
        if (known := rows.join(totals, on="trajectory_id")).height:
            yield _reweighting_estimates(weighing, known)
    if shows_drift and has("weights") and (weights := trained(scan("weights", artifacts))).height:
        weigh = next(one.manifest for one in artifacts.values() if one.manifest.stage == "weigh")
        yield _weights(weights, weigh)
    if has("advantages") and (turns := trained(scan("advantages", artifacts))).height:
        yield from _credit(turns)
    if has("pilot"):
        yield _pilot(scan("pilot", artifacts).collect())
    if has("pairs"):
        yield _pairs(trained(scan("pairs", artifacts)), unit, sizes)


def _outcomes(recipe: Recipe, rows: pl.DataFrame, scores: pl.LazyFrame) -> pl.DataFrame:
    """Adds `solved` and `solved_at`, as an evaluation counts them. Failed scores are left out."""
    name, turn = recipe.reward_scorer, pl.col("turn")
    passes = score_passes(recipe.scorers[name].passing)
    by_trajectory = scores.filter(scorer=name).group_by("trajectory_id")
    found = by_trajectory.agg(
        is_known=pl.col("value").filter(turn.is_null()).first().is_not_null(),
        solved=passes.filter(turn.is_null()).first(),
        solved_at=turn.filter(passes & isinstance(recipe.scorers[name], Verifier)).min(),
    )
    known = rows.join(found.filter("is_known").collect(), on="trajectory_id")
    return known.with_columns(pl.col("solved_at").fill_null(pl.col("turns")))


def _sample(rows: pl.DataFrame, unit: str, *, is_branched: bool) -> Section:
    turns = range(1, max(rows["turns"]) + 1)
    by_turn = solved_by_turn(rows, len(turns))
    tasks = rows.group_by("task_id").agg(share=pl.col("solved").mean(), rollouts=pl.len())
    share, steps = tasks["share"], min(max(tasks["rollouts"]), 20)
    never, always = ((share == edge).sum() / len(share) for edge in (0, 1))
    success = Chart(
        "Success by turn",
        f"{percent(by_turn[0])} at the first turn, {percent(by_turn[-1])} in the end.",
    )
    difficulty = Chart(
        "Task difficulty",
        f"Of {len(share):,} tasks, {never:.0%} always end in failure, and {always:.0%} in success.",
    )
    sizes = rows["length"].to_list()
    length = Chart("Length", f"Of all its replies together. The mean is {fmean(sizes):,.1f}.")
    return Section(
        "The sample",
        f"{rows.height:,} scored trajectories of the training split."
        + " They are branched, so their success is not the policy's own." * is_branched,
        [
            charts.lines(success, "turn", {"solved": (turns, by_turn)}, is_share=True),
            charts.histogram(
                difficulty, ("rollouts that succeed", "tasks"), share.to_list(), steps=steps
            ),
            charts.histogram(length, (unit, "trajectories"), sizes),
        ],
        headlines={"of the sample solved": percent(by_turn[-1])},
    )


def _reweighting_estimates(spec: WeighSpec, rows: pl.DataFrame) -> Section:
    kept = rows.filter(pl.col("solved").any().over("task_id") | (not spec.drop_unsolved))
    own = beta_for(kept, spec.target_ess) if spec.beta == "auto" else spec.beta

    def at(beta: float) -> dict[str, float]:
        return tilted(rows, beta) | {"ess": effective_share(with_weights(kept, beta))}

    betas = [float(beta) for beta in np.geomspace(min(0.01, own), max(10, own), 25)]
    sweep, here = list(map(at, betas)), at(own)

    def chart(name: str, title: str) -> Chart:
        series, dot = (betas, [point[name] for point in sweep]), (own, here[name])
        return charts.across_beta(Chart(title, captions[name]), series, dot, is_share=name != "kl")

    def line(beta: float) -> tuple[str, ...]:
        point, label = at(beta), f"{beta:.3g}{' (weigh.beta)' if beta == own else ''}"
        return label, percent(point["success"]), f"{point['kl']:.2f}", percent(point["ess"])

    by_task = rows.group_by("task_id").agg(pl.col("solved").mean())
    plain = by_task.select(pl.col("solved").mean()).item()
    captions = {
        "success": f"In-sample. Unweighted, it is {percent(plain)}.",
        "kl": "In-sample. It cannot exceed the logarithm of a task's rollouts.",
        "ess": "In-sample, as a share of the rows that get a weight.",
    }
    header = ("β", "Reweighted success", "KL, nats", "Effective sample size")
    return Section(
        "What the data can give",
        "In-sample estimates for a policy that fits DRIFT's weights exactly. They come from the "
        "training tasks' own rollouts, so they promise nothing about other tasks. The dot is the "
        f"recipe's β of {own:.3g}.",
        [
            chart("success", "Reweighted success rate"),
            chart("kl", "KL from the reference, in nats"),
            chart("ess", "Effective sample size"),
        ],
        [Table(header, list(map(line, sorted({*_TABULATED, own}))), range(1, 4))],
    )


def _weights(rows: pl.DataFrame, weigh: Manifest) -> Section:
    weights, size = rows["weight"].to_list(), weigh.details["effective_sample_size"]
    light = percent(sum(weight < 0.01 for weight in weights) / len(weights))
    spread = Chart("Distribution", f"{light} are under 0.01. The most is {number(max(weights))}.")
    share = Chart("Share of all weight", "The steeper it is, the more thinning saves.")
    cause = Chart("Returns", "A task's weights follow these.")
    return Section(
        "Weights",
        f"{rows.height:,} rows. Each task's weights average 1. {weights_text(weigh)}",
        [
            charts.histogram(spread, ("weight", "rows"), weights),
            charts.concentration(share, weights),
            charts.histogram(cause, ("return", "rows"), rows["total_return"].to_list()),
        ],
        headlines={"effective sample size": f"{size:,.0f}"},
    )


def _pairs(pairs: pl.DataFrame, unit: str, sizes: pl.DataFrame) -> Section:
    gaps = with_length_gaps(pairs, sizes)["gap"]
    margins = Chart("Margins", "The chosen side's reward minus the rejected side's.")
    bias = Chart("Length bias", length_bias_text(longer_side(gaps)))
    return Section(
        "Pairs",
        f"{pairs.height:,} training pairs. Where one side is mostly the longer, a model can learn "
        "length in place of merit.",
        [
            charts.histogram(margins, ("margin", "pairs"), pairs["margin"].to_list()),
            charts.histogram(bias, (f"chosen minus rejected, in {unit}", "pairs"), gaps.to_list()),
        ],
        headlines={"training pairs": f"{pairs.height:,}"},
    )


def _credit(turns: pl.DataFrame) -> Iterator[Section]:
    """Summarises the training split's `advantages`. Yields nothing if no turn has one."""
    advantage, weights = pl.col("advantage"), turns["weight"].drop_nulls().to_list()
    if (known := turns.drop_nulls("advantage")).is_empty():
        return
    by_turn = known.group_by("turn").agg(
        pl.len(), better=(advantage > 0).mean(), worse=(advantage < 0).mean()
    )
    rows = [
        (str(turn), f"{count:,}", percent(better), percent(worse))
        for turn, count, better, worse in by_turn.sort("turn").iter_rows()
    ]
    drawn = [charts.histogram(Chart("Advantages"), ("advantage", "turns"), [*known["advantage"]])]
    if weights:
        caption = "A turn that was cut off or filtered out has none."
        drawn.append(charts.histogram(Chart("Weights", caption), ("weight", "turns"), weights))
    yield Section(
        "Credit by turn",
        f"{known.height:,} training turns, of which {len(weights):,} have a weight. A turn that "
        "branches share counts once.",
        drawn,
        [Table(("Turn", "Turns", "Advantage above 0", "Below 0"), rows, range(1, 4))],
    )


def _pilot(tasks: pl.DataFrame) -> Section:
    by_success = tasks.group_by("success").agg(pl.len(), pl.col("rollouts").sum()).sort("success")
    rows = [(percent(share), f"{n:,}", f"{total:,}") for share, n, total in by_success.iter_rows()]
    return Section(
        "The pilot",
        "Its own rollouts are not trained on. They only decide where the sample is spent.",
        tables=[Table(("Success in the pilot", "Tasks", "Rollouts given"), rows, range(1, 3))],
    )
