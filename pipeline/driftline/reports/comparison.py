"""Several methods side by side: what each reached, and what it cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from driftline.reports.summaries import aligned, gain_text, percent
from driftline.store.artifacts import Artifact

_COSTS = ("tokens trained", "train s", "sample s", "sample")


@dataclass(frozen=True)
class MethodResult:
    method: str
    model: Path | None = None
    evaluation: dict[str, Any] | None = None
    """The metrics of `reference` and `trained`, and the `gain` with its interval."""
    tokens_trained: int = 0
    sampling_seconds: float = 0.0
    training_seconds: float = 0.0
    samples: tuple[str, ...] = ()
    """The keys of the artifacts that hold its rollouts."""
    error: str | None = None

    @classmethod
    def of(cls, method: str, artifacts: Sequence[Artifact]) -> "MethodResult":
        """From all that a finished run needed. What methods share counts in full for each."""
        manifests = [artifact.manifest for artifact in artifacts]

        def seconds(*stages: str) -> float:
            return sum(manifest.seconds for manifest in manifests if manifest.stage in stages)

        models = [artifact for artifact in artifacts if artifact.manifest.stage == "train"]
        trained = [model.manifest for model in models]
        in_the_loop = sum(manifest.details.get("sampling_seconds", 0) for manifest in trained)
        return cls(
            method=method,
            model=models[-1].path,
            evaluation=next(iter(manifests[-1].details.values())),
            tokens_trained=round(
                sum(m.counts.get("trained_tokens", 0) * m.details["epochs"] for m in trained)
            ),
            sampling_seconds=seconds("attempts", "curriculum", "sample", "score") + in_the_loop,
            training_seconds=seconds("tokenize", "weigh", "credit", "pair", "reference", "train")
            - in_the_loop,
            samples=tuple(
                m.key
                for m in manifests
                if m.stage != "tokenize" and m.counts.keys() & {"trajectories", "imported"}
            ),
        )


@dataclass(frozen=True)
class Comparison:
    title: str
    results: list[MethodResult]

    def __str__(self) -> str:
        rows = [["method", "solved", "gain (95% interval)", "tokens/attempt", *_COSTS]]
        finished = [(result, result.evaluation) for result in self.results if result.evaluation]
        for _, evaluation in finished[:1]:
            rows.append(["reference", *_outcome(evaluation["reference"], ""), *[""] * len(_COSTS)])
        for result, evaluation in finished:
            others = {key for other, _ in finished if other is not result for key in other.samples}
            origins = {"shared" if key in others else "own" for key in result.samples}
            rows.append(
                [
                    result.method,
                    *_outcome(evaluation["trained"], gain_text(evaluation["gain"])),
                    f"{result.tokens_trained:,}",
                    f"{result.training_seconds:.0f}",
                    f"{result.sampling_seconds:.0f}",
                    " and ".join(sorted(origins, reverse=True)) or "none",
                ]
            )
        failures = [f"\n{r.method} failed: {r.error}" for r in self.results if r.error]
        return "\n".join([self.title, aligned(rows), *failures])


def _outcome(metrics: dict[str, Any], gain: str) -> list[str]:
    return [percent(metrics["solved_by_turn"][-1]), gain, f"{metrics['tokens']:.1f}"]
