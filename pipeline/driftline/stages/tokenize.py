"""The tokenize stage: imported dialogues get token ids, from the policy's chat template."""

from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from driftline import progress
from driftline.errors import BadInputError
from driftline.hashing import digest
from driftline.models.chat import Chat
from driftline.models.conversation import Conversation
from driftline.records import Trajectory
from driftline.rollouts.playback import play_back
from driftline.scorers.cases import Case, CaseReader
from driftline.stages import Context
from driftline.store.artifacts import Draft
from driftline.store.jobs import Job
from driftline.store.rows import scan_shards, trajectory_tables


def job(context: Context) -> Job:
    """Its inputs are the tasks, which hold the logs, and the sample."""
    policy = context.policy.identity()
    keeps_ids = policy in context.inputs["sample"].manifest.spec.get("sampled_by", ())
    spec, build = {"policy": policy, "keeps_ids": keeps_ids}, partial(_build, context, keeps_ids)
    return Job("tokenize", 1, spec, build, context.inputs_and_policy, holds_model=True)


def _build(context: Context, keeps_ids: bool, draft: Draft) -> None:
    """A release that this very policy sampled `keeps_ids`."""
    chat, reader = Chat.load(context.policy), CaseReader(context.inputs["tasks"])
    skips = bool(context.recipe.trajectories and context.recipe.trajectories.skip_bad_rows)
    shards = context.inputs["sample"].shards("trajectories")
    if not keeps_ids and context.inputs["sample"].manifest.spec.get("sampled_by"):
        draft.warn(
            "Another policy sampled this release, so its text is tokenised anew. To train on the "
            "sampled ids, give `policy` the settings that the release's card lists."
        )
    with progress.bar("tokenize", len(shards), "shard") as bar:
        for index, shard in enumerate(shards):
            if not draft.has_shard(index, "turns", "trajectories"):
                spelled = (
                    case.trajectory if keeps_ids else _with_ids(chat, case, skips)
                    for case in reader.of(shard)
                )
                groups = [(digest(one.task_id), [one]) for one in spelled]
                draft.write_shard(index, trajectory_tables(groups, 1))
            bar.update()
    length = pl.col("token_ids").list.len()
    counts = scan_shards(draft.path, "turns").select(
        trajectories=pl.col("trajectory_id").n_unique(),
        turns=(length > 0).sum(),
        tokens=length.cast(pl.Int64).sum(),
        refused=pl.col("trajectory_id").filter(length == 0).n_unique(),
    )
    draft.counts |= counts.collect().row(0, named=True)
    if refused := draft.counts["refused"]:
        draft.warn(f"The chat template refuses {refused} dialogue(s), which training leaves out.")


def _with_ids(chat: Chat, case: Case, skips: bool) -> Trajectory:
    """With `skips`, one that the template refuses stays without ids."""
    assert case.log
    blank: dict[str, Any] = {
        "token_ids": [],
        "logprobs": [],
        "context_kept": 0,
        "context_added": [],
    }
    unspelled = [replace(turn, **blank) for turn in case.trajectory.turns]
    messages, trajectory = case.log.messages, replace(case.trajectory, turns=unspelled)
    roles = [message["role"] for message in messages]
    start = roles.index("assistant", roles.index("user"))
    turns = {place - start: turn for place, turn in zip(case.places, trajectory.turns, strict=True)}
    try:
        chat.require_rendered(roles[: case.places[-1]], case.tools)
        conversation = Conversation(chat, trajectory.messages[:start], case.tools)
        return replace(trajectory, turns=play_back(conversation, messages[start:], turns))
    except BadInputError as error:
        if skips:
            return trajectory
        raise BadInputError(
            f"Trajectory {trajectory.trajectory_id}: {error} To leave such dialogues out, set "
            "trajectories.skip_bad_rows=true."
        ) from error
