"""Finds in a model the tensors that a `grad` argument names, or adds them as expressions."""

from __future__ import annotations

import re
from typing import Any

from graphtap.compiler.expressions.calls import CallNode
from graphtap.compiler.expressions.expression import Expression, without_total
from graphtap.compiler.expressions.extension import Expressions
from graphtap.compiler.names import ModelNames, is_symbol
from graphtap.compiler.objective import resolve_objective
from graphtap.compiler.selectors import MissingSelector
from graphtap.errors import GradientError, GraphtapError, InputError, NotFoundError, listing
from graphtap.graph import facts
from graphtap.graph.scores import holds_probabilities
from graphtap.graph.topology import inputs_of, name_of
from graphtap.plan import MeanSquaredError, Objective, Sum

_PURPOSE = "the objective"
# A name with one index, whose errors the objective's own reader explains best.
_INDEXED_NAME = re.compile(r"[\w./:*?\-]*\s*(\[([^\[\]]|\[[^\[\]]*\])*\]?)?\s*")


class ObjectiveFinder:
    """Resolves `grad` for one model, and adds to `notes`. With `expressions`, it takes those."""

    def __init__(
        self,
        names: ModelNames,
        expressions: Expressions | None = None,
        notes: list[str] | None = None,
    ) -> None:
        self._names, self._expressions = names, expressions
        self._notes = [] if notes is None else notes

    def objective(self, grad: Any) -> Objective:
        grad = self._names.pattern(grad) if is_symbol(grad) else grad
        if isinstance(grad, Expression):
            return Sum(self.scored_tensor(Expression(without_total(grad.tree))))

        def find(given: Any) -> str:
            # Text that is a whole objective is a name with an index before it is a formula.
            plain = isinstance(grad, str)
            name = self.scored_tensor(self._names.tensor(given, _PURPOSE) if plain else given)
            if given is None and _needs_classes(grad):
                self._mention_softmaxes(name)
            return name

        try:
            return resolve_objective(grad, self._names.outline.values, find)
        except MissingSelector:
            raise
        except (NotFoundError, InputError) as as_name:
            if not isinstance(grad, str) or self._expressions is None:
                raise
            try:
                tree = self._names.parse(grad)
            except GraphtapError as as_formula:
                raise (as_name if _INDEXED_NAME.fullmatch(grad) else as_formula) from None
        return self.objective(Expression(tree))

    def _mention_softmaxes(self, name: str) -> None:
        """Note any later output that holds probabilities: a detector's first is often its boxes."""
        outputs = self._names.source.standard.graph.outputs
        others = [name_of(value) for value in outputs if holds_probabilities(value)]
        if others and name not in others:
            self._notes.append(
                f"The objective reads the first output, {name!r}. If the classes are in "
                f"{listing(map(repr, others), 3)}, name it with `--grad`, or in the objective."
            )

    def scored_tensor(self, given: Any) -> str:
        """The tensor that an objective reads: by default, the first floating-point output."""
        outline = self._names.outline
        if given is None:
            floats = [v for v in outline.graph.outputs if facts.is_float(v) and facts.is_tensor(v)]
            # A classifier from scikit-learn puts its probabilities into maps.
            makers = (value.producer() for value in outline.graph.outputs)
            floats += [inputs_of(node)[0] for node in makers if node and node.op_type == "ZipMap"]
            if not floats:
                name = self._names.source.name
                raise GradientError(
                    f"{name} has no floating-point output. Name the tensor of scores."
                )
            return name_of(floats[0])
        if self._expressions is None:
            found: str | CallNode = self._names.tensor(given, _PURPOSE)
        else:
            found = self._names.resolve(given, _PURPOSE)
        if isinstance(found, CallNode) and self._expressions is not None:
            if found.dtype not in facts.FLOAT_TYPES:
                raise GradientError(f"`{found}` is not floating-point, so it has no gradient.")
            return self._expressions.add(found)
        source = self._names.source
        value = (outline.values.get(str(found)) or [source.values[str(found)]])[0]
        if not facts.is_float(value) or not facts.is_tensor(value):
            raise GradientError(f"{found!r} is not a floating-point tensor, so it has no gradient.")
        if value.graph not in (outline.graph, source.standard.graph):
            raise GradientError(
                f"{found!r} is inside a branch or loop, and an objective cannot be."
            )
        return str(found)


def _needs_classes(grad: Any) -> bool:
    return grad not in (True, MeanSquaredError) and not isinstance(grad, MeanSquaredError)
