"""Parses a sampled reply, in the model's own format, into the common form."""

from collections.abc import Sequence
from dataclasses import dataclass

from driftline.core.logs import LogMessage, tagged
from driftline.core.records import (
    CALL_TAGS,
    THINK_END,
    THOUGHT_TAGS,
    ToolSchema,
    split_reasoning,
    with_tags_escaped,
)
from driftline.models.dialects.call_formats import NOT_AS_ASKED, CallFormat
from driftline.models.dialects.control_tokens import ControlTokens
from driftline.models.dialects.probes import said
from driftline.models.dialects.reasoning import Reasoning
from driftline.models.tool_calls import malformed


@dataclass(frozen=True)
class ParsedReply:
    text: str
    """The reply in the common form."""
    message: LogMessage
    """The reply as a message for the history that the chat template renders."""


@dataclass(frozen=True)
class ReplyParser:
    """Parses one reply, given as text from `ControlTokens.decode_disguised`."""

    reasoning: Reasoning
    tokens: ControlTokens
    form: CallFormat | None
    """The format of tool calls. None if none are expected, or they are in the common form."""
    tools: Sequence[ToolSchema]
    is_cut_off: bool
    awaits_result: bool
    """Whether the reply ended on a stop token that only ever follows tool calls."""

    def parse(self, text: str, prompt: str) -> ParsedReply:
        reasoning = self.reasoning
        if not reasoning.is_open_in(prompt):
            return self._parse(text)
        opening = reasoning.prefill(prompt)
        if self.is_cut_off or reasoning.closer in text:
            return self._parse(opening + text)
        # The model stopped without closing the prompt's open thought, so the text is its answer.
        reading = self._parse(text)
        if reasoning.is_verbatim and reading.text == self._reveal(text):
            return ParsedReply(opening + reading.text, said("assistant", opening + text))
        return reading

    def _parse(self, text: str) -> ParsedReply:
        reasoning, form = self.reasoning, self.form
        common = history = reasoning.to_common(text, form.is_begun_in if form else lambda _: False)
        if not reasoning.is_common and common == text:  # any <think> in it is the model's own text
            history = with_tags_escaped(common, THOUGHT_TAGS)
        elif split_reasoning(common)[2] and not reasoning.is_verbatim:
            history += THINK_END if self.is_cut_off or not reasoning.is_common else ""
        reading = ParsedReply(self._reveal(common), said("assistant", history))
        if form and not self.is_cut_off:
            reading = self._with_calls(form, common, reading.message)
        if reasoning.answer_start:  # a stray token would forge a section, or be refused
            return ParsedReply(reading.text, self.tokens.disguise(reading.message))
        return reading

    def _with_calls(self, form: CallFormat, common: str, as_text: LogMessage) -> ParsedReply:
        thought, visible, unclosed = split_reasoning(common)

        def in_common_form(words: str, *blocks: str) -> str:
            gap = "\n" if words.strip() and blocks else ""
            shown = self._reveal(thought + with_tags_escaped(words, CALL_TAGS))
            return shown + gap + "\n".join(blocks)

        try:
            words, calls = form.parse(visible, self.tools)
            if self.awaits_result and not calls:
                raise ValueError(NOT_AS_ASKED)
            blocks = [with_tags_escaped(tagged(c), THOUGHT_TAGS) for c in self.tokens.reveal(calls)]
            "".join(blocks).encode()  # raises on a lone surrogate, which JSON allows and UTF-8 not
        except ValueError as error:
            start = form.start_in(visible) or 0
            block = malformed(self.tokens.reveal(visible[start:]), str(error))
            return ParsedReply(in_common_form(visible[:start], block), as_text)
        if not calls:
            return ParsedReply(in_common_form(visible + unclosed), as_text)
        words = words.rstrip()
        message = said("assistant", thought + words) | {"calls": self.tokens.disguise(calls)}
        return ParsedReply(in_common_form(words, *blocks), message)

    def _reveal(self, text: str) -> str:
        return str(self.tokens.reveal(text, escaped=True))
