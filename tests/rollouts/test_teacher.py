"""A teacher behind a chat endpoint plays the environment, and the student is trained on it."""

import json
import re

import pytest

from driftline import BadInputError
from support.judges import Raw, completion
from support.logs import call
from support.whole_way import train_and_read, trained_rows
from support.workspace import sums


def teacher(server, **settings):
    return {
        "sample.sampler": server.judge("chat", model="big-one", retries=0, **settings),
        "sample.environment.verifier": "exact",
        "sample.per_task": 1,
        "train.method": "sft",
        "train.max_steps": 1,
        "evaluate.greedy": False,
    }


def solve(prompt):
    found = re.search(r"(\d+) \+ 3", prompt)
    return str(int(found[1]) + 3) if found else "Hello"


def calling(prompt):
    if "Say hello" in prompt or "\n" in prompt:
        return prompt.rpartition("\n")[2]
    message = {
        "content": None,
        "reasoning": "Add.",
        "tool_calls": [call("add", "x7", n=int(solve(prompt)) - 3)],
    }
    return Raw(body={"choices": [{"message": message, "finish_reason": "tool_calls"}]})


def test_a_teacher_uses_tools_and_the_student_is_trained_and_evaluated(
    workspace, server, roomy_model
):
    (workspace.folder / "tools.py").write_text(
        'def add(n: int):\n    """Adds 3."""\n    return n + 3\n'
    )
    workspace.write_tasks(sums(8))
    tools = {"kind": "tools", "functions": ["tools.py:add"], "sandbox": {"isolation": "process"}}
    settings = teacher(server) | {
        "policy.model": str(roomy_model),
        "sample.environment": tools | {"verifier": "exact"},
    }
    settings |= {"tasks.holdout": 0.4, "tasks.validation": 0}
    server.script = calling
    *_, card = train_and_read(workspace, settings)
    check, *calls = server.take_calls()
    assert check["tools"] == calls[0]["tools"] and calls[0]["model"] == "big-one"
    _, called, result = next(one["messages"] for one in calls if len(one["messages"]) == 3)
    assert (called["tool_calls"][0]["id"], result["tool_call_id"], result["role"]) == (
        "x7",
        "x7",
        "tool",
    )
    for _, loss in trained_rows(workspace, settings):
        n = int(re.search(r'"n": ?(\d+)', loss)[1])
        assert "Add." in loss and loss.endswith(f"</tool_call><|im_end|>{n + 3}<|im_end|>")
    assert "by the teacher big-one" in card
    evaluation = workspace.run("evaluate", settings).manifest
    assert server.take_calls() == []
    assert evaluation.details["evaluations"]["trained"]["solved_by_turn"][-1] == 0


def test_feedback_reaches_the_teacher_and_a_cut_off_reply_has_no_stop_token(workspace, server):
    server.script = lambda prompt: solve(prompt) if "\n" in prompt else completion("It", "length")
    workspace.run("sample", settings := teacher(server))
    turns = "SELECT DISTINCT turn, stop_reason, len(token_ids) - len(text), logprobs"
    turns += " FROM turns ORDER BY 1"
    assert [list(row.values()) for row in workspace.sql(turns, settings)] == [
        [1, "max_tokens", 0, []],
        [2, "stop", 1, []],
    ]


def test_a_request_that_fails_spoils_one_trajectory_and_another_address_samples_nothing(
    workspace, server
):
    server.script = lambda prompt: Raw(400, "too long") if "is 4 +" in prompt else solve(prompt)
    sample = workspace.run("sample", settings := teacher(server) | {"tasks.holdout": 0})
    assert (
        "on 1 of 20 trajectories, first with: 'the teacher gave no reply (status 400"
        in sample.manifest.warnings[-1]
    )
    assert (
        workspace.states(settings | {"sample.sampler.base_url": "http://127.0.0.1:9/v1"})["sample"]
        == "done"
    )


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Raw(404, "?"), "no chat model named big-one"),
        (Raw(401, "?"), "refused our key"),
        (Raw(body={}), "holds no message"),
    ],
)
def test_check_makes_one_real_request(workspace, server, reply, message):
    server.script = lambda _: reply
    with pytest.raises(BadInputError, match=message):
        workspace.check(teacher(server))
    assert len(server.take_calls()) == 1


@pytest.mark.parametrize("method", ["drift", "oapl", "nft", "on_policy_sft", "refuel"])
def test_a_method_that_needs_the_policys_own_samples_refuses_a_teacher(workspace, server, method):
    with pytest.raises(BadInputError, match=r"only for the policy's own samples.*is a teacher"):
        workspace.project(teacher(server) | {"train.method": method})


def test_no_teacher_plays_an_evaluation_or_passes_for_the_policy_in_a_release(workspace, server):
    server.script, settings = solve, teacher(server)
    with pytest.raises(BadInputError, match=r"evaluate\.sampler: it must load the trained model"):
        workspace.project({"evaluate.sampler": settings["sample.sampler"]})
    workspace.release("taught", settings)
    imported = workspace.run("sample", {"tasks": None, "sample": None, "trajectories": "taught@1"})
    assert imported.manifest.spec["sampled_by"] == []


def test_a_users_sampler_that_ignores_the_model_is_exposed_in_the_card(workspace):
    release = workspace.release(None, {"train.max_steps": 1, "evaluate.greedy": False}, model=True)
    assert (
        "**Warning:** Both models gave the very same replies"
        in (release.path / "README.md").read_text()
    )


@pytest.mark.parametrize("arguments", [{"n": 2}, '{"n": 2}', json.dumps('{"n": 2}')])
def test_arguments_are_read_however_often_the_server_encodes_them(workspace, server, arguments):
    calls = [{"id": "a", "function": {"name": "add", "arguments": arguments}}]
    server.script = lambda _: Raw(body={"choices": [{"message": {"tool_calls": calls}}]})
    workspace.run("sample", settings := teacher(server) | {"sample.environment.max_turns": 1})
    [row] = workspace.sql(
        "SELECT DISTINCT messages[-1].content AS said FROM trajectories", settings
    )
    assert '"arguments": {"n": 2}' in row["said"]
