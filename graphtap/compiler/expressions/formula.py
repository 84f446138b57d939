"""Prints a call as the formula that would make it, in the form that `text` reads back."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

# Past this length, the middle of a formula is left out. Shared parts can double it at every step.
_LONGEST = 400
_SMALL_ARRAY = 8
_ATOM, _UNARY = 9, 7
# The symbol of each operator, and how tightly it binds in Python.
BINARY = {
    "less": ("<", 1),
    "less_equal": ("<=", 1),
    "greater": (">", 1),
    "greater_equal": (">=", 1),
    "equal": ("==", 1),
    "not_equal": ("!=", 1),
    "bitwise_or": ("|", 2),
    "bitwise_xor": ("^", 3),
    "bitwise_and": ("&", 4),
    "add": ("+", 5),
    "subtract": ("-", 5),
    "multiply": ("*", 6),
    "divide": ("/", 6),
    "floor_divide": ("//", 6),
    "remainder": ("%", 6),
    "matmul": ("@", 6),
    "power": ("**", 8),
}
_PREFIX = {"negative": "-", "positive": "+", "invert": "~"}
# These are printed as methods of their first argument.
_METHODS = {
    *("all", "any", "argmax", "argmin", "cumsum", "max", "mean", "min", "prod", "std", "sum"),
    *("var", "astype", "reshape", "squeeze", "transpose"),
    *("cosine_similarity", "detach", "log_softmax", "op", "resize", "softmax"),
}
PLAIN_NAME = re.compile(r"[^\W\d]\w*(?:\.\w+)*")


class Formula(NamedTuple):
    """A formula's text, and how tightly its outermost operator binds."""

    text: str
    precedence: int = _ATOM

    def within(self, precedence: int) -> str:
        """The text, in brackets if it binds less tightly than its place needs."""
        return f"({self.text})" if self.precedence < precedence else self.text


def of_name(name: str) -> Formula:
    return Formula(name if PLAIN_NAME.fullmatch(name) else f"`{name}`")


def of_call(function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Formula:
    """The formula of a call whose operands are given as their formulas."""
    text, precedence = _written(function, args, kwargs)
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2 - 2]} … {text[1 - _LONGEST // 2 :]}"
    return Formula(text, precedence)


def _written(function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Formula:
    if function in BINARY and len(args) == 2:
        symbol, level = BINARY[function]
        # `**` groups from the right, and comparisons would chain.
        left = _value(args[0]).within(level + 1 if level in (1, 8) else level)
        right = _value(args[1]).within(_UNARY if level == 8 else level + 1)
        return Formula(f"{left} {symbol} {right}", level)
    first = _value(args[0]) if args else Formula("")
    if function in _PREFIX:
        return Formula(_PREFIX[function] + first.within(_UNARY), _UNARY)
    if function == "getitem":
        items = args[1] if type(args[1]) is tuple and args[1] else [args[1]]
        return Formula(f"{first.within(_ATOM)}[{', '.join(_value(i).text for i in items)}]")
    if function == "size":
        return Formula(f"{first.within(_ATOM)}.shape[{args[1]}]")
    as_method = function in _METHODS and bool(args) and isinstance(args[0], Formula)
    listed = [_value(arg).text for arg in (args[1:] if as_method else args)]
    listed += [f"{key}={_value(arg).text}" for key, arg in kwargs.items()]
    name = f"{first.within(_ATOM)}.{function}" if as_method else function
    return Formula(f"{name}({', '.join(listed)})")


def _value(x: Any) -> Formula:
    if isinstance(x, Formula):
        return x
    if isinstance(x, slice):
        parts = ["" if part is None else _value(part).text for part in (x.start, x.stop, x.step)]
        return Formula(":".join(parts if x.step is not None else parts[:2]))
    if isinstance(x, tuple | list):
        items = ", ".join(_value(item).text for item in x)
        comma = "," if len(x) == 1 else ""
        return Formula(f"[{items}]" if isinstance(x, list) else f"({items}{comma})")
    if isinstance(x, np.ndarray) and x.size > _SMALL_ARRAY:
        return Formula(f"<{x.dtype}[{','.join(map(str, x.shape))}]>")
    if isinstance(x, np.ndarray | np.generic):
        text = (
            str(x)
            if not x.ndim
            else np.array2string(np.asarray(x), separator=", ").replace("\n", "")
        )
    else:
        text = "..." if x is ... else repr(x.name if isinstance(x, np.dtype) else x)
    return Formula(text, _UNARY if text.startswith("-") else _ATOM)
