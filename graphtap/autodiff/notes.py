"""What a user should know in order to read the gradients."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from graphtap.autodiff import dependencies
from graphtap.autodiff.steps import title
from graphtap.errors import listing
from graphtap.graph.builder import STOP_IS_EXPECTED, origin_of
from graphtap.graph.facts import DataType
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.names import public_name
from graphtap.graph.operators import is_quantised, is_quantised_op

QUANTISED = (
    "The model is quantised, so its gradients are straight-through estimates: rounding counts as "
    "the identity, and saturation as a clip."
)


class GradientNotes:
    """Notes on quantisation and on stopped gradients.

    It reads the forward graph, so make it before the walk. Call it afterwards for the texts.
    """

    def __init__(
        self,
        graph: ir.Graph,
        selected: Collection[ir.Value],
        weights: Collection[ir.Value],
        sinks: Collection[ir.Value],
    ) -> None:
        self._quantised = is_quantised(graph)
        kind = kinds(graph)
        # Selecting everything also selects shape arithmetic, whose rounding is no news.
        data = [v for v in selected if kind[v] is Kind.DATA or v.is_initializer()]
        sources = [*data, *weights] or selected
        path = dependencies.GradientPath(list(graph), sources, sinks)
        self._watched = dependencies.downstream(
            (dep for dep in path.deps if dep.differentiable), sources
        )
        relevant = dependencies.upstream(path.deps, sinks)
        self._stops = [
            dep.node
            for dep in path.deps
            if not dep.differentiable and dep.source in self._watched and dep.target in relevant
            # A test such as the one in `where(x > 0, x, 0)` loses nothing.
            if not (dep.target.dtype == DataType.BOOL and dep.source in path.values)
            if not is_quantised_op(dep.node.op_type)
            if not dep.node.meta.get(STOP_IS_EXPECTED)
        ]

    def __call__(self, withheld: Sequence[tuple[ir.Node, ir.Value]]) -> list[str]:
        notes = [QUANTISED] if self._quantised else []
        if stops := dict.fromkeys(map(_place, self._stops)):
            notes.append(f"The gradient stops at {listing(stops, 4)}: no change passes back there.")
        inputs = (f"{public_name(v)!r} at {_place(n)}" for n, v in withheld if v in self._watched)
        if unsent := dict.fromkeys(inputs):
            notes.append(
                f"These inputs count as constants, and get no gradient there: {listing(unsent, 4)}."
            )
        return notes


def _place(node: ir.Node) -> str:
    return f"{title(node)} node {origin_of(node)!r}"
