"""Detects a chat template's reasoning markers, and converts them to and from `<think>` tags."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from driftline.core.logs import REASONING, LogMessage
from driftline.core.records import (
    THINK,
    THINK_END,
    THOUGHT_TAGS,
    with_tags_escaped,
    without_escapes,
)
from driftline.models.dialects import probes
from driftline.models.dialects.probes import (
    ANSWER,
    TAG,
    THOUGHT,
    Template,
    after_question,
    before_answer,
    said,
)

AS_A_PART = "a content part"
_STRIPPED = (("<|channel>thought\n", "\n<channel|>"), ("[THINK]", "[/THINK]"))
"""Markers that some templates strip but never write, so that no probe can reveal them."""


@dataclass(frozen=True)
class Reasoning:
    """A model's reasoning markers. `opening` and `closing` include the template's whitespace."""

    opening: str = f"{THINK}\n"
    closing: str = f"\n{THINK_END}\n\n"
    key: str | None = None
    """The message field that the template reads reasoning from. None means the content."""
    is_known: bool = True
    """False where the template shows no sign of reasoning, and `<think>` is merely assumed."""
    answer_start: str = ""
    """The answer's heading, if a reply is a series of sections such as gpt-oss's channels."""
    section_start: str = ""

    @classmethod
    def probe(cls, template: Template, source: str, declared: Mapping[str, Any]) -> "Reasoning":
        """`declared` holds the fields of the tokenizer's own response template, if it has one."""
        prompt = after_question(template, prompt=True)
        plain = before_answer(template)
        for key in (*REASONING, AS_A_PART):
            shown = after_question(template, _message(key, THOUGHT, ANSWER))
            before, _, rest = shown.partition(THOUGHT)
            between, answered, _ = rest.partition(ANSWER)
            # A template that knows no content parts prints them as data.
            if not (answered and between.strip()) or re.search("[\"']type[\"']", shown):
                continue
            if between.strip() == THINK_END:
                return cls(THINK + before.rpartition(THINK)[2] * (THINK in before), between, key)
            if THINK_END not in between:
                return cls._with_markers(key, prompt, plain, before, between)
        for opening, closing in (*_declared_markers(declared), *_STRIPPED):
            if closing.strip() in source and closing.strip() != THINK_END:
                keys = (key for key in REASONING if _shows_beside_a_call(template, key))
                return cls(opening, closing, next(keys, None))
        if plain.endswith(THINK_END):  # it writes the empty thought with no whitespace
            return cls(THINK, THINK_END)
        return cls(is_known=THINK in source or THINK_END in source)

    @classmethod
    def _with_markers(
        cls, key: str, prompt: str, plain: str, before: str, between: str
    ) -> "Reasoning":
        header = probes.common_prefix(prompt, plain, before)
        opening, answer_start = before.removeprefix(header), plain.removeprefix(header)
        if not opening.strip() and (tags := TAG.findall(before)):  # even the prompt opens it
            opening = before[before.rindex(tags[-1]) :]
        rest = between.removesuffix(answer_start)
        if not (answer_start.strip() and rest.strip()) or rest == between:
            return cls(opening, between, key)
        end = tag.end() if (tag := TAG.search(rest)) else len(rest)
        return cls(opening, rest[:end], key, answer_start=answer_start, section_start=rest[end:])

    @property
    def opener(self) -> str:
        return self.opening.strip()

    @property
    def closer(self) -> str:
        return self.closing.strip()

    @property
    def is_common(self) -> bool:
        return self.closer == THINK_END

    @property
    def is_verbatim(self) -> bool:
        """Whether logged reasoning is left as it is, because the template gives it no format."""
        return self.key is None and self.closing == Reasoning.closing

    def without_prefill(self, prompt: str) -> str:
        return prompt.removesuffix(self.prefill(prompt))

    def prefill(self, prompt: str) -> str:
        """The open or empty thought that a prompt ends with, if any."""
        opener, closer = re.escape(self.opener), re.escape(self.closer)
        closed = "" if self.answer_start else rf"|(?:{opener}\s*)?{closer}"
        found = re.search(rf"(?:{opener}{closed})\s*\Z", prompt[-256:])
        return found[0] if found else ""

    def is_open_in(self, prompt: str) -> bool:
        return self.prefill(prompt).strip() == self.opener

    def without_empty_thought(self, reply: str) -> str:
        empty = rf"\A\s*(?:{re.escape(self.opener)}\s*)?{re.escape(self.closer)}\s*"
        return re.sub(empty, "", reply, count=1)

    def to_common(self, reply: str, is_call: Callable[[str], object]) -> str:
        """Rewrites a reply's reasoning markers as `<think>` tags. Tool calls are left alone."""
        if not any(marker in reply for marker in self.markers):
            return reply
        reply = with_tags_escaped(reply, THOUGHT_TAGS)
        if not self.answer_start:
            return reply.replace(self.opener, THINK).replace(self.closer, THINK_END)
        section_end = rf"{re.escape(self.closer)}(?:\s*{re.escape(self.section_start)})?"
        *_, last = sections = [s for s in re.split(section_end, reply) if s.strip()] or [""]
        # Before the last tag of this heading, a model may add more, such as the answer's type.
        answer_heading = _before_last_tag(self.answer_start).strip() or self.answer_start.strip()
        heading_tags = TAG.findall(self.opening + self.answer_start)
        thoughts, rest = [], []
        for section in sections:
            if section.lstrip().startswith(answer_heading):
                rest.append(_body(section, self.answer_start))
            elif section.lstrip().startswith(self.opener):
                thoughts.append(_body(section, self.opening))
            elif is_call(section) or not any(tag in section for tag in heading_tags):
                rest.append(section)
            else:  # whatever the channel, the user does not see it
                thoughts.append(_body(section, self.opening))
        is_open = thoughts and not rest and reply.endswith(last)
        thought = THINK + "\n\n".join(thoughts) + ("" if is_open else THINK_END)
        return (thought if thoughts else "") + "\n".join(filter(None, rest))

    @property
    def markers(self) -> list[str]:
        """The model's own markers. A reply that has none of them needs no translation."""
        return [] if self.is_common else [self.opener, self.closer, *TAG.findall(self.answer_start)]

    def wrap(self, thought: str) -> str:
        """Wraps a thought in `<think>` tags, with the whitespace that the template uses."""
        closing = self.closing.replace(self.closer, THINK_END)
        return self.opening.lstrip().replace(self.opener, THINK) + thought + closing

    def in_own_markers(self, text: str) -> str:
        return without_escapes(text.replace(THINK, self.opener).replace(THINK_END, self.closer))

    def message(self, content: str) -> LogMessage:
        """Converts a reply in the common form into the message that the template expects."""
        head, closed, answer = content.rpartition(THINK_END)
        if not (closed and self.key):
            return said("assistant", self.in_own_markers(content))
        thought = head.split(THINK, 1)[-1]
        # The template adds these line breaks itself.
        thought = thought.lstrip("\n") if self.opening.endswith("\n") else thought
        thought = thought.rstrip("\n") if self.closing.startswith("\n") else thought
        answer = without_escapes(answer.lstrip("\n") if self.closing.endswith("\n") else answer)
        if not thought.strip():
            return said("assistant", answer)
        return _message(self.key, self.in_own_markers(thought), answer)


def _message(key: str, thought: str, answer: str) -> LogMessage:
    if key != AS_A_PART:
        return said("assistant", answer) | {key: thought}
    parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": answer}]
    return {"role": "assistant", "content": parts}


def _shows_beside_a_call(template: Template, key: str) -> bool:
    return THOUGHT in after_question(template, probes.call_message() | {key: THOUGHT})


def _body(section: str, heading: str) -> str:
    return section.partition(heading.removeprefix(_before_last_tag(heading)))[2]


def _before_last_tag(text: str) -> str:
    return text[: max((tag.start() for tag in TAG.finditer(text)), default=0)]


def _declared_markers(fields: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for field in filter(None, map(fields.get, REASONING)):
        if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
            yield field["open"], field["close"]
