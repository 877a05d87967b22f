"""The process that runs math-verify, and corrects it on equations and on very close numbers."""

from functools import lru_cache
from typing import Any

import math_verify
import sympy

from driftline.core.pool import serve

_DIGITS = 40
_EXACT, _ROUNDED = 1e-30, 1e-6
"""The relative gap up to which exact values are equal, and small decimals."""
_SMALL = 1e-3


@lru_cache(maxsize=4096)
def _parse(answer: str) -> list[Any]:
    # Without delimiters, math-verify reads `2\sqrt{3}` as 2.
    return list(math_verify.parse(rf"\boxed{{{answer}}}", parsing_timeout=None))


def reading(gold: str) -> str | None:
    """What math-verify makes of it, if anything."""
    return next((str(read) for read in _parse(gold) if not isinstance(read, str)), None)


def equal(gold: str, answer: str) -> bool:
    wanted, given = _parse(gold), _parse(answer)
    if not wanted or not given:
        return False
    first, second = wanted[0], given[0]
    if _is_a_curve(first) and _is_a_curve(second) and _are_multiples(first, second):
        return True
    if _is_a_curve(first) and not (
        first.lhs.is_Symbol or isinstance(second, sympy.Rel | sympy.And)
    ):
        return _is_a_name(first.lhs) and _agree(first.rhs, second, wanted=[first.rhs], given=given)
    return _agree(first, second, wanted=wanted, given=given)


def _agree(first: Any, second: Any, *, wanted: list[Any], given: list[Any]) -> bool:
    agrees = math_verify.verify(wanted, given, timeout_seconds=None, raise_on_error=True)
    return bool(agrees) and not _has_a_gap(first, second)


def _is_a_curve(read: Any) -> bool:
    """Whether it is an equation in several variables, such as that of a line or a plane."""
    is_scalar = isinstance(read, sympy.Eq) and all(isinstance(s, sympy.Expr) for s in read.args)
    return is_scalar and not read.has(sympy.MatrixBase) and len(read.free_symbols) > 1


def _is_a_name(side: Any) -> bool:
    """Such as f(x), dy/dx or AB, whose value alone may be given."""
    is_a_product = side.is_Mul and all(one.is_Symbol for one in side.args)
    return bool(side.is_Function or side.is_Derivative or is_a_product)


def _are_multiples(first: Any, second: Any) -> bool:
    # Without `doit`, the parser's unevaluated sums and products do not cancel.
    top, bottom = (sympy.nsimplify((e.lhs - e.rhs).doit(), rational=True) for e in (first, second))
    ratio = sympy.simplify(top / bottom)
    return bool(ratio.is_number and ratio.is_finite and not ratio.is_zero)


def _has_a_gap(first: Any, second: Any) -> bool:
    """Whether numbers in the same place differ. To math-verify, all tiny ones are equal."""
    ours, theirs = _numbers_in(first), _numbers_in(second)
    if len(ours) != len(theirs):
        return False
    return any(all(_differ(one, other) for other in theirs) for one in ours)


def _numbers_in(read: Any) -> list[Any]:
    if isinstance(read, sympy.Tuple | sympy.FiniteSet | sympy.Interval | sympy.Eq):
        return [number for part in read.args for number in _numbers_in(part)]
    is_plain = isinstance(read, sympy.Expr) and not read.has(sympy.UnevaluatedExpr)  # a percentage
    return [read] if is_plain and read.is_number else []


def _differ(first: Any, second: Any) -> bool:
    first, second = first.doit(), second.doit()
    if first.is_Rational and second.is_Rational:
        return bool(first != second)
    # Cancellation leaves a number without one significant digit, which stands for 0.
    values = (number.evalf(_DIGITS).as_real_imag() for number in (first, second))
    one, other = (
        sum(part * unit for part, unit in zip(parts, (1, sympy.I), strict=True) if _is_known(part))
        for parts in values
    )
    size, gap = max(abs(one), abs(other)), abs(one - other)
    if first.has(sympy.Float) or second.has(sympy.Float):
        return bool(size <= _SMALL and gap > _ROUNDED * size)
    return bool(gap > _EXACT * size)


def _is_known(part: Any) -> bool:
    return bool(part.is_Float and part.is_comparable and part._prec > 1)


if __name__ == "__main__":
    equal("x+1", "1+x")  # the parser builds its tables on first use
    serve(reading, equal)
