"""Scores the curriculum's verify tasks, which ask whether an answer is right."""

from driftline.core.records import Task, Verdict, without_reasoning
from driftline.scorers.marks import marked_text
from driftline.scorers.words import words


def verify_yes_or_no(task: Task, reply: str) -> Verdict:
    """The marked answer, or else the reply, must start or end with "yes" or "no", but not both."""
    visible = without_reasoning(reply)
    said = words(marked_text(visible) or visible)
    if len(given := {"yes", "no"} & {*said[:1], *said[-1:]}) != 1:
        return Verdict(0.0, "no_answer")
    return Verdict(float(task.answer in given), answer=given.pop())
