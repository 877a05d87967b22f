"""No credential in a recipe is stored or printed, and a new one repeats no work."""

import re
import sys

import pytest
import yaml

import driftline
from driftline import BadInputError
from driftline.core import secrets
from driftline.models import endpoint
from driftline.store import jobs
from support.judges import Raw
from support.stores import text_in
from support.workspace import sums

MARK = "Planted7"


def planted(server, version):
    """Settings with a different secret in each place that can hold one."""

    def key(place):
        return f"{MARK}-{place}-{version}"

    def model(place):
        request = {"api_key": key(f"{place}a"), "extra_headers": {"X-Team": key(f"{place}b")}}
        request |= {"extra_body": {"auth": {"token": key(f"{place}c")}}}
        headers = {"Authorization": f"Bearer {key(f'{place}d')}"}
        return server.judge("", request=request, extra_headers=headers, retries=0)

    judge = model("judge") | {"kind": "rubric", "rubric": "Right?"}
    partner = {name: value for name, value in model("partner").items() if name != "kind"}
    return {
        "sample.sampler": model("teacher") | {"kind": "chat"},
        "sample.environment": {
            "kind": "teacher",
            "partner": partner,
            "verifier": "exact",
            "max_turns": 2,
        },
        "score.scorers": {"correct": "exact", "judge": judge},
        "score.max_failure_rate": 1,
        "evaluate.metric": model("metric") | {"kind": "rubric", "rubric": "Good?"},
        "tasks.source": {
            "generator": "own.py:rows",
            "options": {"db": f"pg://me:{key('db')}@db/x"},
        },
        "policy.template_args": {"hf_token": key("template")},
        "train.trl": {"run_name": f"https://tracker/?api_key={key('trl')}"},
        "retrain.hook": [sys.executable, "-c", "", "--token", key("hook")],
        "retrain.sets": {"more": {"tasks": "tasks.jsonl", "metric": judge}},
        "methods": {
            "mdpo": {
                "score": {"scorers": {"other": model("method") | {"kind": "rubric", "rubric": "?"}}}
            }
        },
    }


def test_no_planted_secret_is_in_the_store_a_release_or_any_output(
    workspace, server, monkeypatch, capfd
):
    (workspace.folder / "own.py").write_text(f"def rows(db):\n    return {sums(8)}\n")
    monkeypatch.setenv("OPENAI_API_KEY", f"{MARK}-variable")

    def echo(prompt):
        """Some replies quote all that the server was sent, as error pages do."""
        if "Right?" in prompt and "is 2 +" in prompt:
            return Raw(500, [server.calls[-1], f"{MARK}-variable"])
        return "Score: 3" if "?\n" in prompt and "[start of" in prompt else "5"

    server.script = echo
    usual = {
        "train.method": "sft",
        "train.max_steps": 1,
        "sample.per_task": 1,
        "evaluate.greedy": False,
    }
    usual |= {"tasks.holdout": 0.3, "tasks.validation": 0, "retrain.min_tasks": 1}
    settings = usual | planted(server, 1)
    workspace.recipe.write_text(yaml.safe_dump(workspace.project(settings).text.settings))
    place = {"overrides": settings, "store": workspace.store}
    results = [workspace.cycle(settings).run().record, workspace.release("data", settings)]
    results += [
        workspace.release("model", settings, model=True),
        driftline.report(workspace.recipe, **place),
    ]
    results += [
        driftline.lineage("model@1", store=workspace.store),
        driftline.status(workspace.recipe, **place),
    ]
    for slip in (
        {"score.scorers.judge": [settings["evaluate.metric"]]},
        {"seed": settings["retrain.hook"]},
    ):
        with pytest.raises(BadInputError) as refusal:
            workspace.project(settings | slip)
        results.append(str(refusal.value))
    sent, found = (
        str(server.take_calls()),
        f"{results} {capfd.readouterr()} {text_in(workspace.store)}",
    )
    places = [who + n for who in ("teacher", "partner", "judge") for n in "abcd"]
    assert [place for place in places if f"{MARK}-{place}-1" not in sent] == []
    assert "status 500" in found and "REDACTED" in found
    assert MARK not in found

    renewed = usual | planted(server, 2)
    assert set(workspace.states(renewed).values()) == {"done"}
    assert workspace.cycle(renewed).run().outcome == "unchanged"


@pytest.mark.parametrize(
    "environment",
    [
        {"kind": "mcp", "url": f"https://tools.test/mcp?profile=a&api_key={MARK}-abcdef"},
        {"kind": "mcp", "command": f"serve --access-token {MARK}-abcdef --port 1"},
        {"kind": "openenv", "url": f"https://me:{MARK}@env.test"},
        {"kind": "agent", "command": ["env", f"SEARCH_API_KEY={MARK}-abcdef", "agent"]},
        {"kind": "agent", "command": ["agent", "--header", f"Authorization: Bearer {MARK}-abcdef"]},
        {"kind": "gym", "id": "Shop-v0", "options": {"password": MARK}},
    ],
)
def test_an_environments_address_and_command_are_stored_without_theirs(workspace, environment):
    workspace.run("tasks", settings := {"sample.environment": environment})
    job = workspace.project(settings).steps("sample")[-1].job
    assert MARK in str(job.spec) and MARK not in str([job.hashed_spec, secrets.redacted(job.spec)])


def test_settings_that_only_sound_secret_still_decide_results():
    settings = {
        "secret": "elephant",
        "bos_token": "<|begin_of_text|>",
        "sort_key": "created_at.desc",
    }
    settings |= {
        "max_tokens": 5,
        "api_key_env": "MY_LONG_KEY_NAME_2",
        "system": "The password: ask",
    }
    settings |= {"where": "url = 'x?key=batch-2024-01'"}
    assert secrets.without_credentials(settings) == settings


@pytest.mark.parametrize(
    "settings",
    [
        {"secret": "hunter"},
        {"password": 12345678},
        {"headers": "X-Key: hunter"},
        {"appSecret": "hunter"},
        {"url": "https://me:p@hunter@host/?api_key=hunter"},
        {"command": ["serve", "--password", "hunter!", "--api-key=hunter#1"]},
    ],
)
def test_what_may_be_a_credential_is_never_stored(settings):
    assert not re.search("hunter|123", str(secrets.redacted(settings)))


def test_a_plain_header_is_not_hidden_in_replies():
    secrets.remember({"extra_headers": {"version": "2023-06-01", "X-Title": "customer support"}})
    assert secrets.hidden("customer support, 2023-06-01") == "customer support, 2023-06-01"


def test_samples_that_were_stored_under_a_credential_outlive_it(workspace, server, monkeypatch):
    def settings(key):
        return {
            "sample.sampler": server.judge("chat", request={"api_key": key}),
            "train.method": "sft",
        }

    server.script = lambda _: "5"
    with monkeypatch.context() as patch:
        for name in ("redacted", "without_credentials"):
            patch.setattr(jobs, name, lambda settings: settings)
        earlier = workspace.run("sample", settings("the-first-key"))
    server.take_calls()
    assert workspace.run("sample", settings("the-second-key")).path == earlier.path
    driftline.gc(store=workspace.store)
    assert earlier.path.is_dir() and server.take_calls() == []
    assert "the-first-key" not in text_in(workspace.release(None, settings("the-second-key")).path)


@pytest.mark.parametrize(
    ("own", "is_warned"), [({}, True), ({"api_key_env": "OPENAI_API_KEY"}, False)]
)
def test_openais_key_goes_to_another_host_only_with_a_warning(
    workspace, server, monkeypatch, capsys, own, is_warned
):
    monkeypatch.setenv("OPENAI_API_KEY", "a-key-for-openai")
    endpoint._warn_if_not_openai.cache_clear()
    workspace.check({"score.scorers.judge": server.judge("rubric", rubric="?", **own)})
    assert ("goes to the judge at 127.0.0.1" in capsys.readouterr().err) == is_warned


def test_control_characters_in_a_log_never_reach_the_terminal_raw(logs):
    title = "\x1b]0;owned\x07\x9b"
    logs.write(
        [{"id": title, "prompt": "Q", "response": "a"}] * 2 + [{title: 1}], skip_bad_rows=True
    )
    refused = logs.cli("run", "--until=tasks")
    warned = logs.cli("run", "--until=tasks", "--set=trajectories.id=")
    for output in (refused.stderr, warned.stderr):
        assert "\\x1b]0;owned\\x07\\x9b" in output and not set(title[0] + title[-2:]) & set(output)
