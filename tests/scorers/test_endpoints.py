"""What particular services ask of a request."""

import pytest

from support.judges import Raw, completion
from support.logs import attempts

REFUSALS = {
    "max_tokens": "Unsupported parameter: 'max_tokens' is not supported with this model. Use "
    "'max_completion_tokens' instead.",
    "temperature": "Unsupported value: 'temperature' does not support 0 with this model. Only the "
    "default (1) value is supported.",
    "logprobs": "Unsupported parameter: 'logprobs' is not supported with this model.",
}


def as_a_reasoning_model(server, reply):
    def script(_):
        for name in filter(server.calls[-1].__contains__, REFUSALS):
            return Raw(400, {"error": {"message": REFUSALS[name], "param": name}})
        return reply

    server.script = script


@pytest.mark.parametrize("concurrency", [1, 16])
def test_a_reasoning_model_gets_the_parameters_that_it_takes(logs, server, capsys, concurrency):
    as_a_reasoning_model(server, "Score: 4")
    judge = server.judge("rubric", rubric="x", max_tokens=3000, concurrency=concurrency)
    logs.write(attempts("a", "b", "c")).score_with(judge=judge)
    assert list(logs.scores().values()) == [4, 4, 4]
    accepted = [call for call in server.calls if not call.keys() & REFUSALS]
    assert [call["max_completion_tokens"] for call in accepted] == [3000] * 3
    assert concurrency > 1 or len(server.calls) == 3 + len(REFUSALS)
    assert capsys.readouterr().err.count("takes no temperature") == 1


def test_a_refused_parameter_of_the_recipes_request_is_reported(logs, server):
    as_a_reasoning_model(server, "Score: 4")
    judge = server.judge("rubric", rubric="x", request={"temperature": 0.2})
    logs.write(attempts("a")).score_with(judge=judge)
    [detail] = logs.scores("detail", {"score.max_failure_rate": 1}).values()
    assert "'temperature' does not support" in detail


def test_a_cap_that_is_too_large_is_not_taken_for_a_refusal(logs, server):
    server.script = lambda _: Raw(400, "'max_tokens' or 'max_completion_tokens' is too large")
    logs.write(attempts("a")).score_with(judge=server.judge("rubric", rubric="x"))
    assert logs.scores("status", {"score.max_failure_rate": 1}) == {"a": "error"}
    assert len(server.calls) == 1


def test_a_partner_that_only_reasons_gets_one_warning(workspace, server, capsys):
    as_a_reasoning_model(server, completion("", "length"))
    partner = {"model": "m", "base_url": server.judge("")["base_url"]}
    workspace.run("sample", {"sample.environment": {"kind": "teacher", "partner": partner}})
    assert capsys.readouterr().err.count("Raise sample.environment.partner.max_tokens") == 1


@pytest.mark.parametrize("ending", ["", "/", "/chat/completions"])
def test_an_azure_address_keeps_its_version_after_the_path(logs, server, monkeypatch, ending):
    monkeypatch.setenv("OPENAI_API_KEY", "the-key")
    server.script = lambda _: "Score: 4"
    path, query = "/openai/deployments/judge", "?api-version=2025-04-01-preview"
    url = f"http://127.0.0.1:{server.server_port}{path}{ending}{query}"
    logs.write(attempts("a")).score_with(judge=server.judge("rubric", rubric="x", base_url=url))
    assert logs.scores() == {"a": 4}
    [call] = server.calls
    assert (call["path"], call["api-key"]) == (f"{path}/chat/completions{query}", "the-key")
