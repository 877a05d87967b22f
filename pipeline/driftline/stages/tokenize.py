"""The tokenize stage: imported dialogues get token ids, from the policy's chat template."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial

import polars as pl

from driftline.core import progress
from driftline.core.errors import BadInputError
from driftline.core.hashing import digest
from driftline.core.records import Trajectory, token_sequences, without_ids
from driftline.models.chat import Chat
from driftline.rollouts.tokenizing import tokenize_log, with_new_features
from driftline.scorers.cases import Case, CaseReader
from driftline.stages.shared.planning import Context, Planned, Round
from driftline.store.artifacts import Artifact, Draft
from driftline.store.files import write_text
from driftline.store.jobs import Job
from driftline.store.rows import TrajectoryIndex, scan_shards, stream_logs, trajectory_tables


def plan(this: Round) -> Planned:
    """The samples with token ids. Only imported logs need a job for that."""
    if not this.recipe.trajectories:
        return this["sample"]
    return {"sample": this.add(job, this["sample"], policy=this.policy)}


def job(context: Context) -> Job:
    """The job's inputs are the tasks, which hold the logs, and the sample."""
    policy = context.policy.identity()
    keeps_ids = policy in context.inputs["sample"].manifest.spec.get("sampled_by", ())
    spec, build = {"policy": policy, "keeps_ids": keeps_ids}, partial(_build, context, keeps_ids)
    usual = Job("tokenize", 1, spec, build, context.inputs_and_policy, holds_model=True)
    is_wrong = partial(_has_other_ids, context)
    return usual if keeps_ids else context.store.rekey_if_wrong(usual, "dialect", is_wrong)


def _build(context: Context, keeps_ids: bool, draft: Draft) -> None:
    """`keeps_ids` is for a release that this very policy sampled, whose ids are already right."""
    chat, reader = Chat.load(context.policy), CaseReader(context.inputs["tasks"])
    skips = bool(context.recipe.trajectories and context.recipe.trajectories.skip_bad_rows)
    shards = context.inputs["sample"].shards("trajectories")
    if not keeps_ids and context.inputs["sample"].manifest.spec.get("sampled_by"):
        draft.warn(
            "Another policy sampled this release, so its text is tokenised anew. To train on the "
            "sampled ids, give `policy` the settings that the release's card lists."
        )
    repairs: Counter[str] = Counter()
    with progress.bar("tokenize", len(shards), "shard") as bar:
        for index, shard in enumerate(shards):
            note = draft.scratch / f"repairs-{index}.json"  # which an older version's shard lacks
            if not (note.exists() and draft.has_shard(index, "turns", "trajectories")):
                made: Counter[str] = Counter()
                tokenized = (
                    case.trajectory if keeps_ids else _with_ids(chat, case, skips, made)
                    for case in reader.of(shard)
                )
                groups = [(digest(one.task_id), [one]) for one in tokenized]
                draft.write_shard(index, trajectory_tables(groups, 1))
                write_text(note, json.dumps(made))
            repairs.update(json.loads(note.read_bytes()))
            bar.update()
    draft.details["dialect"] = str(chat.dialect)
    for repair, count in sorted(repairs.items()):
        draft.warn(f"In {count} dialogue(s): {repair}")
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


def _with_ids(chat: Chat, case: Case, skips: bool, repairs: Counter[str]) -> Trajectory:
    """With `skips`, a dialogue that the template refuses stays without ids, and raises no error."""
    assert case.log
    turns = [replace(turn, **without_ids()) for turn in case.trajectory.turns]
    try:
        turns, made = tokenize_log(chat, case.log, turns)
        repairs.update(made)
    except BadInputError as error:
        if not skips:
            raise BadInputError(
                f"Trajectory {case.trajectory.trajectory_id}: {error} To leave such dialogues out, "
                "set trajectories.skip_bad_rows=true."
            ) from error
    return replace(case.trajectory, turns=turns)


def _has_other_ids(context: Context, done: Artifact) -> bool:
    """Tokenises a log of each kind again, to see if an older version knew the model's dialect."""
    chat, stored = Chat.load(context.policy), TrajectoryIndex({"": done})
    for log in with_new_features(stream_logs(context.inputs["tasks"])):
        turns = stored[log.trajectory_id].turns
        with suppress(BadInputError):
            if token_sequences(tokenize_log(chat, log, turns)[0]) != token_sequences(turns):
                return True
    return False
