"""Finds the answer that a reply marks with a box, tag, phrase or code block, in linear time."""

import re

from driftline.core.records import without_reasoning

_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]", re.DOTALL)
_STATEMENT = re.compile(
    r"(?i:(?<!this )\banswer\**(?: is\b\**:?|\"?:|[ *]*\n))\**|^A:(?=.*+\s*+\Z)", re.MULTILINE
)
_TEXT_COMMAND = re.compile(r"\\(?:text\w*|mbox|mathrm|mathbf)\s*\{([^{}]*)\}")
_FENCE = re.compile(r"```([\w+#-]*+)([^\n`]*+)(\n|\Z)?")


def boxes(text: str) -> list[slice]:
    """Where the content of each closed box lies, in the order of their ends."""
    found = []
    opened: list[int | None] = []  # where each open box's content starts; None for a plain brace
    for token in _BOX_OR_BRACE.finditer(text):
        if token[0] == "}":
            if opened and (start := opened.pop()) is not None:
                found.append(slice(start, token.start()))
        elif token[0] == "{":
            opened.append(None)
        elif token[0].endswith("{") and token[0] != r"\{":
            opened.append(token.end())
    return found


def last_box(text: str) -> str | None:
    return text[found[-1]] if (found := boxes(text)) else None


def last_tag(text: str) -> str | None:
    before, closed, _ = text.rpartition("</answer>")
    _, opened, inside = before.rpartition("<answer>")
    return inside if opened and closed else None


def after_statement(text: str) -> str | None:
    """All that follows the last "answer is", "Answer:", or "A:" at the start of the last line."""
    ends = [statement.end() for statement in _STATEMENT.finditer(text)]
    return text[ends[-1] :].strip() if ends else None


def marked_text(text: str) -> str | None:
    """The text of the last `<answer>` tag, or else box, or else "Answer:" line."""
    stated = after_statement(text)
    found = last_tag(text) or last_box(text) or (stated and stated.partition("\n")[0])
    return without_text_commands(found).strip() if found else None


def marked_or_whole(reply: str) -> str:
    """The marked answer, or else all of the reply but its reasoning."""
    visible = without_reasoning(reply)
    return marked_text(visible) or visible


def without_text_commands(latex: str) -> str:
    return _TEXT_COMMAND.sub(r"\1", latex)


def fenced_blocks(text: str, *languages: str) -> list[str]:
    """The contents of the Markdown code blocks that name one of these languages, or none."""
    blocks = []
    opening: re.Match[str] | None = None
    for fence in [*_FENCE.finditer(text), None]:  # the end of the text closes the last
        if opening is None:
            opening = fence if fence and fence[3] else None
        elif fence is None or _closes(fence):
            if opening[1].lower() in ("", *languages):
                lead = text[text.rfind("\n", 0, opening.start()) + 1 : opening.start()]
                indent = lead if lead.isspace() else ""
                lines = text[opening.end() : fence and fence.start()].split("\n")
                blocks.append("\n".join(line.removeprefix(indent) for line in lines))
            opening = None
    return blocks


def python_blocks(text: str) -> list[str]:
    return fenced_blocks(text, "python", "python3", "py")


def _closes(fence: re.Match[str]) -> bool:
    """Whether a fence closes a code block. Backticks in the middle of a line are code."""
    starts_a_line = fence.string[max(0, fence.start() - 1)] == "\n"
    return not fence[1] and (starts_a_line or not fence[2].strip())
