"""Einsum. The gradient of an operand is another Einsum, of the gradient and the other operands."""

from __future__ import annotations

import functools
import string

from graphtap.autodiff.broadcasting import unbroadcast
from graphtap.autodiff.helpers.positions import spread
from graphtap.autodiff.registry import Op, rule
from graphtap.errors import GradientError
from graphtap.graph.builder import Tensor
from graphtap.graph.operators import einsum_subscripts

# In the subscripts of this module, one dot stands for the ellipsis.
_Operand = tuple[str, Tensor]


@rule("Einsum")
def einsum(op: Op, grad: Tensor) -> list[Tensor | None]:
    operands, result = einsum_subscripts(op.node)
    terms = [(subscripts, op[i]) for i, subscripts in enumerate(operands)]
    return [
        _to_operand(*term, [(result, grad), *terms[:i], *terms[i + 1 :]]) if op.needs(i) else None
        for i, term in enumerate(terms)
    ]


def _to_operand(subscripts: str, x: Tensor, others: list[_Operand]) -> Tensor:
    subscripts, diagonals = _without_repeats(subscripts, x, others)
    letters = subscripts.replace(".", "")
    if "." in subscripts[1:]:
        # Broadcasting lines axes up from the end, so the ellipsis has to come first.
        moved = _contract([(subscripts, x)], f".{letters}")
        grad = _to_operand(f".{letters}", moved, others + diagonals)
        return _contract([(f".{letters}", grad)], subscripts)
    seen = "".join(text for text, _ in others + diagonals)
    grad = _contract(others + diagonals, "".join(c for c in f".{letters}" if c in seen))
    # The gradient is the same all along an axis that was summed with nothing else on it.
    if summed := [i - len(letters) for i, c in enumerate(letters) if c not in seen]:
        grad = grad.unsqueeze(summed)
    return unbroadcast(spread(grad, x), x)


def _without_repeats(
    subscripts: str, x: Tensor, others: list[_Operand]
) -> tuple[str, list[_Operand]]:
    """Give each repeated letter a new name, and tie the two with an identity matrix."""
    used = subscripts + "".join(text for text, _ in others)
    spare = [c for c in string.ascii_letters if c not in used]
    renamed, diagonals = "", []
    for i, letter in enumerate(subscripts):
        if letter not in renamed:
            renamed += letter
            continue
        if not spare:
            raise GradientError("an Einsum uses all 52 letters, and its gradient needs another.")
        renamed += spare.pop(0)
        places = x.b.arange(x.size(i - len(subscripts) if "." in subscripts[:i] else i))
        diagonals.append((letter + renamed[-1], places.unsqueeze(1).equal(places).cast(x.dtype)))
    return renamed, diagonals


def _contract(terms: list[_Operand], result: str) -> Tensor:
    # The runtime cannot parse the empty subscripts of a scalar.
    arrays = [term for term in terms if term[0]]
    factors = [x for text, x in terms if not text]
    if arrays:
        equation = f"{','.join(text for text, _ in arrays)}->{result}".replace(".", "...")
        factors.append(arrays[0][1].b.op("Einsum", *(x for _, x in arrays), equation=equation))
    return functools.reduce(Tensor.__mul__, factors)
