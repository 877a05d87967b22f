"""The verifiers other than `math`, and `tool_match`."""

import itertools
import json
import random

import pytest

from driftline import BadInputError, Task, Turn
from driftline.models.tool_calls import ToolCall
from driftline.scorers.base import judge
from driftline.scorers.choice import Choice
from driftline.scorers.code_tests import CodeTests
from driftline.scorers.exact import Exact
from driftline.scorers.json_schema import JsonSchema
from driftline.scorers.pattern import Pattern
from driftline.scorers.tool_match import match, similarity
from support.logs import attempts, call, dialogue
from support.sandboxes import needs_bubblewrap


def task(gold="", **columns):
    return Task("t", "train", "?", gold, columns=columns)


def verdict(verifier, reply, gold="", **columns):
    return judge(verifier, task(gold, **columns), Turn(1, reply, [], [], "stop", 0, [], 0))


@pytest.mark.parametrize(
    ("gold", "reply", "value"),
    [
        ("The Beatles", "  beatles. ", 1),
        ("U.S.A.", "Hm.\nThe answer is: USA", 1),
        ("Paris", r"<think>Rome</think>\boxed{\text{Paris}}", 1),
        ("O'Neil", "<answer>O\u2019Neil</answer>", 1),
        ('["NYC", "New York"]', "new york", 1),
        ("1,000", "1000", 1),
        ("A", "a", 1),
        ("A", "the", 0),
        ("Paris", "not Paris", 0),
        ("007", "7", 0),
        ("3.10", "310", 0),
        ("1/2", "12", 0),
        ("-5", "5", 0),
        (".5", "5", 0),
        ("C++", "C", 0),
        ("O+", "O-", 0),
        ("x<5", "x>5", 0),
        ("-5C", "5C", 0),
        ("Vitamin A", "Vitamin", 0),
        ("कि", "का", 0),
        ("[1, 2]", "2", 0),
        ("Paris", "The answer is Paris. It is the capital.", 1),
        ("St. Louis", "The answer is St. Louis.", 1),
        ("+", "-", 0),
    ],
)
def test_exact(gold, reply, value):
    assert verdict(Exact(), reply, gold).value == value


def test_exact_with_aliases_f1_and_no_normalising():
    assert verdict(Exact(), "Big Apple", "New York", aliases=["NYC", "the Big Apple"]).value == 1
    assert verdict(Exact(aliases="also"), "NYC", "New York", also="NYC").value == 1
    assert verdict(Exact(f1=True), "New York City", "York", aliases=["new york"]).value == 0.8
    assert [verdict(Exact(normalise=False), r, "Paris").value for r in ("Paris", "paris")] == [1, 0]
    assert "'also', which is missing" in Exact(aliases="also").gold_problem(task("x"))


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("B", "B"),
        ("(b).", "B"),
        ("**C**", "C"),
        ("B) Rome, as I recall", "B"),
        ("A is tempting. The answer is C because it fits.", "C"),
        (r"So \boxed{\text{D}}", "D"),
        ("Answer: option B", "B"),
        ("A city, so I pick B", "B"),
        ("It must be (C).", "C"),
        ("rome", "B"),
        ("b. 12", "B"),
        ("**c.** Oslo", "C"),
        ("d: the last", "D"),
        ("The answer is b because it is Rome.", "B"),
        ("After all that, I choose c.", "C"),
        ("The answer is D. Note that A is a usual trap.", "D"),
        ("a. Paris\nb. Rome", None),
        ("The answer is a or b.", None),
        ("I pick b) or c)", None),
        ("e.g. a city", None),
        ("b. or c.", None),
        ("a: 3, b: 4, so the sum is too large", None),
        ("B. The charge is q, so it is e.", "B"),
        ("Option A: Paris is in France.\nSo the correct option is B.", "B"),
        ("Option A is tempting, but Rome is right. So option B.", "B"),
        (r"The answer is \(B\).", "B"),
        ('{"answer": "B"}', "B"),
        ("### Final Answer\nB", "B"),
        ("Reasoning here.\n\n**B**", "B"),
        ("Therefore, B is correct.", "B"),
        ("The answer is B.\n\nThis answer is supported by history.", "B"),
        ("The answer is Oslo.", "C"),
        ("A city in Europe.", None),
        ("I think so.", None),
        ("The answer is a city.", None),
        ("The answer is A or B", None),
        ("A, B", None),
        ("It is not (B)", None),
        ("A is wrong.", None),
        ("A. Paris\nB. Rome\nC. Oslo", None),
        ("E", None),
    ],
)
def test_choice_reads_one_letter(reply, letter):
    found = verdict(Choice(), reply, "B", choices=["Paris", "Rome", "Oslo", "Bern"])
    assert (found.answer, found.value) == (letter, letter == "B")


def test_a_gold_choice_is_a_letter_a_text_or_a_number_whose_start_is_stated():
    options = {"choices": ["Paris", "Rome"]}
    assert verdict(Choice(), "B", "Rome", **options).value == 1
    assert [verdict(Choice(numbered_from=n), "B", "1", **options).value for n in (0, 1)] == [1, 0]
    assert "numbered_from" in Choice().gold_problem(task("1", **options))
    assert "no such option" in Choice().gold_problem(task("C", **options))


def test_regex():
    form = Pattern(pattern=r"(?s)<think>.*</think>.+", full=True)
    assert [verdict(form, r).value for r in ("<think>a</think>b\n", "b<think>a</think>b")] == [1, 0]
    capture = Pattern(pattern=r"= (?P<answer>\d+)")
    assert [verdict(capture, r, "7").status for r in ("x = 6, no, x = 7", "7")] == [
        "ok",
        "no_answer",
    ]
    assert verdict(capture, "x = 6, no, x = 7", "7").value == 1
    endless = verdict(Pattern(pattern=r"^(a|aa)+$", timeout=0.1), "a" * 200 + "b")
    assert (endless.value, endless.status) == (None, "timeout")


SCHEMA = {
    "type": "object",
    "required": ["n"],
    "properties": {"n": {"type": "number"}, "s": {"pattern": "^a"}},
}


@pytest.mark.parametrize(
    ("reply", "value", "status"),
    [
        ('{"n": 1, "s": "ab"}', 1, "ok"),
        ('Here:\n```json\n{"n": 1}\n```\nDone.', 1, "ok"),
        ('{"n": "1"}', 0, "ok"),
        ('{"n": 1, "s": "b"}', 0, "ok"),
        ('{"n": NaN}', 0, "no_answer"),
        ("[" * 100_000, 0, "no_answer"),
    ],
    ids=range(6),
)
def test_json_schema(reply, value, status):
    inline = verdict(JsonSchema(schema=SCHEMA), reply)
    assert (inline.value, inline.status) == (value, status)
    assert verdict(JsonSchema(), reply, schema=json.dumps(SCHEMA)) == inline


@pytest.mark.parametrize(
    "place",
    [
        lambda slow: {"patternProperties": {slow: {"type": "integer"}}},
        lambda slow: {"patternProperties": {slow: {}}, "additionalProperties": False},
        lambda slow: {"propertyNames": {"pattern": "^(a|aa)+$"}},
    ],
)
def test_a_pattern_that_backtracks_is_null_and_the_next_reply_is_scored(place):
    schema = place("^([a-z]+-?)+$")
    found = verdict(JsonSchema(schema=schema, timeout=0.3), json.dumps({"a" * 200 + "!": 1}))
    assert (found.value, found.status) == (None, "timeout")
    assert verdict(JsonSchema(schema=schema), '{"aa": 1}').value == 1


def test_a_schema_is_checked_and_its_references_are_never_fetched(server):
    assert verdict(JsonSchema(schema=SCHEMA, bare=True), '```json\n{"n": 1}\n```').value == 0
    assert "not a valid schema" in JsonSchema().gold_problem(task(schema={"type": "thing"}))
    fetched = []
    server.verify_request = lambda *request: fetched.append(request)
    remote = JsonSchema(schema={"$ref": f"http://127.0.0.1:{server.server_port}/schema.json"})
    found = verdict(remote, "1")
    assert found.value is None and "Unresolvable" in found.detail and fetched == []


@needs_bubblewrap
class TestCode:
    EXERCISE = {
        "prompt": 'import math\n\ndef root(x):\n    """The square root."""\n',
        "entry_point": "root",
        "test": "def check(candidate):\n    assert candidate(9) == 3\n",
    }

    @pytest.mark.parametrize(
        ("reply", "value"),
        [
            ("    return math.sqrt(x)\n", 1),
            (
                "```python\ndef root(x): return math.sqrt(x)\n```\nUse:\n```\nroot(input())\n```",
                1,
            ),
            ("def root(x): return 3\nif __name__ == '__main__':\n    input()", 1),
            ("    print('x' * 10**6)\n    return 3", 1),
            ("```python\nK = 3\n```\n```\ndef root(x: \n```\n```\ndef root(x): return K```", 1),
            ("Here: ```python\ndef root(x): return 3\n```\n```\nfrom mine import root\nroot(1)", 1),
            ("    return x", 0),
            ("    pass", 0),
            ("", 0),
            ("I cannot.", 0),
            ("    import sys; sys.exit(0)", 0),
            ("import os; os._exit(0)", 0),
            ("import atexit, os; atexit.register(os._exit, 0)\ndef root(x): return 0", 0),
            ("def root(x): return 0\ndef check(candidate): pass", 0),
            ("    while True: pass", 0),
        ],
    )
    def test_only_code_that_gets_through_the_tests_passes(self, reply, value):
        limit = 0.5 if "while" in reply else 30
        assert verdict(CodeTests(sandbox={"timeout": limit}), reply, **self.EXERCISE).value == value

    @pytest.mark.parametrize(
        "tests",
        [
            ["assert f(1) == 1", "assert f(2) == 4"],
            "def main():\n    assert f(2) == 4\nif __name__ == '__main__':\n    main()",
            "assert f(1)\nclass TestF:\n    async def test(self, n=2): assert f(2) == 4",
            "def test_square():\n    assert f(2) == 4",
            "import unittest as u\nclass T(u.TestCase):\n def test(t): t.assertEqual(f(2), 4)"
            "\n @u.skip('')\n def test_b(t): t.fail()\nu.main()",
        ],
    )
    def test_every_usual_form_of_test_is_run(self, tests):
        right, wrong = (
            verdict(CodeTests(), f"def f(x): return {r}", tests=tests) for r in ("x * x", "x")
        )
        assert (right.value, wrong.value) == (1, 0) and "AssertionError" in wrong.detail
        assert CodeTests().gold_problem(task(tests=tests)) is None

    @pytest.mark.parametrize(
        ("tests", "problem"),
        [
            ("", "no test that asserts"),
            ("print(1)", "no test that asserts"),
            ("assert (", "not valid Python"),
            ("def check(f):\n    assert f()", "nothing calls its `check`"),
        ],
    )
    def test_tests_that_would_pass_everything_are_refused(self, tests, problem):
        assert problem in CodeTests().gold_problem(task(tests=tests))

    @pytest.mark.parametrize(
        ("tests", "fault"),
        [
            ("print(1)\ndef never():\n    assert f(1)", "No assertion ran"),
            ("import no_such_module\nassert f(1)", "which is not installed"),
            ("assert f(1)\ndef test_it(tmp_path): assert f(1)", "needs arguments"),
        ],
    )
    def test_a_fault_of_the_tests_is_null(self, tests, fault):
        found = verdict(CodeTests(), "def f(x): return 1", tests=tests)
        assert found.value is None and fault in found.detail

    def test_only_a_change_to_a_column_that_is_read_resamples(self, workspace):
        def sampled(**changes):
            rows = [
                {"question": f"What is {n} + 3?", "tests": "assert True", "note": ""}
                for n in range(6)
            ]
            workspace.write_tasks([rows[0] | changes, *rows[1:]])
            settings = {
                "tasks.holdout": 0,
                "sample.per_task": 1,
                "sample.environment.verifier": "code_tests",
            }
            workspace.run("sample", settings)
            return len(workspace.take_calls())

        assert [sampled(), sampled(note="edited"), sampled(tests="assert 1")] == [6, 0, 1]


class TestFunction:
    def test_it_gets_what_it_names(self, logs):
        source = "def score(messages, columns, bonus): return len(messages) * columns['n'] + bonus"
        (logs.folder / "mine.py").write_text(source)
        logs.write([{"id": "x", "messages": dialogue(*"abcd"), "answer": "d", "n": 1.5}])
        logs.score_with(mine={"kind": "mine.py:score", "options": {"bonus": 1}}).run("score")
        assert logs.column("SELECT value FROM scores ORDER BY turn") == [4, 7, 7]
        (logs.folder / "mine.py").write_text(source.replace("+ bonus", "- bonus"))
        assert logs.scores() == {"x": 5}

    def test_an_exception_or_no_number_is_null(self, logs):
        (logs.folder / "mine.py").write_text(
            "def score(reply):\n    return {'a': True, 'b': None}[reply]"
        )
        logs.write(attempts("a", "b", "c")).score_with(mine="mine.py:score")
        assert logs.scores(overrides={"score.max_failure_rate": 1}) == {
            "a": 1,
            "b": None,
            "c": None,
        }

    def test_it_can_score_a_log_that_ends_on_a_call(self, logs):
        (logs.folder / "mine.py").write_text("def score(messages): return len(messages)")
        handover = {"role": "assistant", "tool_calls": [call("transfer")]}
        logs.write([{"id": "x", "messages": [*dialogue("Help"), handover]}])
        assert logs.score_with(mine="mine.py:score").scores() == {"x": 2}

    def test_a_parameter_that_nothing_fills_is_refused(self, logs):
        (logs.folder / "mine.py").write_text("def score(completion): return 1")
        with pytest.raises(BadInputError, match=r"'completion'.*can be reply, answer"):
            logs.write(attempts("a")).score_with(mine="mine.py:score").project()


class TestToolMatch:
    @pytest.mark.parametrize(
        ("made", "value"),
        [
            (ToolCall("Find", {"a": 1.0, "b": "x"}), 1),
            (ToolCall("find", {"a": 2, "c": 0}), (1 + 1 / 3) / 4),
            (ToolCall("find", {"a": True, "b": "x"}), 3 / 4),
            (ToolCall("find", {"a": "1", "b": "x"}, is_untyped=True), 1),
            (ToolCall("find", {"a": 1, "b": "x", "c": None}), 1),
            (ToolCall("seek", {"a": 1, "b": "x"}), 0),
        ],
    )
    def test_similarity(self, made, value):
        assert similarity(made, ToolCall("find", {"a": 1, "b": "x"})) == pytest.approx(value)

    def test_the_assignment_is_the_best_of_all(self):
        draw = random.Random(0)
        for _ in range(100):
            made, gold = (
                [
                    ToolCall("f", {k: draw.randint(0, 1) for k in draw.sample("abcd", 3)})
                    for _ in range(n)
                ]
                for n in (4, 3)
            )
            best = max(sum(map(similarity, some, gold)) for some in itertools.permutations(made, 3))
            assert sum(match(made, gold)) == pytest.approx(best)

    def test_the_gold_calls_of_every_row_are_checked(self, logs):
        rows = attempts("a", gold_calls=[]) + attempts("b", gold_calls=["find"])
        with pytest.raises(BadInputError, match='needs a "name"'):
            logs.write(rows).score_with(calls="tool_match").run("score")

    def test_turns_earn_the_mean_of_their_calls_and_the_answer_its_f1(self, logs):
        output = {"role": "tool", "content": "ok"}
        messages = [
            {"role": "user", "content": "Go"},
            {"role": "assistant", "tool_calls": [call("find", a=1), call("find", a=1)]},
            output,
            {"role": "assistant", "tool_calls": [call("wait")]},
            output,
            {"role": "assistant", "content": "red red car"},
        ]
        gold = [{"name": "find", "kwargs": {"a": 1}}, call("wait")]
        logs.write([{"id": "x", "messages": messages, "gold_calls": gold, "answer": "red bus"}])
        logs.score_with(calls="tool_match").run("score")
        assert logs.column("SELECT value FROM scores ORDER BY turn") == [0.5, 1, 0.5, 2.5 / 4]
