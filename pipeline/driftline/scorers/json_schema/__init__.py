"""The `json_schema` verifier: whether a reply is JSON that a schema accepts."""

import json
from pathlib import Path
from typing import Annotated, Any, NoReturn

from pydantic import Field, JsonValue, ValidationInfo, field_validator

from driftline.core.pool import Pool, WorkerError
from driftline.core.records import Task, Verdict, without_reasoning
from driftline.core.spec import IF_SET, locate_file
from driftline.scorers.base import Verifier
from driftline.scorers.columns import column
from driftline.scorers.json_schema.worker import validator
from driftline.scorers.marks import fenced_blocks
from driftline.sources.templates import columns_in, parse_cell

_POOL = Pool(Path(__file__).with_name("worker.py"), "the schema's validator")


class JsonSchema(Verifier):
    # pydantic's models already have an attribute named `schema`.
    form: dict[str, JsonValue] | str = Field(default="{schema}", alias="schema")
    bare: bool = False
    timeout: Annotated[float, IF_SET] = Field(default=5.0, gt=0)

    @field_validator("form")
    @classmethod
    def _read_and_check(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, str) and given.endswith(".json") and not columns_in(given):
            given = json.loads(locate_file(given, info).read_bytes())
        if not isinstance(given := parse_cell(given), str):
            validator(json.dumps(given))
        return given

    def verify(self, task: Task, reply: str) -> Verdict:
        text = without_reasoning(reply).strip()
        if not self.bare:
            text = next(reversed(fenced_blocks(text, "json")), text)
        try:
            json.loads(text, parse_constant=_refuse)
        except (ValueError, RecursionError) as error:
            return Verdict(0.0, "no_answer", detail=f"not JSON: {error}")
        try:
            fault = _POOL.ask("fault_in", [text, self._read_gold(task)], self.timeout)
        except WorkerError as failure:
            return Verdict(None, failure.status, detail=str(failure))
        return Verdict(float(fault is None), answer=text.strip(), detail=fault)

    def columns_read(self, task: Task) -> Any:
        return column(task, "schema", self.form) if isinstance(self.form, str) else None

    def _read_gold(self, task: Task) -> str:
        schema = parse_cell(self.columns_read(task)) if isinstance(self.form, str) else self.form
        validator(written := json.dumps(schema))
        return written


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")
