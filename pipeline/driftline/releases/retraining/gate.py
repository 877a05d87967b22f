"""The promotion gate: a candidate must beat the champion, and stay within the recipe's limits."""

from collections.abc import Iterator, Mapping
from typing import Any

from driftline.derive.gains import SCORE, main_measure, main_results
from driftline.recipe.retraining import RetrainSpec
from driftline.store.manifests import Manifest

Result = dict[str, Any]
_ROUNDING = 1e-9


def result_of(evaluation: Manifest) -> Result:
    """Both models' figures at the evaluation's own temperature. A graded metric uses its score."""
    figures, measure = main_results(evaluation), main_measure(evaluation)

    def side(model: str) -> dict[str, float | None]:
        own = figures[model]
        value = own["score"] if measure is SCORE else own["solved_by_turn"][-1]
        shown = (name for name in ("cut_off", "tokens", "tool_use") if name in own)
        return {"value": value} | {name: own[name] for name in shown}

    return {
        "measure": measure.name,
        "gain": figures[measure.key],
        "gain_parts": figures.get(f"{measure.key}_parts"),
        "gain_without_cut_offs": measure.without_cut_offs(figures),
        "champion": side("reference"),
        "candidate": side("trained"),
    }


def objections(spec: RetrainSpec, main: Result, sets: Mapping[str, Result]) -> Iterator[str]:
    """Yields each reason to refuse the candidate. A missing or NaN figure fails its test."""
    gain, old, new = main["gain"], main["champion"], main["candidate"]
    if not gain:
        yield "No task has a score for both models."
    elif gain["tasks"] < spec.min_tasks:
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
        if not result["gain"]:
            yield f"No task of the set {name} has a score for both models."
        elif not result["gain"]["mean"] >= -spec.sets[name].max_drop - _ROUNDING:
            yield (
                f"On the set {name}, {result['measure']} falls by {-result['gain']['mean']:.3f}, "
                f"over {spec.sets[name].max_drop:g} (retrain.sets.{name}.max_drop)."
            )
