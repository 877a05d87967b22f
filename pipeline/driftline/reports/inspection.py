"""`driftline show`: gathers everything that the store knows about one trajectory."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from driftline.core.errors import BadInputError
from driftline.core.records import Trajectory, Turn
from driftline.core.tables import counted
from driftline.executor.plan import Project, needed_artifacts
from driftline.methods.datasets.weighted import WeightedTrajectories, WeightedTurns
from driftline.models.chat import Chat
from driftline.reports.queries import Tables
from driftline.reports.transcript import Span, Transcript, spans_of
from driftline.store.artifacts import Rows


def transcript(project: Project, wanted: str | None) -> Transcript:
    inspector = Inspector(project)
    if not inspector.has_tokens:
        raise BadInputError("The logs have no tokens yet. Run `driftline run --until tokenize`.")
    return inspector.transcript(wanted)


def _at_turn(row: dict[str, Any]) -> str:
    return f" at turn {row['turn']}" if row.get("turn") else ""


class Inspector:
    def __init__(self, project: Project) -> None:
        self._project, self._recipe = project, project.settled()
        needed = needed_artifacts(project.steps()).values()
        self._artifacts = {artifact.manifest.name: artifact for artifact in needed}
        self._data, self.tables = self._recipe.dataset, Tables(self._artifacts.values())
        if "trajectories" not in self.tables.names:
            raise BadInputError("Nothing has been sampled yet. Run `driftline run --until sample`.")
        is_tokenized = any(artifact.manifest.stage == "tokenize" for artifact in needed)
        self.has_tokens = is_tokenized or not self._recipe.trajectories

    def transcript(self, wanted: str | None) -> Transcript:
        """Finds a trajectory by its id or its task's. Long, trained ones are preferred."""
        row = self._find(wanted)
        name = row["trajectory_id"]
        turns = [Turn(**turn) for turn in self._rows("turns", name, "* EXCLUDE trajectory_id")]
        trajectory = Trajectory(name, row["task_id"], row["messages"], turns, row["end_reason"])
        notes, is_trained = self._training_notes(row)
        notes = [*self._turn_notes(name), *notes]
        return Transcript(
            trajectory_id=name,
            end_reason=trajectory.end_reason,
            spans=self._spans(trajectory),
            scores=self._rows("scores", name, order="scorer, turn"),
            total_return=row.get("total_return"),
            weight=row.get("weight"),
            note="\n".join(notes) or None,
            is_trained=is_trained,
        )

    @cached_property
    def _chat(self) -> Chat:
        return Chat.load(self._project.nearest_policy)

    def _spans(self, trajectory: Trajectory) -> list[Span]:
        if not self.has_tokens:
            return [
                Span(f"{m['role']}: {m['content']}\n", [], 0, False) for m in trajectory.messages
            ]
        trained = self._data.trained_turns(self._artifacts, trajectory)
        return spans_of(trajectory, self._chat, trained)

    def _turn_notes(self, name: str) -> Iterator[str]:
        for branch in (branch for branch in self._rows("branches", name) if branch["parent_id"]):
            yield f"branches from {branch['parent_id']} at turn {branch['turn']}"
        for event in self._rows("events", name):
            yield f"turn {event['turn']}: {counted({event['event']: event['count']})}"
        for turn in self._rows("advantages", name):
            advantage = "none" if turn["advantage"] is None else f"{turn['advantage']:+.4g}"
            fate = turn["reason"] or f"weight {turn['weight']:.4g}"
            shown = f", {fate.replace('_', ' ')}" if isinstance(self._data, WeightedTurns) else ""
            yield f"turn {turn['turn']}: advantage {advantage}{shown}"

    def _find(self, wanted: str | None) -> dict[str, Any]:
        weighed = "weights" in self.tables.names
        joined = "LEFT JOIN weights USING (trajectory_id, task_id)" if weighed else ""
        order = "weight >= 1 DESC," if weighed else ""
        if not weighed and "dropped" in self.tables.names:
            order = "trajectory_id IN (SELECT id FROM dropped),"
        found = self.tables.query(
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
        return dict(found[0])

    def _training_notes(self, row: dict[str, Any]) -> tuple[list[str], bool]:
        """Notes on how training uses a trajectory, and whether it does, as far as is known yet."""
        name = row["trajectory_id"]
        notes = []
        pairs = "FROM pairs WHERE ? IN (chosen_id, rejected_id) ORDER BY ALL"
        for pair in self._query("pairs", pairs, name):
            role, other = ("chosen", "rejected")[:: 1 if pair["chosen_id"] == name else -1]
            notes.append(f"{role} in a pair with {pair[f'{other}_id']}{_at_turn(pair)}")
        for label in self._query("labels", "FROM labels WHERE trajectory_id = ?", name):
            notes.append(f"labelled {'' if label['desirable'] else 'un'}desirable{_at_turn(label)}")
        reasons = "SELECT reason FROM dropped WHERE id = ? AND stage != 'tasks'"
        if dropped := self._query("dropped", reasons, name):
            return [*notes, f"left out of training: {dropped[0]['reason']}"], False
        if row["split"] != "train":
            return [*notes, f"a {row['split']} trajectory, which is not trained on"], False
        if not isinstance(self._data, WeightedTrajectories):
            return notes, True
        if (weight := row.get("weight")) is None:
            return [*notes, "not weighed yet"], True
        thinned = self._data.training_weight(name, weight)
        if thinned == 0:
            return [*notes, "left out of training: thinned"], False
        if thinned != weight:
            notes.append(f"kept by thinning, and trained at weight {thinned:g}")
        return notes, True

    def _rows(self, table: str, name: str, columns: str = "*", order: str = "turn") -> Rows:
        query = f"SELECT {columns} FROM {table} WHERE trajectory_id = ? ORDER BY {order}"
        return self._query(table, query, name)

    def _query(self, table: str, query: str, name: str) -> Rows:
        """Runs a query about one trajectory. It gives no rows if `table` does not exist yet."""
        return self.tables.query(query, [name]).to_pylist() if table in self.tables.names else []
