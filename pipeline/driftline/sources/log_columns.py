"""The `trajectories` section of a recipe, and the lookup of its columns in a row."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from driftline.core.spec import RUNTIME
from driftline.sources import column_names
from driftline.sources.kinds import Released, SourceSection
from driftline.sources.rows import Row
from driftline.sources.templates import (
    as_template,
    as_text,
    columns_in,
    fill,
    fill_id,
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
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "label": ("label", "kto_tag"),
    "reward": ("reward", "rewards", "score", "scores"),
    "answer": (*column_names.GOLD, "gold"),
    "tools": ("tools", "functions", "input.tools"),
    "finish_reason": ("finish_reason", "finish_reasons"),
}
_DIALOGUE_ROLES = ("messages", "response", "chosen", "rejected")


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
    holdout: float = Field(default=0.0, ge=0, lt=1)
    validation: float = Field(default=0.05, ge=0, lt=1)
    limit: int | None = Field(default=None, ge=1)
    skip_bad_rows: bool = False
    license: Annotated[str | None, RUNTIME] = None

    @model_validator(mode="after")
    def _leaves_training_data(self) -> Self:
        if self.holdout + self.validation >= 1:
            raise ValueError("holdout and validation leave nothing to train on. Lower them")
        return self

    @model_validator(mode="after")
    def _leaves_a_release_unchanged(self) -> Self:
        if isinstance(self.source, Released):
            shaping = self.model_fields_set & {*_USUAL_COLUMNS, "turns", "limit"}
            if name := min(shaping | self.source.model_fields_set & {"split"}, default=None):
                raise ValueError(f"a release's trajectories are taken as they are. Remove {name}")
        return self

    @property
    def release(self) -> Artifact | None:
        return self.source.artifact if isinstance(self.source, Released) else None

    def templates(self, role: str) -> list[str]:
        """The templates that the recipe gives for a role. `""` says that no column has it."""
        written = getattr(self, role) or []
        return list(map(as_template, [written] if isinstance(written, str) else written))

    @cached_property
    def all_templates(self) -> list[str]:
        return [template for role in _USUAL_COLUMNS for template in self.templates(role)]

    def known_columns(self) -> list[str]:
        named = (name for template in self.all_templates for name in columns_in(template))
        return [*named, *(name for names in _USUAL_COLUMNS.values() for name in names)]


@dataclass(frozen=True)
class Columns:
    """Looks up a row's columns by their role, such as `prompt` or `reward`."""

    spec: LogsSpec
    row: Row
    _templates: dict[str, str | None] = field(default_factory=dict)

    def template(self, role: str) -> str | None:
        if role not in self._templates:
            self._templates[role] = self._find_template(role)
        return self._templates[role]

    def _find_template(self, role: str) -> str | None:
        if getattr(self.spec, role) is not None:
            return next(iter(self.spec.templates(role)), None)
        if role == "prompt":
            nested = usual_template(self.row, ["input.messages"])
            return nested or column_names.prompt_template(self.row)
        found = usual_template(self.row, _USUAL_COLUMNS[role])
        # A column that the recipe gives to one role does not also play its usual one.
        return None if found in self.spec.all_templates else found

    def value(self, role: str) -> Any:
        """The role's value: None if it has no column, and a list if it has several."""
        setting = f"trajectories.{role}"
        if isinstance(getattr(self.spec, role), list):
            return [pick(template, self.row, setting) for template in self.spec.templates(role)]
        template = self.template(role)
        return pick(template, self.row, setting) if template else None

    def has(self, role: str) -> bool:
        value = self.value(role)
        return bool(value) if isinstance(value, list) else bool(as_text(value).strip())

    def text(self, role: str) -> str:
        read = fill_id if role.endswith("id") else fill
        return read(self.template(role) or "", self.row, f"trajectories.{role}")

    def per_response(self, role: str, count: int) -> list[Any]:
        """One value for each of the row's `count` responses."""
        if not self.has(role):
            return [None] * count
        values = parse_cell(self.value(role))
        values = values if isinstance(values, list) else [values]
        if len(values) != count:
            raise self.row.error(
                f"{self.template(role)} has {len(values)} value(s) for {count} response(s). Mend "
                f'the row, or set trajectories.{role} to another column or to "".'
            )
        return [v[0] if isinstance(v, list) and len(v) == 1 else v for v in values]

    def other_columns(self, *used: str) -> dict[str, Any]:
        """The row without the columns of the `used` roles, whose text the messages hold."""
        templates = (self.template(role) for role in used if role in _DIALOGUE_ROLES)
        taken = {normalise_name(template[1:-1]) for template in templates if template}
        return {k: value for k, value in self.row.values.items() if normalise_name(k) not in taken}
