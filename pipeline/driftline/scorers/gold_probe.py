"""The `gold_probe` scorer: how likely the sampling model finds the gold answer before each turn.

It runs through the trainer's forward pass, so the probes of one task share their prefixes.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, Any

from driftline.core.records import Task, Verdict, shared_prefix, turn_alone
from driftline.models.chat import Chat
from driftline.scorers.base import Scored, Scoring, Verdicts
from driftline.scorers.cases import Case
from driftline.scorers.columns import column
from driftline.scorers.exact import gold_forms
from driftline.scorers.probe import Probe
from driftline.store.jobs import Store
from driftline.training.examples import TokenRow, length, trained_tokens
from driftline.training.settings import TrainSpec

if TYPE_CHECKING:
    from driftline.training.model import RowModel

_TOO_LONG = Verdict(None, "error", detail="the gold answer does not fit in the context")


class GoldProbe(Probe):
    lead: str = "The answer is "
    aliases: str | None = None

    def columns_read(self, task: Task) -> Any:
        return column(task, "aliases", self.aliases, "aliases")

    @contextmanager
    def scoring(self, store: Store, usage: Counter[str]) -> Iterator[Scoring]:
        from driftline.training.model import RowModel

        policy = self._policy
        assert policy
        chat, load = Chat.load(policy), cache(lambda: RowModel.load(policy, TrainSpec()))
        yield lambda cases: Scored(self._verdicts(load(), chat, cases) if cases else [])

    def _verdicts(self, model: "RowModel", chat: Chat, cases: Sequence[Case]) -> list[Verdicts]:
        from driftline.training.model import reference_logprobs

        probes = [self._rows(chat, case) for case in cases]
        rows = [row for by_turn in probes for probe in by_turn for row in probe]
        sums = (value for [value] in reference_logprobs(model, rows))

        def verdict(probe: list[TokenRow]) -> Verdict:
            forms = [{"logprob": next(sums) / n, "tokens": n} for n in map(trained_tokens, probe)]
            return Verdict(forms[0]["logprob"], detail=json.dumps(forms))

        results: list[Verdicts] = []
        for by_turn in probes:
            found = list(map(verdict, by_turn))
            results.append(dict([*enumerate(found), (None, found[-1] if found else _TOO_LONG)]))
        return results

    def _rows(self, chat: Chat, case: Case) -> list[list[TokenRow]]:
        """For each turn, a row for each accepted answer. Empty if any row exceeds the context."""

        def tokenized(text: str) -> list[int]:
            return chat.encode_continuation(chat.plain_reply_start + chat.disguise(text))

        lead, turns = tokenized(self.lead), case.trajectory.turns
        replies = [tokenized(self.lead + gold) for gold in self._read_gold(case.task)]

        def row(context: list[int], reply: list[int]) -> TokenRow:
            ids = context + reply  # the lead's last space may belong to the answer's first token
            start = len(context) + min(shared_prefix(lead, reply), len(reply) - 1)
            return TokenRow(ids=[ids], turn=[[0] * start + [1] * (len(ids) - start)], reference=[])

        contexts = (turn_alone(turns, turn.turn)[0].context_added for turn in turns)
        probes = [[row(context, reply) for reply in replies] for context in contexts]
        return probes if max(map(length, chain(*probes))) <= chat.context_limit else []

    def _read_gold(self, task: Task) -> list[str]:
        return list(dict.fromkeys(gold_forms(task, self.columns_read(task))))
