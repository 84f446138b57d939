"""Decides which tensors are padding masks: by their uses, and by their names where those fail."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import DataType, rank_of, shape_of
from graphtap.graph.kinds import kinds
from graphtap.graph.padding.mask import HIDING, Mask, RealIf
from graphtap.graph.padding.origins import AxisOrigins, axes_of, size_of
from graphtap.graph.padding.uses import (
    COPYING,
    MaskUses,
    Role,
    Use,
    UseFinder,
    lengths_input,
    token_axes_read,
)
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.axis_links import Axis
from graphtap.graph.subgraph import made_from
from graphtap.graph.topology import name_of

# By convention, a matrix with such a name is 1 at real tokens.
MASK_NAME = re.compile(
    r"((^|[_:./])(attention|attn|input|src|tgt|source|target)_?|^)mask([:._]\d+)?$", re.IGNORECASE
)
_SUGGESTIVE_NAME = re.compile(r"mask|pad|valid", re.IGNORECASE)
_LENGTHS_NAME = re.compile(r"(^|_|seq)(lens|lengths)$|^(length|seq_len)$", re.IGNORECASE)
# Trial values: one that no operator singles out, and one that hides a score.
_ORDINARY, _LOW = 7919.0, -1e30


class AxisRoles(Protocol):
    """What the search needs of `shapes.axes.Axes`."""

    def batch(self, value: ir.Value) -> int | None: ...

    def channel(self, value: ir.Value) -> int | None: ...


class Evidence(enum.IntEnum):
    """Why a tensor counts as a mask. Of two masks for the same tokens, the higher one is used."""

    NAME = 0
    ERASES = 1
    # It has a row for each query, so it may be a causal mask alone.
    HIDES_PAIRS = 2
    HIDES_KEYS = 3


@dataclass
class FoundMask:
    """A mask, and the axes of activations at which the graph applies it."""

    mask: Mask
    evidence: Evidence
    applied: list[Axis] = field(default_factory=list)
    # The tensor whose axis stands for the mask's tokens. A length has one only once it is compared.
    tokens: Axis | None = None


class _Comparison(NamedTuple):
    """Positions that are compared with the lengths in an input."""

    node: ir.Node
    lengths: ir.Value
    # Which operand holds the positions, and the first of them.
    side: int
    start: int


class MaskFinder:
    """Searches a graph whose facts are inferred.

    `found` has its masks, and `doubtful` the names of inputs that may mark padding in a way that
    the graph does not show.
    """

    def __init__(self, graph: ir.Graph, roles: AxisRoles) -> None:
        self._graph, self._roles = graph, roles
        self._nodes = list(topology.all_nodes(graph))
        self.found: list[FoundMask] = []
        self.doubtful: list[str] = []
        self._comparisons = list(self._compared_lengths())
        inputs = [v for v in graph.inputs if facts.is_tensor(v) and v.dtype != DataType.STRING]
        compares = any(node.op_type in operators.COMPARISONS for node in self._nodes)
        if len(inputs) == 1 and facts.is_float(inputs[0]) and not compares:
            return
        self._trace = UseFinder(self._nodes, kinds(graph))
        for value in inputs:
            self._from_input(value)
        for comparison in self._comparisons:
            self._from_comparison(comparison)
        for node in self._nodes:
            self._from_lengths_input(node)
        self.doubtful += self._unexplained_lengths(inputs)

    @functools.cached_property
    def origins(self) -> AxisOrigins:
        return AxisOrigins(self._graph, {each.node.outputs[0] for each in self._comparisons})

    def _from_input(self, value: ir.Value) -> None:
        name, shape = name_of(value), shape_of(value)
        if shape is not None and len(shape) < 2:
            return
        uses = self._trace(value, self._trials(value))
        if shape is None:
            attends = any(use.role is not Role.ERASES for use in uses.uses) and not uses.is_data
            self.doubtful += [name] if attends or MASK_NAME.search(name) else []
            return
        if len(shape) == 2 and isinstance(shape[0], dims.Sym) and shape[0] == shape[1]:
            return
        found, refuted = self._from_uses(value, uses)
        is_suggestive = bool(_SUGGESTIVE_NAME.search(name))
        if found is not None:
            only_scales = found.evidence is Evidence.ERASES and facts.is_float(value)
            is_plain = (found.mask.real_if, found.mask.number) == (RealIf.DIFFERENT, 0)
            if only_scales and is_plain and not (is_suggestive or uses.is_counted):
                found.mask = replace(found.mask, real_if=RealIf.DIFFERENT_IF_BINARY)
            self.found.append(found)
        elif refuted or name in self.doubtful:
            return
        elif len(shape) == 2 and MASK_NAME.search(name):
            batch = self._roles.batch(value) or 0
            real_if = RealIf.GREATER_OR_DIFFERENT if facts.is_float(value) else RealIf.DIFFERENT
            mask = Mask(value, real_if, 0, batch, 1 - batch)
            self.found.append(FoundMask(mask, Evidence.NAME, tokens=(value, 1 - batch)))
        elif is_suggestive and not uses.is_data and sum(size != 1 for size in shape[1:]) == 1:
            self.doubtful.append(name)

    def _trials(self, value: ir.Value) -> list[float]:
        if value.dtype == DataType.BOOL:
            return [0, 1]
        return list({0, 1, -1, _ORDINARY, _LOW, *self._compared_numbers})

    @functools.cached_property
    def _compared_numbers(self) -> set[float]:
        """The constants that anything is compared with, among which is any padding id."""
        nodes = (node for node in self._nodes if node.op_type in operators.COMPARISONS)
        known = (facts.constant_of(_copied(v)) for n in nodes for v in topology.inputs_of(n))
        numbers = {float(x.item()) for x in known if x is not None and x.size == 1}
        return {number for number in numbers if np.isfinite(number)}

    def _from_uses(self, value: ir.Value, uses: MaskUses) -> tuple[FoundMask | None, bool]:
        """The mask that a tensor's uses show, and whether they show that it is none."""
        attending = [use for use in uses.uses if use.role is not Role.ERASES]
        erasing = [use for use in uses.uses if use.role is Role.ERASES]
        # A tensor that keeps one thing where it is 1 and another where it is 0 hides nothing.
        blends = uses.blends or len({0 in use.hidden for use in erasing}) > 1
        refuted = blends and name_of(value).lower() == "mask"
        for group in (attending, [] if blends or self._is_feature(value, uses) else erasing):
            placed = []
            for use in group:
                if uses.is_data and use.role is not Role.ERASES and 0 not in use.hidden:
                    continue
                axes = self._token_axes(value, use)
                refuted |= axes is not None and not axes
                placed += [(use, axis) for axis in sorted(axes or ())]
            if placed:
                return self._agreed(value, placed), False
        return None, refuted

    @staticmethod
    def _is_feature(value: ir.Value, uses: MaskUses) -> bool:
        """Whether layers read a tensor, and no mask that is made from it erases anything."""
        is_made = any(_ORDINARY not in use.hidden and use.hidden != {0} for use in uses.uses)
        return uses.is_data and not (is_made or uses.is_counted or MASK_NAME.search(name_of(value)))

    def _agreed(self, value: ir.Value, placed: Sequence[tuple[Use, int]]) -> FoundMask | None:
        """The one mask that all these uses, each with its token axis, describe."""
        readings = {(_reading(value, use.hidden), axis) for use, axis in placed}
        reading, token = readings.pop()
        if readings or reading is None:
            self.doubtful.append(name_of(value))
            return None
        batch = self._roles.batch(value)
        batch = int(token == 0) if batch in (None, token) else batch
        assert batch is not None
        others = [size for a, size in enumerate(shape_of(value) or ()) if a not in (batch, token)]
        evidence = Evidence.HIDES_KEYS
        if placed[0][0].role is Role.ERASES:
            evidence = Evidence.ERASES
        elif any(size != 1 for size in others):
            evidence = Evidence.HIDES_PAIRS
        applied = [axis for use, _ in placed for axis in self._applied(use, (value, token))]
        return FoundMask(Mask(value, *reading, batch, token), evidence, applied, (value, token))

    def _arrivals(self, value: ir.Value, at: ir.Value) -> set[tuple[int, int]]:
        """Pairs of an axis of `value` and an axis of `at` that runs along it."""
        traced = ((o, axis) for axis in axes_of(at) for o in self.origins.traced(axis))
        return {(o.axis, axis[1]) for o, axis in traced if o.value is value and size_of(o) != 1}

    def _applied(self, use: Use, tokens: Axis) -> list[Axis]:
        """The axes of activations along which a use lays the mask's tokens."""
        reached = [b for a, b in self._arrivals(tokens[0], use.value) if a == tokens[1]]
        if use.along and not (use.role is Role.SCORES and reached):
            return list(use.along)
        return [(use.value, axis) for axis in reached]

    def _token_axes(self, value: ir.Value, use: Use) -> set[int] | None:
        """The token axis of a mask by one use. Empty if it is no padding mask, None if unclear."""
        arrivals, rank = self._arrivals(value, use.value), rank_of(use.value) or 0
        own_rank, own_batch = rank_of(value) or 0, self._roles.batch(value) or 0
        batch = self._roles.batch(use.value)
        if use.role is Role.ERASES:
            if rank < 3 or not arrivals:
                return None
            beside = {
                (a, b) for a, b in arrivals if (a != own_batch if batch is None else b != batch)
            }
            tokens = {a for a, _ in beside}
            places, channel = {b for _, b in beside}, self._roles.channel(use.value)
            if len(tokens) > 1 or channel in places:
                return set()
            may_be_channels = channel is None and rank > 3 and places == {1}
            return None if may_be_channels else tokens or None
        keys = use.along[0][1] if use.role is Role.SCORES and use.along else rank - 1
        if use.role is Role.SCORES and not self._is_attention(use, keys):
            return set()
        usual = own_rank - 1 if own_batch != own_rank - 1 else 0
        on_keys = [a for a, b in arrivals if b == keys and use.role is not Role.LENGTHS]
        token = on_keys[0] if len(on_keys) == 1 else usual
        samples = own_batch if own_batch != token else int(token == 0)
        has_queries = use.role is Role.BIAS or (use.role is Role.SCORES and rank > 2)
        if has_queries and keys == rank - 1 and (samples, rank - 2) in arrivals:
            return set()
        return {token} if own_rank == 2 or self._has_samples((value, samples)) else set()

    def _is_attention(self, use: Use, axis: int) -> bool:
        """Whether a softmax runs over tokens. One over classes can have a mask too."""
        pending = list(use.node.outputs)
        while pending:
            for node in pending.pop().consumers():
                if node.op_type in operators.MATMULS | {"Einsum", "Mul"}:
                    return True
                if node.op_type in COPYING or node.op_type == "Where":
                    pending += node.outputs
        return (rank_of(use.value) or 3) > 2 and axis != self._roles.channel(use.value)

    def _has_samples(self, axis: Axis) -> bool:
        """Whether an axis can be as long as the sample axis of another input."""
        size = size_of(axis)
        others = [(v, self._roles.batch(v)) for v in self._graph.inputs if v is not axis[0]]
        sizes = [size_of((value, batch)) for value, batch in others if batch is not None]
        if not sizes or size in sizes:
            return True
        met = (self.origins.traced(each) for n in self._nodes for each in axes_of(n.outputs[0]))
        inputs = ({(o.value, o.axis) for o in origins} for origins in met)
        return size != 1 and any(axis in both and not both.isdisjoint(others) for both in inputs)

    def _compared_lengths(self) -> Iterator[_Comparison]:
        for node in self._graph:
            if node.op_type not in operators.COMPARISONS - {"Equal"} or len(node.inputs) != 2:
                continue
            operands = topology.inputs_of(node)
            for side, value in enumerate(operands):
                if (start := _first_position(value)) is not None:
                    read = [v for v in made_from([operands[1 - side]]) if v.is_graph_input()]
                    if len(read) == 1 and _may_be_lengths(read[0]):
                        yield _Comparison(node, read[0], side, start)

    def _from_comparison(self, comparison: _Comparison) -> None:
        node, lengths, side, start = comparison
        made = node.outputs[0]
        uses = self._trace(made, [0, 1])
        if not uses.uses:
            return
        found, refuted = self._from_uses(made, uses) if (rank_of(made) or 0) > 1 else (None, False)
        if found is None and rank_of(made) == 1 and size_of((lengths, 0)) == 1:
            applied = [axis for use in uses.uses for axis in self._applied(use, (made, 0))]
            real_if = RealIf.DIFFERENT if 0 in uses.uses[0].hidden else RealIf.EQUAL
            found = FoundMask(Mask(made, real_if), Evidence.ERASES, applied, (made, 0))
        if found is None:
            self.doubtful += [] if refuted else [name_of(lengths)]
            return
        true_before = node.op_type.startswith("Less") == (side == 0)
        is_direct = _copied(topology.inputs_of(node)[1 - side]) is lengths
        if is_direct and true_before == (found.mask.real_if is RealIf.DIFFERENT):
            includes_length = node.op_type.endswith("OrEqual") == true_before
            found.mask = Mask(lengths, RealIf.WITHIN_LENGTH, includes_length - start)
        elif rank_of(made) == 1:
            self.doubtful.append(name_of(lengths))
            return
        self.found.append(found)

    def _unexplained_lengths(self, inputs: Sequence[ir.Value]) -> list[str]:
        """The inputs that are called lengths, and from which no mask was found to be made."""
        named = [v for v in inputs if _may_be_lengths(v) and _LENGTHS_NAME.search(name_of(v))]
        explained = made_from(found.mask.value for found in self.found) if named else set()
        return [name_of(value) for value in named if value not in explained]

    def _from_lengths_input(self, node: ir.Node) -> None:
        given, offset = lengths_input(node)
        if given is None or not (lengths := _copied(given)).is_graph_input():
            return
        if lengths.graph is not self._graph or not _may_be_lengths(lengths):
            return
        # ONNX Runtime's Attention also takes each sample's start, after the ends.
        if isinstance(size_of((lengths, 0)), int) and not self._has_samples((lengths, 0)):
            self.doubtful.append(name_of(lengths))
            return
        mask = Mask(lengths, RealIf.WITHIN_LENGTH, offset)
        self.found.append(FoundMask(mask, Evidence.HIDES_KEYS, list(token_axes_read(node))))


def _reading(value: ir.Value, hidden: frozenset[float]) -> tuple[RealIf, float] | None:
    """How to tell the real tokens, from the trial values that hide a position."""
    if 0 in hidden and 1 not in hidden:
        return RealIf.DIFFERENT, 0
    if 1 in hidden and 0 not in hidden:
        # Token ids may have 1 as their padding id.
        only_zero_is_real = value.dtype == DataType.BOOL or _ORDINARY in hidden
        return (RealIf.EQUAL, 0) if only_zero_is_real else (RealIf.DIFFERENT, 1)
    if _ORDINARY in hidden:
        return None
    if _LOW in hidden:
        return RealIf.GREATER, max(*hidden, HIDING)
    return (RealIf.DIFFERENT, min(hidden)) if len(hidden) == 1 else None


def _copied(value: ir.Value) -> ir.Value:
    """The tensor whose entries `value` holds."""
    while (node := value.producer()) is not None and node.op_type in COPYING:
        value = topology.inputs_of(node)[0]
    return value


def _first_position(value: ir.Value) -> int | None:
    """The first entry of a tensor that counts positions, or None for any other tensor."""
    value = _copied(value)
    node = value.producer()
    if node is not None and node.op_type == "Range":
        start, step = (facts.constant_of(topology.inputs_of(node)[k]) for k in (0, 2))
        return int(start.item()) if start is not None and step is not None and step == 1 else None
    stored = facts.stored_tensor(value)
    if stored is None or not 1 < stored.size <= 2**20:
        return None
    entries = stored.numpy().ravel().astype(float)
    return int(entries[0]) if (np.diff(entries) == 1).all() else None


def _may_be_lengths(value: ir.Value) -> bool:
    shape = shape_of(value)
    return bool(shape) and all(size == 1 for size in (shape or ())[1:])
