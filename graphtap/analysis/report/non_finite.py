"""Follows a run's NaN and infinities back through the graph, to where they start."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.statistics.accumulator import Accumulator, arrays_in
from graphtap.analysis.statistics.checks import CHECKS, Alert, TensorStatistics
from graphtap.errors import GraphtapError
from graphtap.graph import facts, topology
from graphtap.graph.kinds import Kind
from graphtap.graph.names import public_name
from graphtap.model import Model

_LOOPS = ("Loop", "Scan")
_DIVISORS = {"Div": 1, "Mod": 1, "Reciprocal": 0}


@dataclass(frozen=True, order=True)
class Cause:
    """The input, weight, constant or tensor at which NaN or infinity starts. Worse is less."""

    outputs_are_finite: bool
    # Its place in forward order. A weight has that of the tensor that it spoils.
    place: int
    name: str
    # The key in `CHECKS`, and what that check finds.
    check: str
    found: str
    reason: str
    # The tensors that it spoils.
    effects: frozenset[str] = field(compare=False)

    def first_in(self, alerts: Sequence[Alert]) -> list[Alert]:
        """The alerts, with this cause at the head of the first."""
        title = CHECKS[self.check].title
        own = next((alert.found for alert in alerts if alert.title == title), {})
        ordered = [Alert(title, True, {self.name: self.found} | own, self.reason)]
        for alert in (alert for alert in alerts if alert.title != title):
            follows = alert.title in (CHECKS["NaN"].title, CHECKS["infinity"].title)
            follows = follows and next(iter(alert.found)) in self.effects
            reason = f"This follows from {self.name!r}." if follows else ""
            ordered.append(Alert(alert.title, alert.grave, alert.found, reason))
        return ordered


class CauseFinder:
    """Finds the cause in one run. -inf is no fault in `masks`, the tensors of attention masks."""

    def __init__(
        self,
        model: Model,
        inputs: Mapping[str, Any],
        values: Mapping[str, Any],
        masks: Collection[str],
    ) -> None:
        self._model, self._inputs, self._values, self._masks = model, inputs, dict(values), masks
        self._outline = outline = model.source.outline
        self._weights = {weight.name: weight for weight in outline.parameters.values()}
        self._owners = topology.owners(outline.graph)
        self._places = {name: place for place, name in enumerate(outline.tensors)}
        self._counted: dict[ir.Value, Accumulator] = {}

    def cause(self, faulty: Sequence[str]) -> Cause | None:
        """The earliest cause of the outputs among the `faulty` tensors, or else of all of them."""
        outputs = [name for name in faulty if name in self._model.outputs]
        pending = [
            (value, self._places[name])
            for name in outputs or faulty
            for value in self._outline.values[name]
        ]
        places: dict[ir.Value, int] = {}
        sources: dict[ir.Value, list[ir.Value]] = {}
        while pending:
            value, place = pending.pop()
            if self._outline.kinds[value] is Kind.DATA:
                place = self._places.get(public_name(value), place)
            if value in places and places[value] <= place:
                continue
            places[value], sources[value] = place, self._faulty_sources(value)
            pending += [(source, place) for source in sources[value]]
        origins = [value for value in places if not sources[value] and self._is_faulty(value)]
        if not origins:
            return None
        origin = min(origins, key=places.__getitem__)
        spoiled = {origin}
        for value in sorted(places, key=lambda v: self._places.get(public_name(v), -1)):
            if spoiled.intersection(sources[value]):
                spoiled.add(value)
        name, numbers = public_name(origin), self._numbers(origin)
        reason, first = self._reason(origin), min(faulty, key=self._places.__getitem__)
        if name not in self._weights and self._outline.kinds[origin] is not Kind.DATA:
            reason += f" It first reaches {list(self._places)[places[origin]]!r}."
        if not outputs:
            reason += " The model's outputs are finite, but may be wrong."
        elif self._places[first] < places[origin]:
            reason += f" An earlier one, in {first!r}, does not lead to it."
        check = "NaN" if numbers.nans else "infinity"
        return Cause(
            not outputs,
            places[origin],
            self._weights[name].path if name in self._weights else name,
            check,
            CHECKS[check].find(TensorStatistics(numbers)) or "",
            reason,
            frozenset(map(public_name, spoiled)),
        )

    def _value(self, value: ir.Value) -> Any:
        name = public_name(value)
        if name in self._values:
            return self._values[name]
        if name in self._weights:
            return self._weights[name].numpy()
        if (constant := ir.convenience.get_const_tensor(value)) is not None:
            return constant.numpy()
        if not facts.is_float(value) or self._outline.kinds[value] is Kind.DATA:
            return None
        # The report's own run leaves out what is computed from constants.
        try:
            runner = self._model.tap([name]).runner
            self._values[name] = runner.run(self._inputs, any_batch=True).values[name]
        except GraphtapError:
            self._values[name] = None
        return self._values[name]

    def _numbers(self, value: ir.Value) -> Accumulator:
        if value not in self._counted:
            self._counted[value] = Accumulator(holds_mask=public_name(value) in self._masks)
            self._counted[value].add(self._value(value))
        return self._counted[value]

    def _is_faulty(self, value: ir.Value) -> bool:
        return bool(self._numbers(value).nans or self._numbers(value).infinities)

    def _loop_of(self, value: ir.Value) -> ir.Node | None:
        owner = self._owners.get(topology.graph_of(value))
        is_data = self._outline.kinds[value] is Kind.DATA
        return owner if owner is not None and owner.op_type in _LOOPS and is_data else None

    def _first_trip(self, value: ir.Value) -> int:
        """The first trip of its loop on which a tensor is not finite."""
        for trip, item in enumerate(self._value(value)):
            if not all(np.isfinite(array).all() for array in arrays_in(item)):
                return trip
        return 0

    def _faulty_sources(self, value: ir.Value) -> list[ir.Value]:
        """What passes its NaN or infinity on to `value`."""
        node, loop = value.producer(), self._loop_of(value)
        if node is None:
            if loop is None or not self._is_faulty(value):
                return []
            trip, carried = self._first_trip(value), topology.graph_of(value).outputs
            earlier = [v for v in carried if self._is_faulty(v) and self._loop_of(v) is loop]
            earlier = [v for v in earlier if self._first_trip(v) < trip]
            return earlier or list(filter(self._is_faulty, topology.inputs_of(loop)))
        results = [v for graph in topology.subgraphs(node) for v in graph.outputs]
        found = list(filter(self._is_faulty, results or topology.inputs_of(node)))
        if loop is not None and found and self._is_faulty(value):
            trip = self._first_trip(value)
            found = [
                v for v in found if self._loop_of(v) is not loop or self._first_trip(v) <= trip
            ]
        with_nan = [source for source in found if self._numbers(source).nans]
        if with_nan and self._numbers(value).nans:
            return with_nan
        # An infinite bound is no bound.
        return [v for v in found if node.op_type != "Clip" or v is node.inputs[0]]

    def _reason(self, origin: ir.Value) -> str:
        node = origin.producer()
        if public_name(origin) in self._weights:
            return "It starts in this weight."
        if origin.is_initializer() or (node is not None and node.op_type == "Constant"):
            return "It starts in this constant."
        if node is None:
            return "It starts in this input."
        operands, op = topology.inputs_of(node), node.op_type
        ranges = [self._numbers(value).finite for value in operands]
        is_nan = bool(self._numbers(origin).nans)
        hidden = (self._value(v) for v in operands if self._numbers(v).masked)
        if is_nan and any(np.isneginf(x).any() for given in hidden for x in arrays_in(given)):
            if op == "Softmax":
                return "It starts here: a mask of -inf hides a whole row from Softmax."
            return f"It starts here: {op} turns a mask's -inf into NaN."
        first = ranges[0] if ranges else None
        divisor = ranges[_DIVISORS[op]] if op in _DIVISORS else None
        if divisor is not None and divisor.zeros:
            what = "divides by zero"
        elif op in ("Sqrt", "Log", "Pow") and is_nan and first and first.min < 0:
            what = f"gets negative values, down to {first.min:.3g}"
        elif op == "Log" and first and first.zeros:
            what = "gets zeros"
        elif op == "Pow" and first and first.zeros and ranges[1] and ranges[1].min < 0:
            what = "raises zero to a negative power"
        elif not any(ranges) or op in ("ConstantOfShape", "Atanh"):
            what = "gives it from finite inputs"
        else:
            peak = max(numbers.peak for numbers in ranges if numbers)
            dtype = next(arrays_in(self._value(origin))).dtype.name
            what = "gives NaN from" if is_nan else f"overflows {dtype}, on"
            what += f" finite inputs of up to {peak:.3g} in size"
        return f"It starts here: {op} {what}."
