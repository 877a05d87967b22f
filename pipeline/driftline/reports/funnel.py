"""The funnel: how many rows each step took in, dropped and passed on, from the manifests alone.

What enters a step is counted by the steps before it, and what leaves by the step itself, so sums
that agree are a real check.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from driftline.core.records import REDACTED, SPLITS, by_split
from driftline.core.tables import counted
from driftline.stages import STAGES, original_of
from driftline.store.lineage import Lineage
from driftline.store.manifests import Manifest


@dataclass(frozen=True)
class FunnelStep:
    step: str
    unit: str
    entering: int
    kept: Mapping[str, int]
    left_out: Mapping[str, int]
    giving: str = ""

    @property
    def unaccounted(self) -> int:
        return self.entering - sum(self.kept.values()) - sum(self.left_out.values())

    @property
    def share(self) -> float:
        return sum(self.kept.values()) / max(self.entering, 1)

    def cells(self) -> tuple[str, str, str, str]:
        """The step's row in the table: its name, what entered, was left out, and went on."""
        left_out = counted({**self.left_out, "unaccounted for": self.unaccounted}) or "none"
        went_on = (counted(self.kept) or "none") + (self.giving and f", giving {self.giving}")
        return self.step, f"{self.entering:,} {self.unit}", left_out, went_on


def funnel(steps: Mapping[str, Manifest], lineage: Lineage) -> list[FunnelStep]:
    """Builds the funnel from the steps' manifests, given by label in running order."""
    return [
        step
        for label, manifest in steps.items()
        for step in _funnel_steps(label, manifest, list(lineage.inputs(manifest).values()))
    ]


def _funnel_steps(label: str, own: Manifest, inputs: list[Manifest]) -> Iterator[FunnelStep]:
    counts, dropped = own.counts, own.dropped
    logs = sum(one.counts.get("logs", 0) for one in inputs if one.stage in ("tasks", "filter"))
    trajectories = sum(_trajectories(one) for one in inputs)
    if own.stage == "tasks" and "logs" in counts:
        kept = {"read": counts["rows"] - sum(dropped.values())}  # a row may hold several logs
        tasks = _tasks_by_split(counts)
        giving = f"{counts['logs']:,} trajectories of {tasks}"
        yield FunnelStep(label, "rows", counts["rows"], kept, dropped, giving)
    elif own.stage == "tasks" and "joined" in counts:
        tasks = _tasks_by_split(counts)
        yield FunnelStep(
            label, "rows", counts["rows"], {"joined": counts["joined"]}, dropped, tasks
        )
    elif own.stage == "tasks":
        yield FunnelStep(label, "rows", counts["rows"], by_split(counts), dropped)
    elif own.stage == "sample" and "imported" in counts:
        yield FunnelStep(label, "trajectories", logs, {"imported": counts["imported"]}, {})
    elif own.stage == "sample":
        yield _sampling(label, own, inputs)
    elif own.stage == "curriculum" and "drafts" in own.details:
        yield FunnelStep(label, "new tasks", own.details["drafts"], _new_tasks(own), dropped)
    elif own.stage == "filter" and REDACTED in counts:
        entering, changed = counts["trajectories"], counts[REDACTED]
        kinds = {n.partition("_")[2]: c for n, c in counts.items() if n.startswith(f"{REDACTED}_")}
        kept, giving = {"unchanged": entering - changed, REDACTED: changed}, counted(kinds)
        yield FunnelStep(
            label, "trajectories", entering, kept, {}, giving and f"placeholders: {giving}"
        )
    elif STAGES[own.stage].keeps and not original_of(own):
        entering = sum(sum(_kept(one).values()) for one in inputs) or trajectories or logs
        turns = counted({n[6:]: c for n, c in counts.items() if n.startswith("turns_")})
        giving = f"{counts['pairs']:,} pairs" if "pairs" in counts else turns and f"turns: {turns}"
        yield FunnelStep(label, "trajectories", entering, _kept(own), dropped, giving)
    elif own.stage == "train":
        chosen = sum(sum(_kept(one).values()) for one in inputs if one.stage != "train")
        rewritten = sum(one.counts["rewritten"] for one in inputs if one.stage == "rewrite")
        entering = counts.get("trajectories") or rewritten or chosen or trajectories
        kept = {"trained on": own.details["trained"], "for validation": own.details["validated"]}
        left_out = dropped | {"held_out": own.details.get("held_out", 0)}
        yield FunnelStep(label, "trajectories", entering, kept, left_out)


def _sampling(label: str, own: Manifest, inputs: list[Manifest]) -> FunnelStep:
    tasks = next((one.counts for one in inputs if one.stage == "tasks"), dict.fromkeys(SPLITS, 0))
    counts, left_out = own.counts, {"held_out": tasks["holdout"]}
    if "demonstrations" in counts:
        kept, giving = {"demonstrated": counts["demonstrations"]}, ""
        left_out |= {"without_a_demonstration": counts["tasks_without_one"], **own.dropped}
    else:
        usual = counts["trajectories"] // own.spec["per_task"]
        kept = {"played": own.details.get("tasks_played", usual)}
        giving = f"{counts['trajectories']:,} trajectories"
    entering = sum(tasks[split] for split in SPLITS)
    entering += sum(sum(_new_tasks(one).values()) for one in inputs)
    if passed_over := sum(one.counts.get("not_selected", 0) for one in inputs):
        left_out["not_selected"] = passed_over
    if own.spec["tasks"] != "same":
        left_out["for_other_rounds"] = entering - sum(kept.values()) - sum(left_out.values())
    return FunnelStep(label, "tasks", entering, kept, left_out, giving)


def _trajectories(manifest: Manifest) -> int:
    counts = manifest.counts
    if manifest.stage not in ("sample", "filter", "tokenize"):
        return 0
    return counts.get("trajectories") or counts.get("imported") or counts.get("demonstrations", 0)


def _new_tasks(manifest: Manifest) -> dict[str, int]:
    return {
        n: count
        for n, count in manifest.counts.items()
        if n in ("to_revise", "to_verify", "variants")
    }


def _kept(manifest: Manifest) -> dict[str, int]:
    names = STAGES[manifest.stage].keeps if manifest.stage in STAGES else ()
    return {name: manifest.counts[name] for name in names if name in manifest.counts}


def _tasks_by_split(counts: Mapping[str, int]) -> str:
    return counted({f"{split} tasks": count for split, count in by_split(counts).items()})
