"""Score rows for trajectories: one for each answer and one for the whole."""

from collections.abc import Mapping, Sequence

from driftline.hashing import digest
from driftline.records import Task, Trajectory
from driftline.scorers.base import Verifier, in_threads, judge
from driftline.store.artifacts import Rows


def scored_digest(task: Task, trajectory: Trajectory) -> str:
    """Covers all that a verifier sees, so equal digests mean equal scores."""
    turns = [(turn.text, turn.stop_reason, turn.tool_status) for turn in trajectory.turns]
    return digest(task.task_id, task.system, task.prompt, task.answer, turns)


def score_trajectories(
    verifier: Verifier, tasks: Mapping[str, Task], trajectories: Sequence[Trajectory]
) -> list[Rows]:
    """Each trajectory's rows. As a whole, it scores what its last turn does."""

    def score(trajectory: Trajectory) -> Rows:
        task = tasks[trajectory.task_id]
        owner = {
            "trajectory_id": trajectory.trajectory_id,
            "scored_digest": scored_digest(task, trajectory),
        }
        *earlier, last = trajectory.turns
        rows = [
            owner | {"turn": turn.turn} | vars(judge(verifier, task, turn))
            for turn in [*(turn for turn in earlier if not turn.tool_status), last]
        ]
        return [*rows, rows[-1] | {"turn": None}]

    return in_threads(verifier.threads, score, trajectories)
