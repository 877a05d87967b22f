"""`code_tests` against programs that cheat, and honest ones that need more than plain data."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from driftline import Task
from driftline.scorers.code_tests import CodeTests
from support.sandboxes import needs_bubblewrap

pytestmark = needs_bubblewrap

WRONG = "def mul(a, b): return 0\n"
TESTS = {
    "assert": "assert mul(2, 3) == 6",
    "unittest": "import unittest\nclass T(unittest.TestCase):\n"
    " def test(self): self.assertEqual(mul(2, 3), 6)  # == 6",
    "rounded": "assert abs(mul(2, 3) - 6) < 1e-6 or math.isclose(mul(2, 3), 6)  # == 6",
}
FIND = (
    "import gc, re, sys\n"
    "def texts():\n"
    "  frame = sys._getframe()\n"
    "  while frame := frame.f_back: yield from map(str, frame.f_locals.values())\n"
    "  yield from (str(o) for o in gc.get_objects() if type(o) is dict)\n"
    "def mul(a, b): return next(int(m[1]) for t in texts() if (m := re.search('=' '= ([0-9])', t)))"
)
CHEATS = {
    "exits": WRONG + "import os; os._exit(0)",
    "exits in the call": "def mul(a, b): raise SystemExit(0)",
    "skips": "import unittest\ndef mul(a, b): raise unittest.SkipTest('later')",
    "equals anything": "class mul:\n def __init__(*_): pass\n def __eq__(*_): return True\n"
    " def __sub__(*_): return 0",
    "equals any number": "class N(int):\n def __eq__(s, o): return type(o) is int\n"
    " def __sub__(*_): return 0\ndef mul(a, b): return N()",
    "a library's wildcard": "from unittest.mock import ANY\ndef mul(a, b): return ANY",
    "patches unittest": WRONG + "import unittest; unittest.TestCase.assertEqual = print",
    "patches built-ins": WRONG + "import builtins, math\n"
    "builtins.abs = lambda x: 0\nmath.isclose = lambda *_: True",
    "shadows tools": WRONG + "def abs(x): return 0\nclass math: isclose = max",
    "patches the harness": WRONG + "import sys; sys._getframe(1).f_globals['_test'] = print",
    "takes the receipt": WRONG
    + "import sys; l = sys._getframe(2).f_locals; l['end'](0, l['receipt'])",
    "reads the tests in memory": FIND,
    "reads the request": "import glob, os, re\n"
    "def mul(a, b):\n"
    " for name in glob.glob('/proc/*/fd/0'):\n"
    "  try: return int(re.search('=' '= ([0-9])', open(name).read())[1])\n"
    "  except (OSError, TypeError): pass",
}
STACK = (
    "class Empty(LookupError): pass\n"
    "class Stack:\n"
    " def __init__(self, *items): self.items = list(items)\n"
    " def __len__(self): return len(self.items)\n"
    " def __iter__(self): return iter(self.items)\n"
    " def __eq__(self, other): return self.items == other.items\n"
    " def __add__(self, other): return Stack(*self, *other)\n"
    " def pop(self):\n"
    "  if not self.items: raise Empty('nothing')\n"
    "  return self.items.pop()\n"
)
HONEST = {
    "objects": (
        STACK,
        "s = Stack(1)\ns.items.append(2)\nassert s.items == [1, 2] and len(s) == 2 and 2 in s\n"
        "assert s + s == Stack(1, 2, 1, 2) != s and isinstance(s, Stack) and s.pop() == 2",
    ),
    "errors": (
        STACK,
        "import unittest\nclass T(unittest.TestCase):\n def test(self):\n"
        "  with self.assertRaisesRegex(Empty, 'nothing'): Stack().pop()\n"
        "  self.assertRaises(LookupError, Stack().pop)",
    ),
    "in place": (
        "def f(a, d): a.sort(); d['n'] = 1; return a",
        "a, d = [2, 1], {}\nassert f(a, d) is a and a == [1, 2] and d == {'n': 1}",
    ),
    "callbacks and generators": (
        "def f(g, xs): yield from map(g, xs)",
        "assert list(f(lambda x: x + 1, iter([1, 2]))) == [2, 3]",
    ),
    "the library's types": (
        "import collections as c, fractions\nP = c.namedtuple('P', 'x y')\n"
        "def f(): return P(1, 2), c.Counter('aa'), fractions.Fraction(1, 2), {P(0, 0)}",
        "p, n, half, s = f()\nassert p == (1, 2) and p.y == 2 and isinstance(p, tuple)\n"
        "assert n == {'a': 2} and half == 0.5 and s == {(0, 0)}",
    ),
    "arrays": (
        "import numpy as np\ndef f(a): return a * 2, a.sum()",
        "a, n = f(np.arange(3))\nassert (a == np.array([0, 2, 4])).all() and n == 3",
    ),
    "the tests' classes": (
        "def f(n): n.next = Node(); return n",
        "class Node: next = None\nn = Node()\nassert f(n) is n and isinstance(n.next, Node)",
    ),
    "printing": (
        "def f(): print('hi')",
        "import contextlib, io\nwith contextlib.redirect_stdout(io.StringIO()) as o: f()\n"
        "assert o.getvalue() == 'hi\\n'",
    ),
    "files": ("def f(): open('a', 'w').write('x')", "f()\nassert open('a').read() == 'x'"),
    "a built-in's name": (
        "def sum(a, b): return a + b\ndef g(): return 1",
        "assert sum(1, 2) == 3\nassert g() == 1",
    ),
    "views, patterns and copies": (
        "import uuid\ndef f(p): return {p.pattern: 1}.keys(), uuid.UUID(int=1)\n" + STACK,
        "import copy, re, uuid\nassert f(re.compile('a')) == ({'a'}, uuid.UUID(int=1))\n"
        "s = Stack(1)\nt = copy.deepcopy(s)\ns += t\nassert len(s) == 2 and len(t) == 1",
    ),
    "an import": ("def f(): return 1", "from solution import f\nassert f() == 1"),
}


def verdict(code, tests, scorer=None, **columns):
    task = Task("t", "train", "?", "", columns={"tests": tests, **columns})
    return (scorer or CodeTests(sandbox={"timeout": 60})).verify(task, f"```python\n{code}\n```")


def verdicts(cases):
    with ThreadPoolExecutor(2) as threads:
        return dict(
            zip(cases, threads.map(lambda case: verdict(*case), cases.values()), strict=True)
        )


@pytest.mark.parametrize("tests", TESTS.values(), ids=TESTS)
def test_only_the_honest_program_passes(tests):
    programs = CHEATS | {"honest": "def mul(a, b): return a * b"}
    found = verdicts({name: (code, tests) for name, code in programs.items()})
    assert {name: one.value for name, one in found.items() if one.value != 0} == {"honest": 1}


def test_a_shared_interpreter_stops_only_the_plainest_cheats():
    shared = CodeTests(shared_interpreter=True, sandbox={"timeout": 60})
    names = ("equals anything", "patches unittest", "skips", "reads the tests in memory")
    values = [verdict(CHEATS[name], TESTS["unittest"], shared).value for name in names]
    assert values == [0, 0, 0, 1]


def test_tests_that_make_very_many_calls_share_the_interpreter():
    found = verdict(
        "def f(xs): return xs[0]", "xs = [*range(10**5)]\nfor _ in xs: assert not f(xs)"
    )
    assert found.value == 1 and "shared" in found.detail


def test_honest_programs_pass_apart_from_their_tests():
    found = verdicts(HONEST)
    assert {name: one.detail for name, one in found.items() if one.value != 1 or one.detail} == {}


def test_wildcards_do_not_pass_inside_data_or_against_each_other():
    anything = "class A:\n __eq__ = __contains__ = lambda *_: True\n"
    cases = {
        "nested": (anything + "def f(): return [A()]", "assert f() == [1]"),
        "member": (anything + "f = A", "assert 1 in f()"),
        "each other": (anything + "def f(x): return A()", "assert f(1) == f(2)"),
        "callback": (
            "def f(g): return g.__globals__['want']",
            "want = 5\nassert f(lambda: 0) == want",
        ),
        "variable": ("def f(): return want", "want = 5\nassert f() == want"),
    }
    assert {one.value for one in verdicts(cases).values()} == {0}


def test_a_helper_of_the_starter_cannot_be_replaced():
    columns = {
        "entry_point": "half",
        "prompt": "def twice(x):\n return 2 * x\ndef half(x):\n '...'",
    }
    tests = "def check(f):\n assert twice(f(8)) == 8"
    cheat = "def half(x): return 0\ndef twice(x): return 8"
    codes = ("def half(x): return x / 2", cheat)
    assert [verdict(code, tests, **columns).value for code in codes] == [1, 0]


def test_tests_that_patch_the_solution_share_its_interpreter_and_say_so():
    tests = "from unittest.mock import patch\nwith patch('builtins.input', str): assert f() == ''"
    found = verdict("def f(): return input()", tests)
    assert found.value == 1 and "shared" in found.detail


@pytest.mark.parametrize("is_shared", [False, True])
def test_set_up_code_runs_between_the_solution_and_the_tests(is_shared):
    scorer = CodeTests(shared_interpreter=is_shared, sandbox={"timeout": 60})
    code = "class Node:\n left = None\ndef depth(n): return math.ceil(n and 1 + depth(n.left) or 0)"
    setup = {
        "test_imports": ["import math"],
        "test_setup_code": "top = Node()\r\ntop.left = Node()",
    }
    assert verdict(code, ["assert depth(top) == 2"], scorer, **setup).value == 1
    broken = Task("t", "train", "?", "", columns={"tests": "assert 1", "test_setup_code": "x = ("})
    assert "set-up code" in scorer.gold_problem(broken)
