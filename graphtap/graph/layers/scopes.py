"""The modules that each node belongs to, recovered from what exporters leave behind."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from graphtap.graph import topology
from graphtap.graph.facts import is_float
from graphtap.graph.kinds import Kind
from graphtap.graph.layers import metadata
from graphtap.graph.rewrites.inline import calls_of
from graphtap.graph.topology import name_of

# A format that knows a node's modules puts its `Scope` under this key of `Node.meta`.
SCOPE = "scope"
DEEPEST = 64


class EnclosingModule(NamedTuple):
    """A module around a node: its whole dotted path, and its class if that is known."""

    path: str
    type: str = ""


# The modules around a node, outermost first, without the root.
Scope: TypeAlias = tuple[EnclosingModule, ...]

_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_TENSORFLOW_WRAPPER = re.compile(r"(Stateful)?PartitionedCall(_\d+)?")
# Tools that merge traced models put a prefix before the leading slash.
_TRACED = re.compile(r"/|[^/]+//")
_REPEAT = re.compile(r"(.+)_\d+")


def scopes(graph: ir.Graph, kinds: Mapping[ir.Value, Kind]) -> dict[ir.Node, Scope]:
    """The scope of each node. In a model without scopes, each node that computes is a module."""
    nodes = list(topology.all_nodes(graph))
    found = {node: scope for node in nodes if (scope := _declared(node)) is not None}
    if any(found.values()) or (found and metadata.LAYERS in graph.metadata_props):
        return _fill_gaps(nodes, found)
    found = {node: _traced(node) for node in nodes if _TRACED.match(name_of(node))}
    if any(found.values()):
        found = {node: scope for node, scope in found.items() if not _is_inserted(node)}
        found = _merge_repeated_calls(found, kinds)
        return _fill_gaps(nodes, _restore_containers(found))
    found = {node: scope for node in nodes if (scope := _slashed(node))}
    for node in nodes:
        if node not in found and any(kinds[value] is not Kind.CONSTANT for value in node.outputs):
            found[node] = (EnclosingModule(name_of(node), node.op_type),)
    return _fill_gaps(nodes, found)


def _declared(node: ir.Node) -> Scope | None:
    """The scope that a format recorded, or that PyTorch's `torch.export` exporter did."""
    if SCOPE in node.meta:
        return tuple(node.meta[SCOPE])
    if (stored := metadata.scope_of(node)) is not None:
        return tuple(EnclosingModule(*module) for module in dict(stored).items())[:DEEPEST]
    paths, classes = (
        [a or b for a, b in _QUOTED.findall(node.metadata_props.get(f"pkg.torch.onnx.{key}", ""))]
        for key in ("name_scopes", "class_hierarchy")
    )
    if not paths:
        return None
    classes += [""] * len(paths)
    # The last entry is the operator. Modules that the exporter made up have no real path.
    modules = [
        EnclosingModule(path, kind.rpartition(".")[2])
        for path, kind in zip(paths[:-1], classes, strict=False)
        if path and not path.startswith("_empty_nn_module_stack")
    ]
    return tuple({module.path: module for module in modules}.values())[:DEEPEST]


def _traced(node: ir.Node) -> Scope:
    """The scope in a name from PyTorch's tracer, such as `/layer1/layer1.0/conv1/Conv`.

    A member of a list repeats the name of the list.
    """
    modules: list[EnclosingModule] = []
    previous = ""
    for part in name_of(node).split("/")[:-1][:DEEPEST]:
        if not part:
            continue
        parent = modules[-1].path if modules else ""
        if previous and re.fullmatch(re.escape(previous) + r"\.\d+(_\d+)?", part):
            path = parent + part[len(previous) :]
        elif (call := _REPEAT.fullmatch(previous)) and part.startswith(f"{call[1]}."):
            path = parent + part[len(call[1]) :]
        else:
            path = f"{parent}.{part}" if parent else part
        modules.append(EnclosingModule(path))
        previous = part
    return tuple(modules)


def _is_inserted(node: ir.Node) -> bool:
    """Whether a quantiser added the node, and named it after a tensor of another module."""
    return node.op_type == "DynamicQuantizeLinear"


def _merge_repeated_calls(
    found: dict[ir.Node, Scope], kinds: Mapping[ir.Value, Kind]
) -> dict[ir.Node, Scope]:
    """Merge `relu_1` into `relu` where it is only a second call, with no weights of its own."""
    members: dict[str, list[ir.Node]] = defaultdict(list)
    for node, scope in found.items():
        for module in scope:
            members[module.path].append(node)

    def signature(path: str) -> tuple[list[str], set[str]]:
        work = [n for n in members[path] if any(kinds[v] is Kind.DATA for v in n.outputs)]
        inputs = [value for node in work for value in topology.inputs_of(node)]
        constants = [name_of(v) for v in inputs if kinds[v] is Kind.CONSTANT and is_float(v)]
        # A constant of the computation itself is named after its scope; a weight is not.
        return [node.op_type for node in work], {name for name in constants if name[0] != "/"}

    order = {path: index for index, path in enumerate(members)}
    first_call = {
        path: match[1]
        for path in order
        if (match := _REPEAT.fullmatch(path))
        and order.get(match[1], len(order)) < order[path]
        and signature(path) == signature(match[1])
    }

    def merged(scope: Scope) -> Scope:
        paths = [module.path for module in scope]
        for depth, module in enumerate(scope):
            if module.path in first_call:
                cut = len(module.path) - len(first_call[module.path])
                old, new = paths[depth], paths[depth][:-cut]
                paths[depth:] = [new + path[len(old) :] for path in paths[depth:]]
        return tuple(map(EnclosingModule, paths))

    return {node: merged(scope) for node, scope in found.items()}


def _restore_containers(found: dict[ir.Node, Scope]) -> dict[ir.Node, Scope]:
    """Restore the modules that the tracer omits, such as a ModuleDict, from weights' names."""
    true_path: dict[str, str] = {}
    for node, scope in found.items():
        for value in topology.inputs_of(node) if scope else ():
            owner = name_of(value).rpartition(".")[0]
            traced, real = scope[-1].path.split("."), owner.split(".")
            remaining = iter(reversed(real))
            if value.is_initializer() and len(real) > len(traced) and real[-1] == traced[-1]:
                if not all(part in remaining for part in reversed(traced)):
                    continue
                end = len(real)
                ends: list[int] = []
                for part in reversed(traced):
                    end = max(i for i in range(end) if real[i] == part)
                    ends.insert(0, end + 1)
                for module in scope:
                    true_path.setdefault(
                        module.path, ".".join(real[: ends[module.path.count(".")]])
                    )

    def restored(scope: Scope) -> Scope:
        modules, old, new = [], "", ""
        for module in scope:
            old, new = module.path, true_path.get(module.path, new + module.path[len(old) :])
            modules.append(EnclosingModule(new))
        return tuple(modules)

    return {node: restored(scope) for node, scope in found.items()} if true_path else found


def _slashed(node: ir.Node) -> Scope:
    """The scope in a TensorFlow name, such as `block1/conv/Conv2D`. `;` joins fused nodes."""
    parts = name_of(node).split(";")[0].split("/")[:-1]
    parts = [part for part in parts if part and not _TENSORFLOW_WRAPPER.fullmatch(part)][:DEEPEST]
    functions = {call.name.replace("/", "."): call.op_type for call in calls_of(node)}
    paths = [".".join(parts[: depth + 1]) for depth in range(len(parts))]
    return tuple(EnclosingModule(path, functions.get(path, "")) for path in paths)


def _common(scopes: Sequence[Scope]) -> Scope:
    shared = []
    for modules in zip(*scopes, strict=False):
        if len({module.path for module in modules}) > 1:
            break
        shared.append(modules[0])
    return tuple(shared)


def _fill_gaps(nodes: Sequence[ir.Node], found: dict[ir.Node, Scope]) -> dict[ir.Node, Scope]:
    """Put each node without a scope in the innermost module that holds all its consumers."""
    for node in reversed(nodes):
        if node not in found:
            readers = [found.get(use.node, ()) for value in node.outputs for use in value.uses()]
            found[node] = _common(readers)
    return {node: found[node] for node in nodes}
