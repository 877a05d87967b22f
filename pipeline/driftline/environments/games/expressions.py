"""Evaluates a rule about x, y and z on many triples at once. No text is ever run as code."""

import ast
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
_MAX_CHARACTERS = 300
_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide},
    **{ast.FloorDiv: np.floor_divide, ast.Mod: np.mod, ast.Pow: np.power},
    **{ast.USub: np.negative, ast.UAdd: np.positive, ast.Not: np.logical_not},
    **{ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal},
    **{ast.Eq: np.equal, ast.NotEq: np.not_equal, ast.And: np.logical_and, ast.Or: np.logical_or},
}
_OF_ONE: dict[str, Callable[..., Any]] = {"abs": np.abs, "floor": np.floor, "ceil": np.ceil}
_OF_SEVERAL: dict[str, Callable[..., Any]] = {"min": np.minimum, "max": np.maximum}


def holds(rule: str, triples: Values) -> NDArray[np.bool_]:
    """Whether the rule holds for each row. Raises ValueError if it is outside the grammar."""
    if len(rule) > _MAX_CHARACTERS:
        raise ValueError(f"it is longer than {_MAX_CHARACTERS} characters")
    try:
        tree = ast.parse(rule.strip(), mode="eval").body
    except (SyntaxError, MemoryError) as error:
        raise ValueError("it is not an expression") from error
    with np.errstate(all="ignore"):
        values = _value(tree, dict(zip("xyz", triples.T, strict=True)))
    return np.broadcast_to(np.nan_to_num(values) != 0, len(triples))


def _value(node: ast.expr, names: Mapping[str, Values]) -> Values:
    def apply(operator: ast.AST, *values: Any) -> Values:
        if type(operator) not in _OPERATORS:
            raise ValueError(f"it has `{ast.unparse(node)[:40]}`")
        return np.asarray(_OPERATORS[type(operator)](*values), np.float64)

    match node:
        case ast.Name(name) if name in names:
            return names[name]
        case ast.Constant(int() | float() as number):
            return np.asarray(float(number))
        case ast.UnaryOp(operator, operand):
            return apply(operator, _value(operand, names))
        case ast.BinOp(left, operator, right):
            return apply(operator, _value(left, names), _value(right, names))
        case ast.BoolOp(operator, operands):
            return reduce(lambda a, b: apply(operator, a, b), (_value(o, names) for o in operands))
        case ast.Compare(first, operators, others):
            sides = [_value(side, names) for side in (first, *others)]
            return reduce(np.multiply, map(apply, operators, sides, sides[1:]))
        case ast.Call(ast.Name(name), [argument], []) if name in _OF_ONE:
            return np.asarray(_OF_ONE[name](_value(argument, names)))
        case ast.Call(ast.Name(name), [_, _, *_] as arguments, []) if name in _OF_SEVERAL:
            return reduce(_OF_SEVERAL[name], (_value(argument, names) for argument in arguments))
    raise ValueError(f"it has `{ast.unparse(node)[:40]}`")
