"""Converts a shard of `logs` to its `trajectories` and `turns`, column by column."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import json as arrow_json

from driftline.core import exact_json
from driftline.core.hashing import as_seed, digest, text_digest
from driftline.core.logs import as_message, in_call_order, turn_indices
from driftline.core.records import IMPORTED
from driftline.store.schemas import SCHEMAS

# The keys are sorted, as `text_digest` needs them.
_DIALOGUE = pa.list_(pa.struct({"content": pa.string(), "role": pa.string()}))
_ONLY_PLAIN = arrow_json.ParseOptions(
    explicit_schema=pa.schema({"messages": _DIALOGUE}), unexpected_field_behavior="error"
)


class _Dialogues(NamedTuple):
    """Each log's messages as a sampled trajectory holds them, and three flags for each message."""

    messages: pa.ListArray
    is_turn: NDArray[np.bool_]
    is_cut_off: NDArray[np.bool_]
    has_calls: NDArray[np.bool_]


def as_trajectories(logs: pa.Table) -> dict[str, pa.Table]:
    """The turns get their token ids later, from a policy's chat template."""
    found = _plain_dialogues(logs["messages"]) or _any_dialogues(logs["messages"])
    contents, roles = found.messages.flatten().flatten()
    owners = pc.list_parent_indices(found.messages).to_numpy()
    is_result = _equals(roles, "tool")[1:] & (owners[1:] == owners[:-1])
    is_call = found.has_calls | np.append(is_result, False)
    places = np.flatnonzero(found.is_turn)
    owners, count = owners[places], len(places)
    # Used to draw pairs, and to recognise equal dialogues.
    seeds = np.array([as_seed(text_digest(one)) for one in found.messages.to_pylist()])
    turns = {
        "trajectory_id": logs["trajectory_id"].take(owners),
        "turn": np.arange(count) - np.searchsorted(owners, owners) + 1,
        "text": contents.take(places),
        "stop_reason": pc.if_else(found.is_cut_off[places], "max_tokens", "stop"),
        "context_kept": np.zeros(count, np.int32),
        "seed": seeds[owners],
        "tool_status": pc.if_else(is_call[places], "logged", None),
    }
    for name in ("token_ids", "logprobs", "context_added"):
        turns[name] = pa.repeat(pa.scalar([], SCHEMAS["turns"].field(name).type), count)

    tasks = logs["task_id"].to_pylist()
    digests = {task: digest(task) for task in set(tasks)}
    messages = pa.StructArray.from_arrays([roles, contents], ["role", "content"])
    trajectories = {
        "trajectory_id": logs["trajectory_id"],
        "task_id": logs["task_id"],
        "messages": pa.ListArray.from_arrays(found.messages.offsets, messages),
        "n_turns": np.bincount(owners),
        "end_reason": pa.repeat(IMPORTED, len(logs)),
        "group_digest": [digests[task] for task in tasks],
        "round": np.ones(len(logs), np.int32),
    }
    return {"turns": pa.table(turns), "trajectories": pa.table(trajectories)}


def _any_dialogues(texts: pa.ChunkedArray) -> _Dialogues:
    dialogues, flags = [], []
    for logged in map(exact_json.loads_own, texts.to_pylist()):
        dialogues.append(list(map(as_message, in_call_order(logged))))
        turns = set(turn_indices(logged))
        flags += [
            (place in turns, message.get("finish_reason") == "length", "tool_calls" in message)
            for place, message in enumerate(logged)
        ]
    return _Dialogues(pa.array(dialogues, _DIALOGUE), *np.array(flags).T)


def _plain_dialogues(texts: pa.ChunkedArray) -> _Dialogues | None:
    """Parses in Arrow, which is thrice as quick. None unless each message is a role and a text."""
    lines = pc.binary_join_element_wise('{"messages": ', texts, "}\n", "").combine_chunks()
    text = lines.buffers()[2]
    whole = arrow_json.ReadOptions(use_threads=False, block_size=len(text))
    try:
        [messages] = arrow_json.read_json(pa.BufferReader(text), whole, _ONLY_PLAIN)[0].chunks
    except pa.ArrowInvalid:
        return None
    contents, roles = messages.flatten().flatten()
    if contents.null_count or _equals(roles, "developer").any():
        return None
    never = np.zeros(len(roles), np.bool_)
    return _Dialogues(messages, _equals(roles, "assistant"), never, never)


def _equals(texts: pa.Array, text: str) -> NDArray[np.bool_]:
    return np.asarray(pc.equal(texts, text))
