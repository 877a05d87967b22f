"""The `trajectories` section of a recipe, and the lookup of its columns in a row."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from driftline.core.spec import IF_SET
from driftline.sources import column_names
from driftline.sources.kinds import Released, SourceSection
from driftline.sources.rows import Row
from driftline.sources.splits import require_training_share
from driftline.sources.templates import (
    as_id,
    as_template,
    as_text,
    columns_in,
    fill,
    key_of,
    normalise_name,
    parse_cell,
    pick,
    usual_template,
)
from driftline.store.artifacts import Artifact

_USUAL_COLUMNS = {
    "id": ("trajectory_id", "id"),
    "task_id": ("task_id", "prompt_id", "question_id", "problem_id"),
    "messages": ("messages", "conversations", "conversation", "traj", "trajectory", "dialogue"),
    "prompt": column_names.PROMPT,
    "system": ("system", "system_prompt"),
    "response": ("response", "responses", "completion", "completions", "output", "outputs"),
    "chosen": ("chosen", "preferred_output", "chosen_response"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "rejected_messages"),
    "label": ("label", "kto_tag"),
    "reward": ("reward", "rewards", "score", "scores"),
    "answer": (*column_names.GOLD, "gold"),
    "tools": ("tools", "functions", "input.tools"),
    "finish_reason": ("finish_reason", "finish_reasons", "stop_reason", "done_reason"),
}
_SHAPING = ("turns", "reasoning", "pass_at", "known_by", "limit")
_DIALOGUE_ROLES = ("messages", "response", "chosen", "rejected")
_MAY_BE_INSIDE = {"prompt": "input"} | {
    role: name.partition(".")[0]
    for role, names in _USUAL_COLUMNS.items()
    for name in names
    if "." in name
}
"""Roles whose usual column may be a field of this one, so that it can differ from row to row."""


class LogsSpec(SourceSection):
    shorthand = "source"

    id: str | None = None
    task_id: str | None = None
    messages: str | None = None
    prompt: str | None = None
    system: str | None = None
    response: str | list[str] | None = None
    chosen: str | None = None
    rejected: str | None = None
    label: str | list[str] | None = None
    reward: str | list[str] | None = None
    answer: str | None = None
    tools: str | None = None
    finish_reason: str | list[str] | None = None
    turns: Literal["all", "last"] = "all"
    reasoning: Annotated[Literal["keep", "drop"], IF_SET] = "keep"
    pass_at: Annotated[float | None, IF_SET] = None
    known_by: Annotated[Literal["prompt", "task_id"], IF_SET] = "prompt"
    holdout: float = Field(default=0.0, ge=0, lt=1)
    validation: float = Field(default=0.05, ge=0, lt=1)
    limit: int | None = Field(default=None, ge=1)
    skip_bad_rows: bool = False

    @model_validator(mode="after")
    def _leaves_training_data(self) -> Self:
        require_training_share(self.holdout, self.validation)
        return self

    @model_validator(mode="after")
    def _leaves_a_release_unchanged(self) -> Self:
        if isinstance(self.source, Released):
            shaping = self.model_fields_set & {*_USUAL_COLUMNS, *_SHAPING}
            if name := min(shaping | self.source.model_fields_set & {"split"}, default=None):
                raise ValueError(f"a release's trajectories are taken as they are. Remove {name}")
        return self

    @property
    def release(self) -> Artifact | None:
        return self.source.artifact if isinstance(self.source, Released) else None

    @property
    def entries(self) -> "dict[str, LogsSpec]":
        """The sources to import, by what each puts before its ids. A `Mix` has several."""
        return {"": self}

    @cached_property
    def named_columns(self) -> set[str]:
        """The row's own columns that the templates read, by their normalised names."""
        names = (name for template in self.all_templates for name in columns_in(template))
        return {normalise_name(part) for name in names for part in (name, name.partition(".")[0])}

    def templates(self, role: str) -> list[str]:
        """The templates that the recipe gives for a role. `""` says that no column has it."""
        written = getattr(self, role) or []
        return list(map(as_template, [written] if isinstance(written, str) else written))

    @cached_property
    def all_templates(self) -> list[str]:
        return [template for role in _USUAL_COLUMNS for template in self.templates(role)]

    def known_columns(self) -> list[str]:
        named = (name for template in self.all_templates for name in columns_in(template))
        usual = (name for names in _USUAL_COLUMNS.values() for name in names)
        return [*named, *usual, "contents", "gen_ai.input.messages"]


@dataclass
class _Layout:
    """What follows from a row's column names alone, and so holds for all rows that have them."""

    templates: dict[str, str | None] = field(default_factory=dict)
    absent: set[str] = field(default_factory=set)
    keys: dict[str, str | None] = field(default_factory=dict)
    """For a role that is one whole column, the row's name for it. None if no column has it."""
    others: dict[tuple[str, ...], list[str]] = field(default_factory=dict)


Layouts = dict[tuple[str, ...], _Layout]


class Columns:
    """Looks up a row's columns by their role, such as `prompt` or `reward`."""

    def __init__(self, spec: LogsSpec, row: Row, layouts: Layouts) -> None:
        """`layouts` is a cache, which the rows of one `spec` share."""
        self.spec, self.row = spec, row
        names = tuple(row.values)
        self._layout = layouts.get(names) or layouts.setdefault(names, _Layout())
        self._keys = self._layout.keys

    def template(self, role: str) -> str | None:
        if role in self._layout.templates:
            return self._layout.templates[role]
        template = self._find_template(role)
        outer = _MAY_BE_INSIDE.get(role)
        if not (outer and normalise_name(outer) in map(normalise_name, self.row.values)):
            self._layout.templates[role] = template
            self._layout.absent |= set() if template else {role}
        return template

    def is_known_to_lack(self, roles: set[str]) -> bool:
        """Whether an earlier row with the same column names had none of these roles."""
        return roles <= self._layout.absent

    def _find_template(self, role: str) -> str | None:
        if getattr(self.spec, role) is not None:
            return next(iter(self.spec.templates(role)), None)
        if role == "prompt":
            nested = usual_template(self.row, ["input.messages"])
            return nested or column_names.prompt_template(self.row)
        found = usual_template(self.row, _USUAL_COLUMNS[role])
        if found == "{chosen_response}" and not self.template("rejected"):  # it is then a number
            return None
        # A column that the recipe gives to one role does not also play its usual one.
        return None if found in self.spec.all_templates else found

    def value(self, role: str) -> Any:
        """The role's value: None if it has no column, and a list if it has several."""
        if role in self._keys:
            key = self._keys[role]
            return None if key is None else self.row.values[key]
        setting = f"trajectories.{role}"
        if isinstance(getattr(self.spec, role), list):
            return [pick(template, self.row, setting) for template in self.spec.templates(role)]
        template = self.template(role)
        key = key_of(template, self.row) if template else None
        if role in self._layout.templates and (key or not template):
            self._keys[role] = key
        return pick(template, self.row, setting) if template else None

    def has(self, role: str) -> bool:
        return _is_present(self.value(role))

    def text(self, role: str) -> str:
        value = self.value(role)
        if value is None:
            return ""
        if not isinstance(value, (str, int)):  # `fill` refuses what is not text
            value = fill(self.template(role) or "", self.row, f"trajectories.{role}")
        text = as_text(value).strip()
        return as_id(text) if role.endswith("id") else text

    def per_response(self, role: str, count: int) -> list[Any]:
        """One value for each of the row's `count` responses."""
        if not _is_present(given := self.value(role)):
            return [None] * count
        values = parse_cell(given)
        if not isinstance(values, list):
            if count == 1:
                return [values]
            values = [values]
        if len(values) != count:
            raise self.row.error(
                f"{self.template(role)} has {len(values)} value(s) for {count} response(s). Mend "
                f'the row, or set trajectories.{role} to another column or to "".'
            )
        return [v[0] if isinstance(v, list) and len(v) == 1 else v for v in values]

    def other_columns(self, *used: str) -> dict[str, Any]:
        """The row without the columns of the `used` roles, whose text the messages hold."""
        values, others = self.row.values, self._layout.others
        if used not in others:
            templates = (self.template(role) for role in used if role in _DIALOGUE_ROLES)
            taken = {normalise_name(template[1:-1]) for template in templates if template}
            others[used] = [name for name in values if normalise_name(name) not in taken]
        return {name: values[name] for name in others[used]}


def _is_present(value: Any) -> bool:
    return value is not None and bool(value if isinstance(value, list) else as_text(value).strip())


def trusted_among(sources: Iterable[LogsSpec]) -> list[int]:
    """The numbers of the sources whose task ids hold, whatever their prompts."""
    return [number for number, spec in enumerate(sources) if spec.known_by == "task_id"]
