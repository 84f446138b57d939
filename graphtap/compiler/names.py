"""Resolves what users write for a tensor: a name, a pattern, an expression or its text."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Container
from dataclasses import replace
from typing import Any

from graphtap.compiler.expressions import calls, formula, text
from graphtap.compiler.expressions.calls import CallNode
from graphtap.compiler.expressions.expression import Arithmetic, Expression, of_tensor
from graphtap.compiler.selectors import MissingSelector, is_selector, selected, with_selectors
from graphtap.errors import GraphtapError, InputError, NotFoundError, listing
from graphtap.formats.source import Source
from graphtap.graph.layers.outline import Layer, TensorInfo
from graphtap.graph.layers.selection import parameter_index, tensor_index

# Text of this form that is no valid expression was more likely meant as a name or a pattern.
_LIKE_A_PATTERN = re.compile(r"[\w./:*?\-]*")


class ModelNames:
    """The names of one model's tensors, weights, layers and nodes."""

    def __init__(self, source: Source) -> None:
        self.source, self.outline = source, source.outline
        self.index = tensor_index(self.outline, source.name)
        self.weights = parameter_index(self.outline, source.name)

    def __contains__(self, name: object) -> bool:
        outline = self.outline
        tables: list[Container[str]] = [outline.values, outline.parameters, *self.index.tables]
        return any(name in table for table in tables) or self._is_selector(name)

    def _is_selector(self, name: object) -> bool:
        """Whether a name is like `hidden_states.3`, and matches nothing of the model's own."""
        if not is_selector(name) or name in self.outline.values:
            return False
        try:
            self.index.find(str(name))
        except NotFoundError:
            return True
        return False

    def selectors(self, name: object) -> list[str]:
        """The tensors behind a name such as `hidden_states`. Empty for any other name."""
        return selected(self.source, str(name)) if self._is_selector(name) else []

    def pattern(self, given: Any) -> Any:
        """As `as_pattern`, but it refuses a symbol whose name several tensors have."""
        if is_symbol(given) and self.source.native is not None:
            repeated = self.source.native.symbol.repeated
            if unclear := [name for name in given.list_outputs() if name in repeated]:
                raise InputError(
                    f"several tensors of {self.source.name} are called {unclear[0]!r} in MXNet, so "
                    "a symbol cannot tell them apart. Use their names in `model.tensors`."
                )
        return as_pattern(given)

    def tensor(self, given: Any, purpose: str) -> str:
        """The one tensor, or weight, that a pattern stands for."""
        pattern = self.pattern(given)
        if isinstance(pattern, str) and pattern in self.outline.values:
            return pattern
        if isinstance(pattern, str) and pattern in self.outline.parameters:
            return self.outline.parameters[pattern].name
        found = self.selectors(pattern) or self.index.find(pattern)
        if len(found) > 1:
            raise InputError(
                f"{purpose} needs one tensor, and {pattern!r} stands for {listing(found)}."
            )
        return found[0]

    def expression(self, given: Any) -> Expression:
        """The expression for the one tensor that a pattern stands for."""
        if self._is_selector(given):
            return with_selectors(self.source, lambda source: _selector(source, given))
        name = self.tensor(given, "an expression")
        # The same name may be another tensor in the other branch of a merged decoder.
        outline = (self.source.loaded or self.source).outline
        values = outline.values.get(name)
        if values is None or values[0].graph is not outline.graph:
            raise InputError(
                f"{name!r} is inside a branch or loop, where only a function given as `patch` or "
                "`reduce` can read it."
            )
        tree = of_tensor(self.source, name).tree
        exact = isinstance(given, str) and given in self
        return Expression(replace(tree, formula=formula.of_name(given if exact else name)))

    def parse(self, given: str) -> CallNode:
        return text.parse(given, self, self.expression).tree

    def computed(self, given: Any, purpose: str) -> str | CallNode:
        """As `resolve`, but in text that is no exact name, `*` is first taken as a product."""
        if type(given) is str and "*" in given and given not in self:
            with contextlib.suppress(GraphtapError):
                return self.parse(given)
        return self.resolve(given, purpose)

    def resolve(self, given: Any, purpose: str) -> str | CallNode:
        """A tensor's exact name, or else the tree of an expression. Text is first a pattern."""
        if isinstance(given, Arithmetic):
            return given.tree
        try:
            return self.tensor(given, purpose)
        except MissingSelector:
            raise
        except NotFoundError as missing:
            try:
                return self.resolve(Expression(self.parse(given)), purpose)
            except GraphtapError as error:
                raise (missing if _LIKE_A_PATTERN.fullmatch(given) else error) from None


def _selector(source: Source, given: str) -> Expression:
    first, *rest = selected(source, given)
    if rest:
        raise InputError(f"an expression needs one tensor, such as {first!r}, and not {given!r}.")
    return of_tensor(source, first)


def is_symbol(given: Any) -> bool:
    """Whether `given` is a live MXNet symbol."""
    return hasattr(given, "list_outputs")


def as_pattern(given: Any) -> Any:
    """The name of a layer, tensor or weight of a model, or of a symbol. Anything else as it is."""
    if isinstance(given, Layer):
        return given.path
    if isinstance(given, TensorInfo):
        return given.name
    if isinstance(given, Expression) and given.tree.function == calls.TENSOR:
        return given.tree.name
    if is_symbol(given) and len(outputs := given.list_outputs()) == 1:
        return outputs[0]
    return given
