"""The page's sections on training, its effect and its cost."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from driftline.core.tables import Table, percent
from driftline.derive.gains import (
    SUCCESS,
    decoding_text,
    gain_lines,
    main_measure,
    main_results,
    main_table,
)
from driftline.derive.metrics import MODELS
from driftline.reports.html import charts
from driftline.reports.html.charts import Chart, Section
from driftline.reports.provenance import evaluation_text, repeats_rows, tokens_trained
from driftline.reports.summaries import before_and_after, evaluation_title
from driftline.reports.sweeps import Sweep
from driftline.stages.shared.planning import Step
from driftline.store.artifacts import Artifact
from driftline.store.lineage import Lineage
from driftline.store.manifests import Manifest
from driftline.store.rows import scan

_MOST_DRAWN = 16
_CURVES = {
    "Loss": {"loss": "training", "eval_loss": "validation"},
    "Reward margin": {"rewards/margins": "training", "eval_rewards/margins": "validation"},
    "Log-probability of the chosen replies": {
        "logps/chosen_reference": "reference",
        "logps/chosen": "trained",
    },
    "Success of each round's sample": {
        "sample/solved": "training",
        "sample/validation_solved": "validation",
    },
    "Gradient norm, before clipping": {"grad_norm": "training"},
    "Learning rate": {"learning_rate": "training"},
}


def training(models: Sequence[Artifact]) -> Section:
    """The training curves. Each round's steps continue from those of the round before."""
    logs, steps = [], 0
    for model in models:
        logs.append(scan("training_log", {"": model}).with_columns(pl.col("step") + steps))
        steps += model.manifest.counts["steps"]
    log, drawn = pl.concat(logs).collect(), []
    for title, metrics in _CURVES.items():
        parts = {name: log.filter(metric=metric) for metric, name in metrics.items()}
        series = {
            n: (p["step"].to_list(), p["value"].to_list()) for n, p in parts.items() if p.height
        }
        if series:
            drawn.append(charts.lines(Chart(title), "step", series))
    rounds = f", in {len(models)} rounds" if len(models) > 1 else ""
    method = models[-1].manifest.spec["method"]
    return Section("Training", f"{steps:,} steps of {method}{rounds}.", drawn)


def before_and_after_section(evaluations: Sequence[Manifest], lineage: Lineage) -> Section:
    last = evaluations[-1]
    main = main_results(last)
    solved = {model: main[model]["solved_by_turn"] for model in MODELS}
    cut_off = {model: main[model]["cut_off"] for model in solved}
    series = {model: (range(1, len(shares) + 1), shares) for model, shares in solved.items()}
    by_turn = Chart("Success by turn", f"{evaluation_title(last)}.")
    capped = Chart("Replies cut off", "Part of a gain may only be learning to finish in time.")
    headlines = {
        f"solved, of the {last.spec['split']}": [shares[-1] for shares in solved.values()],
        "replies cut off": list(cut_off.values()),
    }
    if "tool_use" in main["trained"]:
        headlines["attempts that call a tool"] = [main[model].get("tool_use") for model in solved]
    return Section(
        "Before and after",
        f"{evaluation_text(last, lineage)} Both models play the same tasks with the same seeds. "
        "The intervals cover the choice of tasks, and not the variation between training runs.",
        [
            charts.lines(by_turn, "turn", series, is_share=True),
            _gains(evaluations),
            charts.bars(capped, cut_off),
            *_budgets(main),
        ],
        [before_and_after(last, table) for table in last.details],
        {meaning: " → ".join(map(percent, shares)) for meaning, shares in headlines.items()},
    )


def _budgets(results: Mapping[str, Any]) -> Iterator[Chart]:
    for key, title in (("solved", "Success by budget"), ("without_feedback", "Without feedback")):
        rates = {m: results[m].get("budgets", {}).get(key) for m in MODELS}
        if series := {m: ([*map(int, own)], [*own.values()]) for m, own in rates.items() if own}:
            yield charts.lines(Chart(title), "turns allowed", series, is_share=True)


def _gains(evaluations: Sequence[Manifest]) -> Chart:
    *earlier, last = evaluations
    main = main_table(last)
    results = {f"round {one.spec['round']}": one.details[main] for one in earlier}
    results |= {decoding_text(last, table): result for table, result in last.details.items()}
    measure = main_measure(last)
    gains = {name: result[measure.key] for name, result in results.items()}
    label = f"{decoding_text(last, main)},\nno cut-off"
    gains[label] = measure.without_cut_offs(last.details[main])
    ranges = {
        name: [measure.scale * gain[part] for part in ("low", "mean", "high")]
        for name, gain in gains.items()
        if gain
    }
    caption = " ".join(f"{line.capitalize()}." for line in gain_lines(last, main))
    unit = "points of success" if measure is SUCCESS else "score"
    return charts.intervals(Chart("Gain, with its 95% interval", caption), unit, ranges)


def sources_of_gain(evaluation: Manifest) -> Section:
    measure, rows = main_measure(evaluation), []
    for table, results in evaluation.details.items():
        gain, parts = measure.short(results[measure.key]), measure.parts(results) or ("-", "-")
        uncut = measure.without_cut_offs(results)
        tasks = f"{uncut['tasks'] if uncut else 0:,}"
        rows.append((decoding_text(evaluation, table), gain, *parts, measure.short(uncut), tasks))
    header = (
        *("Decoding", f"Gain in {measure.name}", "From fewer cut-offs"),
        *(f"From {measure.within_groups}", "Gain without cut-offs", "On tasks"),
    )
    return Section(
        "Where the gain comes from",
        "A model can gain just by finishing within the token cap. The two parts add up to the "
        "gain. The last two columns cover only the tasks where neither model was cut off, which "
        "tend to be the easier ones. In brackets are 95% intervals.",
        tables=[Table(header, rows, range(1, len(header)))],
    )


def sweep_section(sweep: Sweep) -> Section:
    """The chart names each row by its rank, since an image holds no user's text."""
    scale, table = 1 if sweep.is_graded else 100, sweep.table()
    ranges = {
        str(rank): [scale * part for part in (one.low, one.mean, one.high) if part is not None]
        for rank, one in enumerate(sweep.results[:_MOST_DRAWN], start=1)
        if not one.error
    }
    caption = "The line is the reference's figure." * (sweep.reference["validation"] is not None)
    chart = Chart("Each setting by rank, with its 95% interval", caption)
    unit = "score" if sweep.is_graded else "% of validation tasks solved"
    line = scale * (sweep.reference["validation"] or 0)
    rows = [(str(rank or ""), *row) for rank, row in enumerate(table.rows)]
    return Section(
        "The latest sweep",
        sweep.title,
        [charts.intervals(chart, unit, ranges, line)],
        [Table(("rank", *table.header), rows, range(2, len(table.header) + 1))],
    )


def cost(steps: Sequence[Step]) -> Section:
    rows, seconds, seen = [], 0.0, set()
    for step in steps:
        if step.artifact and (manifest := step.artifact.manifest).name not in seen:
            seen.add(manifest.name)
            seconds += manifest.seconds
            tokens = (f"{count:,.0f}" if count else "" for count in _tokens(manifest))
            rows.append((_label(step, steps[-1].round), _duration(manifest.seconds), *tokens))
    header = ("Stage", "Time", "Tokens sampled", "Tokens of judges", "Tokens trained")
    return Section(
        "Time and tokens",
        "A stage that resumed, or copied rows from an earlier one, shows the time of its last run "
        "and the tokens of all its rows.",
        tables=[Table(header, rows, range(1, 5))],
        headlines={"in all stages": _duration(seconds)},
    )


def _label(step: Step, rounds: int) -> str:
    if not step.is_preparation:
        return step.label(rounds)
    table, _, model = (step.name or "").rpartition("/")
    way = table if table.startswith(("budget", "benchmark")) else "greedy" * ("greedy" in table)
    return replace(step, name=", ".join(filter(None, (model, way)))).label(rounds)


def _tokens(manifest: Manifest) -> tuple[float, float, float]:
    """The numbers of tokens that a stage sampled, spent on judges, and trained on."""
    counts = manifest.counts
    judged = sum(n for k, n in counts.items() if k.endswith(("prompt_tokens", "reply_tokens")))
    sampled = counts.get("tokens", 0) + counts.get("tokens_passed_over", 0)
    return 0 if repeats_rows(manifest) else sampled, judged, tokens_trained(manifest)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
