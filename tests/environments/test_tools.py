"""The tool environments, the call formats that they read, and templates that lose tool messages."""

import json
import math
import random
import re
from importlib import resources

import pytest

from driftline import BadInputError, Completion, Engine, Sampler, Task
from driftline.core.records import token_sequences
from driftline.environments.python import Python
from driftline.environments.tools import Tools
from driftline.models.chat import Chat
from driftline.models.tool_calls import read_calls
from driftline.scorers.cases import Case
from support.models import CHATML, EOS, tiny_chat, trl_template
from support.playing import heard, played
from support.sandboxes import needs_bubblewrap
from support.scripted import TASK, Replies, play
from support.training import logged

TEMPLATES = sorted(
    file.name.removesuffix(".jinja")
    for file in (resources.files("trl") / "chat_templates").iterdir()
    if file.name.endswith(".jinja") and "_training" not in file.name
)
FUNCTIONS = '''
from __future__ import annotations
print("loading")

def add(a: int, b: int = 1) -> int:
    """Adds two numbers."""
    return a + b

async def describe(code: str, sizes: list[int]):
    return {"code": code, "total": sum(sizes)}

def fail():
    raise KeyError("no such order")

def hang():
    while True: pass
'''


def fenced(code):
    return f"Let me see.\n```python\n{code}\n```"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def dialogue(*replies, chat=None, sample=(), **environment):
    chat = chat or tiny_chat()
    engine = Replies(chat, *replies)
    return play(chat, engine, environment={"kind": "python"} | environment, **dict(sample)), engine


def outputs(trajectory):
    return [message["content"] for message in trajectory.messages if message["role"] == "tool"]


def statuses(trajectory):
    return [turn.tool_status for turn in trajectory.turns]


@pytest.mark.parametrize(
    "reply",
    [
        call("f", x="a\nb"),
        '<think>Maybe <tool_call>{</think>Sure. <tool_call>[{"name": "f", "arguments": {"x": "a\nb"}}]</tool_call>',  # noqa: E501
        '<tool_call>{"name": "f", "arguments": "{\\"x\\": \\"a\\\\nb\\"}"}</tool_call>',
        "<tool_call>\n<function=f>\n<parameter=x>\na\nb\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>a\nb</arg_value>\n</tool_call>",
        '<|python_tag|>{"name": "f", "parameters": {"x": "a\\nb"}}',
        '[TOOL_CALLS] [{"name": "f", "arguments": {"x": "a\\nb"}}]',
        '[TOOL_CALLS]f[ARGS]{"x": "a\\nb"}',
    ],
)
def test_call_formats(reply):
    assert [(one.name, one.arguments) for one in read_calls(reply)] == [("f", {"x": "a\nb"})]


def test_an_answer_in_json_is_no_call():
    assert read_calls('{"name": "Ada", "age": 36}') == []


@pytest.mark.parametrize(
    ("inside", "problem"),
    [
        ("{", "Expecting property name"),
        ("[]", 'needs a "name"'),
        ('{"name": 3}', 'needs a "name"'),
        ('{"name": "f", "arguments": 3}', 'an object of "arguments"'),
        pytest.param("[" * 10**5, "nested too deeply", id="deep"),
    ],
)
def test_a_broken_call_is_not_taken_for_an_answer(inside, problem):
    with pytest.raises(ValueError, match=problem):
        read_calls(f"<tool_call>{inside}</tool_call>")


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("```python\nprint('```')\n```\nDone", "print('```')\n"),
        ("1. First:\n   ```py\n   a = 1\n   ```\n```Python\na```", "a = 1\n\na"),
        ("<think>```python\n1\n```</think>5", None),
        ("```\n5\n```", None),
    ],
)
def test_fenced_blocks_outside_reasoning_make_one_program(reply, code):
    assert [one.arguments["code"] for one in Python().calls_in(reply)] == ([code] if code else [])


@pytest.mark.parametrize("tools", [[], Python(calls="native").tools()], ids=["fenced", "native"])
def test_every_template_that_renders_a_dialogue_shows_tools_and_their_output(tools):
    roles = ["user", "assistant", "tool", "tool", "assistant", "tool"]
    messages = [{"role": role, "content": f"message-{i}"} for i, role in enumerate(roles)]
    renderings = {}
    for name in TEMPLATES:
        try:
            chat = tiny_chat(trl_template(name))
            if "message-0" not in chat.render(messages[:1]):
                continue
        except (BadInputError, TypeError):  # a few take only lists of content parts
            continue
        rendered = chat.render(messages, tools)
        assert all(message["content"] in rendered for message in messages), name
        assert not tools or "Runs Python code" in rendered, name
        renderings[name] = chat.dialect.tool_use(bool(tools))
    assert len(renderings) > 100
    assert not any(renderings[name].has_tool_role for name in ("gemma", "cohere2", "phi3"))
    for name in ("qwen2_5", "qwen3", "llama3_1", "glm4moe", "qwen3_6"):
        assert renderings[name].has_tool_role and renderings[name].format


@needs_bubblewrap
class TestPython:
    @pytest.mark.parametrize(
        ("calls", "reply"), [("fenced", fenced("2 + 3")), ("native", call("python", code="2 + 3"))]
    )
    def test_code_is_run_and_only_the_final_reply_is_an_answer(self, calls, reply):
        trajectory, engine = dialogue(reply, "It is 5", calls=calls)
        assert (outputs(trajectory), statuses(trajectory)) == (["5"], ["ok", None])
        assert trajectory.end_reason == "solved"
        assert "Nothing is kept between runs" in tiny_chat().decode(engine.requests[0].prompt_ids)
        verdicts = Python().verifier.verdicts_on(Case(TASK, trajectory))
        assert [(turn, one.value) for turn, one in verdicts.items()] == [(2, 1), (None, 1)]

    def test_a_rollout_that_is_still_calling_at_its_last_turn_is_unfinished(self):
        trajectory, _ = dialogue(fenced("print(5)"), max_turns=2)
        assert (trajectory.end_reason, statuses(trajectory)) == ("max_turns", ["ok", "not_run"])
        whole = Python().verifier.verdicts_on(Case(TASK, trajectory))[None]
        assert (whole.value, whole.status) == (0, "truncated")

    def test_a_timeout_and_errors_are_observations_and_the_dialogue_goes_on(self):
        replies = [fenced("while True: pass"), fenced("print(3)"), fenced("1/0"), "```python\n1"]
        trajectory, _ = dialogue(*replies, fenced("x = 1"), "6", sandbox={"timeout": 1})
        assert statuses(trajectory) == ["timeout", "ok", "error", "error", "ok", None]
        endings = ["than 1 s.", "3", "division by zero", "no closing ```.", "(no output)"]
        assert [o[-len(e) :] for o, e in zip(outputs(trajectory), endings, strict=True)] == endings
        assert trajectory.end_reason == "answered"

    def test_code_in_a_reply_that_was_cut_off_is_not_run(self):
        trajectory, _ = dialogue(fenced("5") + "\nOr perhaps not", sample={"max_tokens": 32})
        assert (trajectory.end_reason, statuses(trajectory)) == ("max_tokens", [None])

    def test_sampled_ids_survive_a_tool_turn_and_its_output_stays_plain_unscored_text(self):
        chat = tiny_chat()
        four_two = [*chat.encode("4"), *chat.encode("2")]
        first = [*four_two, *chat.encode(fenced("print('<|im_' + 'end|>')")), EOS]
        trajectory, engine = dialogue(first, "5")
        [sequence] = token_sequences(trajectory.turns)
        assert sequence.ids[:-2] == engine.requests[1].prompt_ids
        trained = [token for token, turn in zip(sequence.ids, sequence.turn, strict=True) if turn]
        assert trained == [*first, *chat.encode("5"), EOS]
        assert "tool\n<|im_end|><|im_end|>" in chat.decode(sequence.ids)
        assert sequence.ids.count(EOS) == 4

    def test_output_that_fills_the_context_ends_that_trajectory(self):
        chat = tiny_chat(context_limit=128)
        trajectory, engine = dialogue(fenced("'x' * 500"), chat=chat, instructions="")
        assert (trajectory.end_reason, len(engine.requests)) == ("context_limit", 1)

    def test_it_runs_on_the_embedded_sampler(self, workspace):
        overrides = {"sample.sampler": "transformers", "sample.environment": "python"}
        assert workspace.run("sample", overrides).manifest.counts["trajectories"] == 72

    def test_examples_come_before_the_task_and_carry_no_loss(self):
        examples = [{"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "2"}]
        trajectory, _ = dialogue("5", examples=examples, instructions="Hint.")
        contents = [message["content"] for message in trajectory.messages]
        assert contents == ["Hint.\n\n1+1?", "2", TASK.prompt, "5"]
        assert sum(token_sequences(trajectory.turns)[0].turn) == 2


@needs_bubblewrap
class TestTools:
    @pytest.fixture
    def functions(self, tmp_path):
        (tmp_path / "shop.py").write_text(FUNCTIONS)
        return [f"{tmp_path}/shop.py:{name}" for name in ("add", "describe", "fail", "hang")]

    def test_functions_are_described_by_their_signatures(self, functions):
        [tool] = Tools(functions=functions[:1]).tools()
        properties = {"a": {"type": "integer"}, "b": {"type": "integer", "default": 1}}
        assert tool["function"] == {
            "name": "add",
            "description": "Adds two numbers.",
            "parameters": {"type": "object", "properties": properties, "required": ["a"]},
        }

    def test_results_and_every_kind_of_failure_reach_the_policy(self, functions):
        untyped = "<parameter=code>007</parameter><parameter=sizes>[1, 2]</parameter>"
        replies = [
            call("add", a=2, b=3) + f"<tool_call><function=describe>{untyped}</tool_call>",
            call("add", a="x") + call("ad") + call("fail") + call("add", a=1),
            call("hang"),
            call("add", a=1) * 17,
        ]
        settings = {"kind": "tools", "functions": functions, "sandbox": {"timeout": 3}}
        trajectory, _ = dialogue(*replies, "5", sample={"max_tokens": 2000}, **settings)
        assert statuses(trajectory) == ["ok", "error", "timeout", "error", None]
        starts = ["5", '{"code":"007","total":3}', "Invalid arguments. a: ", "There is no tool"]
        starts += ["KeyError: 'no such order'", "2", "Stopped", "Make at most 16"]
        assert [o[: len(s)] for o, s in zip(outputs(trajectory), starts, strict=True)] == starts

    def test_editing_a_function_changes_the_key_and_moving_it_does_not(self, functions, tmp_path):
        before = Tools(functions=functions[:1]).identity()
        moved = (tmp_path / "shop.py").rename(tmp_path / "moved.py")
        assert Tools(functions=[f"{moved}:add"]).identity() == before
        moved.write_text(FUNCTIONS.replace("a + b", "a - b"))
        assert Tools(functions=[f"{moved}:add"]).identity() != before

    def test_a_function_that_needs_an_unlisted_file_is_caught_by_check(self, workspace):
        (workspace.folder / "prices.py").write_text("TEA = 3")
        (workspace.folder / "shop.py").write_text("import prices\ndef tea(): return prices.TEA")
        overrides = {"sample.environment": {"kind": "tools", "functions": ["shop.py:tea"]}}
        with pytest.raises(BadInputError, match=r"No module named 'prices'.*sandbox\.readable"):
            workspace.check(overrides)
        assert workspace.check(overrides | {"sample.environment.sandbox.readable": ["prices.py"]})


class Coder(Sampler):
    """Works a sum out in Python, sometimes wrongly or with an error, and then answers."""

    async def start(self, policy, context_limit):
        return CoderEngine(Chat.load(policy))


class CoderEngine(Engine):
    def __init__(self, chat):
        self.chat = chat

    async def generate(self, request):
        prompt = self.chat.decode(request.prompt_ids)
        left, right = map(int, re.search(r"(\d+) \+ (\d+)", prompt).groups())
        if "Let me see" not in prompt:
            reply = fenced(f"{left}{random.Random(request.seed).choice('++-?')}{right}")
        else:
            reply = str(left + right) if "Error" in prompt else re.findall(r"-?\d+", prompt)[-1]
        ids = [*self.chat.encode(reply), EOS]
        return Completion(ids, [-1.0] * len(ids))


@needs_bubblewrap
def test_tool_rollouts_reach_an_mdpo_step_through_a_template_that_drops_tool_messages(
    workspace, capsys
):
    overrides = {
        "policy.chat_template": CHATML.replace("in messages", "in messages if m.role != 'tool'"),
        "sample.sampler": "test_tools:Coder",
        "sample.environment": {"kind": "python", "instructions": ""},
        "sample.max_tokens": 64,
        "train.method": "mdpo",
        "evaluate.greedy": False,
    }
    details = workspace.run("evaluate", overrides).manifest.details["evaluations"]["trained"]
    assert "drops or refuses tool messages" in capsys.readouterr().err
    assert details["solved_by_turn"][0] == 0 < details["solved_by_turn"][1]
    assert details["recovery"] is None  # a call is no wrong answer
    trained = workspace.run("train", overrides)
    assert logged(trained, "loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    chosen = "SELECT DISTINCT tool_status FROM pairs JOIN turns ON chosen_id = trajectory_id"
    assert workspace.sql(f"{chosen} WHERE turn = 1", overrides) == [{"tool_status": "ok"}]
    errors = workspace.sql("FROM turns WHERE tool_status = 'error'", overrides)
    counts = workspace.run("pair", overrides).manifest.counts
    assert counts["dropped_ends_on_tool_error"] == len(errors) > 0


@needs_bubblewrap
def test_tools_may_keep_state_within_a_trajectory_and_never_between_two(tmp_path):
    (tmp_path / "cart.py").write_text(
        "cart = []\ndef add(item: str):\n    cart.append(item)\ndef look():\n    return cart\n"
    )
    functions = [f"{tmp_path}/cart.py:{name}" for name in ("add", "look")]
    calls = ('"add", "arguments": {"item": "tea"}', '"add", "arguments": {}', '"look"')
    replies = ["".join(f'<tool_call>{{"name": {call}}}</tool_call>' for call in calls), "1"]
    environment = {"kind": "tools", "functions": functions, "verifier": "exact"}
    tasks = [Task(name, "train", "Shop.", "1") for name in "ab"]
    reusing = {"keep_state": True, "reuse_processes": True, "max_instances": 1}
    for one in played(environment | reusing, replies, tasks):
        assert heard(one)[1:] == [
            "null",
            "Invalid arguments. item: Missing required argument",
            '["tea"]',
        ]
    assert heard(played(environment, replies, tasks[:1])[0])[-1] == "[]"


@needs_bubblewrap
def test_python_keeps_its_variables_until_it_says_that_they_are_lost():
    programs = ["x = 6", "1 / 0", "print(input())", "x * 7", "while True: pass", "x", "y = 1"]
    programs += ["import os; os._exit(0)", "'y' in dir()"]
    replies = [*(f"```python\n{code}\n```" for code in programs), "1"]
    environment = {"kind": "python", "keep_state": True, "max_turns": 10, "verifier": "exact"}
    environment |= {"sandbox": {"timeout": 2}}
    [one] = played(environment, replies, [Task("t", "train", "Go.", "1")])
    opening, _, error, no_input, kept, stopped, lost, _, ended, gone = heard(one)
    assert "Variables are kept" in opening and (kept, gone) == ("42", "False")
    assert "ZeroDivisionError" in error and "EOFError" in no_input and "NameError" in lost
    assert "more than 2 s" in stopped and all("state is lost" in text for text in (stopped, ended))
