"""The `search` environment of Search-R1, over the user's own corpus, ranked with BM25."""

import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from driftline.core.errors import BadInputError
from driftline.core.records import Message, Task, ToolStatus, Turn, with_preface, without_reasoning
from driftline.environments import Environment, Response, saying
from driftline.environments.calling import ExampleMessage, final_answer, with_examples
from driftline.scorers import AnyVerifier
from driftline.sources.kinds import Files
from driftline.sources.rows import validate_row
from driftline.sources.templates import columns_in, fill, require_a_column, usual_template
from driftline.store.lookups import Lookups

_ACTION = re.compile(r"<(search|answer)>((?:(?!<\1>).)*?)</\1>", re.DOTALL)
_TAG = re.compile(r"<(/?(?:information|search|answer))>")
_FORMAT = (
    "To search, write <search>your query</search>. To give your final answer, write "
    "<answer>your answer</answer>."
)
_TEXT = ("text", "contents", "content", "passage", "body")
_IDEOGRAPHS = r"\u3040-\u30ff\u3400-\u9fff"
_TERM = re.compile(rf"[{_IDEOGRAPHS}]|[^\W{_IDEOGRAPHS}]+")
"""Chinese and Japanese have no spaces, so each of their characters is a term."""


class Corpus(Files):
    shorthand = "files"

    text: str | None = None

    @model_validator(mode="after")
    def _check_text(self) -> Self:
        if self.text is not None:
            require_a_column("text", self.text)
        return self

    def passages(self) -> Iterator[str]:
        row = None
        for row in self.read((*_TEXT, "title", *columns_in(self.text or ""))):
            validate_row(row)
            if (template := self.text or usual_template(row, _TEXT)) is None:
                raise row.error(
                    f"no column holds the passage. The row has {', '.join(row.values)}. Set "
                    "sample.environment.corpus.text to a template."
                )
            if not terms(passage := fill(template, row, "corpus.text")):
                raise row.error(f"the passage ({template}) has no words. Mend or remove the row.")
            title = "" if self.text else usual_template(row, ["title"]) or ""
            yield ": ".join(filter(None, (fill(title, row, "corpus.text"), passage)))
        if row is None:
            raise BadInputError(f"The corpus {self.files} has no rows. Point it at the passages.")


class Index:
    def __init__(self, passages: Sequence[str]) -> None:
        import bm25s

        self._passages, self._ranker = passages, bm25s.BM25()
        self._ranker.index(list(map(terms, passages)), show_progress=False)

    def search(self, query: str, count: int) -> list[str]:
        """The best `count` passages that share a term with the query. Ties keep corpus order."""
        if not (wanted := terms(query)):
            return []
        scores = self._ranker.get_scores(wanted)
        [found] = scores.nonzero()
        best = found[(-scores[found]).argsort(kind="stable")[:count]]
        return [self._passages[place] for place in best]


def terms(text: str) -> list[str]:
    return _TERM.findall(text.casefold())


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
    return saying(text, tool_status=status, events=events)
