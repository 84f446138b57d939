"""Applies to each tensor the reduction that a plan gives it: one by name, a function, or none."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import onnx_ir as ir

from graphtap.graph import topology
from graphtap.graph.builder import Builder, origin_of
from graphtap.graph.copying import Copier
from graphtap.graph.rewrites.array_reductions import ArrayPooling
from graphtap.graph.rewrites.reduce import PoolingMode, Reducer
from graphtap.graph.subgraph import nodes_behind
from graphtap.plan import ARGUMENT, EXPRESSION, FUNCTION, REDUCED, Plan


class PlanReducer:
    """Reduces the values and gradients of a plan. `tensors` are those of the builder's graph."""

    def __init__(
        self,
        b: Builder,
        plan: Plan,
        tensors: Mapping[str, ir.Value],
        mode: PoolingMode = PoolingMode.PLAIN,
    ) -> None:
        self._b, self._plan, self._tensors = b, plan, tensors
        named = dict.fromkeys(map(plan.reduction_of, plan.values))
        self._reducers = {h: Reducer(b, h, plan.channel_axis, mode) for h in named if h != FUNCTION}

    def __call__(self, name: str, given: ir.Value | None = None) -> tuple[ir.Value, str | None]:
        """The tensor `name` reduced, or `given`, its gradient. With it, a name if it is new."""
        how, value = self._plan.reduction_of(name), self._tensors[name]
        if how != FUNCTION:
            return self._reducers[how](given or value, like=value)
        result = self._tensors[REDUCED + name]
        return result if given is None else self._applied(name, result, given), None

    def on_arrays(
        self, name: str, given: ir.Value | None, expose: Callable[[ir.Value], str]
    ) -> ArrayPooling | None:
        """The same as a function of a run's outputs, or None if it belongs in the graph."""
        reducer, value = self._reducers.get(self._plan.reduction_of(name)), self._tensors[name]
        return None if reducer is None else reducer.on_arrays(given or value, value, expose)

    def _applied(self, name: str, result: ir.Value, given: ir.Value) -> ir.Value:
        """A copy of the nodes of a tensor's function, with `given` as their argument."""
        argument = self._tensors[f"{ARGUMENT}{REDUCED}{name}"]
        behind, copier = nodes_behind([result], [argument]), Copier(str, {argument: given})
        with self._b.inside(topology.graph_of(given)):
            for node in [node for node in topology.graph_of(result) if node in behind]:
                own = origin_of(node) == f"{EXPRESSION}{REDUCED}{name}"
                if own or any(value in copier.values for value in topology.reads(node)):
                    self._b.append(copier.node(node))
        return copier[result] or result

    def notes(self) -> list[str]:
        return list(
            dict.fromkeys(n for reducer in self._reducers.values() for n in reducer.notes())
        )

    def schedule(self) -> None:
        for reducer in self._reducers.values():
            reducer.schedule()
