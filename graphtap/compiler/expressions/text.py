"""Reads an expression from text. The text is parsed, and never evaluated as Python.

It has Python's syntax, with the names of tensors as variables and NumPy's functions with or
without `np.`. A name that is no dotted identifier goes in backticks or quotes.
`placeholder("steer", (8, 1, 1))` declares one more input.
"""

from __future__ import annotations

import ast
import contextlib
import operator
import re
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np

from graphtap.compiler.expressions import expression
from graphtap.compiler.expressions.expression import Arithmetic, Expression
from graphtap.compiler.expressions.formula import PLAIN_NAME
from graphtap.compiler.expressions.functions import FUNCTIONS
from graphtap.compiler.expressions.functions.operands import ExpressionError
from graphtap.errors import GraphtapError, nearest

_LONGEST = 10_000
# The characters that an error shows on each side of its place.
_CONTEXT = 50
_PLACEHOLDER = re.compile(r"""\bplaceholder\s*\(\s*(?:name\s*=\s*)?(["'])(?P<name>.+?)\1""")
_UNQUOTED_PATH = re.compile(r"[\w.]+(?:/[\w.]+)+")
_TOKEN = re.compile(
    rf"""`(?P<quoted>[^`]*)`|"[^"]*"|'[^']*'|(?<![\w.])(?P<name>{PLAIN_NAME.pattern})"""
)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_TYPES = ("bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8")
_CONSTANTS: dict[str, Any] = {"pi": np.pi, "inf": np.inf, "nan": np.nan, "newaxis": None}
_CONSTANTS |= {name: np.dtype(name) for name in _TYPES}
_MODULES = re.compile(r"^(?:(?:np|numpy|gt)\.)?(?:linalg\.)?")
_SYNONYMS = {"abs": "absolute", "mod": "remainder", "pow": "power"}
_PROPERTIES = ("T", "mT", "shape", "size", "ndim", "dtype")
_METHODS = {n for n, x in vars(Expression).items() if callable(x) and not n.startswith("_")}
# The functions with an argument that is text. In any other place, text is a tensor's name.
_TEXT_ARGUMENTS = {"einsum": {0}, "op": {1}, "astype": {1}, "resize": {2}, "norm": {1}}


def parse(text: str, known: Container[str], find: Callable[[str], Expression]) -> Expression:
    """The expression that `text` spells. `find` gives the tensor for a name that is `known`."""
    parser = _Parser(text, known, find)
    try:
        result = parser.parse()
    except GraphtapError as error:
        raise type(error)(f"{error}{parser.quoting_hint()}{parser.pointer()}") from None
    except (SyntaxError, ValueError, RecursionError, MemoryError) as cause:
        why = cause.msg if isinstance(cause, SyntaxError) else str(cause) or "it is too deep"
        raise ExpressionError(
            f"cannot read the expression {text!r:.200}: {why}. A name with characters other than "
            f"letters, digits, `_` and `.` goes in backticks or quotes.{parser.pointer()}"
        ) from None
    except (TypeError, ArithmeticError, LookupError) as cause:
        raise ExpressionError(
            f"cannot read the expression {text!r:.200}: {cause}.{parser.pointer()}"
        ) from None
    if not isinstance(result, Arithmetic):
        raise ExpressionError(f"the expression {text!r:.200} reads no tensor.")
    return Expression(result.tree)


def placeholder_names(text: str) -> list[str]:
    """The names of the placeholders that a text declares. No model is needed to find them."""
    return [match["name"] for match in _PLACEHOLDER.finditer(text)]


class _Parser:
    def __init__(self, text: str, known: Container[str], find: Callable[[str], Expression]) -> None:
        self._text, self._known, self._find = text.strip(), known, find
        self._names: dict[str, str] = {}
        # The text as Python, and for each of its characters the part of the text behind it.
        self._code = ""
        self._origins: list[tuple[int, int]] = []
        # The start and the end, in the code, of the innermost part that failed.
        self._fault: tuple[int, int] | None = None

    def parse(self) -> Any:
        if len(self._text) > _LONGEST:
            raise ValueError(f"it is longer than {_LONGEST:,} characters")
        self._translate()
        try:
            tree = ast.parse(self._code, mode="eval")
        except SyntaxError as error:
            # Python gives no place if the text ends too early.
            start = min(error.offset or len(self._code), len(self._code)) - 1
            self._fault = start, start + 1
            raise
        return self._operand(tree.body)

    def _translate(self) -> None:
        """Write the text as one line of Python."""
        parts, done = [], 0
        for match in _TOKEN.finditer(self._text):
            if (variable := self._variable(match)) != match[0]:
                parts += [self._text[done : match.start()], variable]
                self._origins += [(i, i + 1) for i in range(done, match.start())]
                self._origins += [match.span()] * len(variable)
                done = match.end()
        self._origins += [(i, i + 1) for i in range(done, len(self._text))]
        self._code = re.sub(r"[\r\n]", " ", "".join([*parts, self._text[done:]]))

    def _failed_part(self) -> tuple[int, int]:
        """Its start and end in the text; the whole text's, if no part is known."""
        if self._fault is None or not self._origins:
            return 0, len(self._text)
        return self._origins[self._fault[0]][0], self._origins[self._fault[1] - 1][1]

    def quoting_hint(self) -> str:
        """A further line for an error, if the part that failed may be a piece of a path."""
        start, end = self._failed_part()
        for path in _UNQUOTED_PATH.finditer(self._text):
            if path.start() <= start and end <= path.end():
                return f"\nA slash divides. If it is part of a name, use backticks: `{path[0]}`."
        return ""

    def pointer(self) -> str:
        """Two further lines for an error: the text, and carets below the part that failed."""
        start, end = self._failed_part()
        if end - start == len(self._text):
            return ""
        first, end = max(start - _CONTEXT, 0), min(end, start + _CONTEXT)
        line = "".join(c if c.isprintable() else " " for c in self._text[first : end + _CONTEXT])
        line = f"…{line[1:]}" if first else line
        line += "…" if end + _CONTEXT < len(self._text) else ""
        return f"\n    {line}\n    {' ' * (start - first)}{'^' * (end - start)}"

    @contextlib.contextmanager
    def _reading(self, node: ast.expr) -> Iterator[None]:
        """A context that records the node as the place of an error, unless a part of it is."""
        try:
            yield
        except Exception:
            if self._fault is None:
                # A node's offsets count bytes.
                code, offsets = self._code.encode(), (node.col_offset, node.end_col_offset)
                start, end = (len(code[:offset].decode()) for offset in offsets)
                self._fault = start, end
            raise

    def _variable(self, match: re.Match[str]) -> str:
        """A Python variable in place of a tensor's name, which may be `layer1.0` or `in`."""
        name, rest = match["quoted"], ""
        if match["name"] is not None:
            after = match.string[match.end() :].lstrip()
            if after.startswith("=") and not after.startswith("=="):
                return match[0]
            # The last part before a bracket is a function or a method.
            parts = match["name"].split(".")
            most = len(parts) - 1 if after.startswith("(") else len(parts)
            prefixes = (".".join(parts[:count]) for count in range(most, 0, -1))
            name = next((prefix for prefix in prefixes if prefix in self._known), None)
            if name is None and any(part.isdecimal() for part in parts):
                name = ".".join(parts[:most])
            rest = match["name"][len(name or "") :]
        if name is None:
            return match[0]
        variable = f"_tensor_{len(self._names)}_"
        self._names[variable] = name
        return variable + rest

    def _operand(self, node: ast.expr) -> Any:
        """A value in a place where text stands for the tensor of that name."""
        with self._reading(node):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                return self._find(node.value)
            return self._value(node)

    def _plain(self, node: ast.expr) -> Any:
        """A value in a place where all text stays text, as in a placeholder's shape."""
        if isinstance(node, ast.Tuple | ast.List):
            return tuple(map(self._plain, node.elts))
        return self._value(node)

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value) if not isinstance(value, bytes | complex):
                return value
            case ast.Name(name) if name in self._names:
                return self._find(self._names[name])
            case ast.Tuple(items) | ast.List(items):
                values = [self._operand(item) for item in items]
                return tuple(values) if isinstance(node, ast.Tuple) else values
            case ast.Slice(lower, upper, step):
                return slice(*(part and self._operand(part) for part in (lower, upper, step)))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return self._computed(op, operand)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                type(op) in _OPERATORS
            ):
                return self._computed(op, left, right)
            case ast.Subscript(value, ast.Constant(str(name))) if self._dotted(value) == "model":
                return self._find(name)
            case ast.Subscript(value, index):
                return self._operand(value)[self._operand(index)]
            case ast.Call(function, args, keywords):
                return self._call(function, args, keywords)
            case ast.Attribute(value, name) if name in _PROPERTIES:
                return getattr(self._tensor(value), name)
            case ast.Name() | ast.Attribute() if (dotted := self._dotted(node)) is not None:
                plain = _MODULES.sub("", dotted)
                return _CONSTANTS[plain] if plain in _CONSTANTS else self._find(dotted)
        raise ValueError(f"an expression cannot hold `{self._shown(node)}`")

    def _computed(self, op: ast.AST, *nodes: ast.expr) -> Any:
        values = [self._operand(node) for node in nodes]
        if any(isinstance(value, Arithmetic) for value in values):
            return _OPERATORS[type(op)](*values)
        if not all(isinstance(value, int | float) for value in values):
            raise ValueError("only tensors and numbers take operators")
        # Python's own power of integers could fill the memory.
        floats = isinstance(op, ast.Pow) and abs(values[1]) > 64
        result = _OPERATORS[type(op)](*(map(float, values) if floats else values))
        return float(result) if isinstance(result, int) and abs(result) > 2**64 else result

    def _tensor(self, node: ast.expr) -> Expression:
        value = self._operand(node)
        if not isinstance(value, Arithmetic):
            raise ValueError(f"`{self._shown(node)}` is not a tensor")
        return Expression(value.tree)

    def _dotted(self, node: ast.expr) -> str | None:
        """A name such as `np.linalg.norm`, if the node is one."""
        if isinstance(node, ast.Attribute):
            before = self._dotted(node.value)
            return before and f"{before}.{node.attr}"
        return self._names.get(node.id, node.id) if isinstance(node, ast.Name) else None

    def _call(self, function: ast.expr, nodes: list[ast.expr], keywords: list[ast.keyword]) -> Any:
        name = _MODULES.sub("", self._dotted(function) or ".")
        if name == "placeholder":
            options = {str(keyword.arg): self._plain(keyword.value) for keyword in keywords}
            return expression.placeholder(*map(self._plain, nodes), **options)
        if "." in name and isinstance(function, ast.Attribute):
            name, nodes, is_method = function.attr, [function.value, *nodes], True
        else:
            name = _SYNONYMS.get(name, name)
            is_method = name not in FUNCTIONS or name in ("op", "resize")
        if name not in (_METHODS if is_method else FUNCTIONS) or name in ("getitem", "size"):
            known = sorted({*FUNCTIONS, *_METHODS, "placeholder"} - {"getitem", "size"})
            raise ExpressionError(f"an expression has no function {name!r}. {nearest(name, known)}")
        if any(keyword.arg is None for keyword in keywords) or not nodes:
            raise ValueError(f"{name} takes a tensor, and no `**`")
        texts = _TEXT_ARGUMENTS.get(name, ())
        args = [(self._value if i in texts else self._operand)(n) for i, n in enumerate(nodes)]
        kwargs = {str(keyword.arg): self._value(keyword.value) for keyword in keywords}
        if is_method:
            if not isinstance(args[0], Arithmetic):
                raise ValueError(f"`{self._shown(nodes[0])}` is not a tensor")
            return getattr(Expression(args[0].tree), name)(*args[1:], **kwargs)
        if name in ("grad", "jacobian"):
            return getattr(expression, name)(*args, **kwargs)
        if all(isinstance(arg, int | float) for arg in args) and hasattr(np, name):
            # A function of numbers, as in `sqrt(64)`, is a number that takes a tensor's type.
            tree = expression.call(name, *args, **kwargs).tree
            if tree.is_number:
                return getattr(np, name)(*args).item()
        return expression.call(name, *args, **kwargs)

    def _shown(self, node: ast.expr) -> str:
        return re.sub(r"_tensor_\d+_", lambda m: self._names.get(m[0], m[0]), ast.unparse(node))[
            :80
        ]
