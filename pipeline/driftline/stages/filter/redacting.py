"""Redacts the dialogues in one shard of stored tables, each with placeholders of its own."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from driftline.core import exact_json
from driftline.core.logs import as_message, in_call_order, turn_indices
from driftline.core.records import REDACTED, Turn, shared_prefix, without_ids
from driftline.derive.filters.redaction import PLACEHOLDER, Redactor
from driftline.models.chat import Chat
from driftline.store.artifacts import Rows
from driftline.store.columns import read_columns
from driftline.store.schemas import SCHEMAS

Tables = dict[str, pa.Table]
Named = dict[str, dict[str, str]]
"""For each task, the `Redactor.named` of its logs."""


def in_tasks(tables: Tables, named: Named) -> Tables:
    tasks, columns = tables["tasks"].to_pylist(), tables["task_columns"].to_pylist()
    for task, more in zip(tasks, columns, strict=True):
        redactor = Redactor(named.get(task["task_id"]))
        task |= redactor.value({name: task[name] for name in ("system", "prompt")})
        redactor.numbers_new_values = False  # only the dialogue knows what number they have there
        task["answer"], more["columns"] = (
            redactor.text(task["answer"]),
            _json(redactor, more["columns"]),
        )
    made = {"tasks": tasks, "task_columns": columns}
    for name in tables.keys() & {"demonstrations"}:
        shown = tables[name].to_pylist()
        made[name] = [row | {"messages": Redactor().dialogue(row["messages"])} for row in shown]
    return tables | _as_tables(made)


def in_logs(tables: Tables) -> tuple[Tables, Named]:
    logs, named = tables["logs"].to_pylist(), Named()
    for log in logs:
        redactor = Redactor()
        log |= {name: _json(redactor, log[name]) for name in ("messages", "tools", "columns")}
        if redactor.named:
            named.setdefault(log["task_id"], {}).update(redactor.named)
    return _as_tables({"logs": logs}), named


def as_in_logs(tables: Tables, logs: Path) -> Tables:
    """Gives imported trajectories the texts of their logs, which are redacted already."""
    stored = zip(*read_columns(logs, "trajectory_id", "messages"), strict=True)
    changed = {
        name: exact_json.loads_own(text) for name, text in stored if PLACEHOLDER.search(text)
    }
    if not changed:
        return tables
    trajectories, turns, events = _rows(tables)
    for row in (row for row in trajectories if row["trajectory_id"] in changed):
        name = row["trajectory_id"]
        row["messages"] = list(map(as_message, in_call_order(changed[name])))
        for turn, place in zip(turns[name], turn_indices(changed[name]), strict=True):
            turn |= without_ids() | {"text": row["messages"][place]["content"]}
        events += _events(row, 1)
    return _with(tables, trajectories, turns, events)


def in_sample(tables: Tables, chat: Chat) -> Tables:
    """Redacts sampled trajectories, in their messages and in their token ids."""
    trajectories, turns, events = _rows(tables)
    for row in trajectories:
        name, redactor = row["trajectory_id"], Redactor()
        row["messages"] = redactor.dialogue(row["messages"])
        old = [
            Turn(**{k: v for k, v in turn.items() if k != "trajectory_id"}) for turn in turns[name]
        ]
        new = list(_redacted_turns(old, redactor, chat))
        if redactor.placeholders:
            turns[name] = [{"trajectory_id": name} | vars(turn) for turn in new]
            events += _events(row, min(shared_prefix(old, new) + 1, len(old)))
    return _with(tables, trajectories, turns, events)


def _redacted_turns(turns: Sequence[Turn], redactor: Redactor, chat: Chat) -> Iterator[Turn]:
    """Each context is redacted as text, so tools, markers and rewritten histories all stay."""

    def redacted(ids: list[int], *, is_reply: bool) -> list[int]:
        text = chat.tokens.decode_disguised(ids)
        encode = chat.encode_continuation if is_reply else chat.encode
        return ids if (new := redactor.text(text)) == text else encode(new)

    old: list[int] = []  # the last turn's context and reply, as sampled and as redacted
    new: list[int] = []
    for turn in turns:
        old = old[: turn.context_kept] + turn.context_added
        context, written = redacted(old, is_reply=False), chat.without_stop(turn.token_ids)
        reply = redacted(written, is_reply=True) + turn.token_ids[len(written) :]
        is_same = (context, reply) == (old, turn.token_ids)
        kept = (
            turn.context_kept
            if is_same and new[: turn.context_kept] == old[: turn.context_kept]
            else shared_prefix(new, context)
        )
        yield replace(
            turn,
            text=redactor.text(turn.text),
            token_ids=reply,
            logprobs=turn.logprobs if is_same else [],
            context_kept=kept,
            context_added=context[kept:],
        )
        old, new = old + turn.token_ids, context + reply


def _json(redactor: Redactor, text: str) -> str:
    value = exact_json.loads_own(text)
    return text if (redacted := redactor.dialogue(value)) == value else exact_json.dumps(redacted)


def _events(trajectory: dict[str, Any], turn: int) -> Rows:
    texts = (message["content"] for message in trajectory["messages"])
    found = {match[0]: match[1] for text in texts for match in PLACEHOLDER.finditer(text)}
    counts = {REDACTED: 1} | Counter(
        f"{REDACTED}_{kind.lower()}" for kind in sorted(found.values())
    )
    own = {"trajectory_id": trajectory["trajectory_id"], "turn": turn}
    return [own | {"event": event, "count": count} for event, count in counts.items()]


def _rows(tables: Tables) -> tuple[Rows, dict[str, Rows], Rows]:
    turns = defaultdict[str, Rows](list)
    for turn in tables["turns"].to_pylist():
        turns[turn["trajectory_id"]].append(turn)
    events = tables["events"].to_pylist() if "events" in tables else []
    return tables["trajectories"].to_pylist(), turns, events


def _with(tables: Tables, trajectories: Rows, turns: dict[str, Rows], events: Rows) -> Tables:
    every = [turn for own in turns.values() for turn in own]
    return tables | _as_tables({"trajectories": trajectories, "turns": every, "events": events})


def _as_tables(rows: dict[str, Rows]) -> Tables:
    return {name: pa.Table.from_pylist(own, SCHEMAS[name]) for name, own in rows.items()}
