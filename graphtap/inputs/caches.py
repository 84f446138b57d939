"""Which outputs of a decoder are caches, and which inputs they feed at the next step.

The evidence, strongest first: the names in `genai_config.json`; exporters' names, as
`present.0.key` for `past_key_values.0.key`; and the graph, where an attention reads an input with
new keys or values appended, and that longer tensor is an output.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from graphtap.formats.source import Source
from graphtap.graph import attention, facts, operators, topology
from graphtap.graph.names import public_name
from graphtap.graph.shapes import dims
from graphtap.graph.topology import name_of
from graphtap.inputs.companion_files import genai_settings

_PRESENT = re.compile(r"presents?(?:_key_values?)?(?=$|[._\d])")
_PAST = re.compile(r"pasts?(?:_key_values?)?(?=$|[._\d])")
# The keys and values of an encoder's output, which are computed once.
_CROSS = re.compile(r"(?<![a-z])(encoder|cross)(?![a-z])")
_SAME_NUMBERS = operators.IDENTITIES | operators.CASTS
# What lies between the keys or values and their product: sharing heads, scaling and transposing.
_BEFORE_PRODUCT = operators.PASS_THROUGH | operators.named("Expand Tile Slice Mul Div")


def cache_pairs(source: Source) -> dict[str, str]:
    """For each output that is a cache, the input that it feeds. Empty for other models."""
    if cache_pairs not in source.memo:
        source.memo[cache_pairs] = _pairs(source)
    return dict(source.memo[cache_pairs])


def _pairs(source: Source) -> dict[str, str]:
    graph = source.model.graph
    inputs, outputs = _tensors(graph.inputs), _tensors(graph.outputs)
    found: dict[str, str] = {}
    taken: set[str] = set()
    for evidence in (_configured(source, outputs), _by_name(inputs, outputs), _by_use(source)):
        for output, name in evidence:
            if name in inputs and output not in found and name not in taken:
                found[output] = name
                taken.add(name)
    return {name: found[name] for name in outputs if name in found}


def cache_outputs(source: Source) -> set[str]:
    """The outputs that only feed a next step, also in a model that takes no past itself."""
    outputs = _tensors(source.model.graph.outputs)
    named = {name for name, value in outputs.items() if _is_named(_PRESENT, value)}
    return named.union(cache_pairs(source))


def cache_inputs(source: Source) -> list[str]:
    """The inputs that take a cache, also those that only another graph gives."""
    paired = set(cache_pairs(source).values())
    inputs = _tensors(source.model.graph.inputs).items()
    return [name for name, x in inputs if name in paired or (paired and _is_named(_PAST, x))]


def cache_tensors(source: Source) -> set[str]:
    """The inputs and outputs that are caches, also inside the branches of a merged graph."""
    outputs = cache_outputs(source)
    found = outputs.union(cache_inputs(source))
    for value in source.model.graph.outputs:
        node = value.producer()
        if value.name in outputs and node is not None and node.op_type == "If":
            results = (
                branch.outputs[node.outputs.index(value)] for branch in topology.subgraphs(node)
            )
            found.update(map(public_name, results))
    return found


def is_cross_attention(name: str) -> bool:
    """Whether a cache holds the keys or values of an encoder's output, which never change."""
    return _CROSS.search(name) is not None


def windows(source: Source) -> dict[str, int]:
    """The cache inputs that are buffers for a sliding window, each with the window's length."""
    loaded = source.loaded or source
    return {
        name: facts.attribute(node, "local_window_size")
        for name in cache_inputs(loaded)
        for node in loaded.values[name].consumers()
        if facts.attribute(node, "sliding_window_cache")
    }


def input_for(output: str, source: Source) -> str | None:
    """The input of `source` that a cache of this name feeds, which another graph may have given."""
    pairs = _by_name(_tensors(source.model.graph.inputs), {output: None})
    return next((name for _, name in pairs), None)


def _tensors(values: Iterable[ir.Value]) -> dict[str, ir.Value]:
    return {name_of(value): value for value in values if facts.is_tensor(value)}


def _is_named(prefix: re.Pattern[str], value: ir.Value) -> bool:
    """Whether a name and a rank are a cache's. A score may be called `present` too."""
    rank = facts.rank_of(value)
    if rank is None and value.shape is not None:
        rank = len(value.shape)
    numbered = re.search(r"\d", name_of(value)) is not None
    return bool(prefix.match(name_of(value))) and numbered and (rank is None or rank >= 3)


def _configured(source: Source, outputs: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The pairs that onnxruntime-genai's configuration names, with `%d` for the layer."""
    pasts = genai_settings(source, "model", "decoder", "inputs")
    for key, pattern in genai_settings(source, "model", "decoder", "outputs").items():
        past = pasts.get(key.replace("present", "past"))
        if "present" in key and isinstance(pattern, str) and isinstance(past, str):
            names = re.compile(re.escape(pattern).replace("%d", r"(\d+)"))
            for match in filter(None, map(names.fullmatch, outputs)):
                yield match[0], past.replace("%d", match[1]) if match.groups() else past


def _by_name(inputs: Iterable[str], outputs: Iterable[str]) -> Iterator[tuple[str, str]]:
    pasts = {name[m.end() :]: name for name in inputs if (m := _PAST.match(name))}
    for name in outputs:
        if (match := _PRESENT.match(name)) and name[match.end() :] in pasts:
            yield name, pasts[name[match.end() :]]


def _by_use(source: Source) -> Iterator[tuple[str, str]]:
    graph = source.model.graph
    appended = [(name_of(y), *found) for y in graph.outputs for found in _appended_to(y)]
    if not appended:
        return
    has_attention = attention.attended_values(graph, source.outline.kinds)
    for output, past, whole in appended if has_attention else ():
        node = whole.producer()
        if node is not None and (node.op_type in operators.ATTENTION or _is_multiplied(whole)):
            yield output, name_of(past)


def _appended_to(value: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The inputs that a tensor continues, each with the tensor that has the new part appended."""
    # A sliding window keeps only the end.
    value = _before(value, _SAME_NUMBERS | {"Slice"})
    node = value.producer()
    if node is None:
        return
    if node.op_type == "If":
        for branch in topology.subgraphs(node):
            yield from _appended_to(branch.outputs[node.outputs.index(value)])
    elif node.op_type == "Concat":
        parts = [x for x in topology.inputs_of(node) if 0 not in (facts.shape_of(x) or ())]
        past = _before(parts[0], _SAME_NUMBERS) if len(parts) == 2 else None
        shape = () if past is None else facts.shape_of(past) or ()
        grows = len(shape) >= 3 and isinstance(shape[facts.attribute(node, "axis")], dims.Sym)
        if past is not None and past.is_graph_input() and grows:
            yield past, value
    elif (past := operators.past_of(value)) is not None and past.is_graph_input():
        yield past, value


def _before(value: ir.Value, op_types: frozenset[str]) -> ir.Value:
    """The tensor that became `value` through these operators, or by a join with an empty one."""
    while (node := value.producer()) is not None:
        inputs = topology.inputs_of(node)
        if node.op_type == "Concat":
            inputs = [x for x in inputs if 0 not in (facts.shape_of(x) or ())]
        if not (node.op_type in op_types or (node.op_type == "Concat" and len(inputs) == 1)):
            break
        value = inputs[0]
    return value


def _is_multiplied(value: ir.Value) -> bool:
    """Whether a tensor goes on to a product with other data, as keys and values do."""
    return any(
        _is_multiplied(node.outputs[0])
        if node.op_type in _BEFORE_PRODUCT
        else node.op_type in operators.ATTENTION | {"Einsum"}
        or (node.op_type in operators.MATMULS and index == 1)
        for node, index in value.uses()
    )
