"""One line for each finished stage, and the before-and-after table."""

from collections.abc import Iterator, Mapping
from typing import Any

from driftline.store.artifacts import Manifest


def stage_summary(manifest: Manifest) -> str:
    if manifest.stage == "weigh":
        details = manifest.details
        return (
            f"{_counts(manifest)}; beta {details['beta']:.3g}, effective sample size "
            f"{details['effective_sample_size']:.0f} ({details['effective_share']:.0%}), "
            f"{_percent(details['never_solved_share'])} of tasks never solved"
        )
    return _counts(manifest)


def evaluation_table(manifest: Manifest) -> str:
    blocks = []
    for table, settings in manifest.spec["tables"].items():
        temperature, results = settings["temperature"], manifest.details[table]
        decoding = f"temperature {temperature:g}" if temperature else "greedy"
        title = f"{manifest.counts['tasks']} {manifest.spec['split']} tasks, {decoding}"
        lines = [f"{title:<40}{'reference':>10}{'trained':>10}"]
        columns = (dict(_cells(results[model])) for model in ("reference", "trained"))
        before, after = columns
        lines += [f"  {name:<38}{before[name]:>10}{after[name]:>10}" for name in before]
        if gain := results["gain"]:
            mean, low, high = (f"{100 * gain[part]:+.1f}" for part in ("mean", "low", "high"))
            lines.append(f"  gain in success: {mean} points (95% interval {low} to {high})")
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _cells(metrics: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for turn, share in enumerate(metrics["solved_by_turn"], start=1):
        yield f"solved by turn {turn}", _percent(share)
    yield "recovered after a wrong first turn", _percent(metrics["recovery"])
    yield "repeated answers", _percent(metrics["repeated"])
    yield "replies cut off", _percent(metrics["cut_off"])
    yield "tokens per attempt", f"{metrics['tokens']:.1f}"
    yield "attempts that could not be scored", str(metrics["unscored"])


def _counts(manifest: Manifest) -> str:
    counts = manifest.counts.items()
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts if count)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
