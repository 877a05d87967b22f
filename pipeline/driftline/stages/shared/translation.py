"""A copy of a stored sample whose replies are in the common form, for scorers to read.

Version 0.1 knew only `<think>`, and stored any other reasoning as part of the answer. The sampled
ids are right all the same, so they are read again, and nothing is sampled.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import polars as pl

from driftline.core.errors import BadInputError
from driftline.core.records import Message, Trajectory, turn_alone
from driftline.models.chat import Chat
from driftline.models.policy import Policy
from driftline.stages.shared.planning import Round
from driftline.store.artifacts import Artifact, Draft, shard_path
from driftline.store.jobs import Job, Store
from driftline.store.rows import SPARSE, read_groups, scan, trajectory_tables

_FOREIGN_TAG = r"<[^<>\s]*[|:][^<>\s]*>|\[/?[A-Z_]+\]|<[^<>\s]*(?:think|thought|reason)[^<>\s]*>"


def readable(
    this: Round, name: str, played: Artifact | None, policy: Policy | None
) -> Artifact | None:
    """The sample for scorers to read: `played` itself, or for an old one, a translated copy."""
    job = _job(played, policy, this.store) if played and policy else None
    return this.prepare(f"{name}, translated", job) if job else played


def _job(played: Artifact, policy: Policy, store: Store) -> Job | None:
    """None where the replies need no translation, as is so for all that `<think>` models wrote."""
    manifest = played.manifest
    if "dialect" in manifest.details or "sampler" not in manifest.spec:
        return None
    with suppress(BadInputError):  # without the model's files, finished work must still open
        question = "holds untranslated replies", manifest.digest, policy.identity()
        if store.lookups.holds(question, lambda: _is_untranslated(played, policy)):
            spec = manifest.spec | {"translated": True}
            build = partial(_build, played, policy)
            return Job("attempts", 1, spec, build, {"played": played}, holds_model=True)
    return None


def _is_untranslated(played: Artifact, policy: Policy) -> bool:
    if not played.shards("trajectories"):
        return False
    messages = scan("trajectories", {"": played}).select("messages").explode("messages")
    replies = messages.unnest("messages").filter(role="assistant").select("content")
    text = pl.col("content").str.replace_all("</?think>", "")

    def any_reply(holds: pl.Expr) -> bool:
        return not replies.filter(holds).head(1).collect(engine="streaming").is_empty()

    if not any_reply(text.str.contains(_FOREIGN_TAG)):  # which spares loading the tokenizer
        return False
    markers = Chat.load(policy).dialect.reasoning.markers
    return bool(markers) and any_reply(text.str.contains_any(markers))


def _build(played: Artifact, policy: Policy, draft: Draft) -> None:
    chat = Chat.load(policy)
    for index, shard in enumerate(played.shards("trajectories")):
        groups = read_groups(shard).items()
        translated = ((name, [_translated(chat, one) for one in group]) for name, group in groups)
        rows = trajectory_tables(translated, played.manifest.spec["round"])["trajectories"]
        draft.write_shard(index, {"trajectories": rows})
        for table in ("turns", *SPARSE):
            if (source := shard_path(played.path, table, index)).exists():
                draft.copy_shard(index, table, source)
    draft.counts |= played.manifest.counts
    draft.details |= played.manifest.details | {"dialect": str(chat.dialect)}


def _translated(chat: Chat, trajectory: Trajectory) -> Trajectory:
    messages, turns = list(trajectory.messages), trajectory.turns
    for place, turn in zip(trajectory.places, turns, strict=True):
        # The model that a candidate is evaluated against may have another tokenizer.
        if turn.translation is None and chat.decode(turn.token_ids).startswith(turn.text):
            prompt = chat.decode(turn_alone(turns, turn.turn)[0].context_added)
            reading = chat.read(turn.token_ids, prompt, is_cut_off=turn.cut_off)
            messages[place] = Message(role="assistant", content=reading.text)
    return replace(trajectory, messages=messages)
