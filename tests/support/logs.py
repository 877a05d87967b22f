"""A workspace whose recipe imports its trajectories."""

import json

import yaml

import driftline
from support.workspace import Workspace


def dialogue(*texts):
    """The user and the assistant in turn."""
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def attempts(*replies, task="t", **columns):
    """Rows of one task, each with its reply as its id."""
    return [
        {"id": reply, "task_id": task, "messages": dialogue("Which?", reply)} | columns
        for reply in replies
    ]


def call(name, call_id="c1", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments, separators=(",", ":"))}
    return {"id": call_id, "type": "function", "function": function}


class Logs(Workspace):
    """Its recipe names no policy until a test amends it."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder, self.recipe, self.store = folder, folder / "r.yaml", folder / "store"
        self.settings = {
            "name": "logs",
            "trajectories": {"source": "logs.jsonl", "validation": 0},
            "train": {"max_steps": 1, "batch_size": 2, "precision": "float32"},
        }
        self.amend()

    def amend(self, **sections):
        for name, section in sections.items():
            self.settings[name] = self.settings.get(name, {}) | section
        self.recipe.write_text(yaml.safe_dump(self.settings, sort_keys=False))
        return self

    def write(self, rows, **settings):
        self.write_tasks(rows, "logs.jsonl")
        return self.amend(trajectories=settings)

    def score_with(self, **scorers):
        return self.amend(score={"scorers": scorers})

    def scores(self, column="value", overrides=None):
        """Runs the score stage, and gives each trajectory's whole score."""
        self.run("score", overrides)
        rows = self.sql(
            f"SELECT trajectory_id, {column} AS x FROM scores WHERE turn IS NULL", overrides
        )
        return {row["trajectory_id"]: row["x"] for row in rows}

    def column(self, query, overrides=None):
        return [next(iter(row.values())) for row in self.sql(query, overrides)]

    def export(self, name, **options):
        """The rows of a new export."""
        driftline.export(self.recipe, self.folder / name, store=self.store, **options)
        return [json.loads(line) for line in (self.folder / name).read_text().split("\n")[:-1]]
