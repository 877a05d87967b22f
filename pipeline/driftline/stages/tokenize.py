"""The tokenize stage: imported dialogues get token ids, from the policy's chat template."""

from dataclasses import replace

from driftline import progress
from driftline.errors import BadInputError
from driftline.logs import Log, as_message, turn_places
from driftline.models.chat import Chat, Conversation
from driftline.records import Trajectory
from driftline.rollouts.playback import play_back
from driftline.stages import Context
from driftline.store.artifacts import Draft
from driftline.store.jobs import Job
from driftline.store.rows import read_groups, read_logs, scan_shards, trajectory_tables


def job(context: Context) -> Job:
    """Its inputs are the tasks, which hold the logs, and the sample."""

    def build(draft: Draft) -> None:
        chat = Chat.load(context.policy)
        shards = context.inputs["sample"].shards("trajectories")
        sources = zip(shards, context.inputs["tasks"].shards("logs"), strict=True)
        with progress.bar("tokenize", len(shards), "shard") as bar:
            for index, (shard, logs_shard) in enumerate(sources):
                if not draft.has_shard(index, "turns", "trajectories"):
                    logs = {log.trajectory_id: log for log in read_logs(logs_shard)}
                    groups = [
                        (name, [_with_ids(chat, one, logs[one.trajectory_id]) for one in group])
                        for name, group in read_groups(shard).items()
                    ]
                    draft.write_shard(index, trajectory_tables(groups, 1))
                bar.update()
        lengths = scan_shards(draft.path, "turns").select("token_ids").collect()["token_ids"]
        draft.counts |= {"turns": len(lengths), "tokens": int(lengths.list.len().sum())}

    spec = {"policy": context.policy.identity()}
    return Job("tokenize", 1, spec, build, context.inputs_and_policy, holds_model=True)


def _with_ids(chat: Chat, trajectory: Trajectory, log: Log) -> Trajectory:
    roles = [message["role"] for message in log.messages]
    start = roles.index("assistant", roles.index("user"))
    places = (place - start for place in turn_places(log.messages))
    try:
        chat.require_rendered(roles[: turn_places(log.messages)[-1]], log.tools)
        conversation = Conversation(chat, list(map(as_message, log.messages[:start])), log.tools)
        turns = play_back(
            conversation, log.messages[start:], dict(zip(places, trajectory.turns, strict=True))
        )
    except BadInputError as error:
        raise BadInputError(f"Trajectory {trajectory.trajectory_id}: {error}") from error
    return replace(trajectory, turns=turns)
