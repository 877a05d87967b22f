"""The `json_schema` verifier: whether a reply is JSON that a schema accepts."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NoReturn

import jsonschema
import referencing
import regex
from pydantic import Field, JsonValue, ValidationInfo, field_validator

from driftline.core.records import Task, Verdict, without_reasoning
from driftline.core.spec import locate_file
from driftline.scorers.base import Verifier
from driftline.scorers.columns import column
from driftline.scorers.marks import fenced_blocks
from driftline.sources.templates import columns_in, parse_cell

_PATTERN_SECONDS = 5


class JsonSchema(Verifier):
    # pydantic's models already have an attribute named `schema`.
    form: dict[str, JsonValue] | str = Field(default="{schema}", alias="schema")
    bare: bool = False

    @field_validator("form")
    @classmethod
    def _read_and_check(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, str) and given.endswith(".json") and not columns_in(given):
            given = json.loads(locate_file(given, info).read_bytes())
        if not isinstance(given := parse_cell(given), str):
            _validator(json.dumps(given))
        return given

    def verify(self, task: Task, reply: str) -> Verdict:
        text = without_reasoning(reply).strip()
        if not self.bare:
            text = next(reversed(fenced_blocks(text, "json")), text)
        try:
            value = json.loads(text, parse_constant=_refuse)
        except (ValueError, RecursionError) as error:
            return Verdict(0.0, "no_answer", detail=f"not JSON: {error}")
        fault = jsonschema.exceptions.best_match(self._read_gold(task).iter_errors(value))
        detail = fault and f"{fault.json_path}: {fault.message}"[:500]
        return Verdict(float(fault is None), answer=text.strip(), detail=detail or None)

    def columns_read(self, task: Task) -> Any:
        return column(task, "schema", self.form) if isinstance(self.form, str) else None

    def _read_gold(self, task: Task) -> Any:
        schema = parse_cell(self.columns_read(task)) if isinstance(self.form, str) else self.form
        return _validator(json.dumps(schema))


@lru_cache(maxsize=256)
def _validator(written: str) -> Any:
    schema = json.loads(written)
    if not isinstance(schema, dict):
        raise ValueError("the schema is not a JSON object")
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        draft.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"not a valid schema ({error.json_path}: {error.message})") from error
    # With `$schema` left in, a recursive reference would switch back to the stock class.
    schema.pop("$schema", None)
    timed = jsonschema.validators.extend(draft, {"pattern": _matches})
    # Without a registry of its own, it would download whatever a `$ref` names.
    return timed(schema, registry=referencing.Registry())


def _matches(validator: Any, pattern: str, value: Any, _: Any) -> Iterator[Exception]:
    if isinstance(value, str) and not regex.search(pattern, value, timeout=_PATTERN_SECONDS):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")
