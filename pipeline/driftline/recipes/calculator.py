"""The tool of calculator.yaml. The model reads the function's name, signature and docstring."""

import ast
import operator
from fractions import Fraction

_OPERATIONS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def calculate(expression: str) -> str:
    """Evaluate an arithmetic expression, such as "(310 + 25) * 4"."""
    value = _evaluate(ast.parse(expression.replace(",", "").strip(), mode="eval").body)
    return str(value if value.denominator == 1 else float(value))


def _evaluate(node: ast.expr) -> Fraction:
    """Walks the syntax tree, so that nothing the model writes is ever run as code."""
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATIONS:
            return Fraction(_OPERATIONS[type(sign)](_evaluate(left), _evaluate(right)))
    raise ValueError("only numbers, brackets and + - * / are allowed")
