"""The `given` scorer: the reward, label or side of a pair that an imported row came with."""

from collections import defaultdict
from functools import cache
from pathlib import Path

from driftline.core import exact_json
from driftline.core.hashing import text_digest
from driftline.core.logs import prompt_and_system, turn_indices, with_sorted_keys
from driftline.core.records import Verdict
from driftline.scorers.base import DirectScorer, Verdicts
from driftline.scorers.cases import Case, CaseReader
from driftline.sources.mix import demonstration_sources
from driftline.store.artifacts import Rows, shard_beside
from driftline.store.columns import read_columns

_DEMONSTRATED = Verdict(1.0, detail="its source has no rewards, so it counts as a demonstration")


class Given(DirectScorer):
    def verdicts_on(self, case: Case) -> Verdicts:
        return {None: _verdict(case.log.reward if case.log else None)}


def _verdict(reward: float | None) -> Verdict:
    if reward is None:
        return Verdict(None, "error", detail="its row has no reward or label")
    return Verdict(reward)


def given_scores(reader: CaseReader, shard: Path) -> Rows:
    """What `Given` stores for a shard of imported trajectories, without making their cases.

    Those would take twice as long as all the rest. A test holds the digests to `Scorer.digest_of`.
    """
    logs = shard_beside(shard, "logs", reader.task_set.path)
    logged_messages = cache(lambda: read_columns(logs, "messages")[0])
    turns = defaultdict(list)
    columns = "trajectory_id", "text", "stop_reason", "tool_status"
    for name, *turn in zip(*read_columns(shard_beside(shard, "turns"), *columns), strict=True):
        turns[name].append(turn)
    dialogues = dict(zip(*read_columns(shard, "trajectory_id", "messages"), strict=True))
    given = zip(*read_columns(logs, "trajectory_id", "task_id", "reward", "tools"), strict=True)
    demonstrated = tuple(
        f"{one}:" for one in demonstration_sources(reader.task_set.manifest.details)
    )
    rows = []
    for number, (name, task_id, reward, tools) in enumerate(given):
        messages = dialogues[name]
        places = turn_indices(messages)
        if len(places) != len(turns[name]):  # only the log says which replies are context
            places = turn_indices(exact_json.loads_own(logged_messages()[number]))
        prompt, system = prompt_and_system(messages[: places[0]])
        _, answer = reader.splits_and_answers[task_id]
        read = f"[null, [{exact_json.dumps(reward)}, {tools}]]"
        dialogue = with_sorted_keys(messages), places, turns[name]
        seen = text_digest(task_id, system, prompt, answer, read, dialogue)
        verdict = _DEMONSTRATED if name.startswith(demonstrated) else _verdict(reward)
        rows.append({"trajectory_id": name, "scored_digest": seen, **vars(verdict)})
    return rows
