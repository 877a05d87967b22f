"""Gathering all that the store knows about one trajectory."""

from typing import Any

from driftline.errors import BadInputError
from driftline.models.chat import Chat
from driftline.plan import Project
from driftline.queries import Tables
from driftline.records import Trajectory, Turn
from driftline.reports.transcript import Transcript, spans_of
from driftline.training.examples import thinned_weight


def transcript(project: Project, wanted: str | None) -> Transcript:
    """A trajectory by its id or its task's. Among several, a heavy one with many turns."""
    tables = Tables(project.artifacts())
    if "trajectories" not in tables.names:
        raise BadInputError("Nothing has been sampled yet. Run `driftline run --until sample`.")
    weighed = (
        "LEFT JOIN weights USING (trajectory_id, task_id)" if "weights" in tables.names else ""
    )
    found = tables.query(
        f"""SELECT * FROM trajectories {weighed} JOIN tasks USING (task_id)
        WHERE $1::TEXT IS NULL OR $1 IN (trajectory_id, task_id)
        ORDER BY trajectory_id = $1 DESC, split, {"weight >= 1 DESC," if weighed else ""}
            end_reason = 'solved' DESC, n_turns DESC, trajectory_id
        LIMIT 1""",
        [wanted],
    ).to_pylist()
    if not found:
        raise BadInputError(
            f"No trajectory or sampled task has the id '{wanted}'. List them with "
            "`driftline sql RECIPE 'SELECT trajectory_id FROM trajectories'`."
        )
    row = found[0]
    name = row["trajectory_id"]

    def rows(table: str, query: str) -> list[dict[str, Any]]:
        return list(tables.query(query, [name]).to_pylist()) if table in tables.names else []

    turns = rows(
        "turns", "SELECT * EXCLUDE trajectory_id FROM turns WHERE trajectory_id = ? ORDER BY turn"
    )
    trajectory = Trajectory(
        name, row["task_id"], row["messages"], [Turn(**turn) for turn in turns], row["end_reason"]
    )
    dropped = rows("dropped", "SELECT reason FROM dropped WHERE id = ? AND stage != 'tasks'")
    return Transcript(
        trajectory_id=name,
        end_reason=trajectory.end_reason,
        spans=spans_of(trajectory, Chat.load(project.policy)),
        scores=rows("scores", "SELECT * FROM scores WHERE trajectory_id = ? ORDER BY scorer, turn"),
        total_return=row.get("total_return"),
        weight=row.get("weight"),
        note=f"left out of training: {dropped[0]['reason']}" if dropped else _note(project, row),
    )


def _note(project: Project, row: dict[str, Any]) -> str | None:
    if row["split"] != "train":
        return "a validation trajectory: it counts in the validation loss and is not trained on"
    if (weight := row.get("weight")) is None:
        return "not weighed yet"
    recipe = project.recipe
    thinned = thinned_weight(row["trajectory_id"], weight, recipe.train.thinning, recipe.seed)
    if thinned == 0:
        return "left out of training: thinned"
    return None if thinned == weight else f"kept by thinning, and trained at weight {thinned:g}"
