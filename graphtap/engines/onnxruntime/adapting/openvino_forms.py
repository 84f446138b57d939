"""The nodes that OpenVINO accepts, and then fails on or gets wrong."""

from __future__ import annotations

import onnx_ir as ir

from graphtap.engines.onnxruntime.adapting import forms
from graphtap.graph import facts, operators, topology

_ALWAYS = operators.named(
    # It removes the node, and loses the name of the output.
    "Dropout "
    # It is wrong on many forms of these, or gives their results another shape.
    "DFT STFT RoiAlign FusedGemm MultiHeadAttention Attention"
)
# The operators of most of a network's work, which OpenVINO keeps after an error that names no node.
_COMMON = operators.named(
    "Add BatchNormalization Concat Constant Conv Div Erf Gemm GlobalAveragePool MatMul Mul Relu "
    "Reshape Sigmoid Softmax Sub Tanh Transpose"
)


def uncommon(graph: ir.Graph) -> list[str]:
    """The names of the nodes that are suspects, if an error names none."""
    nodes = topology.all_nodes(graph)
    return [topology.name_of(node) for node in nodes if node.domain or node.op_type not in _COMMON]


def is_faulty(node: ir.Node, is_plugin: bool) -> bool:
    """Whether the node is for the CPU. The plug-in takes more forms than OpenVINO's own build."""
    if node.op_type in _ALWAYS or forms.is_faulty(node):
        return True
    if is_plugin and node.op_type in ("Conv", "ConvTranspose") and _has_free_kernel(node):
        return True
    if node.op_type in operators.REDUCTIONS and facts.argument(node, 1, "axes", []) is None:
        # It needs to know how many axes there are.
        return True
    match node.op_type:
        case "GridSample":
            # It knows the modes only by the names that they had before opset 20.
            return topology.graph_of(node).opset_imports[""] >= 20
        case "LayerNormalization":
            return len(node.outputs) > 1
        case "ConvTranspose":
            # It is wrong, without an error, on `output_shape`. The plug-in was also wrong on the
            # two that take one gradient back into both branches of a residual block.
            readers = [reader.op_type for reader in topology.inputs_of(node)[0].consumers()]
            is_paired = is_plugin and readers.count("ConvTranspose") > 1
            return "output_shape" in node.attributes or is_paired
        case "AveragePool" | "MaxPool":
            return _is_faulty_pool(node)
        case "SpaceToDepth":
            return bool(facts.attribute(node, "mode") == "CRD")
        case "FusedMatMul":
            return any(facts.attribute(node, name) for name in ("transBatchA", "transBatchB"))
    return False


def _has_free_kernel(node: ir.Node) -> bool:
    """Whether the weights' shape varies, as it does in a weight's gradient with a free batch."""
    shape = facts.shape_of(topology.inputs_of(node)[1])
    return shape is None or not all(isinstance(size, int) for size in shape)


def _is_faulty_pool(node: ir.Node) -> bool:
    rounds_up, dilations = facts.attribute(node, "ceil_mode"), facts.attribute(node, "dilations")
    pads_itself = facts.attribute(node, "auto_pad", "").startswith("SAME")
    if pads_itself and (rounds_up or max(dilations or [1]) > 1):
        # Its windows lie elsewhere than the runtime's.
        return True
    # It ignores the order of the indices, and counts the part of a window beyond the padding.
    counts_beyond = rounds_up and facts.attribute(node, "count_include_pad")
    return bool(counts_beyond or facts.attribute(node, "storage_order"))
