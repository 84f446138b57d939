"""Computes the rows of weights' gradients, after the ordinary walk."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import onnx_ir as ir

from graphtap.autodiff import algebra, steps
from graphtap.autodiff.dependencies import GradientPath, downstream, upstream
from graphtap.autodiff.function_rules import ports
from graphtap.autodiff.helpers.sizes import Size
from graphtap.autodiff.per_sample.layers import LAYER_ROWS, Meeting
from graphtap.autodiff.per_sample.splitting import only_sample
from graphtap.autodiff.per_sample.tracing import Combined, SampleAxis, SampleTrace
from graphtap.autodiff.registry import RULES
from graphtap.autodiff.steps import Sent
from graphtap.autodiff.walk import Walk
from graphtap.errors import GradientError
from graphtap.graph import facts, operators, topology
from graphtap.graph.builder import Builder, Tensor, origin_of
from graphtap.graph.names import public_name
from graphtap.plan import EXPRESSION


class PerSample:
    """The per-sample gradients of `weights`. Make it before the walk, and call it afterwards.

    `ends` are the tensors that the objective reads, and `adds_ends` says that it is linear in them.
    `likely` is as for `SampleTrace`, and has the model's inputs first.
    """

    def __init__(
        self,
        b: Builder,
        forward: Sequence[ir.Node],
        weights: Collection[ir.Value],
        ends: Collection[ir.Value],
        likely: Mapping[str, int],
        adds_ends: bool,
    ) -> None:
        self._b, self._weights = b, weights
        self._path = path = GradientPath(forward, weights, ends)
        self._count = _sample_count(b, likely, upstream(path.deps, ends))
        self._is_single = isinstance(self._count, int) and self._count == 1
        self._nodes = [] if self._is_single else [node for node in forward if node in path.nodes]
        self._trace = SampleTrace(b.root, likely, downstream(path.deps, weights))
        for end in () if self._is_single else path.values.intersection(ends):
            self._check_end(end, adds_ends)

    @property
    def needed(self) -> list[ir.Value]:
        """The tensors whose gradient the walk must compute, where a shortcut might skip it."""
        meetings = (node for node in self._nodes if self._shared_inputs(node))
        return [y for node in meetings for y in ports(node)[1] if y is not None and self._trace[y]]

    def __call__(self, walk: Walk) -> dict[ir.Value, ir.Value]:
        b = self._b
        if self._is_single:
            return {w: b[walk.gradient_of(w)].unsqueeze(0).value for w in self._weights}
        terms: dict[ir.Value, list[Tensor]] = defaultdict(list)
        for node in reversed(self._nodes):
            with b.naming(f"per_sample/{node.name}"):
                for x, rows in self._send_back(node, walk, terms):
                    terms[x].append(self._shaped(rows, b[x]))
        with b.naming("per_sample"):
            totals = {w: algebra.total(terms[w]) for w in self._weights}
            return {
                w: (b[w].like(0).expand([self._count, b[w].shape]) if rows is None else rows).value
                for w, rows in totals.items()
            }

    def _check_end(self, end: ir.Value, adds_ends: bool) -> None:
        samples = self._trace[end]
        if samples is None:
            raise GradientError(
                f"per_sample needs an objective with an axis of samples, and {public_name(end)!r} "
                "shows none. Choose another objective, or leave out per_sample."
            )
        if isinstance(samples, Combined) and not (samples.is_sum and adds_ends):
            origin = origin_of(samples.node)
            if origin.startswith(EXPRESSION):
                raise GradientError(
                    f"per_sample needs the samples kept apart, and "
                    f"`{origin.removeprefix(EXPRESSION)}` may combine them. Keep the axis of "
                    "samples in the expression: an objective is summed in any case."
                )
            raise GradientError(
                f"per_sample needs the samples kept apart, and {steps.title(samples.node)} node "
                f"{origin!r} may combine them. Choose an objective before it, or leave out "
                "per_sample and run one sample at a time."
            )

    def _shared_inputs(self, node: ir.Node) -> list[ir.Value]:
        """What a node reads that has a gradient, and no samples."""
        read = topology.reads(node) if topology.subgraphs(node) else ports(node)[0]
        live = (x for x in dict.fromkeys(read) if x is not None and x in self._path.values)
        return [x for x in live if self._trace[x] is None]

    def _send_back(self, node: ir.Node, walk: Walk, terms: Mapping[ir.Value, list[Tensor]]) -> Sent:
        """The rows that a node sends to its shared inputs."""
        if not (shared := self._shared_inputs(node)):
            return []
        if not all(map(facts.is_tensor, shared)):
            raise GradientError(
                f"per_sample cannot follow weights through the sequence that {steps.title(node)} "
                f"node {origin_of(node)!r} reads. Leave them out of grad_parameters."
            )
        grads: dict[ir.Value, tuple[Tensor, SampleAxis]] = {}
        rows: dict[ir.Value, Tensor] = {}
        for y in filter(None, ports(node)[1]):
            if isinstance(at := self._trace[y], SampleAxis) and y in walk.gradients:
                grads[y] = walk.gradients[y].total, at
            elif (total := algebra.total(terms.get(y, ()))) is not None:
                rows[y] = total
        if not grads and not rows:
            return []

        def seeds(i: Tensor) -> Sent:
            own = [(y, only_sample(grad, at, self._count, i)) for y, (grad, at) in grads.items()]
            return own + [(y, each.op("Gather", i)) for y, each in rows.items()]

        found = None
        rule, y = RULES.get((node.domain, node.op_type)), node.outputs[0]
        if rule and rule.built_in and [*grads, *rows] == [y] and all(map(facts.is_float, shared)):
            found = _moved(node, rows[y]) if rows else self._of_layer(node, shared, *grads[y])
        return self._in_a_loop(node, shared, seeds) if found is None else found

    def _of_layer(
        self, node: ir.Node, shared: Collection[ir.Value], grad: Tensor, at: SampleAxis
    ) -> Sent | None:
        if node.op_type not in LAYER_ROWS or node.domain:
            return None
        inputs_at = [
            s if isinstance(s := self._trace[x], SampleAxis) else None for x in node.inputs
        ]
        op = steps.op_of(self._b, node, shared)
        meeting = Meeting(op, grad, at, inputs_at, self._count, self._path.nodes)
        return LAYER_ROWS[node.op_type](meeting)

    def _in_a_loop(
        self, node: ir.Node, shared: Sequence[ir.Value], seeds: Callable[[Tensor], Sent]
    ) -> Sent:
        """Any node: its ordinary step, once for each sample's part of its outputs' gradients."""
        b = self._b

        def of_sample(i: Tensor) -> list[Tensor]:
            given = [(y, algebra.conform(grad, b[y])) for y, grad in seeds(i)]
            found = Walk(b, {}).run([node], shared, given)
            return [found[x] if x in found else algebra.zeros_like(b[x]) for x in shared]

        return list(zip(shared, b.loop(self._count, [], of_sample), strict=True))

    def _shaped(self, rows: Tensor, x: Tensor) -> Tensor:
        rows = rows.cast(x.dtype) if facts.is_float(x.value) else rows
        fits = rows.dims is not None and rows.dims[1:] == x.dims
        return rows if fits else rows.reshape([self._count, x.shape])


def _moved(node: ir.Node, rows: Tensor) -> Sent | None:
    """The rows before a node that only moves or converts a shared tensor."""
    x = topology.inputs_of(node)[0]
    if node.op_type == "Transpose" and (rank := facts.rank_of(x)) is not None:
        perm = list(facts.attribute(node, "perm") or range(rank)[::-1])
        return [(x, rows.transpose([0, *(perm.index(axis) + 1 for axis in range(rank))]))]
    same_order = operators.RESHAPES | operators.CASTS | {"Identity"}
    return [(x, rows)] if node.op_type in same_order else None


def _sample_count(b: Builder, likely: Mapping[str, int], used: Collection[ir.Value]) -> Size:
    """The number of samples, from the first tensor that has them and that the objective needs."""
    tensors = {topology.name_of(value): value for value in used if value.graph is b.root}
    for name, axis in likely.items():
        if name in tensors:
            return b[tensors[name]].size(axis)
    raise GradientError(
        "per_sample needs an axis of samples, and the inputs that the objective reads show none. "
        "Leave out per_sample, and run one sample at a time."
    )
