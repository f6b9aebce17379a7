"""A calculator, as a tool and as an environment in plain text. It parses arithmetic, and runs no code."""

import ast
import operator
import re
from fractions import Fraction
from typing import Any

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_SPELLINGS = str.maketrans("×x·÷−", "***/-")
_LONGEST = 200  # characters. With no powers, that also bounds the result
_CALL = re.compile(r"calc\((.*)\)")


def calculator(expression: str) -> str:
    """Work out arithmetic exactly.

    Args:
        expression: Numbers, brackets and + - * /, as in (17 + 4) * 3.
    """
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", str(expression)).translate(_SPELLINGS).strip()
    if len(text) > _LONGEST:
        raise ValueError(f"the expression has over {_LONGEST} characters")
    try:
        if not re.fullmatch(r"[\d\s.+\-*/()]*", text, re.ASCII):
            raise SyntaxError
        value = _value(ast.parse(re.sub(r"(?<![\d.])0+(?=\d)", "", " ".join(text.split())), mode="eval").body)
    except SyntaxError:
        raise ValueError("only numbers, brackets and + - * / are allowed") from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int(number) | float(number)):
            return Fraction(str(number))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    raise SyntaxError


class CalculatorEnvironment:
    """Answers a turn that holds `calc(17 * 3)` with the result. Any other turn ends the episode."""

    def step(self, text: str) -> str | None:
        if not (call := _CALL.search(text)):
            return None
        try:
            return f"Result: {calculator(call[1])}"
        except ValueError as error:
            return f"Error: {error}."
