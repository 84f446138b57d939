"""Rewrites the forms that OpenVINO refuses or gets wrong into equal ones that it runs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.engines.onnxruntime.adapting import openvino_forms
from graphtap.graph import facts, operators, topology
from graphtap.graph.builder import Builder, Tensor
from graphtap.graph.facts import DataType
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.topology import name_of

# OpenVINO's provider takes no node of a nested graph with this name. In any other it takes some,
# and then fails on the tensors that they read from the outer graph.
_SKIPPED_GRAPH = "tf2onnx"
_CLASSICAL = "ai.onnx.ml"


@dataclass(frozen=True)
class Interface:
    """How an adapted model's inputs and outputs differ from the original's. By default, not."""

    # The ranks that inputs have gained.
    ranks: dict[str, int] = field(default_factory=dict)
    # For each of the original's outputs, its place among the adapted model's.
    places: list[int] | None = None

    def feeds(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The feeds, with leading axes of size 1 added to reach their ranks."""
        ranked = {k: np.array(given[k], ndmin=rank) for k, rank in self.ranks.items() if k in given}
        return {**given, **ranked}

    def results(self, found: list[Any]) -> list[Any]:
        """The original's outputs. An array that is repeated is copied."""
        if self.places is None:
            return found
        results, seen = [], set()
        for place in self.places:
            repeated = place in seen and isinstance(found[place], np.ndarray)
            results.append(found[place].copy() if repeated else found[place])
            seen.add(place)
        return results


def adapted(
    model: ir.Model, on_cpu: Collection[str], is_plugin: bool
) -> tuple[ir.Model, Interface]:
    """A clone that suits OpenVINO. `on_cpu` names more nodes to leave to the CPU."""
    model = model.clone()
    b = Builder(model.graph)
    places = _merge_repeated_outputs(b.root)
    ranks = _rank_broadcast_inputs(b.root)
    moved = _copy_outputs_that_are_not_computed(b) | _readers_of_unknown_ranks(b.root, is_plugin)
    _declare_ranks(b.root)
    _transpose_shared_square_weights(b)
    _copy_shared_square_kernels(b)
    if not is_plugin:
        _rename_constant_results(b)
        _copy_results_of_convolutions(b)

    def is_for_cpu(node: ir.Node) -> bool:
        # OpenVINO takes a branch or a loop whole, whatever is in it.
        nested = (inner for graph in topology.subgraphs(node) for inner in graph)
        own = node.name in on_cpu or openvino_forms.is_faulty(node, is_plugin)
        return own or any(map(is_for_cpu, nested))

    _leave_to_cpu(b, [node for node in b.root if node in moved or is_for_cpu(node)])
    for graph in topology.owners(b.root):
        graph.name = _SKIPPED_GRAPH
    return model, Interface(ranks, places)


def _merge_repeated_outputs(graph: ir.Graph) -> list[int]:
    """With outputs that are copies of one tensor, OpenVINO gets others wrong without an error."""
    sources = dict[ir.Value, int]()
    places = []
    for value in graph.outputs:
        while (producer := value.producer()) is not None and producer.op_type == "Identity":
            [value] = topology.inputs_of(producer)
        places.append(sources.setdefault(value, len(sources)))
    graph.outputs.clear()
    graph.outputs.extend(sources)
    for node in reversed(list(graph)):
        result = node.outputs[0]
        if node.op_type == "Identity" and not (result.uses() or result.is_graph_output()):
            graph.remove(node, safe=True)
    return places


def _copy_outputs_that_are_not_computed(b: Builder) -> set[ir.Node]:
    """OpenVINO refuses an input or a constant as an output. Returns the copies for the CPU.

    The runtime would fold away those of constants, and OpenVINO fails on an empty input.
    """
    for_cpu = set()
    for place, value in enumerate(b.root.outputs):
        producer = value.producer()
        if producer is None or producer.op_type == "Constant":
            copy = b.node("Identity", 1, b[value])
            b.root.outputs[place] = copy.outputs[0]
            if not value.is_graph_input() or 0 in (facts.shape_of(value) or ()):
                for_cpu.add(copy)
    return for_cpu


def _rank_broadcast_inputs(graph: ir.Graph) -> dict[str, int]:
    """OpenVINO refuses unknown ranks. An input that is only expanded can take its target's."""
    ranks = {}
    for value in graph.inputs:
        readers = value.consumers()
        if value.shape is None and [node.op_type for node in readers] == ["Expand"]:
            data, target = topology.inputs_of(readers[0])
            match facts.shape_of(target):
                case (int(rank),) if data is value:
                    ranks[name_of(value)] = rank
                    value.shape = readers[0].outputs[0].shape = ir.Shape([None] * rank)
    return ranks


def _transpose_shared_square_weights(b: Builder) -> None:
    """Give a Gemm that transposes a square weight a transposed copy, if another node reads it too.

    OpenVINO packs such a weight once for both, so a square linear layer's gradient is wrong.
    """
    for node in list(topology.all_nodes(b.root)):
        if node.op_type == "Gemm" and facts.attribute(node, "transB"):
            weight = topology.inputs_of(node)[1]
            stored = facts.stored_tensor(weight)
            if stored is not None and stored.shape[0] == stored.shape[1] and len(weight.uses()) > 1:
                node.replace_input_with(1, b.const(stored.numpy().T.copy(), stored.dtype).value)
                del node.attributes["transB"]


def _copy_shared_square_kernels(b: Builder) -> None:
    """Give a ConvTranspose its own copy of a shared kernel with as many outputs as inputs.

    OpenVINO packs such a kernel once for it and for a Conv, as in a strided layer and its gradient.
    """
    kind_of = kinds(b.root)
    for node in list(topology.all_nodes(b.root)):
        if node.op_type != "ConvTranspose":
            continue
        weight, graph = topology.inputs_of(node)[1], topology.graph_of(node)
        shape, groups = facts.shape_of(weight), facts.attribute(node, "group", 1)
        is_square = shape is None or shape[0] == groups * shape[1]
        if is_square and kind_of[weight] is Kind.CONSTANT and len(weight.uses()) > 1:
            # These fold into a copy, also of a kernel that is cast or dequantised.
            with b.inside(graph):
                negated = b.node("Neg", 1, b[weight])
                copy = b.node("Neg", 1, b[negated.outputs[0]])
            graph.insert_before(node, [negated, copy])
            node.replace_input_with(1, copy.outputs[0])


def _rename_constant_results(b: Builder) -> None:
    """OpenVINO cuts the name of a result that it has folded at the first slash, and loses it."""
    kind_of = kinds(b.root)
    for value in (value for node in b.root for value in topology.outputs_of(node)):
        if kind_of[value] is not Kind.DATA and "/" in name_of(value):
            value.name = b.name(name_of(value).replace("/", "."))


def _copy_results_of_convolutions(b: Builder) -> None:
    """Give each Conv one reader, so that its result does not leave OpenVINO's part of the graph.

    Where it does, and the graph is split, the provider leaves that whole part to the CPU.
    """
    for node in [node for node in b.root if node.op_type == "Conv"]:
        [result] = node.outputs
        if result.is_graph_output() or len(result.uses()) > 1:
            # The runtime would remove an Identity.
            copy = b.node("Sum", 1, b[result])
            b.root.insert_after(node, copy)
            result.replace_all_uses_with(copy.outputs[0], replace_graph_outputs=True)
            copy.replace_input_with(0, result)
            result.name, copy.outputs[0].name = copy.outputs[0].name, result.name


def _declare_ranks(graph: ir.Graph) -> None:
    """A tensor that OpenVINO takes from the CPU needs a rank, which the runtime may not infer."""
    for value in topology.all_values(graph):
        rank = facts.rank_of(value)
        if value.shape is None and rank and facts.is_tensor(value):
            value.shape = ir.Shape([None] * rank)


def _readers_of_unknown_ranks(graph: ir.Graph, is_plugin: bool) -> set[ir.Node]:
    """The nodes that an unknown rank reaches from an input or a sequence, until it is known.

    The plug-in takes any tensor of unknown rank from the CPU for a scalar.
    """
    unranked = {value for value in graph.inputs if value.shape is None}
    if is_plugin:
        results = (value for node in graph for value in node.outputs if value.shape is None)
        unranked |= {value for value in results if facts.rank_of(value) is None}
    readers = set()
    for node in graph:
        if node.op_type == "SequenceAt" or unranked.intersection(topology.reads(node)):
            readers.add(node)
            unranked.update(value for value in node.outputs if facts.rank_of(value) is None)
    return readers


def _leave_to_cpu(b: Builder, nodes: list[ir.Node]) -> None:
    """Move each node into a branch that is always taken.

    OpenVINO has no option for this. But its build of the runtime takes no If that returns text,
    and its plug-in none that holds an operator of classical machine learning.
    """
    if not nodes:
        return
    # An initializer that is also an input is no constant, so the branch is not folded away.
    taken = ir.Value(name=b.name("graphtap/taken"), type=ir.TensorType(DataType.BOOL))
    taken.const_value, taken.shape = ir.Tensor(np.array(True), name=taken.name), ir.Shape([])
    b.root.register_initializer(taken)
    b.root.inputs.append(taken)
    b.root.opset_imports.setdefault(_CLASSICAL, 1)
    for node in nodes:
        if (branch := _move_into_branch(b, node, taken)) is not None:
            _add_text_output(b, branch, b[taken])


def _add_text_output(b: Builder, branch: ir.Node, taken: Tensor) -> None:
    for graph in topology.subgraphs(branch):
        with b.inside(graph):
            number = taken.cast(DataType.INT64)
            table = {"cats_int64s": [0], "cats_strings": ["unused"]}
            b.output(b.op("CategoryMapper", number, domain=_CLASSICAL, **table))
    branch.resize_outputs(len(branch.outputs) + 1)
    branch.outputs[-1].name = b.name("graphtap/text")


def _move_into_branch(b: Builder, node: ir.Node, taken: ir.Value) -> ir.Node | None:
    """The If that now holds the node. None if its results are not tensors of known types."""
    results = topology.outputs_of(node)
    types = [value.dtype for value in results if facts.is_tensor(value) and value.dtype]
    if len(types) < len(results):
        return None

    def unused() -> list[Tensor]:
        shapes = [[1] * (facts.rank_of(value) or 0) for value in results]
        zeros = [ir.Tensor(np.zeros(s, t.numpy())) for s, t in zip(shapes, types, strict=True)]
        return [b.ops("Constant", 1, value=tensor)[0] for tensor in zeros]

    then, otherwise = b.subgraph([], list), b.subgraph([], unused)
    branches = [ir.AttrGraph("then_branch", then), ir.AttrGraph("else_branch", otherwise)]
    branch = ir.Node("", "If", [taken], branches, num_outputs=len(results))
    b.append(branch)
    b.root.insert_before(node, branch)
    for inner, outer in zip(results, branch.outputs, strict=True):
        inner.name, outer.name = outer.name, inner.name
        outer.type, outer.shape = inner.type, inner.shape
        inner.replace_all_uses_with(outer, replace_graph_outputs=True)
    b.root.remove(node)
    then.append(node)
    if node.op_type in operators.WINDOWED:
        # The runtime infers wrong sizes for some windows, and an If would hold the node to them.
        with b.inside(then):
            one = b[taken].cast(DataType.INT64)
            results = [b.op("Reshape", b[x], b.op("Shape", b[x]) * one).value for x in results]
    then.outputs.extend(results)
    return branch
