"""The promotion gate: a candidate must beat the champion, and stay within the recipe's limits."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from driftline.derive.gains import main_measure, main_results
from driftline.derive.metrics import gain_parts, paired_gain, without_cut_offs
from driftline.derive.significance import p_value, share_of_budget
from driftline.recipe.retraining import RetrainSpec
from driftline.stages.evaluate import judged_values
from driftline.store.artifacts import Artifact

Result = dict[str, Any]
MORE_ATTEMPTS = 4
"""A second look plays each task so many times as often."""
_FIRST_LOOK = 0.1
"""The first look's share of a decision's level, where there can be a second."""
_PROMISING = 0.1
_ROUNDING = 1e-9


def result_of(evaluation: Artifact) -> Result:
    """Both models' figures at the evaluation's temperature. Nulls count against the candidate."""
    manifest = evaluation.manifest
    figures, measure = main_results(manifest), main_measure(manifest)
    (rows, values), column = judged_values(evaluation), measure.column

    def side(model: str) -> dict[str, float | None]:
        own = figures[model]
        shown = (name for name in ("cut_off", "tokens", "tool_use", "unscored") if name in own)
        return {"value": float(values[model].mean())} | {name: own[name] for name in shown}

    return {
        "measure": measure.name,
        "gain": paired_gain(rows, column),
        "gain_parts": gain_parts(rows, column),
        "gain_without_cut_offs": paired_gain(without_cut_offs(rows), column),
        "p_value": p_value(values["trained"] - values["reference"]),
        "champion": side("reference"),
        "candidate": side("trained"),
    } | ({"benchmarks": figures["benchmarks"]} if "benchmarks" in figures else {})


def within_budget(
    spec: RetrainSpec, decision: int, first: Result, look_again: Callable[[], Result] | None
) -> Result:
    """The result that decides, with the `level` that its p-value must reach.

    `decision` counts the candidates since the last promotion. `look_again` plays more attempts,
    which settles a gain that is promising but within the noise of sampling.
    """
    if spec.error_budget is None or spec.min_gain < 0:  # which lets candidates without a gain pass
        return first
    level = spec.error_budget * share_of_budget(decision)
    if look_again is None or first["p_value"] > max(_PROMISING, level):
        return first | {"decision": decision, "level": level}
    if first["p_value"] <= level * _FIRST_LOOK:
        return first | {"decision": decision, "level": level * _FIRST_LOOK}
    return first | look_again() | {"decision": decision, "level": level * (1 - _FIRST_LOOK)}


def objections(spec: RetrainSpec, main: Result, sets: Mapping[str, Result]) -> Iterator[str]:
    """Yields each reason to refuse the candidate. A missing or NaN figure fails its test."""
    gain = main["gain"]
    if gain["tasks"] < spec.min_tasks:
        yield (
            f"An interval over {gain['tasks']} task(s) says nothing. Hold out at least "
            f"{spec.min_tasks} (retrain.min_tasks)."
        )
    elif not gain["low"] > spec.min_gain + _ROUNDING:
        yield (
            f"The gain in {main['measure']} is {gain['mean']:+.3f}, and its interval of "
            f"{gain['low']:+.3f} to {gain['high']:+.3f} is not above {spec.min_gain:g} "
            "(retrain.min_gain)."
        )
    elif "level" in main and not main["p_value"] <= main["level"]:
        yield (
            f"A gain of {gain['mean']:+.3f} comes by luck with a chance of {main['p_value']:.2g}, "
            f"and candidate {main['decision']} against one champion may risk {main['level']:.2g} "
            "(retrain.error_budget)."
        )
    yield from over_limits(spec, main, sets)


def over_limits(spec: RetrainSpec, main: Result, sets: Mapping[str, Result]) -> Iterator[str]:
    """The objections that no gain would lift."""
    old, new = main["champion"], main["candidate"]
    if spec.max_cut_off is not None and not new["cut_off"] <= spec.max_cut_off + _ROUNDING:
        yield (
            f"{new['cut_off']:.1%} of its replies are cut off, over {spec.max_cut_off:.1%} "
            "(retrain.max_cut_off)."
        )
    rise = spec.max_cut_off_rise
    if rise is not None and not new["cut_off"] <= old["cut_off"] + rise + _ROUNDING:
        yield (
            f"Replies that are cut off rise from {old['cut_off']:.1%} to {new['cut_off']:.1%}, by "
            f"more than {rise:g} (retrain.max_cut_off_rise)."
        )
    ratio = spec.max_length_ratio
    if ratio is not None and not new["tokens"] <= ratio * old["tokens"] + _ROUNDING:
        yield (
            f"An attempt takes {new['tokens']:.1f} tokens, over {ratio:g} times the champion's "
            f"{old['tokens']:.1f} (retrain.max_length_ratio)."
        )
    for name, result in sets.items():
        if not result["gain"]["mean"] >= -spec.sets[name].max_drop - _ROUNDING:
            yield (
                f"On the set {name}, {result['measure']} falls by {-result['gain']['mean']:.3f}, "
                f"over {spec.sets[name].max_drop:g} (retrain.sets.{name}.max_drop)."
            )
    for name, metrics in main.get("benchmarks", {}).items():
        yield from _drops(spec, name, metrics)


def _drops(spec: RetrainSpec, benchmark: str, metrics: Mapping[str, Any]) -> Iterator[str]:
    limits = spec.max_benchmark_drop
    if (most := limits.get(benchmark) if isinstance(limits, dict) else limits) is None:
        return
    for metric, found in metrics.items():
        old, new = found["reference"], found["trained"]
        if not found["is_paired"]:
            yield f"The two models met different documents of {benchmark} (evaluate.benchmarks)."
            return
        if not (old - new if found["higher_is_better"] else new - old) <= most + _ROUNDING:
            yield (
                f"On {benchmark}, {metric} goes from {old:.3f} to {new:.3f}, which is worse by "
                f"over {most:g} (retrain.max_benchmark_drop)."
            )
