"""The script that describes or calls a user's tool function. It runs inside a sandbox."""

import asyncio
import contextlib
import importlib.util
import inspect
import io
import json
import sys
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError, validate_call
from pydantic_core import to_json


def serve(file: str, name: str, arguments: dict[str, Any] | None) -> None:
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # what a module prints is not a result
            function = _load(file, name)
        if arguments is None:
            print(json.dumps(_schema(function, name)))
        else:
            print(_call(function, arguments))
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        sys.exit(f"Invalid arguments. {'; '.join(problems)}")
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")


def _load(file: str, name: str) -> Any:
    if file in sys.modules:  # in a session, whose calls share the module's state
        return getattr(sys.modules[file], name)
    sys.path.insert(0, str(Path(file).parent))
    spec = importlib.util.spec_from_file_location("user_tools", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[file] = module
    return getattr(module, name)


def _schema(function: Any, name: str) -> dict[str, Any]:
    parameters = TypeAdapter(function).json_schema()
    if parameters["type"] != "object":
        raise TypeError("a tool takes named arguments only")
    parameters.pop("additionalProperties", None)
    for argument in parameters["properties"].values():
        argument.pop("title", None)
    about = {"name": name, "description": inspect.getdoc(function) or "", "parameters": parameters}
    return {"type": "function", "function": about}


def _call(function: Any, arguments: dict[str, Any]) -> str:
    result = validate_call(function)(**arguments)
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    return result if isinstance(result, str) else to_json(result, fallback=str).decode()


if __name__ == "__main__":
    serve(**globals()["REQUEST"])
