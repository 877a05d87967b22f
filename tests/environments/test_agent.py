"""A user's own agent, on the real `openai` client and on OpenAI's Agents SDK."""

import json
import re
import socket
import time

import pytest

import driftline
from driftline import Task
from driftline.core.records import token_sequences
from support.playing import EXAMPLES, Player, contexts, heard, played, rewards
from support.whole_way import train_and_read

# Without the client, which takes a second to import.
PRELUDE = """
import json, os, socket, sys, time
from urllib.parse import urlsplit
from urllib.error import HTTPError
from urllib.request import Request, urlopen

task, address = json.load(sys.stdin), os.environ["OPENAI_BASE_URL"]

def post(route, body, at=address):
    try:
        return json.load(urlopen(Request(f"{at}/{route}", json.dumps(body).encode())))
    except HTTPError as error:
        return json.load(error)["error"] | {"status": error.code}

def ask(*texts, **more):
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    answer = post("chat/completions", {"messages": messages} | more)
    return answer["choices"][0]["message"]["content"]
"""
TASK = Task("t", "train", "Begin.", "7")


def agent(folder, program, **settings):
    (folder / "agent.py").write_text(PRELUDE + program)
    return {"kind": "agent", "command": ["python", str(folder / "agent.py")]} | settings


@pytest.mark.parametrize("script", ["plain_agent.py", "sdk_agent.py"])
def test_agents_that_run_at_once_keep_their_own_dialogues_and_exact_ids(script):
    def reply(context, turn):
        number = re.search(r"Add (\d+)", context)[1]
        call = f'<tool_call>{{"name":"add",  "arguments":{{"b":42,"a":{number}}}}}</tool_call>'
        return f"<think>42</think>{call}" if turn == 1 else re.findall(r"\d+", context)[-1]

    if script == "sdk_agent.py":
        pytest.importorskip("agents")
    tasks = [Task(f"t{n}", "train", f"Add {n}.", str(42 + n * (n < 3))) for n in (1, 2, 3)]
    engine = Player(reply)
    group = played({"kind": "agent", "command": ["python", str(EXAMPLES / script)]}, engine, tasks)
    assert [heard(one) for one in group] == [[f"Add {n}.", str(42 + n)] for n in (1, 2, 3)]
    assert [rewards(one) for one in group] == [[1], [1], [0]]
    for one in group:
        sent = [r.prompt_ids for r in engine.requests if r.trajectory_id == one.trajectory_id]
        assert contexts(one) == sent
        assert len(token_sequences(one.turns)) == 1  # though the client rewrote the call's JSON
        assert [turn.tool_status for turn in one.turns] == ["ok", None] and not one.events


def test_a_rewritten_history_is_a_new_context_and_an_old_one_is_taken_up_again(tmp_path):
    program = """
first = ask("one")
ask("a helper's question")
third = ask("one", first, "two")
ask("one", "a summary", "two", third, "three")
"""
    engine = Player(["42 a", "42 b", "42 c", "42 d"])
    [one] = played(agent(tmp_path, program), engine, [TASK])
    sent = [request.prompt_ids for request in engine.requests]
    assert contexts(one) == sent
    _, helpers, resumed, rewritten = map(engine.chat.decode, sent)
    assert "one" not in helpers and "helper" not in resumed and "42 a" not in rewritten
    so_far = sent[0] + one.turns[0].token_ids
    assert sent[2][: len(so_far)] == so_far
    assert sent[3] == engine.chat.encode(rewritten)
    assert [(event.turn, event.event) for event in one.events] == [
        (turn, "new_contexts") for turn in (1, 2, 3)
    ]
    assert heard(one) == ["one", "a helper's question", "two", "three"]
    trained = [
        row.ids[i] for row in token_sequences(one.turns) for i, t in enumerate(row.turn) if t
    ]
    assert trained == [token for turn in one.turns for token in turn.token_ids]


def test_what_cannot_be_served_is_refused_and_the_port_closes(tmp_path):
    program = """
hello = [{"role": "user", "content": "Hello"}]
refusals = [
    post("responses", {"input": "Hello"}),
    post("chat/completions", {"messages": hello}, address.rsplit("/", 2)[0] + "/v1"),
    post("chat/completions", {"messages": hello, "n": 2}),
    post("chat/completions", {"messages": "Hello"}),
    post("reward", {"reward": "high"}),
    post("reward", {"reward": 10**400}),
]
cut = post("chat/completions", {"messages": hello})["choices"][0]["finish_reason"]
ask(json.dumps([refusals, json.load(urlopen(f"{address}/models")), cut, address, task]))
"""
    [one] = played(agent(tmp_path, program), ["too long"], [TASK], max_tokens=3)
    refusals, models, cut, address, task = json.loads(heard(one)[1])
    assert [refusal["status"] for refusal in refusals] == [404, 404, 400, 400, 400, 400]
    assert "set_default_openai_api" in refusals[0]["message"]
    assert (models["data"][0]["id"], cut) == ("policy", "length")
    assert (task["prompt"], task["answer"]) == ("Begin.", "7")
    port = int(re.match(r"http://127\.0\.0\.1:(\d+)/", address)[1])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_an_agents_faults_are_its_own_trajectorys(tmp_path):
    program = """
if task["prompt"] != "silent":
    ask("Hello")
if task["prompt"] == "crash":
    1 / 0
if task["prompt"] == "impatient":
    print("leaving", file=open("/dev/stderr", "w"))
    with socket.create_connection(("127.0.0.1", urlsplit(address).port)) as line:
        body = b'{"messages": [{"role": "user", "content": "Hello"}]}'
        head = f"POST {address}/chat/completions HTTP/1.0\\nContent-Length: {len(body)}\\n\\n"
        line.sendall(head.encode() + body)
    time.sleep(600)
while task["prompt"] == "endless":
    ask("Hello")
"""
    tasks = [
        Task(name, "train", name, "")
        for name in ("silent", "crash", "endless", "fine", "impatient")
    ]
    engine = Player(lambda *_: time.sleep(0.2) or "Hi")
    silent, crash, endless, fine, impatient = played(
        agent(tmp_path, program, max_turns=3), engine, tasks
    )
    assert "hung up" in impatient.failure and "leaving" in impatient.failure
    assert "without a call" in silent.failure
    assert "status 1" in crash.failure and "ZeroDivisionError" in crash.failure
    assert (endless.end_reason, len(endless.turns)) == ("max_turns", 3)
    assert fine.end_reason == "agent_finished"


def test_scorers_can_give_the_reward_and_the_recipes_sampling_wins(workspace, capfd):
    program = 'ask(task["question"], ask(task["prompt"], max_tokens=1) + "!", "Sure?")'
    settings = {
        "sample.environment": agent(workspace.folder, program),
        "score.scorers": {"correct": "exact"},
        "sample.per_task": 2,
        "train.method": "mdpo",
    }
    [warning] = workspace.run("sample", settings).manifest.warnings
    assert "sampling settings of its own" in warning
    assert not workspace.sql("FROM turns WHERE stop_reason != 'stop'", settings)
    train_and_read(workspace, settings)
    unscored = settings | {"score.scorers": {}}
    with pytest.raises(driftline.DriftlineError, match="the environment gave no reward"):
        workspace.run("score", unscored)
    driftline.export(
        workspace.recipe, workspace.folder / "out.jsonl", overrides=settings, store=workspace.store
    )
    assert "sampled in a new context" in capfd.readouterr().err
