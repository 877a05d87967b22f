from concurrent.futures import ThreadPoolExecutor
from itertools import product

import psutil
import pytest

from driftline import Task, Turn, Verdict, Verifier
from driftline.scorers.base import judge
from driftline.scorers.math.pool import POOL
from driftline.scorers.math.verifier import MathVerifier


def task(gold, question="?"):
    return Task("t", "train", question, gold)


def turn(text, stop_reason="stop"):
    return Turn(1, text, [], [], stop_reason, 0, [], 0)


def verdict(gold, reply, **settings):
    return judge(MathVerifier(**settings), task(gold), turn(reply))


def workers():
    children = psutil.Process().children()
    return [child for child in children if "".join(child.cmdline()).endswith("math/worker.py")]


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
        ("#### Final answer: 18 dollars", "18 dollars"),
        ("<answer>The answer is 18 eggs</answer>", "18"),
        ("<answer>not 18</answer>", "not 18"),
        ("<answer>2 sin x</answer>", "2 sin x"),
        ("It is $1{,}200$.", "1,200"),
        (r"It is $10,\!000$", "10,000"),
        (r"It is $3\sqrt{2}$", r"3\sqrt{2}"),
        ("It holds **238\u202f816\u202f205 people**.", "238,816,205"),
        ("\\boxed{1\u2009200}", "1,200"),
        ("In 2020\u00a0300 came.", "300"),
        ("It is 2^3.", "2^3"),
        ("The area is 25 m^2.", "25 m"),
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


@pytest.mark.parametrize(
    ("gold", "reply"),
    [
        ("18", "16, 17 or 18"),
        ("18", "The answer is 18 or 20"),
        ("20", "The answer is 18 or 20"),
        ("18", "It is between 17 and 18."),
        ("18", "The answer is not 18"),
        ("18", "It isn't $18"),
        ("18", "The answer is 18. Oops, I mean 20"),
        ("18", r"<think>\boxed{18}</think>20"),
        ("18", r"\boxed{17 = 18}"),
        ("18", r"\boxed{18\%}"),
        ("18", "It is 18%."),
        ("18", r"\boxed{18 \text{ million}}"),
        ("18", "<answer>18 million people</answer>"),
        (r"5 \text{ cm}", r"\boxed{5\text{ m}}"),
        ("5 cm", "It is 5 meters long."),
        (r"\text{4:30 p.m.}", r"\boxed{4:30 \text{ a.m.}}"),
        ("4:30", r"\boxed{2:15}"),
        ("52_8", r"\boxed{52_{9}}"),
        (r"\text{east}", r"\boxed{seat}"),
        (r"10^{-7}", r"\boxed{2 \times 10^{-7}}"),
        ("3", "one two"),
        ("2", "The ratio is 1:2"),
        ("2", r"The answer is $\frac{\sqrt{3}}{2}$ units."),
        ("5", r"\boxed{3} or \boxed{5}"),
        ("18", r"\boxed{18 \text{ (or 20)}}"),
        ("18", r"\boxed{18 \text{ million people}}"),
        ("5 cm", r"\boxed{5 \text{ m long}}"),
        ("2", r"\boxed{2 dozen}"),
        ("4", "4 + 4 is not 10"),
        ("2", "Five and seven are numbers of two kinds."),
        ("1", "I am not the one to ask."),
        ("2", "two thirds"),
    ],
)
def test_a_wrong_answer_is_not_accepted(gold, reply):
    assert verdict(gold, reply).value == 0


@pytest.mark.parametrize(
    ("gold", "reply"),
    [
        ("18", "<answer>18</answer>"),
        ("18", "She makes 18 dollars in 1 day."),
        ("18", "It is 18, not 20."),
        ("18", "eighteen"),
        ("18", "Answer: Rs. 18"),
        ("18", "The answer is: ~18"),
        ("18", "18 is the total.\n#### Done"),
        ("3:10", r"\boxed{\frac{3}{10}}"),
        ("6.02e23", r"It has $6.02 \times 10^{23}$ molecules."),
        (r"4\pi", r"So it covers $4\pi$ square units."),
        (r"\frac{\sqrt3}{2}", r"The answer is \(x = \frac{\sqrt{3}}{2}\) units."),
        ("10", "It costs $5 x 2 = $10 in all."),
        ("2.5", "The answer is 2 1/2 cups."),
        ("x+1", "Final answer:\n$$\nx+1\n$$"),
        ("-5", "It is \u20135."),
        ("1000", r"So it's $1\,000$."),
        ("3, 5", r"\boxed{3} or \boxed{5}"),
        ("18", "The answer is 18 (9 x 2).\n\nCheck: 18 / 2 = 9."),
        ("18", "Answer: `€18`\nConfidence: 95%"),
        ("18", r"\boxed{\text{18 eggs}}"),
        ("0", "Three minus three equals zero."),
        ("0", "The answer: 15 - 15 = 0"),
        ("18", "It is 18. The answer is correct."),
        ("121", "The answer is one hundred and twenty-one."),
        ("18", "9 * 2 = 18\nA: 18"),
        ("18", "The answer is 18 because 9 + 9 is twice 9."),
        ("18", r"\boxed{9+9}"),
        ("18", r"\boxed{9 + 9 = 18}"),
        ("18", r"\boxed{x = 18}"),
        ("0.75", "It is 3/4 or 0.75"),
        ("0.18", r"\boxed{18\%}"),
        (r"18\%", "18"),
        ("18000000", "About 18 million."),
        ("5 cm", "5"),
        ("5 cm", r"\boxed{5 \text{ centimetres}}"),
        (r"\text{4:30 p.m.}", "They arrive at 4:30 PM."),
        ("52_8", r"\boxed{52_{8}}"),
        (r"\text{east}", "The answer is East."),
        ("abc", r"\boxed{cab}"),
        (r"10^{-7}", r"\boxed{0.0000001}"),
        ("x^2+1", "The answer is $1 + x^2$."),
        ("Twice 9 is 18.\nA: 18", "18"),
    ],
)
def test_a_right_answer_is_not_rejected(gold, reply):
    assert verdict(gold, reply).value == 1


@pytest.mark.parametrize(
    ("question", "reply", "value"),
    [
        ("What percentage is left?", "18%", 1),
        ("A coat is 10% off. What does it cost?", "18%", 0),
        ("How many million live there?", "18 million", 1),
        ("How far does she go in 3 hours?", "She goes 18 miles in 3 hours.", 1),
        ("How long does she take for 60 miles?", "She goes 60 miles in 18 hours.", 1),
        ("Of 20 eggs, are more left than 18?", "Of 20 eggs, are more left than 18?", 0),
    ],
)
def test_the_question_says_what_a_number_means(question, reply, value):
    assert judge(MathVerifier(), task("18", question), turn(reply)).value == value


@pytest.mark.parametrize(
    ("gold", "answer", "value"),
    [
        ("18", "9+9", 0),
        ("18", r"\frac{36}{2}", 0),
        ("18", r"\sqrt{324}", 0),
        ("0.5", "2/4", 0),
        (r"2\sqrt{3}", r"\sqrt{3}+\sqrt{3}", 0),
        ("18", "9+9=18", 1),
        ("-18", "-18.0", 1),
        ("0.5", r"\dfrac{1}{2}", 1),
        ("x+1", "1+x", 1),
        ("30", r"30 \text{ km/h}", 1),
        ("90", r"90^\circ", 1),
    ],
)
def test_strict_demands_the_evaluated_form(gold, answer, value):
    reply = rf"\boxed{{{answer}}}"
    assert (verdict(gold, reply).value, verdict(gold, reply, strict=True).value) == (1, value)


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
    assert len(workers()) == 1


def test_degenerate_replies_are_read_without_stalling():
    pieces = (
        r"\boxed{",
        "1,",
        "9",
        "<answer>",
        "not 1 ",
        "one ",
        "The answer is ",
        " ",
        "1 in ",
        "$1",
        "A:\n",
        "1=",
        "**1** ",
        "sqrt(",
        "(1, ",
        "1 + ",
        "111 ",
        r"\(",
        r"\boxed{1}",
        "√2 or ",
    )
    for piece, start in product(pieces, ("", "The answer is 2", "#### 2")):
        assert verdict("17", f"{start}{piece * 30_000}x").value == 0


def test_a_cut_off_reply_is_never_a_success():
    found = judge(MathVerifier(), task("12"), turn("We try 12 and then we", "max_tokens"))
    assert found == Verdict(0.0, "truncated")


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: Verdict(float("nan")), "returned nan"),
        (lambda: 1.0, "'float' object"),
    ],
)
def test_a_verifiers_failure_is_null_and_never_zero(outcome, cause):
    class Faulty(Verifier):
        def verify(self, task, reply):
            return outcome()

    found = judge(Faulty(), task("1"), turn("1"))
    assert (found.value, found.status) == (None, "error")
    assert cause in found.detail


@pytest.mark.parametrize(
    ("gold", "problem"),
    [("???", "nor LaTeX"), (r"\frac{", "nor LaTeX"), ("She sold seven clips in all", "prose")],
)
def test_unreadable_gold_answers_are_named(gold, problem):
    assert problem in MathVerifier().gold_problem(task(gold))
