"""Gradient rules, and the view of a forward node that they are given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir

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
        """An input that must be there."""
        tensor = self.inputs[index]
        assert tensor is not None
        return tensor

    def optional(self, index: int) -> Tensor | None:
        """An input that may be left out."""
        return self.inputs[index] if index < len(self.inputs) else None

    def needs(self, index: int) -> bool:
        """Whether the gradient of an input is used. One that is not is pruned if it is built."""
        return index < len(self.wanted) and self.wanted[index]

    def attr(self, name: str, default: Any = None) -> Any:
        return facts.attribute(self.node, name, default)


@dataclass(frozen=True)
class Rule:
    function: RuleFunction
    broadcasts: bool


RULES: dict[tuple[str, str], Rule] = {}


def rule(
    op: str | Sequence[str], domain: str = "", *, broadcasts: bool = False
) -> Callable[[F], F]:
    """Register the gradient of an operator, in place of any that it has.

    The function takes the `Op`, then the gradient of each of the node's outputs. Where a node has
    several, those that are zero are None. It returns the gradient of the first input, or one for
    each input; None, or a list that ends early, means zero. With `broadcasts`, it may return them
    in the shape that the inputs were broadcast to.
    """

    def register(function: F) -> F:
        for name in [op] if isinstance(op, str) else op:
            RULES["" if domain == "ai.onnx" else domain, name] = Rule(function, broadcasts)
        return function

    return register
