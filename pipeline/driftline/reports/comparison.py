"""The table of `driftline compare`: what each method reached, and what it cost."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from driftline.core.tables import aligned, percent
from driftline.derive.gains import SUCCESS, loss_warning, main_results
from driftline.derive.metrics import MODELS
from driftline.reports.provenance import repeats_rows, tokens_trained
from driftline.stages import upstream
from driftline.store.artifacts import Artifact

_COLUMNS = (
    *("method", "solved", "gain (95% interval)", "from cut-offs", "without cut-offs"),
    *("calls a tool", "tokens/attempt", "tokens trained", "train s", "sample s", "sample"),
)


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
    """The keys of the artifacts that hold the method's rollouts."""
    error: str | None = None
    warning: str | None = None
    """Set if the trained model is significantly worse than the reference."""

    @classmethod
    def of(cls, method: str, artifacts: Sequence[Artifact]) -> "MethodResult":
        """Sums up a finished run's artifacts. A shared sample counts in full for each method."""
        manifests = [artifact.manifest for artifact in artifacts]

        def seconds(stages: Iterable[str]) -> float:
            return sum(one.seconds for stage in stages for one in manifests if one.stage == stage)

        models = [artifact for artifact in artifacts if artifact.manifest.stage == "train"]
        trained = [model.manifest for model in models]
        in_the_loop = sum(manifest.details.get("sampling_seconds", 0) for manifest in trained)
        samples = (m for m in manifests if m.counts.keys() & {"trajectories", "imported"})
        return cls(
            method=method,
            model=models[-1].path,
            evaluation=main_results(manifests[-1]),
            tokens_trained=round(sum(map(tokens_trained, trained))),
            sampling_seconds=seconds({"attempts", *upstream("score")}) + in_the_loop,
            training_seconds=seconds(upstream("train") - upstream("score")) - in_the_loop,
            samples=tuple(sample.key for sample in samples if not repeats_rows(sample)),
            warning=loss_warning(manifests[-1]),
        )


@dataclass(frozen=True)
class Comparison:
    title: str
    results: list[MethodResult]

    def __str__(self) -> str:
        finished = [(result, result.evaluation) for result in self.results if result.evaluation]
        rows = [{"method": "reference"} | _outcome(e["reference"]) for _, e in finished[:1]]
        for result, evaluation in finished:
            others = {key for other, _ in finished if other is not result for key in other.samples}
            origins = {"shared" if key in others else "own" for key in result.samples}
            rows.append(
                {
                    "method": result.method,
                    **_outcome(evaluation["trained"]),
                    **_gains(evaluation),
                    "tokens trained": f"{result.tokens_trained:,}",
                    "train s": f"{result.training_seconds:.0f}",
                    "sample s": f"{result.sampling_seconds:.0f}",
                    "sample": " and ".join(sorted(origins, reverse=True)) or "none",
                }
            )
        was_cut_off = any(e[m]["cut_off"] for _, e in finished for m in MODELS)
        hidden = set() if was_cut_off else {"from cut-offs", "without cut-offs"}
        hidden |= set() if any("calls a tool" in row for row in rows) else {"calls a tool"}
        header = [column for column in _COLUMNS if column not in hidden]
        table = aligned([header, *([row.get(column, "") for column in header] for row in rows)])
        warnings = [f"\nwarning: {r.method}: {r.warning}" for r in self.results if r.warning]
        failures = [f"\n{r.method} failed: {r.error}" for r in self.results if r.error]
        return "\n".join([self.title, table, *warnings, *failures])


def _outcome(metrics: dict[str, Any]) -> dict[str, str]:
    return {
        "solved": percent(metrics["solved_by_turn"][-1]),
        "tokens/attempt": f"{metrics['tokens']:.1f}",
    } | ({"calls a tool": percent(metrics["tool_use"])} if "tool_use" in metrics else {})


def _gains(evaluation: dict[str, Any]) -> dict[str, str]:
    parts, gain = SUCCESS.parts(evaluation), SUCCESS.without_cut_offs(evaluation)
    return {
        "gain (95% interval)": SUCCESS.short(evaluation["gain"]),
        "from cut-offs": parts[0] if parts else "-",
        "without cut-offs": f"{SUCCESS.short(gain)} on {gain['tasks']:,}" if gain else "-",
    }
