"""The usual names of the prompt and answer columns, and prompt reading for tasks and logs."""

from driftline.core.logs import LogMessage
from driftline.sources.messages import holds_messages, read_messages
from driftline.sources.rows import Row
from driftline.sources.templates import as_text, columns_in, pick, usual_template

PROMPT = ("prompt", "question", "problem", "query", "instruction", "input")
GOLD = ("answer", "final_answer", "ground_truth", "target", "reward_model.ground_truth")


def is_blank(template: str, row: Row, setting: str) -> bool:
    values = (pick(f"{{{column}}}", row, setting) for column in columns_in(template))
    return not any(value != [] and as_text(value).strip() for value in values)


def prompt_template(row: Row) -> str | None:
    template = usual_template(row, PROMPT)
    # In Alpaca's form, the input is what the instruction is about.
    is_alpaca = template == "{instruction}" and usual_template(row, ["input"])
    return "{instruction}\n\n{input}" if is_alpaca else template


def read_prompt(template: str, row: Row, setting: str) -> list[LogMessage]:
    """The row's prompt as messages. Plain text becomes one user message."""
    if is_blank(template, row, setting):
        raise row.error(f"the prompt ({template}) is empty. Mend or remove the row.")
    value = pick(template, row, setting)
    if holds_messages(value):
        return read_messages(value, row, "the prompt")
    if isinstance(value, dict | list):
        column = columns_in(template)[0]
        raise row.error(
            f"'{column}' holds a list or an object, and {setting} needs text or messages. Name a "
            f"part of it, as in {{{column}.0}} or {{{column}.text}}."
        )
    return [{"role": "user", "content": as_text(value).strip()}]
