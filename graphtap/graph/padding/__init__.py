"""Which positions of a tensor are padding.

Each token axis of each tensor has its own mask, or none. `source.axes.padding` answers for a model:

    padding.masks                        # every mask of the model
    padding.token_axes(value)            # [2, 3] for attention scores
    padding.masks_of(value)              # {2: mask, 3: mask}: the token axes that a mask fits
    padding.real_tokens(value, feeds)    # the same with arrays: samples × tokens, False at padding
    padding.doubtful                     # inputs that may mark padding in a way that is not known

The files, in the order of the work:

    origins     which input axes each axis of each tensor runs along
    uses        where a tensor hides positions of others, and with which of its values
    finding     which tensors are masks, by those uses or else by name
    mask        how to read the real tokens from a mask

This file gives each mask the input axes that it describes, and so every axis that runs along them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphtap.graph import topology
from graphtap.graph.facts import Array, rank_of
from graphtap.graph.names import PATCH
from graphtap.graph.padding.finding import MASK_NAME, AxisRoles, Evidence, FoundMask, MaskFinder
from graphtap.graph.padding.mask import HIDING, Mask, RealIf
from graphtap.graph.padding.origins import Origin, Part, axes_of, size_of
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.axis_links import Axis
from graphtap.graph.topology import name_of

__all__ = ["HIDING", "Mask", "Padding", "RealIf"]


class _Claim(NamedTuple):
    """A mask that describes an input axis, and the number of tokens that it has entries for."""

    mask: Mask
    evidence: Evidence
    size: dims.Dim


class Padding:
    """The masks of a graph whose facts are inferred, and the axes that each belongs to."""

    def __init__(self, graph: ir.Graph, roles: AxisRoles) -> None:
        self._inputs, self._roles = list(graph.inputs), roles
        self._finder = finder = MaskFinder(graph, roles)
        self.masks = list(dict.fromkeys(found.mask for found in finder.found))
        self.doubtful = list(dict.fromkeys(finder.doubtful))
        # An empty list marks an axis that is as long as a mask, but is not known to share it.
        self._claims: dict[Axis, list[_Claim]] = defaultdict(list)
        for found in sorted(finder.found, key=lambda found: -found.evidence):
            self._claim(found)
        for found in (found for found in finder.found if found.tokens is not None):
            assert found.tokens is not None
            for axis in self._as_long_as(found.tokens):
                if isinstance(size_of(axis), dims.Sym):
                    self._claims.setdefault(axis, [])

    def token_axes(self, value: ir.Value) -> list[int]:
        """The axes that run along the tokens of a mask, or along a part or a summary of them."""
        axes = axes_of(value) if self.masks else []
        found = [
            axis[1] for axis in axes if any(o[:2] in self._claims for o in self._origins(axis))
        ]
        return [axis for axis in found if axis != self._roles.batch(value)]

    def masks_of(self, value: ir.Value) -> dict[int, Mask]:
        """The mask of each token axis that has just one, and one entry for each of its tokens."""
        masks = {axis: self._mask_of((value, axis)) for axis in self.token_axes(value)}
        return {axis: mask for axis, mask in masks.items() if mask is not None}

    def is_shared(self, value: ir.Value) -> bool:
        """Whether a tensor has no padding of its own, as position embeddings have none."""
        if self._roles.batch(value) is not None:
            return False
        return size_of((value, 0)) == 1 or not self._finder.origins.inputs_behind(value)

    def may_be_padded(self, feeds: Mapping[str, Any]) -> bool:
        """Whether any mask marks padding in these feeds, or cannot be read from them."""
        return any(m.name not in feeds or not m.real(feeds[m.name]).all() for m in self.masks)

    def real_tokens(
        self, value: ir.Value, feeds: Mapping[str, Any], sizes: Mapping[int, int] | None = None
    ) -> dict[int, Array]:
        """For each axis in `masks_of`, samples × tokens that is False at padding in these feeds.

        `sizes` has the tensor's size along each axis. An input's are read from `feeds`.
        """
        sizes = sizes or dict(enumerate(np.shape(feeds.get(name_of(value), 0))))
        return {
            axis: mask.real(feeds[mask.name], sizes.get(axis))
            for axis, mask in self.masks_of(value).items()
            if mask.name in feeds
        }

    def _origins(self, axis: Axis) -> set[Origin]:
        return self._finder.origins.likely(axis)

    def _mask_of(self, axis: Axis) -> Mask | None:
        origins = self._origins(axis)
        claims = [claim for origin in origins for claim in self._claims.get(origin[:2], ())]
        # An axis that joins two levels of a network has a mask for each, and the size decides.
        fitting = [claim for claim in claims if _same_length(size_of(axis), claim.size)]
        joins_cache = {claim.mask.from_start for claim in claims} == {False, True}
        if joins_cache:
            fitting = [
                claim._replace(mask=replace(claim.mask, from_start=False)) for claim in claims
            ]
        best = max((claim.evidence for claim in fitting), default=None)
        masks = {claim.mask for claim in fitting if claim.evidence == best}
        return masks.pop() if len(masks) == 1 else None

    def _claim(self, found: FoundMask) -> None:
        """Record the input axes that a mask describes."""
        mask, own = found.mask, found.tokens
        is_input = own is not None and own[0] is mask.value and mask.value.producer() is None
        described: dict[tuple[Axis, bool, dims.Dim], None] = {}
        for axis in found.applied or self._meetings(found):
            size = size_of(own) if own and is_input else self._data_size(axis, own)
            origins = self._origins(axis)
            parts = {origin.part for origin in origins if origin[:2] == own} or {Part.WHOLE}
            for origin in origins:
                if origin[:2] == own or origin.axis == self._roles.batch(origin.value):
                    continue
                if origin.part in parts:
                    described[origin[:2], False, size] = None
                elif parts == {Part.WHOLE} and origin.part is not Part.INNER:
                    own_size = size if is_input else size_of(origin)
                    described[origin[:2], origin.part is Part.FIRST, own_size] = None
        masks = {other.value for other in self.masks if other.value is not mask.value}
        if own and is_input and not self._is_embedded(mask.value):
            inputs = {axis[0] for axis, _, _ in described} - masks
            # A patch hides which inputs the tensor that it replaces came from.
            if not inputs or any(name_of(value).startswith(PATCH) for value in inputs):
                described |= {(axis, False, size_of(own)): None for axis in self._by_name(found)}
        if own:
            described[own, False, size_of(own)] = None
        for axis, from_start, size in described:
            if axis[0] not in masks or self._is_embedded(axis[0]):
                claim = _Claim(replace(mask, from_start=from_start), found.evidence, size)
                self._claims[axis].append(claim)

    @staticmethod
    def _is_embedded(value: ir.Value) -> bool:
        """Whether a mask is the token ids themselves."""
        return any(node.op_type == "Gather" and index == 1 for node, index in value.uses())

    @staticmethod
    def _data_size(axis: Axis, own: Axis | None) -> dims.Dim:
        """The size of an axis, without the unknown that a broadcast against a mask has added."""
        size = size_of(axis)
        return dims.without(size, size_of(own)) if own else size

    def _meetings(self, found: FoundMask) -> Iterator[Axis]:
        """The axes of tensors that run along a mask which was found by its name."""
        graph = topology.graph_of(found.mask.value)
        for axis in (axis for value in topology.all_values(graph) for axis in axes_of(value)):
            if any(origin[:2] == found.tokens for origin in self._finder.origins.traced(axis)):
                yield axis

    def _as_long_as(self, tokens: Axis) -> list[Axis]:
        """The input axes that can hold tokens, and have the size of `tokens`."""
        return [axis for axis in self._first_axes(tokens[0]) if size_of(axis) == size_of(tokens)]

    def _first_axes(self, but: ir.Value) -> list[Axis]:
        """The first axis of each input, after that of the samples."""
        inputs = (v for v in self._inputs if v is not but and (rank_of(v) or 0) > 1)
        return [(value, int(not self._roles.batch(value))) for value in inputs]

    def _by_name(self, found: FoundMask) -> list[Axis]:
        """The inputs that a mask describes, where no operator lays it along them."""
        assert found.tokens is not None
        axes = self._as_long_as(found.tokens)
        if not axes and isinstance(size_of(found.tokens), dims.Sym):
            others = self._first_axes(found.mask.value)
            axes = [axis for axis in others if isinstance(size_of(axis), dims.Sym)][:1]
        axes = [
            a for a in axes if all(c.evidence <= found.evidence for c in self._claims.get(a, ()))
        ]
        own = _prefix(found.mask)
        rivals = tuple({"decoder", *map(_prefix, self.masks)} - {"", own})
        named = [axis for axis in axes if own and name_of(axis[0]).startswith(own)]
        return named or [axis for axis in axes if not name_of(axis[0]).startswith(rivals)] or axes


def _prefix(mask: Mask) -> str:
    """What a mask's name shares with those of its tokens: "decoder", or "src" for `src_mask`."""
    match = MASK_NAME.search(mask.name)
    if match is None:
        return ""
    word = match[3] or ""
    return mask.name[: match.start()] or ("" if word.lower().startswith(("att", "in")) else word)


def _same_length(size: dims.Dim, tokens: dims.Dim) -> bool:
    if size == tokens or isinstance(size, int):
        return size == tokens
    # Dynamic sizes often have several names, so compare them as formulas of one length.
    lengths = [97, 130]
    wanted = lengths if isinstance(tokens, int) else [dims.evaluate(tokens, {}, n) for n in lengths]
    return dims.shown(size) is not None and [dims.evaluate(size, {}, n) for n in lengths] == wanted
