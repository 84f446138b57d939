"""Turns the `grad` argument into an objective, for a graph or for a recording."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

from graphtap.errors import InputError
from graphtap.plan import Cotangents, CrossEntropy, MeanSquaredError, Objective, Sum, TopClass
from graphtap.plan import Index as Position

_LOSSES = (CrossEntropy, MeanSquaredError, TopClass)
_INT = r"\s*([-+]?[0-9]{1,18})\s*"
_MAYBE_INT = r"\s*([-+]?[0-9]{1,18})?\s*"


def resolve_objective(
    grad: Any, names: Container[str], find: Callable[[str | None], str]
) -> Objective:
    """The objective that `grad` describes, with an exact name for each pattern in it.

    `names` are the exact names of tensors. `find` gives the one tensor that a pattern stands for,
    or the default output for None. The result is itself a valid `grad`, unless it is `Cotangents`,
    whose tensors are in the order of the dict that was given.
    """
    if grad is True:
        return Sum(find(None))
    if any(grad is loss for loss in _LOSSES):
        grad = grad()
    if isinstance(grad, (*_LOSSES, Sum)):
        resolved: Objective = replace(grad, tensor=find(grad.tensor))
        return resolved
    if isinstance(grad, Mapping) and grad:
        return Cotangents(tuple(map(find, grad)))
    if not isinstance(grad, str):
        raise InputError(
            "grad is a tensor's name, an expression, True, a dict of cotangents, or one of "
            f"gt.CrossEntropy, gt.MeanSquaredError and gt.TopClass, not {grad!r:.80}."
        )
    # Names can hold brackets, so try the shortest index first.
    starts = [] if grad in names else [m.start() for m in re.finditer(r"\[", grad)]
    known = [i for i in starts[::-1] if grad[:i].rstrip() in names] or starts[:1]
    if known and grad.rstrip().endswith("]"):
        name, index = grad[: known[0]].rstrip(), grad.rstrip()[known[0] + 1 : -1]
        return Sum(find(name), parse_index(index))
    return Sum(find(grad))


def tensors_read(objective: Objective) -> tuple[str, ...]:
    """The names of the tensors that a resolved objective reads."""
    return objective.tensors if isinstance(objective, Cotangents) else (objective.tensor or "",)


def parse_index(text: str) -> tuple[Position, ...]:
    """`:, 281` as a tuple. The text is parsed, never evaluated."""
    items: list[Position] = []
    for part in re.split(r",(?![^\[]*\])", text.strip().removesuffix(",")):
        if re.fullmatch(_INT, part):
            items.append(int(part))
        elif match := re.fullmatch(f"{_MAYBE_INT}:{_MAYBE_INT}(?::{_MAYBE_INT})?", part):
            items.append(slice(*(None if n is None else int(n) for n in match.groups())))
        elif part.strip() == "..." and ... not in items:
            items.append(...)
        elif re.fullmatch(rf"\s*\[{_INT}(,{_INT})*\]\s*", part) and tuple not in map(type, items):
            items.append(tuple(map(int, part.strip()[1:-1].split(","))))
        else:
            raise InputError(
                f"cannot read {part.strip()!r} in the index [{text}]. An index holds numbers, "
                "slices, one `...` and one list, as in 'logits[:, 281]'."
            )
    if any(isinstance(item, slice) and item.step == 0 for item in items):
        raise InputError(f"a slice in the index [{text}] has a step of zero.")
    return tuple(items)
