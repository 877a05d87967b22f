"""Counts a sample's trajectories, and warns early if training would learn nothing from them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from driftline.core.errors import DriftlineError
from driftline.core.records import NEW_CONTEXTS, Trajectory, Verdict, tokens_in
from driftline.rollouts.dialogue import RolloutSpec
from driftline.store.artifacts import is_whole_shard, shards_in
from driftline.store.rows import read_groups, read_rows

_NEARLY_ALL = 0.9
_HARDLY_ANY = 0.02


def require_working_environment(groups: Sequence[list[Trajectory]], limit: float) -> None:
    """Raises if it failed on nearly all of a whole shard of over two tasks, and over `limit`."""
    failures = [one.failure for group in groups for one in group]
    causes = list(filter(None, failures))
    share = len(causes) / len(failures)
    if len(groups) > 2 and share >= _NEARLY_ALL and share > limit:
        raise DriftlineError(
            f"The environment failed on {len(causes)} of a shard's {len(failures)} trajectories, "
            f"first with: {causes[0]!a}. Mend it and run again; earlier shards are kept."
        )


def require_working_verifier(
    groups: Sequence[list[Trajectory]], verdicts: Sequence[Verdict]
) -> None:
    """Raises if the verifier failed on nearly all of a shard that has more than two tasks."""
    endings = [trajectory.end_reason for group in groups for trajectory in group]
    failed = endings.count("verifier_failed")
    if len(groups) > 2 and failed >= _NEARLY_ALL * len(endings):
        cause = next((f" ({v.detail})" for v in verdicts if v.value is None), "")
        raise DriftlineError(
            f"The verifier failed on {failed} of a shard's {len(endings)} trajectories{cause}. "
            "Mend sample.environment.verifier and run again; earlier shards are kept."
        )


def failures_in(steps: Path) -> list[str]:
    """Why the environment failed, for each such trajectory in a shard of `steps`."""
    rows = read_rows(steps, ["failure"]) if is_whole_shard(steps) else []
    return [row["failure"] for row in rows if row["failure"]]


def early_warnings(
    groups: Sequence[list[Trajectory]], verdicts: Sequence[Verdict], spec: RolloutSpec
) -> Iterator[str]:
    """Yields at most one warning about the replies so far, naming the setting to change."""
    if not verdicts:
        return
    replies = len(verdicts)
    statuses = Counter(verdict.status for verdict in verdicts)
    right = sum(verdict.correct for verdict in verdicts)

    def of_the_first(count: int) -> str:
        return f"{count} of the first {replies} replies"

    if statuses["truncated"] >= _NEARLY_ALL * replies:
        caps = Counter(t.stop_reason for g in groups for one in g for t in one.turns if t.cut_off)
        settings = {
            "max_tokens": f"sample.max_tokens (now {spec.max_tokens})",
            "max_total_tokens": f"sample.max_total_tokens (now {spec.max_total_tokens})",
            "context_limit": "policy.max_context and any server's --max-model-len",
        }
        cap = settings[max(caps, key=caps.__getitem__, default="max_tokens")]
        yield (
            f"{of_the_first(statuses['truncated'])} were cut off, and a cut-off reply is never a "
            f"success. Raise {cap}, or ask for brevity in tasks.system."
        )
    elif statuses["no_answer"] >= _NEARLY_ALL * (replies - statuses["truncated"]):
        yield (
            f"{of_the_first(statuses['no_answer'])} were unparsable: they hold no answer. Ask for "
            "the format in tasks.prompt, or change sample.environment.verifier."
        )
    elif right <= _HARDLY_ANY * replies:
        yield (
            f"{of_the_first(replies - right)} were wrong ({statuses['truncated']} of them cut "
            "off), which leaves little to learn from. Check that tasks.answer holds the gold "
            "answer, then raise sample.max_tokens or sample.per_task, or choose a stronger "
            "policy.model."
        )
    elif right >= (1 - _HARDLY_ANY) * replies:
        yield (
            f"{of_the_first(right)} were right, which leaves little to learn. Check that "
            "tasks.prompt does not give the answer away, or choose harder tasks in tasks.source."
        )


def count_trajectories(folder: Path) -> dict[str, int]:
    """Counts trajectories, turns, tokens and events. A turn that branches share counts once.

    `duplicates` repeat another rollout of their task token for token.
    """
    longest = 0
    counts: Counter[str] = Counter()
    events: Counter[str] = Counter()
    for shard in shards_in(folder, "trajectories"):
        for group in read_groups(shard).values():
            turns = [turn for trajectory in group for turn in trajectory.own_turns]
            distinct = {tuple(tuple(turn.token_ids) for turn in t.turns) for t in group}
            counts.update(
                trajectories=len(group),
                duplicates=len(group) - len(distinct),
                turns=len(turns),
                turns_cut_off=sum(turn.cut_off for turn in turns),
                tokens=tokens_in(turns),
            )
            longest = max([longest, *(turn.length_with_context for turn in turns)])
            counts.update(f"ended_{trajectory.end_reason}" for trajectory in group)
            for event in (event for trajectory in group for event in trajectory.events):
                events[event.event] += event.count
    if events[NEW_CONTEXTS]:  # keeping it short is the point of them
        counts["longest_context"] = longest
    return {**counts, **events, **counts}  # an event cannot take the name of another count
