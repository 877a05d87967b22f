"""Tables and sentences that the command line, the cards and the report all show alike."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from driftline.core.tables import Table, aligned, number, percent
from driftline.derive.gains import (
    SCORE,
    SUCCESS,
    decoding_text,
    gain_lines,
    main_results,
    main_table,
)
from driftline.derive.metrics import MODELS
from driftline.store.manifests import Manifest


def evaluation_title(manifest: Manifest, table: str | None = None) -> str:
    decoding = decoding_text(manifest, table or main_table(manifest))
    return f"{manifest.counts['tasks']} {manifest.spec['split']} tasks, {decoding}"


def evaluation_table(manifest: Manifest) -> str:
    blocks = []
    for name in manifest.details:
        table = before_and_after(manifest, name)
        lines = ["{:<40}{:>10}{:>10}".format(*table.header)]
        lines += ["  {:<38}{:>10}{:>10}".format(*row) for row in table.rows]
        lines += [f"  {line}" for line in gain_lines(manifest, name)]
        blocks.append("\n".join(lines))
    if benchmarks := benchmarks_table(manifest):
        blocks.append(aligned([benchmarks.header, *benchmarks.rows]))
    return "\n\n".join(blocks)


def benchmarks_table(manifest: Manifest) -> Table | None:
    rows = []
    for name, metrics in main_results(manifest).get("benchmarks", {}).items():
        for metric, found in metrics.items():
            values = (number(found[model]) for model in MODELS)
            count = f"{found['change']['tasks']:,}" if found["change"] else "-"
            rows.append((name, metric, count, *values, SCORE.short(found["change"])))
    header = ("benchmark", "metric", "documents", "reference", "trained", "change (95% interval)")
    return Table(header, rows, range(2, len(header))) if rows else None


def length_bias_text(longer_side: Mapping[str, float]) -> str:
    return (
        f"The chosen side is the longer in {percent(longer_side['chosen'])} of the pairs, and the "
        f"shorter in {percent(longer_side['rejected'])}."
    )


def weights_text(weigh: Manifest) -> str:
    found = weigh.details
    return (
        f"At β = {found['beta']:.3g}, the effective sample size is "
        f"{found['effective_sample_size']:,.0f}, or {found['effective_share']:.0%} of the rows. Of "
        f"the tasks, {percent(found['never_solved_share'])} were never solved."
    )


def before_and_after(manifest: Manifest, table: str) -> Table:
    results, is_graded = manifest.details[table], manifest.spec["is_graded"]
    before, after = (dict(_cells(results[model], is_graded)) for model in MODELS)
    rows = [(name, before.get(name, "-"), after.get(name, "-")) for name in before | after]
    return Table((evaluation_title(manifest, table), "reference", "trained"), rows, range(1, 3))


def rounds_table(evaluations: Sequence[Manifest]) -> str:
    rows = [["round", "solved", "gain (95% interval)", "tokens/attempt"]]
    for manifest in evaluations:
        results = main_results(manifest)
        solved, tokens = results["trained"]["solved_by_turn"][-1], results["trained"]["tokens"]
        gain = SUCCESS.short(results["gain"])
        rows.append([str(manifest.spec["round"]), percent(solved), gain, f"{tokens:.1f}"])
    return aligned(rows)


def _budget_cells(figures: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, label in (("solved", "solved with"), ("without_feedback", "without feedback, with")):
        for budget, share in figures.get(key, {}).items():
            yield f"{label} a budget of {budget}", percent(share)
    for key, label in (("slope", "for each turn of budget"), ("feedback_gain", "from feedback")):
        if figures.get(key) is not None:
            yield f"points {label}", f"{100 * figures[key]:+.1f}"


def _cells(metrics: Mapping[str, Any], is_graded: bool) -> Iterator[tuple[str, str]]:
    if is_graded:
        yield "mean score", "-" if metrics["score"] is None else f"{metrics['score']:.3g}"
    for turn, share in enumerate(metrics["solved_by_turn"], start=1):
        yield f"solved by turn {turn}", percent(share)
    for size, share in metrics.get("pass_at", {}).items():
        yield f"pass@{size}", percent(share)
    yield from _budget_cells(metrics.get("budgets", {}))
    yield "recovered after a wrong first turn", percent(metrics["recovery"])
    yield "repeated answers", percent(metrics["repeated"])
    yield "replies cut off", percent(metrics["cut_off"])
    if "tool_use" in metrics:
        yield "attempts that call a tool", percent(metrics["tool_use"])
        yield "tool calls that fail", percent(metrics["failed_calls"])
    if "forgetting" in metrics:
        yield "met requirements that the next draft loses", percent(metrics["forgetting"])
        yield "requirements met, last draft less first", percent(metrics["drift"])
    yield "tokens per attempt", f"{metrics['tokens']:.1f}"
    yield "attempts that could not be scored", str(metrics["unscored"])
