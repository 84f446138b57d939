"""The size and cost of a model and of each layer, which need no run and read no weight."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.statistics.accumulator import Stats, stats
from graphtap.analysis.structure import compute, weight_tree
from graphtap.analysis.structure.summary_records import (
    LayerSummary,
    ParameterSummary,
    Summary,
    TensorSummary,
)
from graphtap.analysis.structure.timing import Timing, timing
from graphtap.analysis.structure.tree import Module, Tree
from graphtap.analysis.structure.weight_summary import summarise_weights
from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.graph import facts, operators, topology
from graphtap.graph.layers.parameters import Parameter, folded_from
from graphtap.graph.layers.selection import Index, Patterns, as_patterns
from graphtap.graph.names import public_name
from graphtap.inputs.caches import cache_tensors
from graphtap.inputs.dry_run import DryRun
from graphtap.inputs.sizes import chosen_sizes
from graphtap.inputs.synthetic import usual_run
from graphtap.model import load


def summary(
    model: Any,
    *,
    depth: int | None = None,
    select: Patterns | None = None,
    dims: Mapping[str, int] | None = None,
    time: bool = False,
) -> Summary:
    """Each layer's type, output shapes, parameters, multiply-accumulates and activation memory.

    `select` chooses layers by path, wildcard or `op:Conv`. `depth` counts levels from the root, or
    from those layers. `dims` sets dynamic dimensions by name; by default the batch is 1. With
    `time`, the model runs on made-up inputs on its device, and each layer has its `seconds`.

    `model` can also be a tree of weights: Flax's variables, a `state_dict`, or any nested dict.
    """
    for name, size in {"depth": depth or 0, **(dims or {})}.items():
        if not hasattr(size, "__index__") or size < 0:
            raise InputError(f"{name} is a whole number from 0, not {size!r:.80}.")
    if weight_tree.is_weight_tree(model):
        if dims or time:
            raise InputError("`dims` and `time` need a model, and this is a tree of weights.")
        return summarise_weights(model, depth, select)
    loaded = load(model)
    source = loaded.source
    run = usual_run(source, chosen_sizes(source, dims or {}))
    measured = timing(loaded, run.sizes, compute.Compute(source, run)) if time else None
    return summarise(Tree(source), run, depth, select, measured)


def summarise(
    tree: Tree,
    at: Mapping[str, int] | DryRun,
    depth: int | None = None,
    select: Patterns | None = None,
    measured: Timing | None = None,
) -> Summary:
    source, graph = tree.source, tree.source.model.graph
    run = at if isinstance(at, DryRun) else tree.at(at)
    sizes, sized = run.sizes, compute.sized_graph(source, run)
    resolved = {} if sized is graph else topology.values_by_name(sized)
    products, memory = compute.Compute(source, run), compute.activation_memory(source, run)
    weights = {path: _weight(source, p) for path, p in source.outline.parameters.items()}

    copies, caches = _copies(source), cache_tensors(source)

    def counted(paths: Iterable[str]) -> list[ParameterSummary]:
        return [weights[path] for path in {copies.get(path, path) for path in paths}]

    def tensor(value: ir.Value) -> TensorSummary:
        dtype = None if value.dtype is None else value.dtype.numpy().name
        shape = compute.shape_at(resolved.get(topology.name_of(value), value), sizes)
        if shape is not None and facts.is_sequence(value):
            shape = (None, *shape)
        name = public_name(value)
        return TensorSummary(name, "string" if dtype == "object" else dtype, shape, name in caches)

    def row(module: Module) -> LayerSummary:
        layer = module.layer
        results = [source.outline.values[name][0] for name in layer.outputs]
        outputs = [tensor(value) for value in results]
        is_function = layer.path not in source.outline.layers
        if is_function and tree.is_transposed(results[0]) and (shape := outputs[0].shape):
            outputs = [replace(outputs[0], shape=(shape[0], *shape[2:], shape[1]))]
        return LayerSummary(
            layer.path,
            module.depth,
            module.type,
            module.settings,
            tuple(outputs),
            sum(weight.count for weight in counted(layer.parameters)),
            *products.total(layer.nodes),
            *memory.total(layer.nodes),
            None if measured is None else measured.total(layer.nodes),
        )

    modules = list(_chosen(tree, depth, select))
    rows = {module.path: row(module) for module in modules}
    held = {path for module in modules for path in module.layer.parameters}
    return Summary(
        source.name,
        dict(sizes),
        tuple(map(tensor, graph.inputs)),
        tuple(map(tensor, graph.outputs)),
        {path: rows[path] for path in rows if path in source.outline.layers},
        {path: weight for path, weight in weights.items() if path in held or select is None},
        sum(weight.count for weight in counted(weights)),
        sum(weight.bytes for weight in counted(weights)),
        sum(weight.count for weight in weights.values() if _is_statistic(source, weight)),
        *products.total(),
        *memory.total(),
        (*(measured.notes if measured else ()), *source.notes, *_sharing(tree, copies)),
        depth is not None or select is not None,
        None if measured is None else measured.seconds,
        tuple(rows.values()),
    )


def _chosen(tree: Tree, depth: int | None, select: Patterns | None) -> Iterator[Module]:
    modules = list(tree.root.walk(with_functions=True))
    if select is None:
        yield from [m for m in modules[1:] if depth is None or m.depth <= depth] or [tree.root]
        return
    operators: dict[str, list[str]] = {}
    # A node or a tensor stands for the layer that holds it.
    inside: dict[str, list[str]] = {}
    for module in modules:
        for node in module.own:
            operators.setdefault(node.op_type, []).append(module.path)
            for name in (topology.name_of(node), *map(public_name, topology.outputs_of(node))):
                inside.setdefault(name, []).append(module.path)
    paths = [module.path for module in modules]
    index = Index(paths, [inside], operators, "layer", f" in {tree.source.name}")
    matched = set(index.find(select))
    # A layer that is named exactly is wanted with its inside.
    opened = matched.intersection(as_patterns(select))
    wanted = {
        inner
        for module in modules
        if module.path in matched
        for inner in module.walk(with_functions=True)
        if inner.depth - module.depth <= (int(module.path in opened) if depth is None else depth)
    }
    yield from (module for module in modules if module in wanted)


def _copies(source: Source) -> dict[str, str]:
    """The path of the original, for each weight that an exporter has stored again, transposed.

    That happens to a head that is tied to a table, and for each call of a layer after the first.
    """
    weights = [w for w in source.outline.parameters.values() if len(w.tensor.shape) == 2]
    tables = [w for w in weights if any(n.op_type == "Gather" for n, _ in _uses(source, w.name))]
    first, found = {weight.name: weight for weight in weights}, {}
    for weight in weights:
        original = weight
        if len(origins := folded_from(source.outline.values[weight.name][0])) == 1:
            original = first.setdefault(origins[0], weight)
        elif weight.name.startswith("onnx::MatMul"):
            # The tracer leaves no mark, and calls the second use of `fc` `fc_1`.
            called = first.setdefault(re.sub(r"_\d+\b", "", weight.path), weight)
            tied = (table for table in tables if _equal(weight, table, transposed=True))
            same = called is not weight and _equal(weight, called, transposed=False)
            original = next(tied, called if same else weight)
        if original is not weight and original.tensor.size == weight.tensor.size:
            found[weight.path] = original.path
    return found


def _equal(a: Parameter, b: Parameter, transposed: bool) -> bool:
    """Whether two weights hold the same numbers. External weights are not read for this."""
    outside = any(isinstance(weight.tensor, ir.ExternalTensor) for weight in (a, b))
    if outside or a.tensor.size != b.tensor.size:
        return False
    return np.array_equal(a.numpy().T if transposed else a.numpy(), b.numpy())


def _sharing(tree: Tree, copies: Mapping[str, str]) -> Iterator[str]:
    """A note on why the layers' counts add up to more than the total, if they do."""
    home = {topology.name_of(node): module for module in tree.root.walk() for node in module.own}
    weights = tree.source.outline.parameters.values()
    shared = [w.path for w in weights if len({home.get(name) for name in w.readers}) > 1]
    if shared := list(dict.fromkeys([*shared, *copies.values()])):
        yield f"The total counts once what several layers share: {listing(shared, 3)}."


def release(weight: Parameter) -> None:
    """Close the file of a mapped weight. Models have thousands of weights."""
    if isinstance(weight.tensor, ir.ExternalTensor):
        # An array that is still in use keeps its map.
        with contextlib.suppress(BufferError):
            weight.tensor.release()


def _uses(source: Source, name: str) -> list[tuple[ir.Node, int]]:
    return [(use.node, use.idx) for value in source.outline.values[name] for use in value.uses()]


def _weight(source: Source, weight: Parameter) -> ParameterSummary:
    tensor, count = weight.tensor, weight.tensor.size
    for node, index in _uses(source, weight.name):
        if node.op_type in operators.PACKED_MATMULS and index == 1:
            # Several weights are packed into each byte.
            count = facts.attribute(node, "K") * facts.attribute(node, "N")
    dtype, shape = tensor.dtype.numpy().name, tuple(tensor.shape.numpy())
    read = functools.partial(_read_stats, weight)
    return ParameterSummary(weight.path, weight.name, dtype, shape, count, tensor.nbytes, read)


def _read_stats(weight: Parameter) -> Stats | None:
    found = stats(weight.numpy())
    release(weight)
    return found


def _is_statistic(source: Source, weight: ParameterSummary) -> bool:
    uses = _uses(source, weight.name)
    by_place = all(node.op_type.startswith("BatchNorm") and index > 2 for node, index in uses)
    return by_place or weight_tree.STATISTIC.search(weight.path) is not None
