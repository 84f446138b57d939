"""Turns an export with `Mark` nodes into a plain graph that has the framework's names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from graphtap.formats.frameworks.exporters import DOMAIN, DynamicAxes, input_names
from graphtap.formats.frameworks.tensor_names import TensorNames
from graphtap.formats.frameworks.trace import Call, Trace
from graphtap.graph import operators, topology
from graphtap.graph.facts import Array
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.layers import metadata
from graphtap.graph.names import Namer
from graphtap.graph.rewrites.prune import remove


@dataclass
class ExportSignature:
    """The exported function's arguments, in order (inputs, parameters, buffers), and outputs."""

    inputs: Mapping[str, Array]
    dynamic: DynamicAxes
    outputs: Sequence[str]
    parameters: Mapping[str, Array]
    buffers: Mapping[str, Array]


def finish_export(model: ir.Model, trace: Trace, signature: ExportSignature) -> list[str]:
    """Name the model's tensors and layers, and remove its marks, in place. Returns notes."""
    graph = model.graph
    marks = {_number(node): node for node in graph if node.op_identifier()[:2] == (DOMAIN, "Mark")}
    graph.outputs[:] = [marks[number].outputs[0] for number in range(len(trace.marks))]
    _tidy(model)
    _start_relu6_with_relu(graph)
    state = _bind_weights(graph, signature)
    calls = _calls(graph, trace, marks)
    naming = _tensor_names(trace, marks, signature)
    values = _unmark(graph, trace, marks, naming, calls)
    graph.outputs[:] = [values[naming.first_mark[mark]] for mark in trace.calls[0].outputs]
    graph.opset_imports.pop(DOMAIN, None)
    names = {values[home]: name for home, name in naming.names.items()}
    _rename(graph, names | state, calls, naming)
    weights = [path for path in signature.parameters if path in graph.initializers]
    stored = (name for inner in topology.all_graphs(graph) for name in inner.initializers)
    constants = [name for name in stored if name not in signature.parameters]
    metadata.Declared(naming.layers(), weights, constants).store(graph)
    return naming.notes()


def _number(mark: ir.Node) -> int:
    (attribute,) = (a for name, a in mark.attributes.items() if name in ("number", "message"))
    return int(attribute.value)


def _source(mark: ir.Node) -> ir.Value:
    return topology.inputs_of(mark)[0]


def _tidy(model: ir.Model) -> None:
    """Remove what computes nothing, and move constants out of the way."""
    graph = model.graph
    for node in reversed(list(graph)):
        if node.op_type == "Identity":
            node.outputs[0].replace_all_uses_with(_source(node))
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            remove(graph, node)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for name, value in list(graph.initializers.items()):
        if not value.uses():
            del graph.initializers[name]
    # Exporters leave stack traces here, with the paths of the user's files.
    holders: list[Any] = [model, graph, *topology.all_nodes(graph), *topology.all_values(graph)]
    for holder in holders:
        holder.metadata_props.clear()
        holder.doc_string = None
    for node in topology.all_nodes(graph):
        if (node.domain, node.op_type) == (DOMAIN, "Stop"):
            node.domain, node.op_type = "", "Identity"
            node.metadata_props[metadata.STOP] = "true"


def _start_relu6_with_relu(graph: ir.Graph) -> None:
    """Put a Relu before each Clip to [0, 6]. At zero, Clip passes a gradient and ReLU6 none."""
    for node in [node for node in topology.all_nodes(graph) if node.op_type == "Clip"]:
        bounds = [bound.const_value for bound in topology.inputs_of(node)[1:]]
        numbers = [
            b.numpy().item() for b in bounds if b is not None and b.dtype.is_floating_point()
        ]
        if numbers == [0, 6]:
            relu = ir.node("Relu", [_source(node)])
            topology.graph_of(node).insert_before(node, relu)
            node.replace_input_with(0, relu.outputs[0])


def _bind_weights(graph: ir.Graph, signature: ExportSignature) -> dict[ir.Value, str]:
    """Turn the weights into initializers, and return their paths.

    They were exported as inputs so that the exporter would neither fold nor transpose them.
    """
    given = {topology.name_of(value): value for value in graph.inputs}
    count, state = len(signature.inputs), {**signature.parameters, **signature.buffers}
    names = input_names(count + len(state))
    graph.inputs[:] = [given[name] for name in names[:count]]
    for value, array, dynamic in zip(
        graph.inputs, signature.inputs.values(), signature.dynamic, strict=True
    ):
        value.shape = ir.Shape([dynamic.get(axis, size) for axis, size in enumerate(array.shape)])
    paths = {}
    for name, (path, array) in zip(names[count:], state.items(), strict=True):
        weight = given.get(name)
        if weight is not None and weight.uses():
            weight.const_value = ir.Tensor(np.asarray(array, order="C"))
            graph.register_initializer(weight)
            paths[weight] = path
    return paths


def _calls(graph: ir.Graph, trace: Trace, marks: Mapping[int, ir.Node]) -> dict[ir.Node, Call]:
    """The innermost call of a layer that each node belongs to, judged by the marks around it."""
    kind = kinds(graph)
    numbers = {node: number for number, node in marks.items()}
    # The last mark that each node depends on. Data that bypassed a call's marks is not its work.
    latest: dict[ir.Node | None, int] = {None: -1}
    for node in graph:
        before = max((latest[value.producer()] for value in topology.reads(node)), default=-1)
        latest[node] = numbers.get(node, before)
    found: dict[ir.Node, Call] = {}
    for number, call in enumerate(trace.marks):
        # What an argument is computed from is the caller's work.
        owner = call if number in call.outputs else call.parent or call
        found[marks[number]] = owner
        pending = [_source(marks[number])]
        while pending:
            value = pending.pop()
            maker = value.producer()
            if maker is None or maker in found:
                continue
            own = owner
            while kind[value] is Kind.DATA and own.inputs and own.parent:
                if not 0 <= latest[maker] < own.inputs[0]:
                    break
                own = own.parent
            found[maker] = own
            pending += topology.reads(maker)
    return found


def _tensor_names(
    trace: Trace, marks: Mapping[int, ir.Node], signature: ExportSignature
) -> TensorNames:
    made = {node.outputs[0]: number for number, node in marks.items()}
    origins = {}
    for number, call in enumerate(trace.marks):
        source = _source(marks[number])
        if source in made:
            origins[number] = made[source]
        elif number in call.inputs and not source.is_initializer():
            made[source] = number

    def differs(number: int, naming: TensorNames) -> bool:
        source = _source(marks[number])
        if number in trace.marks[number].inputs:
            return source.is_initializer()
        while source.producer() is not None:
            if sum(use.node.op_type not in operators.SHAPE_READERS for use in source.uses()) > 1:
                return True
            earlier = made.get(source)
            if (
                earlier is None
                or earlier in naming.copies
                or marks[earlier] is not source.producer()
            ):
                return False
            source = _source(marks[earlier])
        return True

    taken = [*signature.parameters, *signature.buffers]
    return TensorNames(trace, origins, differs, list(signature.inputs), signature.outputs, taken)


def _unmark(
    graph: ir.Graph,
    trace: Trace,
    marks: Mapping[int, ir.Node],
    naming: TensorNames,
    calls: dict[ir.Node, Call],
) -> dict[int, ir.Value]:
    """Remove the `Mark` nodes, and return the value at each mark.

    A mark that needs a tensor of its own becomes an Identity or a Dropout.
    """
    graph.outputs.clear()
    values = {}
    for number, call in enumerate(trace.marks):
        node = marks[number]
        values[number] = _source(node)
        if number in naming.copies:
            inputs, ratio = [_source(node)], call.layer.settings.get("dropout")
            if number in call.outputs and isinstance(ratio, float) and 0 <= ratio < 1:
                tensor = ir.Tensor(np.array(ratio, np.float32))
                inputs.append(ir.val(f"graphtap/ratio{number}", const_value=tensor))
                graph.register_initializer(inputs[1])
            copy = ir.node("Dropout" if len(inputs) > 1 else "Identity", inputs)
            graph.insert_before(node, copy)
            values[number], calls[copy] = copy.outputs[0], calls[node]
            values[number].type = node.outputs[0].type
        node.outputs[0].replace_all_uses_with(values[number])
        graph.remove(node, safe=True)
    return values


def _rename(
    graph: ir.Graph,
    names: Mapping[ir.Value, str],
    calls: Mapping[ir.Node, Call],
    naming: TensorNames,
) -> None:
    """Give the values in `names` those names, and all other nodes and values generated ones.

    Generated names start with a slash, so that a pattern for layers does not match them.
    """
    names, unique, unique_node = dict(names), Namer(names.values()), Namer()
    for outer in graph:
        lineage = calls[outer].lineage
        frames = {naming.path(call): call.layer.type for call in lineage}
        prefix = f"/{naming.path(lineage[-1])}" if lineage else ""
        bodies = topology.subgraphs(outer)
        for node in (outer, *(n for body in bodies for n in topology.all_nodes(body))):
            metadata.store_scope(node, frames.items())
            node.name = unique_node(f"{prefix}/{node.op_type}")
            inner = [v for body in topology.subgraphs(node) for v in body.inputs]
            inner += [v for body in topology.subgraphs(node) for v in body.initializers.values()]
            for index, value in enumerate(topology.outputs_of(node)):
                names.setdefault(value, unique(f"{node.name}_output_{index}"))
            names.update((value, unique(f"{node.name}/inner")) for value in inner)
    for value in graph.initializers.values():
        if value not in names:
            names[value] = unique("/constant")
    ir.convenience.rename_values(list(names), list(names.values()))
