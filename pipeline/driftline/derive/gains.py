"""Describes an evaluation's gains in words, and warns if the trained model got worse."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from driftline.store.manifests import Manifest

_MIN_TASKS = 5
"""With fewer, an equally good model loses on every task more than one time in twenty."""

Interval = Mapping[str, float]


@dataclass(frozen=True)
class Measure:
    """A metric that a gain is measured in, and how to format its numbers."""

    name: str
    key: str
    """The gain's name in an evaluation's figures."""
    column: str
    """The column of `evaluations` that it is the mean of."""
    scale: int
    digits: str
    unit: str
    within_groups: str
    """What to call the part of the gain that cut-offs do not explain."""

    def amount(self, gain: float) -> str:
        return f"{self.scale * gain:+z{self.digits}}"

    def long(self, gain: Interval) -> str:
        mean, low, high = self._amounts(gain)
        return f"{mean}{self.unit} (95% interval {low} to {high})"

    def short(self, gain: Interval | None) -> str:
        return "{} ({} to {})".format(*self._amounts(gain)) if gain else "-"

    def _amounts(self, gain: Interval) -> list[str]:
        return [self.amount(gain[part]) for part in ("mean", "low", "high")]

    def parts(self, results: Mapping[str, Any]) -> tuple[str, str] | None:
        """Formats the gain from cut-offs and from answers, so that they add up after rounding."""
        if not (parts := results.get(f"{self.key}_parts")):
            return None
        whole, cut_offs = self.amount(results[self.key]["mean"]), self.amount(parts["cut_offs"])
        return cut_offs, self.amount((float(whole) - float(cut_offs)) / self.scale)

    def without_cut_offs(self, results: Mapping[str, Any]) -> Interval | None:
        return results.get(f"{self.key}_without_cut_offs")


SUCCESS = Measure("success", "gain", "solved", 100, ".1f", " points", "more right answers")
SCORE = Measure("score", "score_gain", "reward", 1, ".3g", "", "better answers")


def main_measure(evaluation: Manifest) -> Measure:
    """The metric that a model is judged by: the score if it is graded, or else success."""
    return SCORE if evaluation.spec["is_graded"] else SUCCESS


def main_table(evaluation: Manifest) -> str:
    """The table at the evaluation's own temperature, which comes before any greedy one."""
    return str(next(iter(evaluation.spec["tables"])))


def main_results(evaluation: Manifest) -> dict[str, Any]:
    return dict(evaluation.details[main_table(evaluation)])


def decoding_text(evaluation: Manifest, table: str) -> str:
    temperature = evaluation.spec["tables"][table]["temperature"]
    return f"temperature {temperature:g}" if temperature else "greedy"


def gain_lines(evaluation: Manifest, table: str) -> Iterator[str]:
    """Yields a line for each gain, and then the main gain's breakdown by cut-offs."""
    results, main = evaluation.details[table], main_measure(evaluation)
    for measure in dict.fromkeys((SUCCESS, main)):
        if gain := results[measure.key]:
            yield f"gain in {measure.name}: {measure.long(gain)}"
    if not (parts := main.parts(results)):
        return
    yield f"of that gain: {parts[0]} from fewer cut-offs, {parts[1]} from {main.within_groups}"
    if gain := main.without_cut_offs(results):
        tasks = "1 task" if gain["tasks"] == 1 else f"{gain['tasks']:,} tasks"
        yield f"gain on the {tasks} where neither model was cut off: {main.long(gain)}"
    else:
        yield "on every task, at least one of the models was cut off"


def loss_warning(evaluation: Manifest) -> str | None:
    """A warning if, under any decoding, the final model's gain has its interval below zero."""
    measure, losses = main_measure(evaluation), []
    for table, results in evaluation.details.items():
        gain = results[measure.key]
        if gain and gain["high"] < 0 and gain["tasks"] >= _MIN_TASKS:
            losses.append(f"{measure.long(gain)}, {decoding_text(evaluation, table)}")
    if not losses or not evaluation.spec["is_last"]:
        return None
    return (
        f"The trained model is significantly worse than the reference on the "
        f"{evaluation.spec['split']} tasks. Change in {measure.name}: {'; '.join(losses)}."
    )
