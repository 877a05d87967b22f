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
    """A trajectory by its id or its task's. Among several, one with many turns that is trained."""
    recipe = project.settled()
    steps = [step for step in project.steps() if step.is_needed and not step.is_preparation]
    tables = Tables(step.artifact for step in steps if step.artifact)
    if "trajectories" not in tables.names:
        raise BadInputError("Nothing has been sampled yet. Run `driftline run --until sample`.")
    if recipe.trajectories and not any(s.stage == "tokenize" and s.artifact for s in steps):
        raise BadInputError("The logs have no tokens yet. Run `driftline run --until tokenize`.")
    weighed = "weights" in tables.names
    joined = "LEFT JOIN weights USING (trajectory_id, task_id)" if weighed else ""
    order = "weight >= 1 DESC," if weighed else ""
    if not weighed and "dropped" in tables.names:
        order = "trajectory_id IN (SELECT id FROM dropped),"
    found = tables.query(
        f"""SELECT * FROM trajectories {joined} JOIN tasks USING (task_id)
        WHERE $1::TEXT IS NULL OR $1 IN (trajectory_id, task_id)
        ORDER BY trajectory_id = $1 DESC, split, {order}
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
    notes = [
        f"{row['role']} in a pair with {row['other']}"
        for row in rows(
            "pairs",
            """SELECT 'chosen' AS role, rejected_id AS other FROM pairs WHERE chosen_id = $1
            UNION ALL SELECT 'rejected', chosen_id FROM pairs WHERE rejected_id = $1
            ORDER BY ALL""",
        )
    ]
    labels = rows("labels", "SELECT desirable FROM labels WHERE trajectory_id = ?")
    notes += [f"labelled {'' if label['desirable'] else 'un'}desirable" for label in labels]
    is_drift = recipe.train.method == "drift"
    if dropped := rows("dropped", "SELECT reason FROM dropped WHERE id = ? AND stage != 'tasks'"):
        notes.append(f"left out of training: {dropped[0]['reason']}")
    elif row["split"] != "train":
        notes.append(f"a {row['split']} trajectory, which is not trained on")
    elif is_drift and (note := _weight_note(project, row)):
        notes.append(note)
    return Transcript(
        trajectory_id=name,
        end_reason=trajectory.end_reason,
        spans=spans_of(trajectory, Chat.load(project.nearest_policy), last_turn_only=is_drift),
        scores=rows("scores", "SELECT * FROM scores WHERE trajectory_id = ? ORDER BY scorer, turn"),
        total_return=row.get("total_return"),
        weight=row.get("weight"),
        note="\n".join(notes) or None,
    )


def _weight_note(project: Project, row: dict[str, Any]) -> str | None:
    if (weight := row.get("weight")) is None:
        return "not weighed yet"
    recipe = project.recipe
    thinned = thinned_weight(row["trajectory_id"], weight, recipe.train.thinning, recipe.seed)
    if thinned == 0:
        return "left out of training: thinned"
    return None if thinned == weight else f"kept by thinning, and trained at weight {thinned:g}"
