"""The `simulated_user` environment: a model plays the user, and judges score the dialogue."""

from collections.abc import Sequence
from typing import Any

from driftline.core.hashing import seed_from
from driftline.core.records import Message, Task, Turn, without_reasoning
from driftline.environments import FeedbackRequest, Response, saying
from driftline.environments.partners.base import AskPartner, PartnerEnvironment, going_on
from driftline.scorers.columns import problem_in
from driftline.sources import column_names
from driftline.sources.rows import Row
from driftline.sources.templates import as_text, columns_in, fill, normalise_name, pick

_END = "[END]"
_GOLD = set(map(normalise_name, column_names.GOLD))
_PRIVATE = _GOLD | {"aliases", "solution", "rationale", "checklist", "rubric"}


class SimulatedUser(PartnerEnvironment):
    """The partner sees only the dialogue and its persona, so it cannot leak the answer."""

    persona: str = ""
    instructions: str = (
        "Play a user who is talking to an assistant. Write only the user's next message, in a "
        f"sentence or two. When you have nothing more to ask, write {_END}."
    )

    def respond(self, task: Task, turns: Sequence[Turn]) -> Response:
        return going_on(turns[-1], "Please go on.")

    async def write_feedback(self, ask: AskPartner, request: FeedbackRequest) -> Response:
        brief = "\n\n".join(filter(None, (self.instructions, self._persona(request.task))))
        # Roles are swapped: the partner writes the user's messages, so they are its replies.
        mirrored = [
            Message(role="assistant", content=message["content"])
            if message["role"] == "user"
            else Message(role="user", content=without_reasoning(message["content"]))
            for message in request.messages
            if message["role"] != "system"
        ]
        reply = await ask([Message(role="user", content=brief), *mirrored], seed_from(request.seed))
        events = {"partner_replies_cut": int(reply.is_cut_off)}
        if not reply.text or _END in reply.text:
            return Response(end_reason="user_left", events=events)
        return saying(reply.text, events=events)

    def gold_problem(self, task: Task) -> str | None:
        return problem_in(lambda: self._persona(task))

    def columns_read(self, task: Task) -> Any:
        return self._persona(task)

    def _persona(self, task: Task) -> str:
        row = Row(f"task {task.task_id}", {**task.columns})
        for name in columns_in(self.persona):
            is_gold = task.answer and as_text(pick(f"{{{name}}}", row, "persona")) == task.answer
            if is_gold or _PRIVATE & {normalise_name(name), normalise_name(name.partition(".")[0])}:
                raise ValueError(
                    f"the persona holds '{name}', which the user could pass on to the policy. "
                    "Take it out of sample.environment.persona"
                )
        return fill(self.persona, row, "persona")
