"""The `function` verifier: scores a reply with a plain Python function that the user wrote."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, Self

from pydantic import JsonValue, model_validator

from driftline.core.hashing import file_digest
from driftline.core.plugins import FunctionName, load_member
from driftline.core.records import Message, Task, Turn, Verdict
from driftline.scorers.base import NO_GOLD, Verifier, safe_verdict
from driftline.scorers.cases import Case

_OFFERED = ("reply", "answer", "prompt", "messages", "columns", "task")


class Function(Verifier):
    function: FunctionName
    options: dict[str, JsonValue] = {}

    @model_validator(mode="after")
    def _can_be_called(self) -> Self:
        if not inspect.isfunction(self._callable) or inspect.iscoroutinefunction(self._callable):
            raise ValueError(f"{self.function} is not a plain function, written with `def`")
        try:
            inspect.signature(self._callable).bind(**dict.fromkeys(self._wanted) | self.options)
        except TypeError as error:
            raise ValueError(
                f"{self.function} cannot be called ({error}). Its parameters can be "
                f"{', '.join(_OFFERED)}, and the keys of `options`"
            ) from error
        return self

    def identity(self) -> dict[str, Any]:
        # The key depends on the file's contents and not on its path.
        module = inspect.getmodule(inspect.unwrap(self._callable))
        source = file_digest(Path(inspect.getfile(module or self._callable)))
        return super().identity() | {"function": [self.function.rpartition(":")[2], source]}

    def verify(self, task: Task, reply: str) -> Verdict:
        """Scores a reply with only the prompt as its history. Environments call this."""
        return self._call(task, reply, [*task.opening, Message(role="assistant", content=reply)])

    def gold_problem(self, task: Task) -> str | None:
        names_it = "answer" in inspect.signature(self._callable).parameters
        return NO_GOLD if names_it and not task.answer else None

    def columns_read(self, task: Task) -> Any:
        return task.columns if {"columns", "task"} & set(self._wanted) else None

    def _verdict_at(self, case: Case, turn: Turn) -> Verdict:
        if turn.tool_status == "logged" and "messages" in self._wanted:
            turn = replace(turn, tool_status=None)  # a log may end on a call, and be finished
        return safe_verdict(turn, lambda: self._call(case.task, turn.reply, case.up_to(turn)))

    def _call(self, task: Task, reply: str, messages: Sequence[Message]) -> Verdict:
        copies = list(map(dict, messages))
        values = (reply, task.answer, task.prompt, copies, dict(task.columns), task)
        offered = dict(zip(_OFFERED, values, strict=True))
        result = self._callable(**{name: offered[name] for name in self._wanted} | self.options)
        result = result.item() if hasattr(result, "item") else result  # a numpy or torch number
        if not isinstance(result, Verdict | Real):
            raise TypeError(f"it returned {result!r:.80}, and not a number, a bool or a Verdict")
        return result if isinstance(result, Verdict) else Verdict(float(result))

    @cached_property
    def _callable(self) -> Any:
        return load_member(self.function)

    @cached_property
    def _wanted(self) -> Sequence[str]:
        parameters = inspect.signature(self._callable).parameters
        takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        return [name for name in _OFFERED if takes_all or name in parameters]
