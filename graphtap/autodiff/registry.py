"""Gradient rules, and the view of a forward node that they are given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir

from graphtap.errors import GradientError
from graphtap.graph import facts
from graphtap.graph.builder import Builder, Tensor

RuleFunction = Callable[..., Tensor | Sequence[Tensor | None] | None]
F = TypeVar("F", bound=RuleFunction)


@dataclass(frozen=True)
class Op:
    """A forward node, as a rule sees it. Inputs and outputs that are left out are None."""

    b: Builder
    node: ir.Node
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor | None]
    wanted: Sequence[bool]

    @property
    def input(self) -> Tensor:
        """The first input."""
        return self[0]

    @property
    def output(self) -> Tensor:
        """The first output."""
        assert self.outputs[0] is not None
        return self.outputs[0]

    def __getitem__(self, index: int) -> Tensor:
        """A required input."""
        tensor = self.inputs[index]
        assert tensor is not None
        return tensor

    def optional(self, index: int) -> Tensor | None:
        """An input that may be left out."""
        return self.inputs[index] if index < len(self.inputs) else None

    def needs(self, index: int) -> bool:
        """Whether the gradient of an input is used. An unused one is pruned if it is built."""
        return index < len(self.wanted) and self.wanted[index]

    def attr(self, name: str, default: Any = None) -> Any:
        return facts.attribute(self.node, name, default)


@dataclass(frozen=True)
class Rule:
    """A registered gradient function. See `rule`."""

    function: RuleFunction
    broadcasts: bool

    @property
    def built_in(self) -> bool:
        return str(getattr(self.function, "__module__", "")).startswith("graphtap.")


RULES: dict[tuple[str, str], Rule] = {}
STAND_INS: dict[tuple[str, str], RuleFunction] = {}


def rule(
    op: str | Sequence[str], domain: str = "", *, broadcasts: bool = False
) -> Callable[[F], F]:
    """Register the gradient of an operator, in place of any that it has.

    The function takes the `Op`, then the gradient of each of the node's outputs. Where a node has
    several, those that are zero are None. It returns the gradient of the first input, or one for
    each input; None, or a list that ends early, makes an input count as a constant. With
    `broadcasts`, it may return them in the shape that the inputs were broadcast to.
    """
    keys = _keys(op, domain)

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(keys, Rule(function, broadcasts)))
        return function

    return register


def stand_in(op: str | Sequence[str], domain: str = "") -> Callable[[F], F]:
    """Register a function that builds an operator's outputs from operators that have rules."""

    def register(function: F) -> F:
        STAND_INS.update(dict.fromkeys(_keys(op, domain), function))
        return function

    return register


def _keys(op: str | Sequence[str], domain: str) -> list[tuple[str, str]]:
    names = list(op) if isinstance(op, list | tuple | set | frozenset) else [op]
    if not all(isinstance(name, str) for name in (*names, domain)):
        raise GradientError('a rule names its operator, as in `@gt.rule("Op", domain="my.ops")`.')
    return [("" if domain == "ai.onnx" else domain, str(name)) for name in names]
