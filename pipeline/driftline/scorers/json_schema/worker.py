"""Validates JSON against a schema. It runs in a process that is killed at the time limit."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import jsonschema
import referencing
import regex

from driftline.core.pool import serve


def fault_in(text: str, schema: str) -> str | None:
    """Why the schema refuses the value, if it does. Both are given as JSON."""
    fault = jsonschema.exceptions.best_match(validator(schema).iter_errors(json.loads(text)))
    return f"{fault.json_path}: {fault.message}"[:500] if fault else None


@lru_cache(maxsize=256)
def validator(written: str) -> Any:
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
    extended = jsonschema.validators.extend(draft, {"pattern": _matches})
    # Without a registry of its own, it would download whatever a `$ref` names.
    return extended(schema, registry=referencing.Registry())


def _matches(_: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    """Unlike `re`, this library knows the classes that schemas use, such as \\p{L}."""
    if isinstance(value, str) and not regex.search(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


if __name__ == "__main__":
    serve(fault_in)
