"""The `critic` scorer: SWEET-RL's score for a turn, from a model that sees what the policy cannot.

S(h, a) is the mean, over the turn's tokens, of log critic(a | h, hidden) - log reference(a | h),
where the reference is the model that the critic was trained from.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator

from driftline.core.errors import BadInputError
from driftline.core.hashing import digest
from driftline.core.records import Task, ToolSchema, Turn, Verdict, token_sequences, turn_alone
from driftline.core.spec import RUNTIME, Spec, locate_file
from driftline.models.chat import Chat
from driftline.models.policy import Policy
from driftline.models.reprompting import appended, with_system
from driftline.scorers.base import Scored, Scoring, Verdicts
from driftline.scorers.cases import Case
from driftline.scorers.columns import column
from driftline.scorers.probe import Probe
from driftline.sources.templates import as_text
from driftline.store.jobs import Store
from driftline.store.lookups import Lookups
from driftline.training.examples import as_row
from driftline.training.settings import TrainSpec

if TYPE_CHECKING:
    from driftline.training.model import RowModel

_TOO_LONG = Verdict(None, "error", detail="with what is hidden, it does not fit in the context")


class Privileged(Spec):
    """What a critic reads of a task, in its training and as it scores."""

    hidden: str = Field(default="{answer}", min_length=1)

    def revealing(self, task: Task) -> Callable[[str], str]:
        """Adds it to a system prompt. Raises ValueError if the task has none."""
        if not (text := as_text(column(task, "hidden", self.hidden)).strip()):
            raise ValueError(f"it has nothing in {self.hidden} for the critic. Set `hidden`")
        return lambda system: appended(system, f"Hidden from the assistant: {text}")


class Critic(Privileged, Probe):
    recipe: Annotated[str, RUNTIME]
    _critic: Policy | None = PrivateAttr(default=None)
    _tools: Callable[[], Sequence[ToolSchema]] = PrivateAttr(default=list)

    @field_validator("recipe")
    @classmethod
    def _locate(cls, written: str, info: ValidationInfo) -> str:
        return str(locate_file(written, info))

    @property
    def scores_turns(self) -> bool:
        return True

    def trained(self, critic: Policy, tools: Callable[[], Sequence[ToolSchema]]) -> Self:
        """With its recipe's model, and a function that gives the environment's tools."""
        bound = self.model_copy()
        bound._critic, bound._tools = critic, tools
        return bound

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return super().contents(lookups) | {"model": self._critic and self._critic.contents}

    def columns_read(self, task: Task) -> Any:
        return self.revealing(task)("")

    def digest_of(self, case: Case) -> str:
        return digest(super().digest_of(case), len(case.trajectory.own_turns))

    @contextmanager
    def scoring(self, store: Store, usage: Counter[str]) -> Iterator[Scoring]:
        from driftline.training.model import RowModel

        policy, critic = self._policy, self._critic
        assert policy and critic
        chat, tools = Chat.load(policy), self._tools()
        load = cache(lambda: [RowModel.load(one, TrainSpec()) for one in (critic, policy)])
        yield lambda cases: Scored(self._verdicts(load(), chat, tools, cases) if cases else [])

    def _verdicts(
        self,
        models: Sequence["RowModel"],
        chat: Chat,
        tools: Sequence[ToolSchema],
        cases: Sequence[Case],
    ) -> list[Verdicts]:
        from driftline.training.model import reference_logprobs

        def logprobs(model: "RowModel", dialogues: dict[int, list[Turn]]) -> Iterator[float]:
            rows = [
                as_row(token_sequences(turn_alone(turns, turn.turn)))
                for place, turns in dialogues.items()
                for turn in cases[place].trajectory.own_turns
            ]
            return (value for [value] in reference_logprobs(model, rows))

        informed: dict[int, list[Turn]] = {}
        for place, case in enumerate(cases):
            if not all(chat.decode(t.token_ids).startswith(t.text) for t in case.trajectory.turns):
                raise BadInputError(
                    "The critic reads the policy's token ids, and has another tokenizer. Start its "
                    "recipe from a model of the same family."
                )
            turns = with_system(chat, tools, case.trajectory, self.revealing(case.task)).turns
            if max(turn.length_with_context for turn in turns) <= chat.context_limit:
                informed[place] = turns
        plain = {place: cases[place].trajectory.turns for place in informed}
        critic, policy = models
        above, below = logprobs(critic, informed), logprobs(policy, plain)

        def verdicts(turns: Sequence[Turn]) -> Verdicts:
            scores = {t.turn: (next(above) - next(below)) / len(t.token_ids) for t in turns}
            return {n: Verdict(s) for n, s in [*scores.items(), (None, sum(scores.values()))]}

        return [
            verdicts(case.trajectory.own_turns) if place in informed else {None: _TOO_LONG}
            for place, case in enumerate(cases)
        ]
