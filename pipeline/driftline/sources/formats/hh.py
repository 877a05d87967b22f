"""Transcripts as Anthropic's HH data has them: one text, with "Human:" and "Assistant:" turns."""

import re
from typing import Any

from driftline.core.logs import LogMessage

_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant): ?")


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(_SPEAKER.match(value))


def is_open_transcript(text: str) -> bool:
    """Whether it is a prompt, which ends where the assistant is to go on."""
    return is_transcript(text) and text.rstrip().endswith(("\n\nAssistant:", "\n\r\nAssistant:"))


def transcript_messages(text: str) -> list[LogMessage]:
    parts = _SPEAKER.split(text)[1:]
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": said}
        for speaker, said in zip(parts[::2], parts[1::2], strict=True)
    ]
