"""Finds the nodes that a provider's error is about."""

from __future__ import annotations

import re

import onnx_ir as ir

from graphtap.engines.onnxruntime.placement import assigned_nodes
from graphtap.engines.onnxruntime.providers import CPU
from graphtap.graph import facts, topology

# The runtime's words for a node that fails in a run, and OpenVINO's for one that it cannot read,
# check or run. Its plug-in calls a node by the name of an output.
_NODE = re.compile(
    r"in \S+ node '(.*?)':|<Node\(\w+\): (.*?)>'|node '\w+::\w+ (\S+) \(|node with name '(.*?)'"
    r"|Operation name: (\S+)|operation of type: \w+ name: (\S+?)(?:/WithoutBiases)?(?:\s|$)"
)
# A tensor from the CPU that OpenVINO cannot take. Its readers must follow it there.
_UNRANKED = re.compile(r"Parameter operation with dynamic rank\. Operation name: (\S+)")
_OPERATORS = re.compile(
    r"does not support the following ONNX operations: ([\w., ]+)|output number of (\w+) node"
)
_SETTINGS = (ir.AttributeType.INT, ir.AttributeType.INTS, ir.AttributeType.STRING)


def blamed(graph: ir.Graph, message: str) -> list[str]:
    """The names of the nodes that have the form of one that the message names."""
    # For a node in a branch or a loop, the innermost comes last.
    named = ["".join(groups) for groups in _NODE.findall(message)]
    found = (nodes for name in reversed(named) if (nodes := _nodes_named(graph, name)))
    forms = set(map(_form, next(found, [])))
    operators = re.findall(r"\w+", " ".join(map("".join, _OPERATORS.findall(message))))
    unranked = _UNRANKED.findall(message)
    return [
        topology.name_of(node)
        for node in topology.all_nodes(graph)
        if node.op_type in operators
        or _form(node) in forms
        or any(value.name in unranked for value in topology.reads(node))
    ]


def _nodes_named(graph: ir.Graph, name: str) -> list[ir.Node]:
    makers = (n for n in topology.all_nodes(graph) if any(v.name == name for v in n.outputs))
    return [*assigned_nodes(graph, {name: CPU})] or [*makers]


def _form(node: ir.Node) -> tuple[object, ...]:
    """What a kernel's support usually depends on: all but the sizes and contents of the inputs."""
    inputs = tuple(None if x is None else (x.dtype, facts.rank_of(x)) for x in node.inputs)
    settings = {(k, str(a.value)) for k, a in node.attributes.items() if a.type in _SETTINGS}
    return node.op_type, inputs, len(topology.outputs_of(node)), frozenset(settings)
