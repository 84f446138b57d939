"""Where in a graph saliency is taken: the input, its embedding, and the layer for Grad-CAM."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.saliency.patches import Patches, find_patches
from graphtap.analysis.structure.compute import shape_at
from graphtap.analysis.structure.operations import Operations
from graphtap.errors import GradientError
from graphtap.formats.source import Source
from graphtap.graph import facts, operators, topology
from graphtap.graph.kinds import Kind
from graphtap.graph.subgraph import nodes_behind
from graphtap.inputs.decoders import decoder_of

# The most convolutions of a head, before its last.
_HEAD_DEPTH = 2
# Token numbers are still token numbers after these.
_INDEXING = operators.MOVES | operators.CASTS | operators.named("Clip Where")


def _operations(source: Source) -> Operations:
    if Operations not in source.memo:
        source.memo[Operations] = Operations(source)
    found: Operations = source.memo[Operations]
    return found


def _nodes_before(source: Source, scores: str) -> tuple[list[ir.Node], list[str]]:
    """The nodes that a tensor depends on, in order, and the inputs that they read."""
    key, graph = (_nodes_before, scores), source.standard.graph
    if key not in source.memo:
        before = nodes_behind([source.values[scores]])
        read = {value for node in before for value in topology.reads(node)}
        inputs = [topology.name_of(value) for value in graph.inputs if value in read]
        source.memo[key] = [node for node in graph if node in before], inputs
    found: tuple[list[ir.Node], list[str]] = source.memo[key]
    return found


def inputs_before(source: Source, scores: str) -> list[str]:
    """The inputs that a tensor depends on."""
    return _nodes_before(source, scores)[1]


def _unpadded(value: ir.Value) -> ir.Value:
    """A convolution's input before a Pad node, where its cells still line up with the image."""
    node = value.producer()
    while node is not None and node.op_type in operators.CONVERSIONS:
        node = topology.inputs_of(node)[0].producer()
    return topology.inputs_of(node)[0] if node is not None and node.op_type == "Pad" else value


class ScoreGraph:
    """The part of the standard graph that the tensor `scores` depends on."""

    def __init__(self, source: Source, scores: str, sizes: Mapping[str, int]) -> None:
        self._source, self._sizes, self._scores = source, sizes, source.values[scores]
        self._nodes, self._inputs = _nodes_before(source, scores)

    @property
    def _operations(self) -> Operations:
        # The gradient at a float input needs none of this analysis.
        return _operations(self._source)

    def explained(self, arrays: Mapping[str, Any]) -> tuple[str, str]:
        """The main input, and the tensor that stands for it: itself, or its tokens' embeddings."""
        found, decoder = [], decoder_of(self._source)
        for name in self._inputs:
            value = self._source.values[name]
            if not isinstance(arrays.get(name), np.ndarray):
                continue
            start, rows = (value, 0) if facts.is_float(value) else self._converted(value)
            if start is not None:
                secondary = any(word in name.lower() for word in ("mask", "past", "state", "cache"))
                is_tokens = decoder is not None and name == decoder.data
                rank = (is_tokens, not secondary, arrays[name].ndim == 4, rows, arrays[name].size)
                found.append((rank, name, topology.name_of(start)))
        if not found:
            raise GradientError(
                f"no input of {self._source.name} has a gradient: none that the scores depend on "
                "is floating-point, or is looked up in a table of embeddings."
            )
        return max(found, key=lambda item: item[0])[1:]

    def _converted(self, given: ir.Value) -> tuple[ir.Value | None, int]:
        """The float tensor that an integer input becomes, and its embedding table's row count."""
        found: list[tuple[ir.Value | None, int]] = [(None, -1)]
        reached = {given}
        for node in self._nodes:
            inputs, out = topology.inputs_of(node), node.outputs[0]
            if reached.isdisjoint(inputs):
                continue
            if self._operations.family_of_part(node) == "embedding" and "Gather" in node.op_type:
                rows = (shape_at(inputs[0], self._sizes) or [0])[0] or 0
                found.append((self._floats(out), rows))
            elif node.op_type in _INDEXING and not facts.is_float(out):
                reached.add(out)
            elif node.op_type in operators.CASTS | {"DequantizeLinear"}:
                found.append((out, 0))
        return max(found, key=lambda item: item[1])

    def _floats(self, value: ir.Value) -> ir.Value | None:
        """`value` as floats. A quantised table's rows are converted after they are picked."""
        after = (node.outputs[0] for node in value.consumers())
        return next(filter(facts.is_float, (value, *after)), None)

    def layer(self) -> str | None:
        """The tensor for Grad-CAM: the last feature map, or what the last attention reads.

        After that attention, only the class token reaches the scores, so the patches' gradients are
        all zero.
        """
        last_map: ir.Value | None = None
        for node in reversed(self._nodes):
            family = self._operations.family_of_part(node)
            if family == "attention" and (tokens := self._attended(node)) is not None:
                return tokens.name
            out = node.outputs[0]
            if family not in ("pool", "movement") and self._is_map(out):
                last_map = last_map or out
            if family == "conv" or node.op_type == "ConvTranspose":
                source = _unpadded(topology.inputs_of(node)[0])
                if self._keeps_positions(out) and self._is_map(source):
                    # These are the scores already, with one channel for each class.
                    return source.name
                if self._is_map(out):
                    break
        return None if last_map is None else last_map.name

    def scales(self, image: tuple[int, ...]) -> list[str]:
        """The feature map that each convolutional head reads, if the scores have places.

        A detector has a head for each scale. The gradient then shows which of them a score is from.
        """
        return self._heads([self._scores], image)

    def upsampled_into(self, heads: list[str], image: tuple[int, ...]) -> list[str]:
        """The last feature map of each size that a decoder enlarges on its way to the `heads`.

        A segmenter's head sees only a few pixels around a point. These hold the wider context.
        """
        behind = nodes_behind([self._source.values[name] for name in heads])
        family = self._operations.family_of_part
        # What is resized before the first convolution is the image.
        nodes = itertools.dropwhile(lambda node: family(node) != "conv", self._nodes)
        read = (self._data(n)[:1] for n in nodes if n in behind and family(n) == "upsample")
        maps = (list(map(self._before_quantising, values)) for values in read)
        last = {tuple(self._spatial_sizes(x[0])): x[0] for x in maps if self._fits(x, image)}
        return list(map(topology.name_of, last.values()))

    def read_by_queries(self, image: tuple[int, ...]) -> list[str]:
        """What a transformer detector's queries learn of the image from.

        With deformable attention, those are the feature maps that it samples. Otherwise they are
        the image's tokens, as the later half of the attentions read them.
        """
        samplers = [node for node in self._nodes if node.op_type == "GridSample"]
        sampled = [self._heads(topology.inputs_of(node)[:1], image) for node in samplers]
        if maps := list(dict.fromkeys(name for names in sampled for name in names)):
            return maps
        of_image, read = set[ir.Value](), dict[str, None]()
        for node in self._nodes:
            family, inputs = self._operations.family_of_part(node), self._data(node)
            if family == "conv":
                # An attention inside the backbone is none of the encoder's.
                of_image, read = of_image | set(node.outputs), {}
            elif family == "attention":
                tokens = self._attended(node)
                if tokens in of_image and tokens is not None and len(self._shape(tokens)) == 3:
                    read[topology.name_of(tokens)] = None
            elif not of_image.isdisjoint(inputs) and not self._mixes_tokens(node):
                of_image.update(node.outputs)
        return list(read)[len(read) // 2 :]

    def patches(self, tokens: int, image: tuple[int, ...]) -> Patches | None:
        return find_patches(self._nodes, self._sizes, tokens, image)

    def _mixes_tokens(self, node: ir.Node) -> bool:
        """Whether a node multiplies or gathers data by data, as queries do to reach the image."""
        kinds, gathers = self._operations.kinds, node.op_type.startswith("Gather")
        operands = node.inputs if gathers else operators.operands(node)[:2]
        by_data = sum(x is not None and kinds[x] is Kind.DATA for x in operands) > 1
        return by_data and (gathers or operators.family(node.op_type) == "dense")

    def _heads(self, ends: list[ir.Value], image: tuple[int, ...]) -> list[str]:
        found, pending, seen = dict[str, None](), list(ends), set(ends)
        while pending:
            if (node := pending.pop().producer()) is None:
                continue
            family, inputs = self._operations.family_of_part(node), self._data(node)
            inputs = [_unpadded(self._before_quantising(value)) for value in inputs]
            if family == "attention" or node.op_type.startswith("Global"):
                return []
            if (family == "conv" or node.op_type == "ConvTranspose") and self._fits(inputs, image):
                found[topology.name_of(self._start_of_head(inputs[0]))] = None
            else:
                pending += [value for value in inputs if value not in seen]
                seen.update(inputs)
        return list(found)

    def _data(self, node: ir.Node) -> list[ir.Value]:
        """The activations that a node reads, as floats or quantised, without indices or scales."""
        kinds, reads = self._operations.kinds, topology.reads(node)
        data = [x for x in reads if kinds[x] is Kind.DATA and facts.shape_of(x) != ()]
        return [x for x in data if facts.is_float(x) or self._is_quantised(x)]

    def _is_quantised(self, value: ir.Value) -> bool:
        node = value.producer()
        sums = node is not None and node.op_type.endswith("Integer")
        return sums or value.dtype in (ir.DataType.INT8, ir.DataType.UINT8)

    def _before_quantising(self, value: ir.Value) -> ir.Value:
        node = value.producer()
        if node is None or node.op_type not in operators.QUANTISERS or facts.is_float(value):
            return value
        return topology.inputs_of(node)[0]

    def _fits(self, values: list[ir.Value], image: tuple[int, ...]) -> bool:
        """Whether the first tensor is a map over the image. A box's bins are convolved too."""
        sizes = self._spatial_sizes(values[0]) if values and self._is_map(values[0]) else []
        if len(sizes) != len(image):
            return False
        strides = [whole / size for whole, size in zip(image, sizes, strict=True) if size]
        return not strides or max(strides) < 1.5 * min(strides)

    def _start_of_head(self, value: ir.Value) -> ir.Value:
        """Back to where a head forks off. At its last convolution, a gradient covers one cell."""
        found, sizes, passed = value, self._spatial_sizes(value), set[ir.Node]()
        convolutions = 0
        while (node := value.producer()) is not None and (inputs := self._data(node)):
            passed.add(node)
            if self._operations.family_of_part(node) == "conv":
                convolutions, read = convolutions + 1, _unpadded(self._before_quantising(inputs[0]))
                if convolutions > _HEAD_DEPTH or self._spatial_sizes(read) != sizes:
                    break
                found = read if self._is_map(read) and read.producer() else found
                readers = _unpadded(inputs[0]).consumers()
                if readers[1:] and not passed.issuperset(readers):
                    break
            elif node.op_type in ("Add", "Concat") and len(inputs) > 1:
                break
            value = inputs[0]
        return found

    def _keeps_positions(self, value: ir.Value) -> bool:
        """Whether the scores have an entry for each position of the feature map `value`."""
        own, scores = (math.prod(n or 1 for n in self._shape(v)) for v in (value, self._scores))
        positions = self._spatial_sizes(value)
        same = scores >= own or positions == self._spatial_sizes(self._scores)
        return same and any(size != 1 for size in positions)

    def _shape(self, value: ir.Value) -> tuple[int | None, ...]:
        return shape_at(value, self._sizes) or ()

    def _is_named(self, value: ir.Value) -> bool:
        return (
            value.name in self._source.outline.tensors
            and facts.is_float(value)
            and self._operations.kinds[value] is Kind.DATA
        )

    def _is_map(self, value: ir.Value) -> bool:
        spread = any(size != 1 for size in self._spatial_sizes(value))
        return spread and value is not self._scores and self._is_named(value)

    def _spatial_sizes(self, value: ir.Value) -> list[int | None]:
        """The sizes of the axes that hold neither samples nor channels."""
        shape, axes = self._shape(value), self._source.axes
        secondary = (axes.batch(value), axes.channel(value))
        if len(shape) < 3 or secondary[1] is None:
            return []
        return [size for axis, size in enumerate(shape) if axis not in secondary]

    def _attended(self, node: ir.Node) -> ir.Value | None:
        """The tensor that the values of an attention are projected from."""
        value = self._operations.attentions[node].values
        projected = operators.projects_input(node)
        while (producer := value.producer()) is not None:
            family = self._operations.family_of_part(producer)
            data = [
                v for v in topology.inputs_of(producer) if self._operations.kinds[v] is Kind.DATA
            ]
            if not data or (projected and family != "movement"):
                break
            projected, value = projected or family in ("dense", "conv"), data[0]
        return value if projected and self._is_named(value) else None
