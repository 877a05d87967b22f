"""The process that runs math-verify: one JSON question in, one JSON reply out, line by line."""

import json
import math
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import math_verify

_MEMORY_BYTES = 2 * 2**30
_SMALL = 1e-3
_NOISE = 1e-100
"""sympy evaluates a difference that is exactly 0 to a number below this."""


@lru_cache(maxsize=4096)
def _parse(answer: str) -> list[Any]:
    # Without delimiters, math-verify reads `2\sqrt{3}` as 2.
    return list(math_verify.parse(rf"\boxed{{{answer}}}", parsing_timeout=None))


def readable(gold: str) -> bool:
    return any(not isinstance(reading, str) for reading in _parse(gold))


def equal(gold: str, answer: str) -> bool:
    wanted, given = _parse(gold), _parse(answer)
    if not math_verify.verify(wanted, given, timeout_seconds=None, raise_on_error=True):
        return False
    # It rounds to six places, at which all small numbers are equal.
    first, second = wanted[0], given[0]
    if getattr(first, "is_number", False) and getattr(second, "is_number", False):
        with suppress(TypeError):
            size, gap = abs(complex(first)), abs(complex(first) - complex(second))
            return size > _SMALL or gap <= 1e-6 * size + _NOISE
    return True


def serve() -> None:
    questions: dict[str, Callable[..., bool]] = {"readable": readable, "equal": equal}
    with suppress(ValueError, OSError):  # macOS does not limit address space
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    replies, sys.stdout = sys.stdout, sys.stderr
    equal("x+1", "1+x")  # the parser builds its tables on first use
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        question, arguments, timeout = json.loads(line)
        # An unhandled alarm ends the process even if its parent is no longer there to kill it.
        signal.alarm(math.ceil(timeout) + 5)
        reply: bool | str
        try:
            reply = questions[question](*arguments)
        except Exception as error:
            reply = f"{type(error).__name__}: {str(error)[:200]}"
        signal.alarm(0)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve()
