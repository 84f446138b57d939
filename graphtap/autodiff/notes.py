"""What a user should know in order to read the gradients."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from graphtap.autodiff import flow
from graphtap.autodiff.steps import title
from graphtap.errors import listing
from graphtap.graph.builder import origin_of
from graphtap.graph.facts import DataType
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.names import public_name
from graphtap.graph.operators import is_quantised, is_quantised_op

QUANTISED = (
    "The model is quantised, so its gradients are straight-through estimates: rounding counts as "
    "the identity, and saturation as a clip."
)


class Notes:
    """Looks at the forward graph, so make it before the walk. Call it afterwards."""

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
        path = flow.Path(list(graph), sources, sinks)
        self._watched = flow.downstream((link for link in path.links if link.smooth), sources)
        relevant = flow.upstream(path.links, sinks)
        self._stops = [
            link.node
            for link in path.links
            if not link.smooth and link.source in self._watched and link.target in relevant
            # A test such as the one in `where(x > 0, x, 0)` loses nothing.
            if not (link.target.dtype == DataType.BOOL and link.source in path.values)
            if not is_quantised_op(link.node.op_type)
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
