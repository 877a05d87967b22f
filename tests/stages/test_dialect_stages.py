"""Dialects through the stages: scores, logs, judges, exports, `check`, and older stores."""

import asyncio
import json
from collections import Counter
from contextlib import contextmanager

import huggingface_hub
import pytest

import driftline
from driftline import Engine, Sampler
from driftline.core.records import replay, without_reasoning
from driftline.environments.partners.base import Partner
from driftline.models.chat import Chat
from driftline.models.dialects.dialect import Dialect
from driftline.models.dialects.reasoning import Reasoning
from driftline.models.dialects.rendering import TemplateAdapter
from driftline.rollouts import tokenizing
from driftline.scorers.judges.asking import Question
from driftline.scorers.judges.hosted import Hosted
from driftline.store.manifests import MANIFEST, Manifest
from driftline.store.rows import stream_groups
from support.dialects import chat_for, save_without_weights
from support.logs import call, dialogue
from support.models import tiny_model
from support.sandboxes import needs_bubblewrap
from support.scripted import Replies, note
from support.workspace import sums

ANALYSIS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
TEMPTED = {
    "gptoss": ANALYSIS.format(r"Maybe \boxed{3}.") + FINAL + "It is 4.",
    "gemma4_v5": "<|channel>thought\n" + r"Maybe \boxed{3}.<channel|>It is 4.",
    "mistral_medium_3_5": r"[THINK]Maybe \boxed{3}.[/THINK]It is 4.",
    "qwen3": r"<think>Maybe \boxed{3}, or <b:c>.</think>It is 4.",
}
"""For 0 + 3 the thought is right and the answer wrong, and for 1 + 3 it is the other way."""
PRICE = {"name": "price", "description": "In euros.", "parameters": {"type": "object"}}
SHOPPING = [
    {"role": "user", "content": "Tea and cake?"},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Ask twice.",
        "tool_calls": [call("price", "first", of="tea"), call("price", "second", of="cake")],
    },
    {"role": "tool", "content": "4", "tool_call_id": "second"},
    {"role": "tool", "content": "2", "tool_call_id": "first"},
    {"role": "assistant", "content": "Six."},
]


class Saying(Sampler):
    """Gives its replies in turn to each trajectory, and logs each request."""

    replies: list[str]
    log: str

    async def start(self, policy, context_limit):
        return SayingEngine(self.log, Replies(Chat.load(policy), *self.replies))


class SayingEngine(Engine):
    def __init__(self, log, replies):
        self.log, self.replies = log, replies

    async def generate(self, request):
        note(self.log, request)
        return await self.replies.generate(request)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("dialects")
    return lambda name: (
        str(root / name) if (root / name).exists() else save_without_weights(root / name, name)
    )


def saying(workspace, model, *replies, environment=None):
    workspace.write_tasks(sums(2))
    sampler = {"kind": "test_dialect_stages:Saying", "replies": replies, "log": str(workspace.log)}
    return {
        "policy.model": model,
        "tasks": {"source": "tasks.jsonl", "holdout": 0, "validation": 0},
        "sample": {"sampler": sampler, "per_task": 1, "max_tokens": 400},
        "sample.environment": environment or {"kind": "retry", "max_turns": 1},
    }


def scores(workspace, settings):
    workspace.run("score", settings)
    joined = "scores JOIN trajectories USING (trajectory_id) JOIN tasks USING (task_id)"
    rows = workspace.sql(f"SELECT value FROM {joined} WHERE turn IS NULL ORDER BY prompt", settings)
    return [row["value"] for row in rows]


def keys(workspace, settings=None, until="score"):
    return {entry.stage: entry.key for entry in workspace.project(settings).status(until)}


def trained(logs, model, messages):
    """The last turn with its context."""
    logs.write([{"messages": messages, "tools": [PRICE] * (len(messages) > 2)}])
    logs.amend(policy={"model": model}, train={"method": "sft"})
    [[trajectory]] = stream_groups(logs.run("tokenize"))
    return Chat.load(logs.project().policy).decode(replay(trajectory.turns).ids)


@contextmanager
def as_released(workspace):
    """Stores what a version without dialects did: no translation, no order, and no note of it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Reasoning, "to_common", lambda self, reply, is_call: reply)
        patch.setattr(TemplateAdapter, "writes_natively", lambda *_: False)
        patch.setattr(tokenizing, "in_call_order", list)
        patch.setattr(Dialect, "stop_token", lambda *_: "")
        yield
    for file in workspace.store.glob(f"*/*/{MANIFEST}"):
        manifest = Manifest.model_validate_json(file.read_bytes())
        manifest.details.pop("dialect", None)
        file.write_text(manifest.signed().model_dump_json())


@pytest.mark.parametrize("name", TEMPTED)
def test_only_the_final_answer_is_scored(workspace, model, name):
    settings = saying(workspace, model(name), TEMPTED[name], environment="retry")
    assert scores(workspace, settings) == [0, 1]
    rows = workspace.sql("SELECT text FROM turns", settings)
    assert [row["text"] for row in rows] == [TEMPTED[name]] * 4  # three tries, and one


def test_a_users_function_sees_the_common_form(workspace, model):
    (workspace.folder / "mine.py").write_text(
        "def same(reply, messages):\n"
        r"    return reply == messages[-1]['content'] == r'<think>Maybe \boxed{3}.</think>It is 4.'"
    )
    settings = saying(workspace, model("gptoss"), TEMPTED["gptoss"])
    settings["score.scorers"] = {"same": {"kind": "function", "function": "mine.py:same"}}
    assert scores(workspace, settings) == [1, 1]


def test_a_judge_or_partner_that_we_run_is_read_in_its_own_dialect():
    chat = chat_for("gptoss")
    engine = Replies(chat, ANALYSIS.format("Score: 1") + FINAL + "Score: 5")
    hosted = Hosted(Partner(model="any"), chat, engine, Counter())
    reply = asyncio.run(hosted.answer(Question(dialogue("Rate it.")), seed=0))
    assert without_reasoning(reply.text) == "Score: 5"


@needs_bubblewrap
def test_a_sampled_call_is_run_and_exported_as_a_call(workspace, model):
    calling = '<|tool_call>call:python{code:<|"|>1 + 2<|"|>}<tool_call|>'
    environment = {"kind": "python", "calls": "native"}
    settings = saying(workspace, model("gemma4_v5"), calling, "3", environment=environment)
    assert scores(workspace, settings) == [1, 0]
    file = workspace.folder / "out.jsonl"
    driftline.export(workspace.recipe, file, store=workspace.store, overrides=settings)
    _, made, output, _ = json.loads(file.read_text().splitlines()[0])["messages"]
    assert made["tool_calls"][0]["function"]["arguments"] == {"code": "1 + 2"}
    assert not made["content"] and output["content"] == "3"


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        (
            "gemma4_v5",
            '<|channel>thought\nAsk twice.\n<channel|><|tool_call>call:price{of:<|"|>tea<|"|>}'
            '<tool_call|><|tool_call>call:price{of:<|"|>cake<|"|>}<tool_call|><|tool_response>'
            'response:price{value:<|"|>2<|"|>}<tool_response|><|tool_response>'
            'response:price{value:<|"|>4<|"|>}<tool_response|>Six.<turn|>',
        ),
        (
            "mistral_medium_3_5",
            '[THINK]Ask twice.[/THINK][TOOL_CALLS]price[ARGS]{"of": "tea"}[TOOL_CALLS]price[ARGS]'
            '{"of": "cake"}</s>[TOOL_RESULTS]2[/TOOL_RESULTS][TOOL_RESULTS]4[/TOOL_RESULTS]'
            "Six.</s>",
        ),
        (
            "glm4moe",
            "cake</arg_value>\n</tool_call><|observation|>\n<tool_response>\n2\n</tool_response>\n"
            "<tool_response>\n4\n</tool_response><|assistant|>\n<think></think>\nSix.<|user|>",
        ),
    ],
    ids=["gemma4", "mistral", "glm"],
)
def test_logs_are_tokenised_in_the_policys_dialect(logs, model, name, ending):
    assert trained(logs, model(name), SHOPPING).endswith(ending)
    [row] = logs.sql("SELECT messages FROM trajectories")
    assert [message["content"] for message in row["messages"][2:4]] == ["2", "4"]


@pytest.mark.parametrize(
    ("name", "said", "warnings"),
    [
        ("qwen3", "reasoning in <think>…</think>; calls as JSON", []),
        ("gptoss", "turns end with <|return|> or <|call|>", ["one call a turn"]),
        ("deepseekv3_v5", "DeepSeek's call", ["does not list tools", "turns reasoning off"]),
        (
            "phi3",
            "no reasoning markers; no calls of its own",
            ["refuses tool messages", "teaches no tool call", "no markers for reasoning"],
        ),
    ],
)
def test_check_names_the_dialect_and_each_repair_to_logs(logs, model, capsys, name, said, warnings):
    rows = [{"messages": dialogue("Q", "a")}, {"messages": SHOPPING, "tools": [PRICE]}]
    logs.write(rows).amend(policy={"model": model(name)}, train={"method": "sft"})
    logs.check({"allow_too_large": True})  # these configs have their families' full sizes
    lines = capsys.readouterr().err.splitlines()
    assert [line for line in lines if line.startswith("dialect: ") and said in line]
    warned = [line for line in lines if line.startswith("warning: The chat template")]
    assert len(warned) == len(warnings) and all(map(str.__contains__, warned, warnings))
    counted = logs.run("tokenize").manifest.warnings
    assert [warning.startswith("In 1 dialogue(s)") for warning in counted] == [True] * len(warnings)


def test_check_says_where_it_finds_no_end_of_turn(workspace, capsys):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    workspace.check({"policy.chat_template": template})
    assert "shows no token that ends a turn" in capsys.readouterr().err


def test_check_says_when_the_policy_of_logs_is_out_of_reach(logs, capsys, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: 1 / 0)
    logs.write([{"messages": dialogue("Q", "a")}])
    logs.amend(policy={"model": "owner/model"}, train={"method": "sft"}).check()
    assert "dialect cannot be checked" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "was_wrong"), [("gptoss", True), ("qwen3", False)])
def test_an_older_sample_is_scored_rightly_without_sampling_again(
    workspace, model, name, was_wrong
):
    settings = saying(workspace, model(name), TEMPTED[name])
    with as_released(workspace):
        assert scores(workspace, settings) == ([1, 0] if was_wrong else [0, 1])
        before = keys(workspace, settings)
    workspace.take_calls()
    assert scores(workspace, settings) == [0, 1]
    after = keys(workspace, settings)
    assert (after["sample"], workspace.take_calls()) == (before["sample"], [])
    assert (after["score"] != before["score"]) == was_wrong

    workspace.write_tasks(sums(3))  # a new sample, which copies the two old rows
    assert scores(workspace, settings) == [0, 1, 0]
    assert len(workspace.take_calls()) == 1
    assert driftline.verify(store=workspace.store).damage == []


def test_an_older_evaluation_is_scored_again_from_its_attempts(workspace, tmp_path):
    folder = save_without_weights(tmp_path / "model", "gptoss")
    ids = {"vocab_size": 300, "bos_token_id": 256, "eos_token_id": 257}
    tiny_model(max_position_embeddings=1024, **ids).save_pretrained(folder)
    settings = saying(workspace, folder, TEMPTED["gptoss"])
    workspace.write_tasks([{"question": "Three?", "answer": "3"}], "held.jsonl")
    settings |= {"evaluate.sampler": settings["sample"]["sampler"], "evaluate.greedy": False}
    settings |= {"evaluate.tasks": {"source": "held.jsonl"}, "train.method": "sft"}

    def solved():
        workspace.run("evaluate", settings)
        query = "SELECT solved FROM evaluations WHERE model = 'reference'"
        return [row["solved"] for row in workspace.sql(query, settings)]

    with as_released(workspace):
        assert solved() == [True]
    workspace.take_calls()
    assert solved() == [False]
    assert len(workspace.take_calls()) == 1  # the model that was trained on the corrected scores


@pytest.mark.parametrize(
    ("messages", "was_wrong"),
    [(SHOPPING, True), (dialogue("Q", "a"), False)],
    ids=["calls", "plain"],
)
def test_older_ids_of_logs_are_made_again_only_if_they_were_wrong(logs, model, messages, was_wrong):
    with as_released(logs), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Dialect, "stop_token", lambda *_: "<|im_end|>")
        old = trained(logs, model("qwen3"), messages)
        before = keys(logs, until="tokenize")
    new, after = trained(logs, model("qwen3"), messages), keys(logs, until="tokenize")
    assert (new != old) == (after["tokenize"] != before["tokenize"]) == was_wrong
    assert after["sample"] == before["sample"]
    driftline.gc(store=logs.store)
    assert keys(logs, until="tokenize") == after


def test_older_demonstrations_get_their_stop_tokens(workspace, model):
    settings = saying(workspace, model("glm4moe"), "unused")
    settings |= {"tasks.demonstration": "{answer}", "train.method": "sft"}

    def last_tokens():
        groups = stream_groups(workspace.run("sample", settings))
        return {chat_for("glm4moe").decode(one.turns[0].token_ids[-1:]) for [one] in groups}

    with as_released(workspace):
        assert last_tokens() == {"</s>"}
    assert last_tokens() == {"<|user|>"}
