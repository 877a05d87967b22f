"""The `tasks` section of a recipe, and the conversion of its sources' rows into tasks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, ValidationInfo, model_validator

from driftline.core.errors import BadInputError
from driftline.core.hashing import digest
from driftline.core.logs import as_message
from driftline.core.records import Message, Split, Task, reply_indices
from driftline.core.spec import IF_SET
from driftline.sources import column_names
from driftline.sources.kinds import (
    ReasoningGym,
    Released,
    ReleasedRow,
    Source,
    SourceSection,
    parse_source,
)
from driftline.sources.messages import read_messages
from driftline.sources.rows import Row, RowValidator
from driftline.sources.splits import (
    normalise_prompt,
    require_training_share,
    shared_prompts,
    split_of,
)
from driftline.sources.templates import (
    as_text,
    columns_in,
    fill,
    fill_id,
    normalise_name,
    pick,
    require_a_column,
    usual_template,
)
from driftline.store.lookups import Lookups

_ANSWER = (*column_names.GOLD, "solution", "response", "output")
_ID = ("task_id", "id", "unique_id")
_DIALOGUE = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def _share_or_source(given: Any, info: ValidationInfo) -> float | Source:
    if isinstance(given, str) and given.replace(".", "", 1).isdecimal():
        given = float(given)
    if not isinstance(given, int | float):
        return parse_source(given, info)
    if not 0 <= given < 1:
        raise ValueError(f"{given:g} is not a share below 1, such as 0.1, nor a source of its own")
    return float(given)


ShareOrSource = Annotated[float | Source, PlainValidator(_share_or_source)]


class TasksSpec(SourceSection):
    prompt: str | None = None
    answer: str | None = None
    system: str | None = None
    id: str | None = None
    demonstration: str | None = None
    holdout: ShareOrSource = 0.1
    validation: ShareOrSource = 0.05
    limit: int | None = Field(default=None, ge=1)
    max_prompt_chars: int | None = Field(default=None, ge=1)
    skip_bad_rows: bool = False
    known_by: Annotated[Literal["prompt", "whole_task"] | None, IF_SET] = None
    join: Annotated[int, IF_SET] = Field(default=1, ge=1)

    @property
    def verifier(self) -> dict[str, Any] | None:
        """The settings of the verifier that these tasks need, if the usual one will not do."""
        if self.join > 1:
            return {"kind": "exact_parts"}
        return {"kind": "reasoning_gym"} if isinstance(self.source, ReasoningGym) else None

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if self.join > 1 and self.demonstration:
            raise ValueError("demonstrations cannot be joined. Remove `join` or `demonstration`")
        require_training_share(_share(self.holdout), _share(self.validation))
        for setting in ("prompt", "answer", "id", "demonstration"):
            if template := getattr(self, setting):
                require_a_column(setting, template)
        return self


@dataclass(frozen=True)
class ReadTask:
    task: Task
    place: str
    demonstration: list[Message]
    is_named: bool = True
    """Whether its row gave it an id."""
    is_placed: bool = False
    """Whether its source gave it a split."""


def load_tasks(
    spec: TasksSpec, lookups: Lookups, validator: RowValidator, only: Split | None = None
) -> Iterator[ReadTask]:
    """Yields a task for every row, duplicates included. `only` picks one split of a release."""
    rows = list(_read_sources(spec, lookups, validator, only))
    shared = set() if spec.known_by else shared_prompts(row.task for row in rows)
    for row in rows:
        is_shared = bool(shared) and normalise_prompt(row.task.prompt) in shared
        is_whole = is_shared or spec.known_by == "whole_task"
        yield _known_as_a_whole(spec, row) if is_whole and not row.task.identity else row


def _known_as_a_whole(spec: TasksSpec, row: ReadTask) -> ReadTask:
    """Gives a task an identity, and an id and a split by that if its row decides neither."""
    task = row.task
    hidden: list[tuple[str, str]] = []
    if spec.known_by == "whole_task":
        labels = set(map(normalise_name, _ID))
        cells = ((normalise_name(name), as_text(v).strip()) for name, v in task.columns.items())
        # The prompt's column is compared as a prompt, and an empty cell is as good as none.
        hidden = sorted(c for c in cells if c[0] not in labels and c[1] not in ("", task.prompt))
    # Without the system text, in which a warm start and its main recipe may differ.
    identity = digest(normalise_prompt(task.prompt), task.answer, hidden)
    task = replace(task, identity=identity)
    if not row.is_named and spec.known_by == "whole_task":
        task = replace(task, task_id=f"{task.task_id[:-16]}{identity[:16]}")
    if not (row.is_named or row.is_placed):
        task = replace(
            task, split=split_of(identity, _share(spec.holdout), _share(spec.validation))
        )
    return replace(row, task=task)


def _read_sources(
    spec: TasksSpec, lookups: Lookups, validator: RowValidator, only: Split | None
) -> Iterator[ReadTask]:
    templates = f"{spec.prompt} {spec.answer} {spec.id} {spec.system} {spec.demonstration}"
    known_columns = (*column_names.PROMPT, *_ANSWER, *_ID, *columns_in(templates))

    def read(setting: str, source: Source, limit: int | None = None) -> list[ReadTask]:
        if isinstance(source, Released) and not source.split:  # or its training tasks would leak
            source = source.model_copy(update={"split": only if setting == "source" else setting})
        rows = list(islice(source.rows(lookups, known_columns), limit))
        if not rows:
            raise BadInputError(
                f"{validator.setting}.{setting} has no rows. Point it at a source that holds tasks."
            )
        has_answers = spec.answer != "" and bool(spec.answer or any(map(_has_answer_column, rows)))
        make = partial(_read, spec, validator.setting, has_answers, setting == "holdout")
        return list(validator.apply(make, rows))

    yield from read("source", spec.source, spec.limit)
    for split in ("holdout", "validation"):
        if isinstance(source := getattr(spec, split), Source):
            for found in read(split, source):
                # Separate files often number their rows from the same start.
                task = replace(found.task, split=split, task_id=f"{split}:{found.task.task_id}")
                yield replace(found, task=task, is_placed=True)


def _has_answer_column(row: Row) -> bool:
    try:
        return usual_template(row, _ANSWER) is not None
    except BadInputError:  # two columns match, which is reported when the row is read
        return True


def _read(spec: TasksSpec, section: str, has_answer: bool, is_holdout: bool, row: Row) -> ReadTask:
    if isinstance(row, ReleasedRow):
        task, is_named = _released_task(spec, section, row), True
    else:
        task, is_named = _new_task(spec, section, has_answer, row)
    template = None if is_holdout else spec.demonstration
    return ReadTask(task, row.place, _demonstration(template, row) if template else [], is_named)


def _new_task(spec: TasksSpec, section: str, has_answer: bool, row: Row) -> tuple[Task, bool]:
    """The row's task, and whether the row gives its id."""
    template = spec.prompt or column_names.prompt_template(row) or _missing("prompt", section, row)
    system, prompt = _system_and_prompt(template, row, section)
    system = fill(spec.system or "", row, f"{section}.system") or system
    answer, setting = "", f"{section}.answer"
    if has_answer:
        template = spec.answer or usual_template(row, _ANSWER) or _missing("answer", section, row)
        answer = as_text(pick(template, row, setting)).strip()
        if answer != "[]" and column_names.is_blank(template, row, setting):  # [] is "call no tool"
            raise row.error(f"the answer ({template}) is empty. Mend or remove the row.")
    id_template = usual_template(row, _ID) if spec.id is None else spec.id
    given_id = fill_id(id_template or "", row, f"{section}.id")
    split = split_of(
        given_id or normalise_prompt(prompt), _share(spec.holdout), _share(spec.validation)
    )
    task_id = given_id or digest(system, prompt, answer)[:16]
    return Task(task_id, split, prompt, answer, system, row.values), bool(given_id)


def _released_task(spec: TasksSpec, section: str, row: ReleasedRow) -> Task:
    """A released task keeps its id and split. Each template in the recipe replaces one field."""
    task = row.task
    if spec.prompt:
        system, prompt = _system_and_prompt(spec.prompt, row, section)
        task = replace(task, prompt=prompt, system=system or task.system)
    if spec.system is not None:
        task = replace(task, system=fill(spec.system, row, f"{section}.system") or None)
    if spec.answer is not None:
        task = replace(task, answer=as_text(pick(spec.answer, row, f"{section}.answer")).strip())
    return task


def _system_and_prompt(template: str, row: Row, section: str) -> tuple[str | None, str]:
    match list(map(as_message, column_names.read_prompt(template, row, f"{section}.prompt"))):
        case [{"role": "user", "content": prompt}]:
            return None, str(prompt).strip()
        case [{"role": "system", "content": system}, {"role": "user", "content": prompt}]:
            return str(system).strip() or None, str(prompt).strip()
    raise row.error(
        "a task's prompt is one user message, with at most a system message before it. Name one "
        f"in {section}.prompt, as in {{prompt.0.content}}, or import dialogues with `trajectories`."
    )


def _demonstration(template: str, row: Row) -> list[Message]:
    """The demonstration from its first reply to its last, or no messages if its columns are empty.

    The environment supplies the opening, so that expert and policy start from the same prompt.
    """
    setting = "tasks.demonstration"
    if column_names.is_blank(template, row, setting):
        return []
    value = pick(template, row, setting)
    if not (isinstance(value, list) or (isinstance(value, str) and _DIALOGUE.match(value))):
        return [Message(role="assistant", content=fill(template, row, setting))]
    messages = read_messages(value, row, "the demonstration")
    if any("tool_calls" in message for message in messages):
        raise row.error(
            "the demonstration has `tool_calls`. Write each call in its message's text, as the "
            "environment reads it, or import the dialogues with `trajectories`."
        )
    if number := next((n for n, m in enumerate(messages, start=1) if m["content"] is None), None):
        raise row.error(f"message {number} of the demonstration has no content. Mend or empty it.")
    replies = reply_indices(messages)
    if not replies or any(second == first + 1 for first, second in pairwise(replies)):
        raise row.error(
            "a demonstration needs an assistant message, and never two in a row. Mend or empty it."
        )
    return list(map(as_message, messages[replies[0] : replies[-1] + 1]))


def _missing(name: str, section: str, row: Row) -> str:
    raise row.error(
        f"no column holds the {name}. The row has {', '.join(row.values)}. Set {section}.{name} "
        f'to a template, such as "{{{next(iter(row.values), "column")}}}".'
    )


def _share(setting: float | Source) -> float:
    return 0.0 if isinstance(setting, Source) else setting
