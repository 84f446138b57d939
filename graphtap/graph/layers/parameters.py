"""Finds a model's weights, and the names that its author would know them by."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import Array, DataType
from graphtap.graph.kinds import Kind
from graphtap.graph.layers.metadata import declared
from graphtap.graph.layers.scopes import Scope
from graphtap.graph.names import Namer
from graphtap.graph.padding import HIDING

# A format that knows a weight's dotted path puts it under this key of `Value.meta`.
PATH = "path"
# Names that exporters make up.
_GENERATED = re.compile(
    r"onnx::|^/|^_v_|^\d+$|^(val|const|constant|_?tensor_constant|convert_element_type|scalar_tensor"
    r"|permute|transpose|t|p2o\.\w+|helper\.constant)[_.]?\w*\d|const_fold|ReadVariableOp|^graphtap/",
    re.IGNORECASE,
)
_FOLDED = re.compile(
    r"(add|sub|rsub|mul|div|pow|neg|exp|log|r?sqrt|reciprocal|clamp|clone|detach|_to_copy|full|ones"
    r"|zeros|view|expand|unsqueeze|lift_fresh_copy|lifted_tensor|scalar_tensor)(_default)?(_\d+)?"
)
_ABOUT_QUANTISING = re.compile("scale|zero_?point|_zp")


@dataclass(frozen=True)
class Parameter:
    """A weight. `path` is its dotted name, and `name` that of its tensor in the file."""

    path: str
    name: str
    layer: str
    readers: tuple[str, ...]
    tensor: ir.TensorProtocol = field(repr=False, compare=False)

    def numpy(self) -> Array:
        array = self.tensor.numpy().view()
        array.flags.writeable = False
        return array


def parameters(
    graph: ir.Graph, kinds: Mapping[ir.Value, Kind], scopes: Mapping[ir.Node, Scope]
) -> list[Parameter]:
    """Each weight once, in the order of first use."""
    order = {node: index for index, node in enumerate(scopes)}
    stated = declared(graph)
    known = dict.fromkeys(stated.constants, False) | dict.fromkeys(stated.weights, True)
    weights, roles = [], _exported_roles(graph)
    for value in topology.all_values(graph):
        tensor = facts.stored_tensor(value)
        name = topology.name_of(value)
        if tensor is not None and known.get(name, _may_be_weight(value, tensor)):
            uses = list(_uses(value, kinds))
            if name in known and not uses:
                uses = [(use.node, use.idx) for use in value.uses()]
            if name not in known and _is_precomputed(value, tensor, uses, roles):
                continue
            if uses:
                weights.append((value, tensor, sorted(uses, key=lambda u: (order[u[0]], u[1]))))
    weights.sort(key=lambda weight: (order[weight[2][0][0]], weight[2][0][1]))
    unique, found = Namer(), []
    for value, tensor, uses in weights:
        (node, index), name = uses[0], topology.name_of(value)
        layer = scopes[node][-1].path if scopes[node] else ""
        readers = tuple(dict.fromkeys(topology.name_of(reader) for reader, _ in uses))
        path = name if name in known else value.meta.get(PATH) or _path(name, layer, node, index)
        found.append(Parameter(unique(path), name, layer, readers, tensor))
    return found


def _may_be_weight(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    if tensor.dtype in (*facts.INDEX_TYPES, DataType.STRING, DataType.BOOL):
        # Quantised biases are int32.
        return tensor.dtype == DataType.INT32 and any(
            operators.is_quantised_op(use.node.op_type) for use in value.uses()
        )
    named = value.is_initializer() and not _GENERATED.search(topology.name_of(value))
    named = named and not _is_folded(value)
    in_role = any(operators.weight_role(*use) for use in value.uses())
    return tensor.size > 1 or (tensor.size == 1 and (named or in_role))


def _is_folded(value: ir.Value) -> bool:
    """Whether PyTorch's newer exporter computed this constant, and named it after an operator."""
    exported = any("pkg.torch.onnx.fx_node" in use.node.metadata_props for use in value.uses())
    return exported and _FOLDED.fullmatch(topology.name_of(value)) is not None


def _exported_roles(graph: ir.Graph) -> dict[str, str]:
    """PARAMETER, BUFFER or the like for each tensor of a module, from PyTorch's newer exporter."""
    signature = graph.metadata_props.get("pkg.torch.export.ExportedProgram.graph_signature", "")
    return {path: role for role, path in re.findall(r": (\w+) target='(.*?)'", signature)}


def folded_from(value: ir.Value) -> list[str]:
    """The tensors that PyTorch's newer exporter says it computed a constant from."""
    stated = value.metadata_props.get("pkg.onnxscript.optimizer.folded_from", "")
    return re.findall("'(.*?)'", stated)


def _is_precomputed(
    value: ir.Value,
    tensor: ir.TensorProtocol,
    uses: Sequence[tuple[ir.Node, int]],
    roles: Mapping[str, str],
) -> bool:
    """Whether an exporter computed a constant from no weight: a mask, angles or a zero state."""
    if roles and (origins := folded_from(value)):
        return all(roles.get(name, "PARAMETER" * ("." in name)) != "PARAMETER" for name in origins)
    if not _GENERATED.search(topology.name_of(value)):
        return False
    if all(_is_first_state(node, index) for node, index in uses):
        return True
    # A weight in a file of its own is not read for this.
    added = all(node.op_type in ("Add", "Attention") for node, _ in uses)
    if not added or len(tensor.shape) < 2 or isinstance(tensor, ir.ExternalTensor):
        return False
    hidden = (array := tensor.numpy()).astype("float32") <= HIDING
    return bool(hidden.any() and (hidden | (array == 0)).all())


def _is_first_state(node: ir.Node, index: int) -> bool:
    if node.op_type in ("Expand", "Slice") and index == 0:
        return all(_is_first_state(*use) for use in node.outputs[0].uses())
    return node.op_type in operators.RECURRENT and index in (5, 6)


def _uses(value: ir.Value, kinds: Mapping[ir.Value, Kind]) -> Iterator[tuple[ir.Node, int]]:
    """The node inputs where a constant meets the data, after any transposing or dequantising."""
    pending, seen = [value], {value}
    while pending:
        for node, index in pending.pop().uses():
            if _is_setting(node, index) or node.op_type in operators.SHAPE_READERS:
                continue
            if any(kinds[output] is Kind.DATA for output in node.outputs):
                yield node, index
            fresh = [v for v in node.outputs if kinds[v] is not Kind.DATA and v not in seen]
            seen.update(fresh)
            pending += fresh


def _is_setting(node: ir.Node, index: int) -> bool:
    """Whether an input configures its node, as a shape or a scale does, and so is no weight."""
    op, value = node.op_type, node.inputs[index]
    # Scales and zero points describe a weight, and are none.
    if op in operators.TAKE_SETTINGS:
        return index > 0
    if op == "Where":
        return index == 0
    if op == "InstanceNormalization" and index > 0 and value is not None:
        # PyTorch writes a group normalisation as this, with ones and zeros, between two reshapes.
        around = [topology.inputs_of(node)[0].producer(), *node.outputs[0].consumers()]
        if all(other is not None and other.op_type == "Reshape" for other in around):
            return bool(_GENERATED.search(topology.name_of(value))) or not value.is_initializer()
    named = value is not None and _ABOUT_QUANTISING.search(topology.name_of(value)) is not None
    peers = [other.producer() for other in topology.inputs_of(node)]
    scales = op == "Mul" and any(
        p is not None and p.op_type == "DynamicQuantizeLinear" for p in peers
    )
    return scales or (named and operators.is_quantised_op(op))


def _path(name: str, layer: str, node: ir.Node, index: int) -> str:
    if _GENERATED.search(name):
        added = operators.float_equivalent(node.op_type) == "Add"
        last = "bias" if added else operators.weight_role(node, index) or "weight"
        return f"{layer}.{last}" if layer else last
    dotted = re.sub(r"/+", ".", name).removesuffix(":0")
    # Folding a batch normalisation into a convolution gives it a bias that is named so.
    dotted = re.sub(r"\.weight_bias$", ".bias", dotted)
    if re.search(r"\.[A-Za-z]", dotted) or not layer:
        return dotted
    # MXNet calls the weight of `conv1` `conv1_weight`.
    return f"{layer}.{dotted.removeprefix(topology.name_of(node) + '_')}"
