"""The gradients of one objective, from MXNet's backward pass and the ONNX graphs around it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphtap.compiler.program import Fetched
from graphtap.engines.mxnet.division import Division
from graphtap.engines.mxnet.executor import Executor
from graphtap.engines.mxnet.sidecars import ObjectiveGraph
from graphtap.graph.facts import Array
from graphtap.plan import PATCHED, Cotangents, Plan


class BackwardPass:
    """Differentiates a plan's objective, on an executor that was made for `native_plan`.

    The executor's gradient ends at a patch function. An ONNX graph takes it through the function,
    and the executor runs again with those further `seeds`: once for each level of patches.
    """

    def __init__(self, division: Division, plan: Plan) -> None:
        self._plan, self._objective = plan, ObjectiveGraph(division, plan)
        live = self._objective.live
        levels = (
            {
                name: ObjectiveGraph(
                    division, replace(plan, objective=Cotangents((PATCHED + name,)))
                )
                for name in level
                if PATCHED + name in live
            }
            for level in reversed(division.patch_levels)
        )
        self._levels = list(filter(None, levels))
        patches = {name: graph for level in self._levels for name, graph in level.items()}
        graphs = [self._objective, *patches.values()]
        self.seeds = list(dict.fromkeys(place for graph in graphs for place in graph.seeds))
        self.needs = [name for graph in graphs for name in graph.needs]
        # The zeros of a gradient that nothing sends take their shape from the tensor.
        self.needs += [*plan.grads, *plan.weight_grads, *patches]
        self.notes = self._objective.notes
        tapped = (*(name for name in plan.grads if name in division.native), *patches)
        self.native_plan = replace(plan, grads=tapped)

    def __call__(
        self,
        executor: Executor,
        values: Mapping[str, Array],
        cotangents: Mapping[str, Array],
        labels: Array | None = None,
    ) -> Fetched:
        """The gradients and the loss, after the executor's forward pass that gave `values`."""
        plan, rewrite = self._plan, executor.rewrite
        sent = [self._objective(values, cotangents, labels)]

        def backward() -> dict[str, Array]:
            each = ([part.seeds.get(place) for part in sent] for place in self.seeds)
            return executor.backward(list(map(_total, each)))

        def gradient(name: str, readers: Iterable[str] = ("",)) -> Array:
            parts = [tapped.get(tap) for tap in rewrite.taps(name, readers)]
            total = _total(parts + [part.grads.get(name) for part in sent])
            return np.zeros_like(values[name]) if total is None else total

        tapped = backward()
        for level in self._levels:
            sent += [graph(values, {PATCHED + n: gradient(n)}, None) for n, graph in level.items()]
            tapped = backward()
        grads = {name: gradient(name) for name in plan.grads}
        return Fetched(
            grads=grads,
            weight_grads={name: gradient(name) for name in plan.weight_grads},
            edges={
                edge: grads[edge.tensor]
                if rewrite.is_whole(edge)
                else gradient(edge.tensor, edge.readers)
                for edge in plan.edges
            },
            loss=sent[0].loss,
        )


def _total(parts: Iterable[Array | None]) -> Array | None:
    present: list[Any] = [part for part in parts if part is not None]
    return np.asarray(functools.reduce(operator.add, present)) if present else None
