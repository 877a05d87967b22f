"""`driftline show`: one trajectory as the trainer sees it, and all that the store knows of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from rich.text import Text

from driftline.core.errors import BadInputError
from driftline.core.records import Trajectory, Turn, replay, token_sequences
from driftline.core.tables import counted, printable
from driftline.executor.plan import Project, needed_artifacts
from driftline.methods.datasets.weighted import WeightedTrajectories, WeightedTurns
from driftline.models.chat import Chat
from driftline.reports.queries import Tables
from driftline.store.artifacts import Rows

_OPEN, _CLOSE = "⟦", "⟧"
_NEW_ROW = "\n\n[The template rewrites the history, so a new row begins.]\n\n"


@dataclass(frozen=True)
class Span:
    """A run of tokens from one turn of the policy, or from its context (turn 0)."""

    text: str
    token_ids: list[int]
    turn: int
    trained: bool


@dataclass(frozen=True)
class Transcript:
    trajectory_id: str
    end_reason: str
    spans: list[Span]
    scores: Sequence[Mapping[str, Any]]
    total_return: float | None
    weight: float | None
    note: str | None
    """How training uses the trajectory, if there is more to say than that it is trained on."""
    is_trained: bool = True
    """If False, the spans show which tokens would have carried the loss."""

    def score_lines(self) -> Iterator[str]:
        for score in self.scores:
            part = f"turn {score['turn']}" if score["turn"] is not None else "whole"
            value = "null" if score["value"] is None else f"{score['value']:g}"
            answer = "" if score["answer"] is None else f", answer {score['answer']!r}"
            yield f"score {score['scorer']}, {part}: {value} ({score['status']}{answer})"

    def __str__(self) -> str:
        return self.__rich__().plain

    def __rich__(self) -> Text:
        text = Text()
        text.append(
            f"{printable(self.trajectory_id)}, ended: {printable(self.end_reason)}\n", "bold"
        )
        text.append(f"Tokens between {_OPEN} and {_CLOSE} carry the loss.\n\n", "dim")
        for span in self.spans:
            if span.trained:
                text.append(f"{_OPEN}{printable(span.text)}{_CLOSE}", "black on green")
            else:
                text.append(printable(span.text), "cyan" if span.turn else "")
        text.append("\n\n")
        for line in self.score_lines():
            text.append(f"{printable(line)}\n")
        if self.weight is not None:
            text.append(f"return {self.total_return:.4g}, weight {self.weight:.4g}\n", "bold")
        text.append(printable(self.note or ""))
        text.rstrip()
        return text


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
        columns = "* EXCLUDE trajectory_id"
        rewritten = self._rows("rewritten_turns", name, columns)
        turns = [Turn(**turn) for turn in rewritten or self._rows("turns", name, columns)]
        trajectory = Trajectory(name, row["task_id"], row["messages"], turns, row["end_reason"])
        notes, is_trained = self._training_notes(row)
        notes = [*self._turn_notes(name), *notes]
        notes += ["shown as it was rewritten, with the scores of the original"] if rewritten else []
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
        turns, trained = trajectory.turns, self._data.trained_turns(self._artifacts, trajectory)
        last_turn_only = set(trained) == {len(turns)}
        spans: list[Span] = []
        for place, row in enumerate([replay(turns)] if last_turn_only else token_sequences(turns)):
            if place:
                spans.append(Span(_NEW_ROW, [], 0, False))
            for turn, pairs in groupby(zip(row.turn, row.ids, strict=True), lambda pair: pair[0]):
                ids = [token for _, token in pairs]
                spans.append(Span(self._chat.decode(ids), ids, turn, turn in trained))
        return spans

    def _turn_notes(self, name: str) -> Iterator[str]:
        for branch in (branch for branch in self._rows("branches", name) if branch["parent_id"]):
            yield f"branches from {branch['parent_id']} at turn {branch['turn']}"
        for event in self._rows("events", name):
            yield f"turn {event['turn']}: {counted({event['event']: event['count']})}"
        for step in self._rows("steps", name):
            if step["failure"]:
                yield f"turn {step['turn']}: the environment failed: {step['failure']}"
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
            under = f" under {pair['objective']}" if pair.get("objective") else ""
            notes.append(f"{role} in a pair with {pair[f'{other}_id']}{_at_turn(pair)}{under}")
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
