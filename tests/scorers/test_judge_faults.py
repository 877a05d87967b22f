"""Every judge against a scripted server: garbage, rate limits, outages, hangs and secrets."""

import itertools
import socket

import pytest

from driftline import BadInputError, DriftlineError
from support.judges import HANG, TRICKLE, Raw, completion, scripted_judge
from support.logs import attempts

JUDGES = {
    "rubric": ({"rubric": "Be right."}, "Score: 4"),
    "checklist": ({"items": ["Is it right?"]}, "Verdict: yes"),
    "pairwise": ({}, "Verdict: tie"),
}
KEY = "sk-a-secret-that-must-not-leak"


@pytest.fixture(params=JUDGES)
def judged(request, logs, server):
    """Three tasks of two trajectories, which costs each judge six calls."""
    settings, server.verdict = JUDGES[request.param]
    server.script = lambda _: server.verdict
    logs.write([row for task in "abc" for row in attempts(f"{task}-one", f"{task}-two", task=task)])
    return logs.score_with(judge=server.judge(request.param, retries=1, **settings))


def fail_on_task_a(server, fault):
    server.script = lambda prompt: (
        fault if "a-one" in prompt or "a-two" in prompt else server.verdict
    )


@pytest.mark.parametrize(
    ("fault", "status", "detail"),
    [
        ("I like turtles.", "error", "I like turtles."),
        (completion("Score: 4\nVerdict: tie\nVerdict: yes", "length"), "error", "cut off"),
        (completion("Score: 4\nVerdict: tie\nVerdict: yes", "content_filter"), "error", "cut off"),
        (completion(None), "error", "holds no text"),
        (completion("\ud83d"), "error", r"\ud83d"),
        (Raw(body=b"<html>a proxy's page"), "error", "JSONDecodeError"),
        (Raw(body={"choices": []}), "error", "'choices': []"),
        (Raw(400, {"error": "too long"}), "error", "too long"),
        (Raw(403, {"error": "flagged"}), "error", "flagged"),
        (Raw(429, {"error": "slow down"}), "error", "slow down"),
        (Raw(500, {"error": "on fire"}), "error", "on fire"),
        (HANG, "timeout", "no reply within 1 s"),
        (TRICKLE, "timeout", "no reply within 1 s"),
    ],
)
def test_a_fault_is_a_null_with_the_raw_reply(judged, server, fault, status, detail):
    fail_on_task_a(server, fault)
    overrides = {"score.max_failure_rate": 0.5}
    if status == "timeout":
        overrides |= {"score.scorers.judge.timeout": 1, "score.scorers.judge.retries": 0}
    judged.run("weigh", overrides)
    failed = judged.sql("FROM scores WHERE value IS NULL ORDER BY trajectory_id", overrides)
    assert [(row["trajectory_id"], row["status"]) for row in failed] == [
        ("a-one", status),
        ("a-two", status),
    ]
    assert all(detail in row["detail"] for row in failed)
    assert judged.column("SELECT DISTINCT task_id FROM weights ORDER BY 1", overrides) == ["b", "c"]


@pytest.mark.parametrize("fault", ["Hm.", Raw(500, {})], ids=["garbage", "500"])
def test_above_the_rate_the_stage_fails_and_a_rerun_asks_only_for_the_failures(
    judged, server, fault
):
    fail_on_task_a(server, fault)
    with pytest.raises(DriftlineError, match=r"failed on 2 of 6.*score\.max_failure_rate"):
        judged.run("score")
    assert judged.states()["score"] == "partial"
    server.take_calls()
    server.script = lambda _: server.verdict
    counts = judged.run("score").manifest.counts
    assert ["a-one" in str(c) or "a-two" in str(c) for c in server.take_calls()] == [True, True]
    # The failed run's calls are counted too.
    assert (counts["calls"], counts["trajectories_ok"]) == (8, 6)


def test_a_passing_500_is_retried_and_a_429_is_waited_out(judged, server):
    faults = [Raw(500, {}), Raw(429, {}, {"Retry-After": "1"})]
    replies = itertools.chain(faults, itertools.repeat(server.verdict))
    server.script = lambda _: next(replies)
    overrides = {"score.scorers.judge.concurrency": 1, "score.scorers.judge.retries": 2}
    assert list(judged.scores("status", overrides).values()) == ["ok"] * 6
    _, limited, retried, *_ = server.take_calls()
    assert retried["messages"] == limited["messages"] and retried["at"] - limited["at"] >= 1


def test_nothing_is_paid_for_twice(judged, server):
    judged.run("weigh")
    counts = judged.run("score").manifest.counts
    assert (counts["calls"], counts["prompt_tokens"], counts["reply_tokens"]) == (6, 600, 30)
    server.take_calls()
    judged.run("weigh", {"reward.terms.judge": 2, "score.scorers.judge.pass_at": 0.1})
    moved = f"http://127.0.0.1:{server.server_port}/moved"
    judged.run("score", {"score.scorers.judge.base_url": moved})
    # Other ids and another name share no score rows with the first run, only its replies.
    rows = [row for task in "abc" for row in attempts(f"{task}-one", f"{task}-two", task=task)]
    judged.write(
        [row | {"id": f"new-{row['id']}", "task_id": f"new-{row['task_id']}"} for row in rows]
    )
    counts = (
        judged.score_with(other=judged.settings["score"]["scorers"]["judge"])
        .run("score")
        .manifest.counts
    )
    assert server.take_calls() == [] and counts["calls_saved"] == 6


@pytest.mark.parametrize("status", [200, 400, 401, 404])
def test_the_key_is_sent_and_reaches_no_file_or_log(judged, server, monkeypatch, capfd, status):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    echo = f"Your key is {KEY}."
    server.script = lambda _: (
        Raw(status, {"error": echo}) if status != 200 else f"{echo}\n{server.verdict}"
    )
    said = ""
    try:
        judged.run("score")
    except DriftlineError as error:
        said = f"{error.exit_status}: {error}"
    assert said[:1] == {200: "", 400: "1"}.get(status, "2")
    assert {call["key"] for call in server.take_calls()} == {f"Bearer {KEY}"}
    said += str(judged.sql("FROM scores")) if status == 200 else ""
    assert KEY not in said + "".join(capfd.readouterr())
    files = [path for path in judged.store.rglob("*") if path.is_file()]
    assert files and not any(KEY.encode() in file.read_bytes() for file in files)


def test_a_stricter_rate_retries_the_failures_that_were_accepted(judged, server):
    fail_on_task_a(server, "Hm.")
    assert None in judged.scores(overrides={"score.max_failure_rate": 0.5}).values()
    server.take_calls()
    server.script = lambda _: server.verdict
    assert list(judged.scores("status").values()) == ["ok"] * 6 and len(server.calls) == 2


def test_a_long_retry_after_stops_the_stage(judged, server):
    server.script = lambda _: Raw(429, {}, {"Retry-After": "600"})
    with pytest.raises(DriftlineError, match="a pause of 600 s"):
        judged.run(
            "score", {"score.scorers.judge.concurrency": 1, "score.scorers.judge.retries": 0}
        )
    assert len(server.calls) < 3


def test_one_name_on_two_servers_needs_a_revision(logs, server):
    with scripted_judge() as other:
        server.script, other.script = (lambda _: "Score: 1"), (lambda _: "Score: 5")
        logs.write(attempts("x")).score_with(
            a=server.judge("rubric", rubric="x"), b=other.judge("rubric", rubric="x")
        )
        with pytest.raises(BadInputError, match="two servers"):
            logs.project()
        overrides = {"score.scorers.b.revision": "the other"}
        logs.run("score", overrides)
    assert logs.column("SELECT value FROM scores ORDER BY scorer", overrides) == [1, 5]


def test_a_judge_that_is_down_gets_a_warning_before_sampling(workspace, server, capsys):
    with socket.socket() as closed:  # bound and not listening, so it refuses connections
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        judge = server.judge("rubric", rubric="x", base_url=url)
        workspace.run("sample", {"score.scorers.judge": judge})
    assert "No judge answers at http://127.0.0.1" in capsys.readouterr().err


def test_an_outage_is_not_sat_out(logs, server):
    server.script = lambda _: Raw(503, {})
    logs.write([attempts("same", task=str(n))[0] | {"id": n} for n in range(1000)])
    with pytest.raises(DriftlineError, match="failed on 512 of 1000"):
        logs.score_with(judge=server.judge("rubric", rubric="x", retries=0)).run("score")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"base_url": "http://me:secret@127.0.0.1/v1"}, "not in the URL"),
        ({"base_url": "http://127.0.0.1/v1?api-key=secret"}, "not in the URL"),
        ({"api_key": "secret"}, "Did you mean 'api_key_env'"),
        ({"sampler": "vllm"}, "sampler is for a judge on our own sampler"),
        ({"base_url": None, "model": "a/b", "retries": 1}, "retries is for a judge at an endpoint"),
        ({"scale": [5, 1]}, "lowest score and then the highest"),
        ({"rubric": "missing.md"}, "no file at 'missing.md'"),
    ],
)
def test_bad_settings_are_explained(logs, server, settings, message):
    logs.write(attempts("a")).score_with(judge=server.judge("rubric", rubric="x") | settings)
    with pytest.raises(BadInputError, match=message) as raised:
        logs.project()
    assert "secret" not in str(raised.value)
