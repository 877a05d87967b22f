"""The `tasks` section of a recipe, and turning its sources' rows into tasks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, ValidationInfo, model_validator

from driftline.errors import BadInputError
from driftline.hashing import digest
from driftline.records import Message, Task
from driftline.sources.demonstrations import read_demonstration
from driftline.sources.files import Row
from driftline.sources.kinds import AnySource, Source, parse_source
from driftline.sources.splits import plain_text, split_of
from driftline.sources.templates import columns_in, fill, usual_template
from driftline.spec import Spec
from driftline.store.lookups import Lookups

_USUAL_COLUMNS = {
    "prompt": ("prompt", "question", "problem", "query", "instruction", "input"),
    "answer": (
        "answer",
        "final_answer",
        "ground_truth",
        "target",
        "solution",
        "response",
        "output",
    ),
    "id": ("task_id", "id", "unique_id"),
}


def _share_or_source(given: Any, info: ValidationInfo) -> float | Source:
    if isinstance(given, str) and given.replace(".", "", 1).isdecimal():
        given = float(given)
    if not isinstance(given, int | float):
        return parse_source(given, info)
    if not 0 <= given < 1:
        raise ValueError(f"{given:g} is not a share below 1, such as 0.1, nor a source of its own")
    return float(given)


ShareOrSource = Annotated[float | Source, PlainValidator(_share_or_source)]


class TasksSpec(Spec):
    source: AnySource
    prompt: str | None = None
    answer: str | None = None
    system: str | None = None
    id: str | None = None
    demonstration: str | None = None
    holdout: ShareOrSource = 0.1
    validation: ShareOrSource = 0.05
    limit: int | None = Field(default=None, ge=1)
    max_prompt_chars: int | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if _share(self.holdout) + _share(self.validation) >= 1:
            raise ValueError("holdout and validation leave nothing to train on. Lower them")
        for setting in ("prompt", "answer", "id", "demonstration"):
            if (template := getattr(self, setting)) and not columns_in(template):
                raise ValueError(f'{setting} names no column. Write "{{{template}}}", with braces')
        return self

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        sources = {name: value for name, value in self if isinstance(value, Source)}
        settings = self.identity()
        if self.demonstration is None:  # tasks without any keep their key
            del settings["demonstration"]
        return settings | {name: s.contents(lookups) for name, s in sources.items()}


@dataclass(frozen=True)
class ReadTask:
    task: Task
    place: str
    demonstration: list[Message]


def load_tasks(spec: TasksSpec, lookups: Lookups) -> Iterator[ReadTask]:
    """Every row of every source, duplicates included."""
    yield from _read(spec, "source", islice(spec.source.rows(lookups), spec.limit))
    for split in ("holdout", "validation"):
        if isinstance(source := getattr(spec, split), Source):
            for read in _read(spec, split, source.rows(lookups)):
                # Separate files often number their rows from the same start.
                task = replace(read.task, split=split, task_id=f"{split}:{read.task.task_id}")
                yield replace(read, task=task)


def _read(spec: TasksSpec, setting: str, rows: Iterator[Row]) -> Iterator[ReadTask]:
    first = next(rows, None)
    if first is None:
        raise BadInputError(f"tasks.{setting} has no rows. Point it at a source that holds tasks.")
    for row in chain([first], rows):
        prompt, answer = (_required(spec, name, row) for name in ("prompt", "answer"))
        system = fill(spec.system or "", row, "tasks.system") or None
        id_template = usual_template(row, _USUAL_COLUMNS["id"]) if spec.id is None else spec.id
        given_id = fill(id_template or "", row, "tasks.id")
        name = given_id or plain_text(prompt)
        split = split_of(name, _share(spec.holdout), _share(spec.validation))
        task_id = given_id or digest(system, prompt, answer)[:16]
        shown = spec.demonstration if setting != "holdout" else None
        demonstration = read_demonstration(shown, row) if shown else []
        yield ReadTask(Task(task_id, split, prompt, answer, system), row.place, demonstration)


def _required(spec: TasksSpec, name: str, row: Row) -> str:
    template = getattr(spec, name) or usual_template(row, _USUAL_COLUMNS[name])
    if template is None:
        raise BadInputError(
            f"{row.place}: no column holds the {name}. The row has {', '.join(row.values)}. "
            f'Set tasks.{name} to a template, such as "{{{next(iter(row.values), "column")}}}".'
        )
    if not any(fill(f"{{{column}}}", row, f"tasks.{name}") for column in columns_in(template)):
        raise BadInputError(
            f"{row.place}: the {name} ({template}) is empty. Mend or remove the row."
        )
    return fill(template, row, f"tasks.{name}")


def _share(setting: float | Source) -> float:
    return 0.0 if isinstance(setting, Source) else setting
