"""Symbolic sizes: integer polynomials over a model's dynamic dimensions.

Two sizes compare equal only if they are equal on every run, so equality is a proof.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

# Nested expressions can double in length at every node. Past this, a size is just unknown.
_LONGEST_TEXT = 300
_serial = itertools.count()


@dataclass(frozen=True, order=True)
class _Atom:
    """A factor that cannot be taken apart. It is never negative."""

    text: str
    kind: str
    args: tuple[Dim, ...] = field(default=(), compare=False)


_Monomial: TypeAlias = tuple[_Atom, ...]


@dataclass(frozen=True, repr=False)
class Sym:
    """A symbolic size: a polynomial over dynamic dimensions."""

    terms: tuple[tuple[_Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _collect([*self.terms, *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        return _collect(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms
            for right, b in _terms(other)
        )

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        parts = []
        for atoms, count in sorted(self.terms, key=lambda term: not term[0]):
            factors = [atom.text for atom in atoms]
            if abs(count) != 1 or not factors:
                factors.insert(0, str(abs(count)))
            parts.append(("- " if count < 0 else "+ ") + "*".join(factors))
        return " ".join(parts).removeprefix("+ ")


Dim: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Dim, ...]


def _terms(dim: Dim) -> tuple[tuple[_Monomial, int], ...]:
    return dim.terms if isinstance(dim, Sym) else (((), int(dim)),)


def _collect(terms: Iterable[tuple[_Monomial, int]]) -> Dim:
    total: dict[_Monomial, int] = {}
    for atoms, count in terms:
        total[atoms] = total.get(atoms, 0) + count
    kept = sorted(item for item in total.items() if item[1])
    if not any(atoms for atoms, _ in kept):
        return total.get((), 0)
    if len(kept) > 16 or any(len(atoms) > 16 for atoms, _ in kept):
        # Such a size could be negative, which no single atom is.
        return unknown() - unknown()
    return Sym(tuple(kept))


def _atom(kind: str, text: str, *args: Dim) -> Sym:
    if args and len(text) > _LONGEST_TEXT:
        return unknown()
    return Sym((((_Atom(text, kind, args),), 1),))


def _call(kind: str, *args: Dim) -> Sym:
    ordered = sorted(args, key=str)
    return _atom(kind, f"{kind}({', '.join(map(str, ordered))})", *ordered)


def _arguments(dim: Dim, kind: str) -> tuple[Dim, ...]:
    """The arguments of `dim` if it is exactly one call of `kind`."""
    match _terms(dim):
        case [([atom], 1)] if atom.kind == kind:
            return atom.args
    return ()


def symbol(name: str) -> Sym:
    """The dynamic dimension that a model calls `name`."""
    return _atom("symbol", name)


def unknown() -> Sym:
    """A size that equals no other."""
    return _atom("unknown", f"?{next(_serial)}")


def symbols(dim: Dim) -> set[str]:
    """The names that `dim` depends on. Those of unknown sizes start with `?`."""
    found: set[str] = set()
    for atoms, _ in _terms(dim):
        for atom in atoms:
            found.update(*(map(symbols, atom.args) if atom.args else [{atom.text}]))
    return found


def shown(dim: Dim) -> int | str | None:
    """A size as users see it: a number, a formula, or None where it is unknown."""
    if isinstance(dim, int):
        return dim
    return None if any(name.startswith("?") for name in symbols(dim)) else str(dim)


def never_negative(dim: Dim) -> bool:
    return all(count >= 0 for _, count in _terms(dim))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def divide_exactly(a: Dim, b: Dim) -> Dim | None:
    """`a / b` where `b` is one term that divides every term of `a`."""
    if a == b != 0:
        return 1
    if len(_terms(b)) != 1 or b == 0:
        return None
    ((divisors, by),) = _terms(b)
    terms = []
    for atoms, count in _terms(a):
        left = Counter(atoms)
        left.subtract(divisors)
        if count % by or min(left.values(), default=0) < 0:
            return None
        terms.append((tuple(sorted(left.elements())), count // by))
    return _collect(terms)


def floor_divide(a: Dim, b: Dim) -> Dim:
    """`a // b` for a positive `b`."""
    if isinstance(b, Sym) or b <= 0:
        exact = divide_exactly(a, b)
        return unknown() if exact is None else exact
    whole = _collect((atoms, count // b) for atoms, count in _terms(a))
    rest = _collect((atoms, count % b) for atoms, count in _terms(a))
    if isinstance(rest, int):
        return whole
    offset = dict(rest.terms).get((), 0)
    match _arguments(rest - offset, "//"):
        case (inner, int(by)):
            # Or a size would nest once more at every stride.
            return whole + floor_divide(inner + offset * by, by * b)
    return whole + _atom("//", f"(({rest})//{b})", rest, b)


def maximum(a: Dim, b: Dim) -> Dim:
    """The larger of two sizes, of which one is never negative."""
    if never_negative(a - b):
        return a
    return b if never_negative(b - a) else _call("max", a, b)


def minimum(a: Dim, b: Dim) -> Dim:
    """The smaller of two sizes that are never negative."""
    if never_negative(a - b):
        return b
    return a if never_negative(b - a) else _call("min", a, b)


def _is_capped(capped: Dim, dim: Dim) -> bool:
    """Whether `capped` is `min(dim, n)` with n > 1, as a slice of a table of positions is."""
    others = [arg for arg in _arguments(capped, "min") if arg != dim]
    return len(others) == 1 and isinstance(others[0], int) and others[0] > 1


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two axes broadcast to, if they do."""
    if a == b or b == 1 or _is_capped(b, a):
        return a
    if a == 1 or _is_capped(a, b):
        return b
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    return _call("either", *{*(_arguments(a, "either") or [a]), *(_arguments(b, "either") or [b])})


def without(result: Dim, operand: Dim) -> Dim:
    """The size that `operand` was broadcast against to give `result`, as far as that is known."""
    others = [size for size in _arguments(result, "either") if size != operand]
    return others[0] if others else result


def unstretched(operand: Dim, result: Dim) -> bool:
    """Whether an axis that was broadcast to `result` provably had that size already."""
    fixed = isinstance(operand, int) and operand != 1
    return operand == result or fixed or _is_capped(operand, result)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            result[axis] = broadcast(result[axis], shape[axis])
    return tuple(result)


def evaluate(dim: Dim, sizes: Mapping[str, int], default: int = 1) -> int:
    """The value of `dim`, given those of its symbols; `default` stands for the missing ones."""

    def value(atom: _Atom) -> int:
        if not atom.args:
            return sizes.get(atom.text, default)
        args = [evaluate(arg, sizes, default) for arg in atom.args]
        if atom.kind == "//":
            return args[0] // args[1]
        if atom.kind == "either":
            return next((arg for arg in args if arg != 1), 1)
        return min(args) if atom.kind == "min" else max(args)

    return sum(count * math.prod(map(value, atoms)) for atoms, count in _terms(dim))


def declarable(dim: Dim) -> int | str | None:
    """A size as a graph input can declare it: a number or a name, and None for a formula."""
    return shown(dim) if isinstance(dim, int) or symbols(dim) == {str(dim)} else None
