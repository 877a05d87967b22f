"""Magnet's and RC-GRPO's hints steer the sample, and are in no stored context."""

import itertools
import json

import pytest

from driftline import BadInputError, Environment, Instance, Response, StatefulEnvironment
from driftline.models.tool_calls import read_calls
from support.scripted import cued
from support.whole_way import trained_rows

END = "<|im_end|>"
BOARDS = itertools.count()
ALL_TRAIN = {"tasks.holdout": 0, "tasks.validation": 0, "train.max_steps": 1}


def call(x):
    return f"<tool_call>{json.dumps({'name': 'f', 'arguments': {'x': x}})}</tool_call>"


class Echo(Environment):
    def respond(self, task, turns):
        if calls := read_calls(turns[-1].reply):
            said = str(calls[0].arguments["x"])
            return Response([{"role": "user", "content": f"Got {said}"}], tool_status="ok")
        return Response(end_reason="answered")


def task(x):
    return {"id": "t", "question": "Go.", "calls": [{"name": "f", "arguments": {"x": x}}]}


@pytest.fixture
def magnet(workspace):
    workspace.write_tasks([task(1)])
    plain = [call(1), call(2), call(3), call(3), *["cut off" * 20] * 3]
    follows = [(f'{{"x": {x}}}', [call(x)]) for x in (1, 2, 3)]
    settings = ALL_TRAIN | cued(("Got", ["Done."]), *follows, ("", plain))
    settings |= {"sample.environment": f"{__file__}:Echo", "sample.max_tokens": 99}
    settings |= {"sample.per_task": len(plain)}
    return settings | {"score.scorers.calls": "tool_match", "train.method": "magnet"}


def test_magnet_pairs_the_gold_calls_with_the_commonest_mistake(workspace, magnet):
    workspace.run("train", magnet)
    (chosen, right), (rejected, wrong) = trained_rows(workspace, magnet)
    assert (right, wrong) == tuple(f"{call(x)}{END}Done.{END}" for x in (1, 3))
    assert chosen.startswith(f"<|im_start|>user\nGo.{END}") and "hint" not in chosen + rejected
    assert "hint" not in str(workspace.sql("FROM trajectories", magnet))
    workspace.write_tasks([task(2)])  # only the gold calls differ, and the old hint is stale
    assert workspace.run("sample", magnet).read("turns")["text"][0].as_py() == call(2)


def test_magnets_teacher_writes_only_the_chosen_side(workspace, server, magnet):
    server.script = lambda prompt: "Taught." if "Got" in prompt else call(1)
    teacher = {name: value for name, value in server.judge("").items() if name != "kind"}
    settings = magnet | {"sample.branching.teacher": teacher}
    sample = workspace.run("sample", settings)
    assert sample.read("turns")["text"].to_pylist() == [call(1), "Taught.", call(3), "Done."]
    assert '{"x": 1}' in server.take_calls()[-1]["messages"][0]["content"]
    assert sample.manifest.spec["branching"]["teacher"]["model"] == teacher["model"]


class Board(Instance):
    def __init__(self):
        self.observation = f"Board {next(BOARDS)}"

    def step(self, turn):
        return Response([{"role": "user", "content": f"Still {self.observation}"}], reward=0.0)


class Unseeded(StatefulEnvironment):
    is_isolated = False

    def open(self, task, seed):
        return Board()


def test_a_hinted_rollout_keeps_the_observation_of_its_own_instance(workspace):
    workspace.write_tasks([{"question": "Play."}])
    settings = ALL_TRAIN | cued(("", ["a"])) | {"train.method": "mdpo"}
    settings |= {"sample.environment": {"kind": f"{__file__}:Unseeded", "max_turns": 2}}
    sample = workspace.run(
        "sample", settings | {"sample.branching": {"kind": "rc_grpo", "low_share": 0.99}}
    )
    assert sample.manifest.counts["marked_low"] == 4
    for first, _, second, _ in sample.read("trajectories")["messages"].to_pylist():
        assert second["content"] == first["content"].replace("Play.\n\n", "Still ")


def test_the_low_marker_brings_failures_and_pairs_share_the_plain_prompt(workspace):
    workspace.write_tasks([{"question": f"Five, {n}?", "answer": "5"} for n in range(8)])
    settings = ALL_TRAIN | cued(("goal: low", ["6"]), ("", ["5"])) | {"train.method": "mdpo"}
    settings |= {"sample.branching": "rc_grpo", "sample.environment.max_turns": 1}
    counts = workspace.run("sample", settings).manifest.counts
    assert 8 < counts["marked_low"] == 32 - counts["ended_solved"] < 24
    workspace.run("train", settings)
    rows = trained_rows(workspace, settings)
    for (chosen, _), (rejected, _) in zip(rows[::2], rows[1::2], strict=True):
        assert chosen.removesuffix(f"5{END}") == rejected.removesuffix(f"6{END}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.method": "magnet"}, "magnet needs an environment with tools"),
        ({"train.method": "magnet", "sample.environment": f"{__file__}:Echo"}, "gold calls"),
        ({"sample.branching": "rc_grpo"}, "drift holds only for plain samples"),
    ],
)
def test_hints_that_cannot_work_are_refused(workspace, settings, message):
    with pytest.raises(BadInputError, match=message):
        workspace.check({"score.scorers.correct": "math"} | settings)
