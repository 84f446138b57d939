"""The names `hidden_states`, `attentions` and `cross_attentions`, which any transformer answers to.

They are tensors of a copy of the model, which is made only when a name is not the model's own.
Each lies on the way to the outputs, so a patch of it takes effect, and its gradient is whole.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import TypeVar

import onnx_ir as ir

from graphtap.errors import GradientError, GraphtapError, ModelError, NotFoundError
from graphtap.formats.source import Source
from graphtap.graph import attention, facts, operators, topology
from graphtap.graph.builder import Builder, Tensor
from graphtap.graph.kinds import kinds
from graphtap.graph.layers.selection import wildcard
from graphtap.graph.residual_stream import SKIP_NORMS, ResidualStream
from graphtap.graph.rewrites.branches import inline_branch, switch_of
from graphtap.graph.rewrites.upgrade import upgrade
from graphtap.graph.shapes.axes import Axes
from graphtap.graph.subgraph import made_from

T = TypeVar("T")
_Zeros = dict[Hashable, Tensor]
HIDDEN_STATES, ATTENTIONS, CROSS_ATTENTIONS = "hidden_states", "attentions", "cross_attentions"
_SELECTOR = re.compile(rf"({HIDDEN_STATES}|{ATTENTIONS}|{CROSS_ATTENTIONS})(\.[-\d*?]+|\*)?")


class MissingSelector(NotFoundError):
    """A name is one of this module's, and the source that was asked does not have it yet."""


class MissingAttentions(MissingSelector):
    """The name is that of attention probabilities, for which fused operators are written out."""


def is_selector(name: object) -> bool:
    return isinstance(name, str) and _SELECTOR.fullmatch(name) is not None


def selected(source: Source, name: str) -> list[str]:
    """The tensors that a selector stands for: a group, a number in it, or a wildcard."""
    group, _, number = name.removesuffix("*").partition(".")
    tensors = source.selectors.get(group, ())
    numbered = {f"{group}.{i}": tensor for i, tensor in enumerate(tensors)}
    if re.fullmatch(r"-\d{1,9}", number):
        name = f"{group}.{len(tensors) + int(number)}"
    matches = wildcard(f"{name}*" if name == group else name)
    if found := [tensor for key, tensor in numbered.items() if matches(key)]:
        return found
    kind = MissingSelector if group == HIDDEN_STATES else MissingAttentions
    if tensors:
        raise kind(f"{source.name} has {group}.0 to {group}.{len(tensors) - 1}, and no {number}.")
    lacks = "no such attention"
    if group == HIDDEN_STATES:
        lacks = "no single chain of transformer blocks"
    raise kind(
        f"{name!r} is no tensor of {source.name}, in which graphtap finds {lacks}. "
        f"`graphtap summary {source.name}` lists its layers."
    )


def with_selectors(source: Source, use: Callable[[Source], T]) -> T:
    """The result of `use` on the model, or on the form of it that has the selectors it asks for."""
    try:
        return use(source)
    except MissingSelector as missing:
        has_attentions = isinstance(missing, MissingAttentions)
        group = ATTENTIONS if has_attentions else HIDDEN_STATES
        if group in source.selectors or source.native is not None:
            raise
    return with_selectors(_extended(source, has_attentions), use)


def branch_of(source: Source, flag: bool) -> Source:
    """One branch of a merged decoder, as a model without an If."""
    loaded = source.loaded or source
    if (branch_of, flag) not in loaded.memo:
        model = loaded.standard.clone()
        inline_branch(model.graph, flag)
        loaded.memo[branch_of, flag] = replace(loaded.with_graph(model), loaded=loaded, branch=flag)
    found: Source = loaded.memo[branch_of, flag]
    return found


def _extended(source: Source, has_attentions: bool) -> Source:
    loaded = source.loaded or source
    base = (
        loaded
        if switch_of(loaded.standard.graph) is None
        else branch_of(loaded, bool(source.branch))
    )
    if (_extended, has_attentions) not in base.memo:
        model = base.standard.clone()
        selectors = _add_selectors(model, base.name, has_attentions)
        extended = replace(base, standard=model, selectors=selectors, loaded=loaded)
        extended.outline = base.outline
        base.memo[_extended, has_attentions] = extended
    found: Source = base.memo[_extended, has_attentions]
    return found


def hidden_states(stream: ResidualStream) -> list[ir.Value]:
    # With several stacks, as an encoder's and a decoder's, one numbering would mislead.
    stacks = stream.stacks()
    return stacks[0] if len(stacks) == 1 else []


def attention_groups(
    graph: ir.Graph, stream: ResidualStream, nodes: Iterable[ir.Node]
) -> dict[str, list[ir.Node]]:
    """The attentions of a graph's top level, by selector."""
    crossing = {sublayer.attention for sublayer in stream.sublayers if sublayer.is_cross}
    own = [node for node in nodes if node.graph is graph]
    return {
        ATTENTIONS: [node for node in own if node not in crossing],
        CROSS_ATTENTIONS: [node for node in own if node in crossing],
    }


def _add_selectors(model: ir.Model, name: str, has_attentions: bool) -> dict[str, list[str]]:
    graph = model.graph
    if has_attentions:
        from graphtap import autodiff

        upgrade(model, autodiff.GRADIENT_OPSET)
    kind = kinds(graph)
    stream = ResidualStream(graph, kind)
    states, b = hidden_states(stream), Builder(graph)
    found: dict[str, list[str]] = {HIDDEN_STATES: []}
    zeros: _Zeros = {}
    maps = attention.attentions(graph, kind, Axes(graph).batch) if has_attentions else {}

    def add(group: str, value: ir.Value, heads: int | None = None) -> None:
        with b.naming(wanted := f"{group}.{len(found[group])}"):
            found[group].append(_named(b, value, wanted, heads, zeros))

    for value in states:
        add(HIDDEN_STATES, value)
    if has_attentions:
        found |= {ATTENTIONS: [], CROSS_ATTENTIONS: []}
        for group, nodes in attention_groups(graph, stream, maps).items():
            for node in nodes:
                is_fused = node.op_type in operators.ATTENTION
                weights = _written_out(b, node, name) if is_fused else node.outputs[0]
                add(group, weights, maps[node].heads)
    graph.sort()
    return found


def _named(b: Builder, value: ir.Value, wanted: str, heads: int | None, zeros: _Zeros) -> str:
    """Put a tensor of this name between `value` and its readers."""
    node = value.producer()
    if node is not None and node.op_type in SKIP_NORMS and value.index():
        named = _sum_before(b, node, zeros)
    else:
        readers, x = list(value.uses()), b[value]
        if heads and x.rank == 3:
            # The samples and the heads share an axis.
            named = x.reshape([x.size(0) // heads, heads, x.size(1), x.size(2)])
            passed = named.reshape_like(x)
        else:
            named = passed = b[b.node("Identity", 1, x).outputs[0]]
        for reader, index in readers:
            reader.replace_input_with(index, passed.value)
        if node is not None and node.op_type in operators.FUSED_EMBEDDINGS and value.index():
            _normalise_again(b, node, named)
        if value.is_graph_output() and node is not None:
            _take_over(b, value, passed)
    named.value.name = b.name(wanted)
    return topology.name_of(named.value)


def _take_over(b: Builder, old: ir.Value, new: Tensor) -> None:
    """Give the name of `old`, and its place among the outputs, to a copy of `new`."""
    copy, name = b.node("Identity", 1, new).outputs[0], topology.name_of(old)
    old.name, copy.name = b.name(name), name
    b.root.outputs[:] = [copy if output is old else output for output in b.root.outputs]


def _sum_before(b: Builder, norm: ir.Node, zeros: _Zeros) -> Tensor:
    """Take the sum out of a fused normalisation. It then adds zeros, and gives the same bits."""
    place = 3 if "Simplified" in norm.op_type else 4
    x, skip = (b[value] for value in topology.inputs_of(norm)[:2])
    total = x + skip
    if (bias := facts.input_at(norm, place)) is not None:
        total = total + b[bias]
        norm.replace_input_with(place, None)
    facts.copy_facts(x.value, total.value)
    norm.replace_input_with(0, total.value)
    # Tensors of one known shape share their zeros.
    form = (total.dtype, total.dims or total.value)
    if form not in zeros:
        zeros[form] = total.zeros_like()
    norm.replace_input_with(1, zeros[form].value)
    return total


def _normalise_again(b: Builder, embedding: ir.Node, total: Tensor) -> None:
    """Compute a fused embedding's normalised output from `total`, which stands for its sum."""
    old, weights = embedding.outputs[0], [b[x] for x in embedding.inputs[5:7] if x is not None]
    new = b.op(
        "SkipLayerNormalization",
        *(total, total.zeros_like(), *weights),
        domain=embedding.domain,
        epsilon=facts.attribute(embedding, "epsilon"),
    )
    facts.copy_facts(old, new.value)
    old.replace_all_uses_with(new.value)


def _written_out(b: Builder, node: ir.Node, model: str) -> ir.Value:
    """Replace a fused attention by plain operators, and return its probabilities."""
    from graphtap.autodiff.registry import STAND_INS
    from graphtap.autodiff.steps import op_of

    last, title = b.graph[-1], f"the {node.op_type} node {node.name!r} of {model}"
    masks = _summed_masks(node)
    try:
        with b.naming(topology.name_of(node), topology.name_of(node)):
            results = STAND_INS[node.domain, node.op_type](op_of(b, node, ()))
            # The last product is that of the probabilities and the values.
            product = next(n for n in reversed(b.graph) if n.op_type == "MatMul" or n is last)
            given = [results] if isinstance(results, Tensor) else list(results or ())
            pairs = zip(given, node.outputs, strict=False)
            b.replace(node, [y.cast(old.dtype or y.dtype) for y, old in pairs if y is not None])
    except (GradientError, KeyError) as cause:
        why = f": {cause}" if isinstance(cause, GraphtapError) else "."
        raise ModelError(f"the probabilities inside {title} cannot be rebuilt{why}") from cause
    probabilities = b[topology.inputs_of(product)[0]]
    if masks:
        # This operator keeps each sample's keys without gaps. Users see them in the mask's order.
        places = _gapless_places(b[masks[0]], probabilities)
        probabilities = b.shaped_like(
            probabilities.op("GatherElements", places, axis=3), probabilities
        )
        gapless = probabilities.zeros_like().op("ScatterElements", places, probabilities, axis=3)
        product.replace_input_with(0, gapless.value)
    return probabilities.value


def _summed_masks(node: ir.Node) -> list[ir.Value]:
    """The mask whose sums are the lengths that a GroupQueryAttention is given, if there is one."""
    lengths = facts.input_at(node, 5) if node.op_type == "GroupQueryAttention" else None
    behind = made_from([lengths] if lengths else [])
    is_summed = any(n.op_type == "ReduceSum" for x in behind if (n := x.producer()) is not None)
    return [x for x in behind if is_summed and x.is_graph_input() and facts.rank_of(x) == 2]


def _gapless_places(mask: Tensor, probabilities: Tensor) -> Tensor:
    """For each place of the mask, its place once the real tokens have moved to the front."""
    b = mask.b
    room = b.full([mask.size(0), probabilities.size(3) - mask.size(1)], 0, facts.DataType.INT64)
    real = b.concat([mask.cast(facts.DataType.INT64), room], 1)
    before, after = real.op("CumSum", 1), (1 - real).op("CumSum", 1) + real.sum([1], keepdims=True)
    return (b.where(real > 0, before, after) - 1).unsqueeze([1, 2]).expand(probabilities.shape)
