"""Faults of a server, scripted on loopback. tests/vllm_engines runs the real one."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from driftline import BadInputError, DriftlineError
from support.models import EOS, tiny_chat


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self.reply(401, {"error": "Unauthorized"})
        return self.reply(
            200,
            {
                "data": [
                    {"id": "alias", "root": self.server.model, "max_model_len": self.server.context}
                ]
            },
        )

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.bodies.append(body)
            status = server.status_of(len(server.bodies))
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        time.sleep(0.01)
        with server.lock:
            server.open -= 1
        choice = {"finish_reason": "stop", "logprobs": {"token_logprobs": [-1.0, -2.0]}}
        self.reply(status, {"choices": [choice | server.extra]} if status == 200 else {"error": {}})

    def reply(self, status, payload):
        body = json.dumps(payload).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(model_folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.model, server.key = str(model_folder), None
        server.lock, server.bodies, server.open, server.most_open = threading.Lock(), [], 0, 0
        server.context = 300
        server.status_of = lambda _: 200
        server.extra = {"token_ids": [*tiny_chat().encode("5"), EOS]}
        sampler = {"kind": "server", "base_url": f"http://127.0.0.1:{server.server_port}"}
        server.overrides = {
            "sample.sampler": sampler | {"concurrency": 3, "retries": 1},
            "sample.per_task": 2,
            "sample.environment.max_turns": 1,
        }
        server.handle_error = lambda *_: None  # a failed run hangs up on its other requests
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_every_option_is_sent_and_recorded(workspace, server):
    manifest = workspace.run("sample", server.overrides | {"sample.temperature": 0.5}).manifest
    options = {"temperature": 0.5, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    options |= {"presence_penalty": 0, "frequency_penalty": 0, "min_tokens": 0, "ignore_eos": False}
    options["watermarking"] = False
    assert manifest.spec["options"] == options
    sent = options | {"model": "alias", "max_tokens": 8, "stop_token_ids": [EOS], "n": 1}
    assert server.bodies and all(body.items() >= sent.items() for body in server.bodies)
    assert manifest.details["context_limit"] == 300


def test_dialogues_that_a_short_server_context_cut_are_not_reused(workspace, server):
    overrides = server.overrides | {"sample.environment.max_turns": 2}
    server.context = 45
    cramped = workspace.run("sample", overrides).manifest
    assert "context of 45 tokens" in cramped.warnings[0]
    assert cramped.counts["ended_context_limit"] == 34
    server.context = 512
    counts = workspace.run("sample", overrides | {"sample.tasks_per_shard": 5}).manifest.counts
    assert (counts["tasks_reused"], counts["ended_max_turns"]) == (1, 34)


def test_a_server_is_not_asked_to_evaluate_a_model_that_it_does_not_have(workspace, server):
    workspace.run("train", server.overrides | {"train.allow_no_signal": True})
    server.bodies.clear()
    assert workspace.run("evaluate", server.overrides).manifest.counts["tasks"] == 2
    assert server.bodies == []


def test_concurrency_is_bounded(workspace, server):
    workspace.run("sample", server.overrides)
    assert 1 < server.most_open <= 3


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_passing_failure_is_retried_with_the_same_seed(workspace, server, status):
    server.status_of = lambda number: status if number == 1 else 200
    trajectories = workspace.run("sample", server.overrides).manifest.counts["trajectories"]
    assert len(server.bodies) == trajectories + 1
    assert len({body["seed"] for body in server.bodies}) == trajectories


def test_a_server_that_fails_for_good_loses_no_finished_shard(workspace, server):
    server.status_of = lambda number: 200 if number <= 20 else 500
    with pytest.raises(DriftlineError, match="restart the server and run again"):
        workspace.run("sample", server.overrides)
    assert workspace.states(server.overrides)["sample"] == "partial"
    server.status_of = lambda _: 200
    counts = workspace.run("sample", server.overrides).manifest.counts
    assert counts["tasks_reused"] >= 4
    assert counts["trajectories"] == 2 * len(workspace.sql("FROM tasks WHERE split != 'holdout'"))


def test_a_dead_server_is_found_before_sampling(workspace, server):
    server.shutdown()
    server.server_close()
    with pytest.raises(BadInputError, match=r"No vLLM server answers at .*vllm serve"):
        workspace.check(server.overrides)


def test_a_server_with_another_model_is_refused(workspace, server):
    server.model = "another/model"
    with pytest.raises(BadInputError, match=r"serves alias, not .*served_model"):
        workspace.check(server.overrides)


def test_a_server_that_returns_only_text_is_refused(workspace, server):
    server.extra = {"text": "5"}
    with pytest.raises(DriftlineError, match="no token ids"):
        workspace.run("sample", server.overrides)


def test_the_key_comes_from_the_environment_and_is_never_stored(workspace, server, monkeypatch):
    server.key = "a-secret-key"
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with pytest.raises(BadInputError, match="VLLM_API_KEY"):
        workspace.check(server.overrides)
    monkeypatch.setenv("VLLM_API_KEY", server.key)
    workspace.run("sample", server.overrides)
    stored = b"".join(file.read_bytes() for file in workspace.store.rglob("*") if file.is_file())
    assert b"ServerEngine" in stored and b"a-secret-key" not in stored
    assert b"127.0.0.1" not in stored
