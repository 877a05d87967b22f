"""An entry of `evaluate.benchmarks`: a task of lm-eval, and running a model on it."""

import glob
import math
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationInfo, model_validator

from driftline.core.errors import BadInputError, one_line, require_extra, suggest
from driftline.core.spec import locate_file, recipe_folder
from driftline.models.policy import Policy
from driftline.store.artifacts import Rows
from driftline.store.lookups import Lookups

_YAML = (".yaml", ".yml")


class BenchmarkSpec(BaseModel):
    """Its other keys, such as `num_fewshot`, are those of an lm-eval task, which validates them."""

    model_config = ConfigDict(frozen=True, extra="allow")

    task: Annotated[str, Field(min_length=1)]
    limit: int | None = Field(default=None, ge=1)
    chat: bool = False
    metric: str | None = None
    batch_size: int = Field(default=8, ge=1)
    _file: Path | None = PrivateAttr(default=None)
    _folder: Path = PrivateAttr()
    """Where the task's relative paths start."""

    @model_validator(mode="before")
    @classmethod
    def _a_name_is_the_task(cls, given: Any) -> Any:
        return {"task": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _locate(self, info: ValidationInfo) -> Self:
        self._file = locate_file(self.task, info) if self.task.endswith(_YAML) else None
        self._folder = self._file.parent if self._file else recipe_folder(info)
        return self

    @property
    def name(self) -> str:
        return self._file.stem if self._file else self.task

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        """All that changes a result. The files that a task names count by their contents."""
        settings = self.model_dump(exclude={"batch_size"}) | {"task": self.name}
        own = _files_named(yaml.safe_dump(self.model_extra), self._folder, set())
        files = [*own, *(_with_files_named(self._file, set()) if self._file else ())]
        return settings | {"files": list(map(lookups.file_digest, files))}

    def check(self) -> None:
        """Loads the task and its data, but no model."""
        with self._reporting():
            self._loaded()

    def run(self, policy: Policy) -> Rows:
        """A row for each document and metric, or for each task where a metric is no mean."""
        with self._reporting():
            manager, tasks = self._loaded()
            import lm_eval
            from lm_eval.models.huggingface import HFLM

            from driftline.models.chat import Chat
            from driftline.models.loading import load_model, sampling_dtype

            chat = Chat.load(policy)
            model = HFLM(
                load_model(policy, sampling_dtype(policy)),
                backend="causal",
                tokenizer=chat.tokenizer,
                max_length=chat.context_limit,
                batch_size=self.batch_size,
                chat_template_args=policy.spec.template_args,
            )
            options = {"limit": self.limit, "apply_chat_template": self.chat, "bootstrap_iters": 0}
            found = lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, **options)
        return [row for task in found["samples"] for row in self._rows(found, task)]

    def _loaded(self) -> tuple[Any, list[Any]]:
        from lm_eval.tasks import TaskManager
        from lm_eval.tasks._factory import TaskFactory

        (entry, index), manager = self._found(), TaskManager(include_defaults=False)
        with chdir(self._folder):
            # TaskManager.load would take a name with settings for the whole of a new task.
            built = TaskFactory().build(entry, overrides=self.model_extra, registry=index)
        tasks = manager.load(built)["tasks"].values()
        if any(task.config.unsafe_code for task in tasks):
            raise BadInputError(
                f"evaluate.benchmarks: {self.name} would run the model's code outside a sandbox. "
                "Remove it, and score such tasks with the code_tests verifier."
            )
        metrics = dict.fromkeys(name for task in tasks for name in task.aggregation())
        if self.metric and self.metric.partition(",")[0] not in metrics:
            raise BadInputError(
                f"evaluate.benchmarks: {self.name} has no metric '{self.metric}'. "
                f"{suggest(self.metric, metrics)}"
            )
        return manager, list(tasks)

    def _found(self) -> tuple[Any, dict[str, Any]]:
        """lm-eval's entry for this task, group or tag, and an index that has its members."""
        from lm_eval.tasks import TaskManager
        from lm_eval.tasks._index import TaskIndex
        from lm_eval.tasks._yaml_loader import load_yaml

        config = load_yaml(self._file) if self._file else self.model_dump()
        if self._file and isinstance(config.get("task"), list):  # a group
            beside = TaskManager(include_defaults=False, include_path=self._folder).task_index
            return TaskIndex.entry_from_config(config), _bundled_tasks() | beside
        if self._file:
            return TaskIndex.entry_from_config(config), {}
        if {"dataset_path", "doc_to_text"} <= config.keys():  # written out in the recipe
            return TaskIndex.entry_from_config({"task": self.task}), {}
        if self.task not in (index := dict(_bundled_tasks())):
            hint = suggest(self.task, index).partition("Choose from")[0]
            raise BadInputError(
                f"evaluate.benchmarks: lm-eval has no task '{self.task}'. {hint} "
                "`lm-eval ls tasks` lists them."
            )
        return index[self.task], index

    def _rows(self, found: Mapping[str, Any], task: str) -> Iterator[dict[str, Any]]:
        for key, total in found["results"][task].items():
            metric, _, kept_by = key.partition(",")
            samples = [one for one in found["samples"][task] if one["filter"] == kept_by]
            if not samples or metric not in samples[0] or self.metric not in (None, metric, key):
                continue
            rises = found["higher_is_better"][task].get(metric) is not False
            row = {"task": task, "metric": key.removesuffix(",none"), "higher_is_better": rises}
            if _is_mean(total, [one[metric] for one in samples]):
                for one in samples:
                    own = {name: one[name] for name in ("doc_id", "doc_hash")}
                    yield row | own | {"value": float(one[metric])}
            else:
                yield row | {"doc_id": None, "doc_hash": None, "value": float(total)}

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        require_extra("lm_eval", "benchmarks", "evaluate.benchmarks")
        try:
            yield
        except BadInputError:
            raise
        except Exception as error:  # a task is anyone's code, and its data may be out of reach
            raise BadInputError(
                f"evaluate.benchmarks: lm-eval failed on {self.name} ({one_line(error)}). Check "
                "the task's settings, and that its data can be read or downloaded."
            ) from error


@cache
def _bundled_tasks() -> dict[str, Any]:
    """lm-eval's tasks, groups and tags. Listing them takes longer than many a local task."""
    from lm_eval.tasks import TaskManager

    return dict(TaskManager().task_index)


def _is_mean(total: float, values: list[Any]) -> bool:
    is_plain = not any(isinstance(value, tuple | list | dict | str) for value in values)
    return is_plain and math.isclose(fmean(map(float, values)), total, abs_tol=1e-9)


def _with_files_named(file: Path, seen: set[Path]) -> Iterator[Path]:
    if file not in seen:
        seen.add(file)
        yield file
        if file.name.endswith(("yaml", "yml")):  # lm-eval's shared parts end in _yaml
            yield from _files_named(file.read_bytes(), file.parent, seen)


def _files_named(settings: str | bytes, folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The files that YAML names: data, an `include`, a group's task, a `!function`'s module."""
    try:
        scalars = [one for one in yaml.parse(settings) if isinstance(one, yaml.ScalarEvent)]
    except yaml.YAMLError as error:
        raise BadInputError(f"evaluate.benchmarks: not valid YAML ({one_line(error)})") from error
    for scalar in scalars:
        name = (
            f"{scalar.value.rpartition('.')[0]}.py" if scalar.tag == "!function" else scalar.value
        )
        patterns = name, f"{name}.yaml"
        for match in sorted(m for one in patterns for m in glob.glob(one, root_dir=folder)):  # noqa: PTH207
            if (folder / match).is_file():
                yield from _with_files_named(folder / match, seen)
