"""The `math` verifier on answers as data sets and models write them, held to both sides."""

import random
from fractions import Fraction

import math_verify
import pytest

from driftline import Task
from driftline.scorers.math.verifier import MathVerifier

LINE = "3x-4y+7=0"


def value(gold, reply, question="?"):
    return MathVerifier().verify(Task("t", "train", question, gold), reply).value


def box(answer):
    return rf"\boxed{{{answer}}}"


RIGHT = {
    "equations": [
        (LINE, "The line is $3x - 4y + 7 = 0$."),
        (LINE, "The line is 3x - 4y + 7 = 0."),
        ("3*x-4*y+7=0", box("-6x+8y-14=0")),
        (LINE, box(r"y=\frac34 x+\frac74")),
        (LINE, box("y = 0.75x + 1.75")),
        ("y=2x+3", box("2x-y+3=0")),
        ("y=2x+3", box("2x+3")),
        ("y=2x+3", "The line is $y = 2x + 3$, with slope 2."),
        ("f(x)=x^2+1", box("1+x^2")),
        (r"\frac{x^2}{9}+y^2=1", box("x^2+9y^2=9")),
        ("x=5", box("5")),
        ("5", box("a+b=5")),
        ("5", box("f(2)=5")),
        ("5", box("x_1+x_2=5")),
        ("18", "So Ann has 2x + 4 = 18 apples."),
        ("7", box("a+2b=7")),
        ("7", box(r"x^2+\frac1{x^2}=7")),
        ("x^2+2x+1", box("(x+1)^2=x^2+2x+1")),
    ],
    "lists": [
        ('["3"]', box(3)),
        ("[3]", "It is 3."),
        (r'["$\\frac{2}{7}$"]', box(r"\frac{2}{7}")),
        ("['$1,4$']", box("4,1")),
        ('["1", "4"]', box("1, 4")),
        ('["0.5", "1/2"]', box("0.5")),
        ("[1, 4]", box("[1,4]")),
    ],
    "units": [
        ("7 (plums)", box(7)),
        ("7 (plums)", box(r"7 \text{ plums}")),
        ("7 (plums)", box("7 (plums)")),
        ("36 (hours)", "The answer is 36."),
        ("36 (hours)", "It takes 36 hours."),
        ("14 (paper cups)", "14"),
        ("2.5 ($)", "It costs $2.50."),
        ("12 (cm²)", box(r"12 \text{ cm}^2")),
        ("8 [kg]", box(8)),
        ("1/2 (cup)", box("0.5")),
        ("3/4 cup", box(r"\frac34")),
        ("5 (dozen)", box("5 dozen")),
        ("25 (%)", "25%"),
        ("3 (feet); 4 (feet)", box("3, 4")),
        ("2(x)", box("2x")),
        ("2(a-b)", box("2a-2b")),
        (r"\frac{1}{2}", "The probability is 50%."),
    ],
    "plain text": [
        (r"5\sqrt{7}", box("5*sqrt(7)")),
        (r"5\sqrt{7}", box(r"5\sqrt(7)")),
        (r"5\sqrt{7}", "The answer is 5√7."),
        (r"5\sqrt{7}", "The side is 5 * sqrt(7) long."),
        ("5*sqrt(7)", box(r"\sqrt{175}")),
        (r"\frac{1+\sqrt5}{2}", "The ratio is (1 + √5)/2."),
        (r"\sqrt{2+\sqrt{3}}", box("sqrt(2+sqrt(3))")),
        (r"\sqrt[3]{2}", box("∛2")),
        (r"9\pi", "The area is 9π ≈ 28.27."),
        (r"\frac{\pi}{2}", "The angle is pi/2."),
        (r"\pi r^2", box("πr²")),
        ("49", "The area is 7²."),
        ("1024", box("2**10")),
        ("8", "(b)**8**"),
        (r"4\pi", "The area is 4π cm²."),
        (r"2\sqrt{3}", r"The side is $2\sqrt{3}$ ≈ 3.46."),
        ("1e-8", box("10^{-8}")),
        ("6.02e23", box("6.02 \u00d7 10^23")),
        (r"\sqrt{5}", r"The distance is $\sqrt{5}$ for point $P$."),
        (r"2\sqrt{3}", r"So $2\sqrt{3}$ is the length of $AB$."),
        ("1.5", "It takes 1½ cups."),
        ("25", "The area is 25 m²."),
        ("3x^2+1", "The derivative is 3x² + 1."),
    ],
    "rounding": [
        ("2.6666666667", box(r"\frac{8}{3}")),
        ("2.6666666667", box("8/3")),
        ("2.6666666666", box("8/3")),
        ("2.6666666667", box("2.666666666667")),
        ("8/3", box("2.666667")),
        ("0.000123457", box(r"\frac{1}{8100}")),
        ("0.7000000000000001", box("0.7")),
        ("3.3", box("3.3000000000000003")),
        ("1.4142135624", box(r"\sqrt2")),
    ],
    "boxes": [
        ("-2, 5", rf"The roots are ${box(-2)}$ and ${box(5)}$."),
        ("-2, 5", rf"$x_1 = {box(5)}, \quad x_2 = {box(-2)}$"),
        ("(2,6),(6,2)", f"{box('(2,6)')}, {box('(6,2)')}"),
        ("1,2,3", f"{box(1)}, {box(2)}, and {box(3)}"),
        ("5", f"{box(5)}\n\n{box(5)}"),
        ("12", f"$${box('x=5')}$$\n$${box(12)}$$"),
        ("0.5", rf"{box('0.5')} or {box('1/2')}"),
        ("7", f"a = {box(3)}, b = {box(4)}, so a + b = {box(7)}"),
    ],
    "bold": [
        ("1350", "The wall needs **1,350 more tiles** to reach the planned 4,000."),
        ("42", "It weighs **42 kg**.\n\nThat took us 3 steps."),
        ("42", "The answer is **42** out of 50."),
        ("19", "**Step 1:** add 12 and 7. That makes 19."),
        ("19", "**Step 1** adds 12 and 7 to get 19."),
        ("8", "She had **12** eggs, so after 4 break she has 8."),
        ("8", "She had **12** eggs. After 4 break there are 8."),
        ("18", "**12** + 6 = 18"),
        ("18", "She has **9 eggs** left. At $2 each, she earns $18 per day."),
        ("18", "**Eggs left: 9**\n\nDaily income: $18"),
        ("18", "She sells **9 eggs** at $2 each, which comes to $18."),
        ("18", "She sells **9** eggs for $18."),
        ("2, 3", "The roots are **2** and **3**."),
    ],
    "tiny": [
        (r"\frac{1}{2^{80}}", box("2^{-80}")),
        (r"\frac{1}{300!}", box(r"\frac{301}{301!}")),
        ("0", box(r"\sqrt{3+2\sqrt2}-1-\sqrt2")),
    ],
    "tuples": [
        ("(3,8)", "So the point is $(3, 8)$."),
        ("(3,8)", "So the point is (3, 8)."),
        ("(1,-2,3)", "It is at (1, -2, 3) then."),
        ("[0,6)", "The range is $[0,6)$."),
        (r"(-\infty, 2]", "The domain is (-∞, 2]."),
        ("-2, 5", "The roots are $-2$ and $5$."),
        ("-2, 5", "The roots are -2 and 5."),
        ("3000", "It is 3 000."),
        ("250", "On day 3 250 were sold."),
        ("1240", "The total (1,240)."),
        ("52_8", "So it is $52_8$."),
    ],
    "letters": [
        ("C", "The answer is (C)."),
        (r"\text{(C)}", box(r"\textbf{(C) } 13")),
        ("B", "B) 12"),
        ("Yes", "Yes."),
        ("A", r"Graph $B$ rises by 2. So the right one is \(A\)."),
    ],
}
WRONG = {
    "equations": [
        (LINE, box("3x+5y+1=0")),
        (LINE, "The answer is 3x + 5y + 1 = 0."),
        (LINE, "The line is 3x + 5y + 1 = 0."),
        (LINE, box(0)),
        (r"\frac{x^2}{9}+y^2=1", box(1)),
        (r"\frac{x^2}{9}+y^2=1", box(r"\frac{x^2}{4}+y^2=1")),
        ("x+y=3", box(3)),
        ("0", box("x^2-9=0")),
        ("0", "The line is 3x + 5y + 1 = 0."),
        ("7", box("2x+3=7")),
    ],
    "lists": [('["1", "4"]', box(4)), ('["3"]', box(4)), ("[1, 4]", box("(1,4)"))],
    "units": [
        ("7 (plums)", box(8)),
        ("36 (hours)", "It takes 36 minutes."),
        ("7", box("7 (dozen)")),
        ("7", box("7 (or eight)")),
        ("2(x)", box(2)),
        ("2(a-b)", box(2)),
        ("3(x/y)", box(3)),
        (r"\frac{5}{2}\text{ hours}", "It takes 2.5 minutes."),
    ],
    "plain text": [
        ("5", box(r"5\sqrt(7)")),
        ("5", box("5√7")),
        ("7", "The side is 5√7."),
        ("7", "The side is 5*sqrt(7)."),
        ("9", "The area is 9π."),
        ("2", "The angle is π/2."),
        ("7", "The area is 7²."),
        ("1", "The derivative is 3x² + 1."),
        (r"5\sqrt{7}", "It is not 5√7."),
        (r"5\sqrt{7}", "It is 4√7 or 5√7."),
        (r"5\sqrt{7}", r"It is $4\sqrt7$ or $5\sqrt7$."),
        (r"5\sqrt{7}", r"It is between $4\sqrt7$ and $5\sqrt7$."),
    ],
    "rounding": [
        ("2.6666666667", box("2.67")),
        ("2.6666666667", box("2.6666666668")),
        ("0.33", box("1/3")),
        ("0.0000001", box("0.00000012")),
        ("1000000000000000.5", box("1000000000000000")),
    ],
    "boxes": [
        ("5", rf"The roots are ${box(-2)}$ and ${box(5)}$."),
        ("5", f"{box(3)} or\n{box(5)}"),
        ("3", "So x = 2 or x = 3."),
        ("1200", f"{box(1)}, {box(200)}"),
        ("x+1", f"{box('x')} or {box('x+1')}"),
        ("1,2,3", f"{box(2)} and {box(3)}"),
    ],
    "bold": [
        ("4000", "The wall needs **1,350 more tiles** to reach the planned 4,000."),
        ("17", "It is **17** or 18."),
        ("18", "It is 17 or **18**."),
        ("18", "It is not **18**."),
        ("2", "It could be **2**, possibly 3."),
        ("18", "It is **18**. Wait, I mean 20."),
    ],
    "tiny": [
        (r"\frac{1}{200!}", box(r"\frac{1}{202!}")),
        (r"\frac{1}{3^{70}}", box(r"\frac{1}{3^{69}}")),
        (r"\frac{1}{2^{2999}}", box(r"\frac{1}{2^{2998}}")),
        ("e^{-300}", box("e^{-301}")),
        ("0", box("e^{-300}")),
        ("(1, e^{-300})", box("(1, e^{-301})")),
    ],
    "tuples": [
        ("8", "So the point is $(3, 8)$."),
        ("8", "So the point is (3, 8)."),
        ("6", "The range is [0,6)."),
        ("[0,6]", "The range is $[0,6)$."),
        ("(8,3)", "So the point is (3, 8)."),
        ("0", "It is 3 000."),
    ],
    "letters": [("C", "The answer is (B)."), ("C", "The answer is B or C"), ("A", box("A - B"))],
}


@pytest.mark.parametrize("kind", RIGHT)
def test_right_answers_pass(kind):
    assert [case for case in RIGHT[kind] if value(*case) != 1] == []
    tasks = (Task("t", "train", "?", gold) for gold, _ in RIGHT[kind])
    assert [t.answer for t in tasks if MathVerifier().gold_problem(t)] == []


@pytest.mark.parametrize("kind", WRONG)
def test_wrong_answers_fail(kind):
    assert [case for case in WRONG[kind] if value(*case) != 0] == []


def test_an_equation_gives_a_result_if_the_question_asks_for_its_left_side():
    assert value("7", box("2x+3=7"), "If x = 2, what is $2x + 3$?") == 1
    assert value("7", box("2x+3=7"), "Solve $2x + 3 = 7$.") == 0
    assert value("x+y=10", box(10), "Find x+y.") == 1


def integer(n):
    return [str(n), f"{n:,}", f"{n}.0", f"{n:,}".replace(",", " "), f"{n:,}".replace(",", "{,}")]


def fraction(top, bottom):
    exact = Fraction(top, bottom)
    plain = [f"{top}/{bottom}", f"{2 * top}/{2 * bottom}", f"{float(exact):.10f}"]
    return [*plain, rf"\frac{{{top}}}{{{bottom}}}", rf"\dfrac{{{3 * top}}}{{{3 * bottom}}}"]


def root(times, under):
    plain = [f"{times}√{under}", f"{times}*sqrt({under})", f"sqrt({times**2 * under})"]
    return [*plain, rf"{times}\sqrt{{{under}}}", rf"\sqrt{{{times**2 * under}}}"]


def of_pi(times):
    return [f"{times}π", f"{times}*pi", rf"{times}\pi"]


def point(x, y):
    return [f"({x},{y})", f"({x}, {y})", rf"\left( {x}, {y} \right)"]


def line(a, b, c):
    return [f"{a}x+{b}y+{c}=0", f"{2 * a}x + {2 * b}y + {2 * c} = 0", f"{a}x + {b}y = -{c}"]


def tiny(power):
    return [rf"\frac{{1}}{{2^{{{power}}}}}", f"2^{{-{power}}}", f"2^(-{power})"]


KINDS = {
    integer: [(100, 10**7)],
    fraction: [(1, 40), (41, 97)],
    root: [(2, 9), (2, 30)],
    of_pi: [(2, 99)],
    point: [(-9, 9), (10, 99)],
    line: [(2, 9), (2, 9), (2, 9)],
    tiny: [(30, 3000)],
}
FRAMES = [r"\boxed{%s}", "The answer is $%s$.", r"So we get \(%s\), as claimed.", "It is **$%s$**."]


@pytest.mark.parametrize("spell", KINDS, ids=lambda spell: spell.__name__)
def test_equal_values_pass_in_any_spelling_and_near_misses_fail(spell):
    draw = random.Random(0)
    for _ in range(12):
        numbers = [draw.randint(*bounds) for bounds in KINDS[spell]]
        near = list(numbers)
        near[draw.randrange(len(near))] += 1
        gold, frame = draw.choice(spell(*numbers)), draw.choice(FRAMES)
        right, wrong = (draw.choice(spell(*given)) for given in (numbers, near))
        assert value(gold, frame % right) == 1, (gold, frame % right)
        assert value(gold, frame % wrong) == 0, (gold, frame % wrong)
        hedged = f"{box(wrong)} or {box(right)}"
        assert value(gold, hedged) == 0, (gold, hedged)


@pytest.mark.parametrize("frame", FRAMES)
def test_what_the_library_accepts_of_ordinary_answers_is_accepted(frame):
    golds = [
        *("-7", r"\frac{14}{3}", r"3\sqrt{13}", "p - q", r"90^\circ", "6 - 5i", r"\pi", "x^5 - 1"),
        *(r"\left( 3, \frac{\pi}{2} \right)", r"(2,\infty)", "1,-2", r"1 \pm \sqrt{19}", "204_5"),
        *(r"\cot x", r"x \in [-2,7]", "y = 2x + 3", r"\begin{pmatrix} 1 \\ -2 \end{pmatrix}"),
    ]
    read = math_verify.parse
    accepted = [gold for gold in golds if math_verify.verify(read(box(gold)), read(frame % gold))]
    assert len(accepted) >= 15
    assert [gold for gold in accepted if value(gold, frame % gold) != 1] == []
