"""A release's card, in the Hub's format. It reads what manifests hold and nothing else."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from driftline.core.tables import Table, counted, number, settings_table
from driftline.derive.gains import gain_lines, loss_warning
from driftline.derive.statistics import RUN_OF_WORDS
from driftline.models.samplers.teacher import teacher_of
from driftline.reports import markdown as md
from driftline.reports import provenance
from driftline.reports.funnel import funnel
from driftline.reports.summaries import (
    before_and_after,
    benchmarks_table,
    length_bias_text,
    weights_text,
)
from driftline.stages import STAGES
from driftline.store.lineage import Lineage
from driftline.store.manifests import Manifest

_SIZES = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M", "100M<n<1B")
_SPREAD = ("", "Least", "Median", "Mean", "90th percentile", "Most")
_FUNNEL = ("Step", "Entered", "Left out", "Went on")
_ROWS = {
    "weights": "weighted trajectories",
    "trajectories": "trajectories",
    "advantages": "weighted turns",
    "pairs": "preference pairs",
    "labels": "labelled trajectories",
    "groups": "rewarded trajectories",
}


@dataclass
class Card:
    """It is among the files that the release's manifest lists, so it takes that in parts."""

    key: str
    spec: Mapping[str, Any]
    details: Mapping[str, Any]
    inputs: Mapping[str, Manifest]
    lineage: Lineage

    def __str__(self) -> str:
        is_model = self.spec["kind"] == "model"
        metadata = self._model_metadata() if is_model else self._data_metadata()
        blocks = [
            f"---\n{metadata}\n---",
            f"# {md.text(self.key)}",
            *(self._model() if is_model else self._data()),
            *self._source(),
            *self._sampling(),
            *self._accounts(),
            *(() if is_model else self._statistics()),
            *self._overlap(),
            *self._rebuilding(),
        ]
        return "\n\n".join(blocks) + "\n"

    @cached_property
    def _steps(self) -> dict[str, Manifest]:
        return provenance.with_upstream(self.inputs, self.lineage)

    def _of(self, stage: str) -> list[Manifest]:
        return [step for step in self._steps.values() if step.stage == stage]

    def _data_metadata(self) -> str:
        from huggingface_hub import DatasetCardData

        digits, stated = len(str(sum(self.details["rows"].values()))), self.spec["license"]
        hub_id = re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", (stated or "unknown").lower())
        is_judged = any(provenance.is_model_labelled(s.spec["scorer"]) for s in self._of("score"))
        return DatasetCardData(
            pretty_name=self.key,
            license=hub_id[0] if hub_id else "other",
            task_categories=["text-generation"],
            size_categories=[_SIZES[min(max(digits - 3, 0), len(_SIZES) - 1)]],
            tags=["driftline", *(["model-labelled"] if is_judged else [])],
            configs=self.details["configs"],
        ).to_yaml()

    def _model_metadata(self) -> str:
        """It names no licence, since that of the data says nothing of the base model's."""
        from huggingface_hub import ModelCardData

        last = self._of("train")[-1]
        return ModelCardData(
            library_name="transformers",
            pipeline_tag="text-generation",
            base_model=(provenance.base_policy(last, self.lineage) or {}).get("model"),
            tags=["driftline", last.spec["method"]],
        ).to_yaml()

    def _data(self) -> Iterator[str]:
        kind, rows = _ROWS[self.spec["rows"]], self.details["rows"]
        if self.spec["rows"] == "labels" and any("labelled" in s.counts for s in self._of("pair")):
            kind = "labelled turns"
        tables = ", ".join(f"`{config['config_name']}`" for config in self.details["configs"][1:])
        yield f"{sum(rows.values()):,} {kind} ({counted(rows)}), made with Driftline."
        if self.spec["rows"] == "trajectories":
            yield "These are all of them, failures included. SFT chooses among them as it trains."
        yield md.code(f'datasets.load_dataset("artifacts/release/{self.key}")', "python")
        yield f"A second argument opens one of the tables behind them: {tables}."

    def _model(self) -> Iterator[str]:
        training, place = self._of("train")[-1], f"artifacts/release/{self.key}"
        start = md.text(provenance.policy_text(training, self.lineage))
        evaluations = self._of("evaluate")
        if evaluations and (warning := loss_warning(evaluations[-1])):
            yield f"> **Warning:** {md.text(warning)}"
        yield f"Trained with Driftline from {start}. The base model's licence applies."
        is_multimodal = any(name.endswith("processor_config.json") for name in training.files)
        loader = "AutoModelForMultimodalLM" if is_multimodal else "AutoModelForCausalLM"
        yield md.code(f'transformers.{loader}.from_pretrained("{place}")', "python")
        yield "## Evaluation"
        if evaluations:
            last = evaluations[-1]
            yield md.text(provenance.evaluation_text(last, self.lineage))
            yield from (f"> **Warning:** {md.text(warning)}" for warning in last.warnings)
            for table in last.details:
                yield md.table(before_and_after(last, table))
                yield from (f"{line.capitalize()}." for line in gain_lines(last, table))
            if benchmarks := benchmarks_table(last):
                yield md.table(benchmarks)
        else:
            yield "It has not been evaluated."
        yield "## Training"
        done = {name: training.counts.get(name) for name in ("steps", "trained_tokens")}
        yield _settings({**training.spec, "policy": self.spec["policy"], **done})
        for step in self._of("rewrite")[-1:]:
            yield _settings({"rewrite": step.spec | {"policy": None, "version": None}})
        for step in (one for one in self._of("filter")[:1] if "kept" in one.counts):
            yield _settings({"filter": step.spec | {"version": None}})

    def _source(self) -> Iterator[str]:
        tasks = self._of("tasks")[0]
        sources = {n: provenance.source_text(s) for n, s in provenance.sources_of(tasks).items()}
        yield "## Source"
        yield f"Its licence: {md.text(self.spec['license'] or 'not stated')}."
        settings = dict(provenance.source_settings(tasks))
        if "release" in settings.get("source", ()):  # it keeps its splits, whatever the shares
            settings |= {"holdout": None, "validation": None}
        if "mix" in settings:  # its sources are given in words, under their dotted keys
            settings["mix"] = {
                name: own | {"source": None} for name, own in settings["mix"].items()
            }
        yield _settings(settings | sources)

    def _sampling(self) -> Iterator[str]:
        samples = {
            label: step
            for label, step in self._steps.items()
            if "per_task" in step.spec and step.stage == "sample"
        }
        yield "## Policy and sampling"
        for label, sample in samples.items():
            step = f" in the step {md.text(label)}" if len(samples) > 1 else ""
            policy = md.text(provenance.policy_text(sample, self.lineage))
            if teacher := teacher_of(sample.spec):
                yield f"Written{step} by the teacher {md.text(teacher)}, for {policy}."
            else:
                yield f"Sampled{step} from {policy}."
            yield _settings(provenance.sampling_settings(sample))
            yield f"It holds {md.text(counted(sample.counts))}."
        for one in self._of("curriculum"):
            yield f"Curriculum: {md.text(counted(one.counts) or 'no new task')}."
            yield _settings({"curriculum": one.spec | {"policy": None, "version": None}})
        if any("sample" in training.spec for training in self._of("train")):
            yield "Training sampled and scored each round itself, with the settings above."
        elif not samples:
            yield "The trajectories were given, so what wrote them, and how, is not recorded."

    def _accounts(self) -> Iterator[str]:
        if (scorers := provenance.scorers_table(self._steps)).rows:
            yield from ("## Scorers", md.table(scorers))
        rows = [step.cells() for step in funnel(self._steps, self.lineage)]
        yield from ("## Funnel", md.table(Table(_FUNNEL, rows)))
        trained = next((one.details.get("sources") for one in self._of("train")[::-1]), None)
        if shares := trained or self.details.get("sources"):
            yield "Of the training split, the sources make up:"
            yield md.table(provenance.sources_table(shares, is_estimate=not trained))
        if warnings := [warning for step in self._steps.values() for warning in step.warnings]:
            yield "\n".join(f"- Warning: {md.text(warning)}" for warning in warnings)

    def _statistics(self) -> Iterator[str]:
        spreads = self.details["spreads"].items()
        rows = [(name, *map(number, figures.values())) for name, figures in spreads]
        yield "## Statistics of the training split"
        yield md.table(Table(_SPREAD, rows, range(1, len(_SPREAD))))
        if sides := self.details.get("longer_side"):
            yield length_bias_text(sides)
        for step in self.inputs.values():
            if step.stage == "weigh":
                yield weights_text(step)
                yield _settings({"reward": step.spec["reward"]["spec"]})
            elif STAGES[step.stage].keeps and not provenance.repeats_rows(step):
                yield _settings({step.stage: step.spec | {"version": None}})

    def _overlap(self) -> Iterator[str]:
        found = self.spec["overlap"]
        removed = self._of("tasks")[0].dropped.get("prompt_also_in_holdout", 0)
        yield "## Overlap with the holdout"
        if not found["held_out"]:
            yield "No task is held out."
            return
        yield (
            f"Of {found['held_out']:,} held-out prompts, {found['equal']:,} equal a training "
            f"prompt but for case and spacing, and {found['close']:,} more share a run of "
            f"{RUN_OF_WORDS} words with one. Rows of the source that were left out for repeating "
            f"a held-out prompt: {removed:,}."
        )

    def _rebuilding(self) -> Iterator[str]:
        libraries = [*self._steps.values()][-1].libraries
        versions = ", ".join(f"{name} {version}" for name, version in libraries.items())
        yield "## Rebuilding"
        yield md.code(self.spec["command"], "sh")
        yield (
            "The release's `recipe.yaml` has the settings. Sampling again repeats the "
            f"distribution, and not always the tokens. It was made with {md.text(versions)}."
        )


def _settings(spec: Mapping[str, Any]) -> str:
    return md.table(settings_table({**spec, "version": None}))
