"""The page's sections on training, its effect and its cost."""

from collections.abc import Mapping, Sequence

import polars as pl

from driftline.graph import Step
from driftline.reporting import charts
from driftline.reporting.charts import Chart
from driftline.reporting.sections import Section
from driftline.reports.provenance import reference_text
from driftline.reports.summaries import before_and_after, evaluation_title, gains, percent
from driftline.reports.tables import Table
from driftline.store.artifacts import Artifact
from driftline.store.manifests import Manifest
from driftline.store.rows import scan

_CURVES = {
    "Loss": {"loss": "training", "eval_loss": "validation"},
    "Reward margin": {"rewards/margins": "training", "eval_rewards/margins": "validation"},
    "Success of each round's sample": {
        "sample/solved": "training",
        "sample/validation_solved": "validation",
    },
    "Gradient norm, before clipping": {"grad_norm": "training"},
    "Learning rate": {"learning_rate": "training"},
}


def training(models: Sequence[Artifact]) -> Section:
    """The rounds' steps are counted on from each other."""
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
    return Section(
        "Training", f"{steps:,} steps of {models[-1].manifest.spec['method']}{rounds}.", drawn
    )


def effect(evaluations: Sequence[Manifest]) -> Section:
    last = evaluations[-1]
    main, is_graded = next(iter(last.details)), last.spec["is_graded"]
    solved = {
        model: last.details[main][model]["solved_by_turn"] for model in ("reference", "trained")
    }
    series = {model: (range(1, len(shares) + 1), shares) for model, shares in solved.items()}
    by_turn = Chart("Success by turn", f"{evaluation_title(last)}.")
    results = {f"round {m.spec['round']}": m.details[main] for m in evaluations[:-1]}
    results |= {
        evaluation_title(last, name).rpartition(", ")[2]: r for name, r in last.details.items()
    }
    measure, scale, unit = (
        ("score_gain", 1, "score") if is_graded else ("gain", 100, "points of success")
    )
    ranges = {
        name: [scale * result[measure][part] for part in ("low", "mean", "high")]
        for name, result in results.items()
        if result[measure]
    }
    gain = Chart(
        "Gain, with its 95% interval", " ".join(f"{g.capitalize()}." for g in gains(last, main))
    )
    return Section(
        "Before and after",
        f"The reference is {reference_text(last)}. Both play the same tasks with the same seeds. "
        "The intervals cover the choice of tasks, and not the variation between training runs.",
        [
            charts.lines(by_turn, "turn", series, is_share=True),
            charts.intervals(gain, unit, ranges),
        ],
        [before_and_after(last, name) for name in last.details],
        {
            f"solved on {last.spec['split']} tasks": " → ".join(
                percent(s[-1]) for s in solved.values()
            )
        },
    )


def cost(steps: Sequence[Step]) -> Section:
    rows, seconds, seen = [], 0.0, set()
    for step in steps:
        if step.artifact and (manifest := step.artifact.manifest).name not in seen:
            seen.add(manifest.name)
            seconds += manifest.seconds
            tokens = (f"{count:,.0f}" if count else "" for count in _tokens(manifest))
            rows.append((step.label(steps[-1].round), _duration(manifest.seconds), *tokens))
    header = ("Stage", "Time", "Tokens sampled", "Tokens of judges", "Tokens trained")
    return Section(
        "Time and tokens",
        "A stage that resumed, or copied rows from an earlier one, shows the time of its last run "
        "and the tokens of all its rows.",
        tables=[Table(header, rows, range(1, 5))],
        headlines={"in all stages": _duration(seconds)},
    )


def _tokens(manifest: Manifest) -> tuple[float, float, float]:
    counts: Mapping[str, int] = manifest.counts
    judged = sum(
        n for name, n in counts.items() if name.endswith(("prompt_tokens", "reply_tokens"))
    )
    trained = counts.get("trained_tokens", 0) * manifest.details.get("epochs", 1)
    return 0 if manifest.stage == "tokenize" else counts.get("tokens", 0), judged, trained


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
