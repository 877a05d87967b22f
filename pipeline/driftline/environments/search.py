"""The `search` environment of Search-R1, over the user's own corpus."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field

from driftline.core.records import Message, Task, ToolStatus, Turn, with_preface, without_reasoning
from driftline.environments.base import Environment, Response
from driftline.environments.calling import ExampleMessage, final_answer, with_examples
from driftline.environments.corpus import Corpus, Index
from driftline.scorers import AnyVerifier
from driftline.store.lookups import Lookups

_ACTION = re.compile(r"<(search|answer)>((?:(?!<\1>).)*?)</\1>", re.DOTALL)
_TAG = re.compile(r"<(/?(?:information|search|answer))>")
_FORMAT = (
    "To search, write <search>your query</search>. To give your final answer, write "
    "<answer>your answer</answer>."
)


class Search(Environment):
    stop_texts: ClassVar[tuple[str, ...]] = ("</search>", "</answer>")

    corpus: Corpus
    max_turns: int = Field(default=4, ge=2)
    verifier: AnyVerifier = Field(default="exact", validate_default=True)
    passages: int = Field(default=3, ge=1)
    max_chars: int = Field(default=2000, ge=1)
    instructions: str = f"Answer the question. You can look things up. {_FORMAT}"
    examples: list[ExampleMessage] = []

    def opening(self, task: Task) -> list[Message]:
        return with_preface(with_examples(super().opening(task), self.examples), self.instructions)

    def respond(self, task: Task, turns: Sequence[Turn]) -> Response:
        turn = turns[-1]
        action = None if turn.cut_off else _ACTION.search(without_reasoning(turn.reply))
        if action and action[1] == "answer":
            return final_answer(self.verifier, task, turn)
        if action is None:
            return _feedback(f"That is neither a search nor an answer. {_FORMAT}", "error")
        if len(turns) == self.max_turns:  # nobody would read what it finds
            return Response(end_reason="max_turns", tool_status="not_run")
        found = self._index.search(action[2], self.passages)
        shown = [self._format(passage) for passage in found] or ["Nothing was found."]
        cut = sum(len(passage) > self.max_chars for passage in found)
        text = "\n".join(["<information>", *shown, "</information>"])
        return _feedback(text, "ok", searches=1, empty_searches=int(not found), passages_cut=cut)

    def gold_problem(self, task: Task) -> str | None:
        return self.verifier.gold_problem(task)

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        corpus = self.corpus.identity() | self.corpus.contents(lookups)
        return self.identity() | {"corpus": corpus}

    def check(self) -> None:
        for _ in self.corpus.passages():
            pass

    @asynccontextmanager
    async def started(self, lookups: Lookups) -> AsyncIterator[None]:
        _ = self._index  # builds it once, before several threads ask for it
        yield

    @cached_property
    def _index(self) -> Index:
        return Index(list(self.corpus.passages()))

    def _format(self, passage: str) -> str:
        """Formats a passage, defusing any tag that would close its block or look like an action."""
        text = _TAG.sub(r"[\1]", passage[: self.max_chars])
        return f"- {text}{' [cut]' * (len(passage) > self.max_chars)}"


def _feedback(text: str, status: ToolStatus, **events: int) -> Response:
    return Response([Message(role="user", content=text)], tool_status=status, events=events)
