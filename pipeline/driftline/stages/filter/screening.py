"""Reads each dialogue once, on all cores, for the filter's detectors."""

import hashlib
import zlib
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from driftline.core import exact_json
from driftline.core.records import IMPORTED
from driftline.derive.filters import near_duplicates as minhash
from driftline.derive.filters.contamination import Questions
from driftline.derive.filters.redaction import Redactor
from driftline.sources.splits import PRECEDENCE, normalise_prompt
from driftline.stages.shared.planning import Context
from driftline.store.artifacts import Artifact, shard_beside
from driftline.store.rows import read_rows, scan

Row = dict[str, Any]
"""A row of `trajectories`, and if it was imported, its row of `logs` as `log`."""
_SHARDS_FOR_BOILERPLATE = 8


@dataclass
class Screened:
    reasons: dict[str, str] = field(default_factory=dict)
    contents: dict[str, int] = field(default_factory=dict)
    """A hash of each log that is still kept."""
    tasks: list[str] = field(default_factory=list)
    signatures: minhash.Signatures | None = None
    systems: list[int] = field(default_factory=list)
    """A hash of the system prompt. There is one of these, and a signature, for each of `tasks`."""


class Screen:
    def __init__(self, context: Context, dropped: Container[str]) -> None:
        self._spec, self._tasks = context.recipe.filter, context.inputs["tasks"]
        self._dropped = dropped
        sets = [one.questions(context.store.lookups) for one in self._spec.contamination]
        self._is_quoted = lru_cache(maxsize=256)(Questions(sets).is_in)  # system prompts repeat
        shards = context.inputs["sample"].shards("trajectories")
        step = -(-len(shards) // _SHARDS_FOR_BOILERPLATE)
        some = shards[::step] if self._spec.near_duplicates else []
        asked = {row["task_id"]: _asked(row) for shard in some for row in self._rows(shard)}
        self._boilerplate = minhash.boilerplate(asked.values())

    def shard(self, shard: Path) -> Screened:
        screened, kept = Screened(), []
        for row in self._rows(shard):
            if row["trajectory_id"] in self._dropped:
                continue
            if reason := self._reason(row):
                screened.reasons[row["trajectory_id"]] = reason
            else:
                kept.append(row)
        if self._spec.near_duplicates:
            screened.contents = dict(_contents(kept))
            firsts = {row["task_id"]: row for row in reversed(kept)}
            shingles = {
                task: own
                for task, row in reversed(firsts.items())
                if (own := minhash.shingles_of(_asked(row)) - self._boilerplate)
            }
            screened.tasks = list(shingles)
            screened.systems = [_system_hash(firsts[task]["messages"][0]) for task in shingles]
            screened.signatures = minhash.signatures_of(shingles.values())
        return screened

    def _reason(self, row: Row) -> str | None:
        if self._spec.contamination and any(
            self._is_quoted(message["content"], is_prompt=message["role"] == "user")
            for message in row["messages"]
        ):
            return "contamination"
        if self._spec.personal_data == "drop":
            texts = (row["log"][name] for name in ("messages", "tools")) if "log" in row else ()
            (redactor := Redactor()).value(
                list(map(exact_json.loads_own, texts)) or row["messages"]
            )
            return "personal_data" if redactor.placeholders else None
        return None

    def _rows(self, shard: Path) -> list[Row]:
        rows = read_rows(shard, ["trajectory_id", "task_id", "messages", "end_reason"])
        if not self._tasks.has("logs"):
            return rows
        names = ["reward", "label", "rejected_id"]
        names += ["messages", "tools"] if self._spec.personal_data == "drop" else []
        logs = read_rows(shard_beside(shard, "logs", self._tasks.path), names)
        return [row | {"log": log} for row, log in zip(rows, logs, strict=True)]


def _asked(row: Row) -> str:
    """What tells a task from others: the user's words, without an environment's feedback."""
    messages = row["messages"]
    if row["end_reason"] != IMPORTED:
        first = next((n for n, one in enumerate(messages) if one["role"] == "assistant"), 0)
        messages = messages[:first]
    return "\n".join(message["content"] for message in messages if message["role"] == "user")


def _system_hash(first: Mapping[str, str]) -> int:
    return zlib.crc32(first["content"].encode()) if first["role"] == "system" else 0


def _contents(rows: list[Row]) -> Iterator[tuple[str, int]]:
    """A given pair counts as one. Rollouts that were sampled may repeat, as the policy does."""
    logs = {row["trajectory_id"]: row for row in rows if row["end_reason"] == IMPORTED}
    rejected = {row["log"]["rejected_id"] for row in logs.values()}
    for name, row in logs.items():
        if name not in rejected:
            log = row["log"]
            messages = row["messages"] + logs.get(log["rejected_id"], {}).get("messages", [])
            said = normalise_prompt("\0".join(message["content"] for message in messages))
            text = f"{log['reward']} {log['label']} {said}".encode()
            yield name, int.from_bytes(hashlib.blake2b(text, digest_size=12).digest())


class Resemblance:
    """Gathers what the shards have shown, to find the repeats among them all."""

    def __init__(self, inputs: Mapping[str, Artifact]) -> None:
        self._all_tasks = scan("tasks", inputs)
        most = self._all_tasks.select(pl.len()).collect().item()
        self._signatures = np.empty((most, minhash.PERMUTATIONS), np.uint16)
        self._tasks: list[str] = []
        self._systems = np.zeros(most, np.uint64)
        self._seen: set[int] = set()

    def repeats(self, screened: Screened) -> dict[str, str]:
        """Takes a shard in, and gives the reason of each of its logs that equals an earlier one."""
        start = len(self._tasks)
        self._tasks += screened.tasks
        self._systems[start : len(self._tasks)] = screened.systems
        if screened.signatures is not None:
            self._signatures[start : len(self._tasks)] = screened.signatures
        found = {}
        for name, content in screened.contents.items():
            if content in self._seen:
                found[name] = "near_duplicate"
            self._seen.add(content)
        return found

    def near_duplicate_tasks(self, threshold: float) -> set[str]:
        """Of like tasks with one system prompt and answer, all but the furthest from training."""
        rank = pl.col("split").replace_strict(PRECEDENCE)
        known = self._all_tasks.select("task_id", rank=rank, kind=pl.col("answer").hash())
        tasks = pl.LazyFrame({"task_id": pl.Series(self._tasks, dtype=pl.String)})
        found = tasks.join(known, on="task_id", maintain_order="left").collect()
        order = np.argsort(found["rank"].to_numpy(), kind="stable")
        signatures = self._signatures[: len(found)]
        kinds = found["kind"].to_numpy() ^ self._systems[: len(found)]
        return set(
            found["task_id"].filter(minhash.near_duplicates(signatures, kinds, order, threshold))
        )
