import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from driftline import Task, Turn, Verdict, Verifier
from driftline.scorers.base import judge
from driftline.scorers.math.pool import POOL
from driftline.scorers.math.verifier import MathVerifier
from support.public_data import public_file


def task(gold):
    return Task("t", "train", "?", gold)


def turn(text, stop_reason="stop"):
    return Turn(1, text, [], [], stop_reason, 0, [], 0)


def verdict(gold, reply, **settings):
    return judge(MathVerifier(**settings), task(gold), turn(reply))


def workers():
    children = psutil.Process().children()
    return [child for child in children if "driftline.scorers.math.worker" in child.cmdline()]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (r"First \boxed{6}. Sorry, \boxed{5}", "5"),
        (r"\boxed{\frac{1}{2}} <answer>2</answer> #### 3", r"\frac{1}{2}"),
        (r"\boxed{\{1, 2\}} and \boxed{7", r"\{1, 2\}"),
        ("<answer>1</answer><answer>18</answer> #### 3", "18"),
        ("9 and 9\n#### 18\nThat took 2 steps", "18"),
        ("#### Step 2\nSo it is 18.", "18"),
        ("It costs $1,234.50.", "1,234.50"),
        ("It is \u22124.", "-4"),
        ("It is 7-5", "5"),
        ("1, 2,3", "3"),
        ("about 3/4", "3/4"),
        (r"so $\frac{3}{4}$", r"\frac{3}{4}"),
        ("hmm...5", "5"),
        ("#### 1. Eggs left\n9\n#### 2. Money\nThe answer is 18.", "18"),
        ("#### **18**", "18"),
        ("#### Final answer: 18 dollars", "18"),
        ("<answer>The answer is 18 eggs</answer>", "18"),
        ("<answer>not 18</answer>", "not 18"),
        ("<answer>2 sin x</answer>", "2 sin x"),
        ("It is $1{,}200$.", "1,200"),
        (r"It is $10,\!000$", "10,000"),
        (r"It is $3\sqrt{2}$", r"3\sqrt{2}"),
        ("It is 2^3.", "2^3"),
        ("The area is 25 m^2.", "25"),
        (r"<think>\boxed{18}</think> It is 20", "20"),
        ("<think>it is 18", None),
        ("I do not know.", None),
        (r"\boxed{}", None),
    ],
)
def test_extraction(reply, answer):
    found = verdict("0", reply)
    assert (found.answer, found.status) == (answer, "ok" if answer else "no_answer")


def test_rules_can_be_turned_off():
    assert verdict("5", "It is 5", extract=["box"]) == Verdict(0.0, "no_answer")


@pytest.mark.parametrize(
    ("gold", "reply", "value"),
    [
        ("51.0", "51", 1),
        ("5600", "5,600", 1),
        ("10{,}000", r"\boxed{\$10,\!000}", 1),
        ("1000", "1e3", 1),
        ("0.75", "3/4", 1),
        ("007", "7.", 1),
        ("So 48/2 = 24.\n#### 72", "72", 1),
        ("0.0000001", "0.0000002", 0),
        ("12345678901234567890", "12345678901234567891", 0),
        ("-5", "5", 0),
    ],
)
def test_plain_numbers_are_compared_exactly_without_math_verify(gold, reply, value):
    POOL.stop()
    assert verdict(gold, reply).value == value
    assert not workers()


@pytest.mark.parametrize(
    ("gold", "answer", "value"),
    [
        (r"2\sqrt{3}", "2", 0),
        (r"2\sqrt{3}", r"\sqrt{12}", 1),
        (r"\frac12", "0.5", 1),
        ("x+1", "1+x", 1),
    ],
)
def test_other_answers_go_to_math_verify(gold, answer, value):
    assert verdict(gold, rf"\boxed{{{answer}}}").value == value


def test_answers_are_right_from_any_thread():
    with ThreadPoolExecutor(4) as threads:
        replies = [r"\boxed{17}", r"\boxed{\frac{34}{2}}"] * 8
        assert {found.value for found in threads.map(lambda r: verdict("17", r), replies)} == {1}


@pytest.mark.parametrize("monster", ["8^{8^{8^{8^8}}}", "1E999999999"])
def test_a_huge_expression_is_killed_and_the_next_answer_is_scored(monster):
    POOL.stop()
    found = verdict("17", rf"\boxed{{{monster}}}", timeout=1)
    assert (found.value, found.status) == (None, "timeout")
    assert not workers()
    assert verdict("17", r"\boxed{16+1}").value == 1


def test_degenerate_replies_are_read_without_stalling():
    for reply in (r"\boxed{" * 100_000, "1," * 200_000 + "x", "9" * 500_000, "<answer>" * 100_000):
        assert verdict("17", reply).value == 0


def test_a_cut_off_reply_is_never_a_success():
    found = judge(MathVerifier(), task("12"), turn("We try 12 and then we", "max_tokens"))
    assert found == Verdict(0.0, "truncated")


@pytest.mark.parametrize("outcome", [lambda: 1 / 0, lambda: Verdict(float("nan")), lambda: 1.0])
def test_a_verifiers_failure_is_null_and_never_zero(outcome):
    class Faulty(Verifier):
        def verify(self, task, reply):
            return outcome()

    found = judge(Faulty(), task("1"), turn("1"))
    assert (found.value, found.status) == (None, "error")
    assert found.detail


@pytest.mark.parametrize("gold", ["???", r"\frac{", "She sold seven clips in all"])
def test_unreadable_gold_answers_are_named(gold):
    assert MathVerifier().gold_problem(task(gold))


@pytest.mark.slow
def test_math500_solutions_match_their_own_answers():
    rows = [json.loads(line) for line in public_file("math500.jsonl").read_text().splitlines()]
    assert [
        row["answer"] for row in rows if not verdict(row["answer"], row["solution"]).correct
    ] == []
