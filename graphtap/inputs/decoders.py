"""What each input of a decoder is for, and how its prompts must be padded."""

from __future__ import annotations

import re
from dataclasses import dataclass

import onnx_ir as ir

from graphtap.formats.source import Source
from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import DataType
from graphtap.graph.padding.mask import Mask, RealIf
from graphtap.graph.residual_stream import SKIP_NORMS
from graphtap.graph.rewrites.branches import switch_of
from graphtap.graph.subgraph import reached_by
from graphtap.graph.topology import name_of
from graphtap.inputs import caches
from graphtap.inputs.companion_files import beside, optional_settings
from graphtap.inputs.input_uses import mask_in, table_rows

_CAUSAL_CLASS = re.compile("(ForCausalLM|(?<!XLNet)(?<!With)LMHeadModel)$")
NOT_TOKENS = re.compile("mask|position|type|segment", re.IGNORECASE)
# What lies between the token ids and the sum with their positions.
_EMBEDDING_STEPS = operators.PASS_THROUGH | operators.with_forms("Gather Mul Add")


@dataclass(frozen=True)
class Decoder:
    """The names of a decoder's inputs and outputs, by what they are for. None if it lacks one."""

    # The token ids, or their embeddings.
    data: str
    takes_ids: bool
    logits: str | None
    mask: Mask | None
    positions: tuple[str, ...]
    # The flag by which a merged graph chooses between the prompt's branch and the cache's.
    switch: str | None
    # The input that each cache output feeds, and all the inputs that take a cache.
    pairs: dict[str, str]
    caches: tuple[str, ...]
    encoder_states: str | None
    encoder_mask: Mask | None
    # The side on which padding leaves a prompt's own results as they are.
    padding_side: str
    # Whether that still holds for the tokens that follow a padded prompt.
    continues_padded: bool
    # The caches that hold only a sliding window, with its length. Their size counts no tokens.
    windows: dict[str, int]

    @property
    def reads_encoder(self) -> bool:
        crossing = any(map(caches.is_cross_attention, self.caches))
        return crossing or self.encoder_states is not None or self.data.startswith("decoder_")

    @property
    def filled(self) -> set[str]:
        """The inputs that a call may leave out."""
        masks = [mask.name for mask in (self.mask, self.encoder_mask) if mask is not None]
        return {*masks, *self.positions, *self.caches, *filter(None, [self.switch])}


def decoder_of(source: Source) -> Decoder | None:
    """The model as a decoder, if it has a cache, or its configuration says that it is causal."""
    if Decoder not in source.memo:
        is_decoder = caches.cache_outputs(source) or _is_configured_as_causal(source)
        source.memo[Decoder] = as_decoder(source) if is_decoder else None
    found: Decoder | None = source.memo[Decoder]
    return found


def _is_configured_as_causal(source: Source) -> bool:
    classes = optional_settings(beside(source, "config.json")).get("architectures")
    return isinstance(classes, list) and any(_CAUSAL_CLASS.search(str(name)) for name in classes)


def as_decoder(source: Source) -> Decoder | None:
    """The roles that the inputs have if the model is a decoder. None if it takes no tokens."""
    graph, cached = source.standard.graph, caches.cache_inputs(source)
    names = [name_of(value) for value in source.model.graph.inputs if value.name not in cached]
    inputs = {name: source.values[name] for name in names if name in source.values}
    # Where the encoder is in the same graph, the decoder's inputs have a prefix.
    own = {name: value for name, value in inputs.items() if name.startswith("decoder_")}
    own = own or {name: value for name, value in inputs.items() if "encoder" not in name}
    ids = _token_ids(source, own)
    embeddings = next((x for name, x in own.items() if "embed" in name), None)
    if (data := ids or embeddings) is None:
        return None
    mask = _mask_among(source, [value for value in own.values() if value is not data])
    positions = tuple(
        name
        for name, value in own.items()
        if "position" in name and _is_index(value) and facts.rank_of(value) in (1, 2)
    )
    encoder = [value for name, value in inputs.items() if "encoder" in name]
    states = (value for value in encoder if facts.is_float(value) and facts.rank_of(value) == 3)
    switch = switch_of(graph)
    return Decoder(
        name_of(data),
        ids is not None,
        _logits(source, ids),
        mask,
        positions,
        switch.name if switch is not None and cached else None,
        caches.cache_pairs(source),
        tuple(cached),
        next(map(name_of, states), None),
        _mask_among(source, encoder),
        *_padding(source, data, mask, positions),
        caches.windows(source),
    )


def _is_index(value: ir.Value) -> bool:
    return value.dtype in (DataType.INT64, DataType.INT32) and facts.is_tensor(value)


def _token_ids(source: Source, inputs: dict[str, ir.Value]) -> ir.Value | None:
    """The input of samples × tokens that indexes the largest table."""
    able = [
        value
        for name, value in inputs.items()
        if _is_index(value) and facts.rank_of(value) == 2 and not NOT_TOKENS.search(name)
        if mask_in(source, value) is None
    ]
    return max(able, key=lambda value: table_rows(value) or 0, default=None)


def _mask_among(source: Source, inputs: list[ir.Value]) -> Mask | None:
    """A mask with an entry for each token, or for each query and token."""
    for value in (value for value in inputs if facts.rank_of(value) in (2, 4)):
        mask = mask_in(source, value)
        if mask is None and "mask" in name_of(value) and facts.rank_of(value) == 2:
            mask = Mask(value)
        if mask is not None and mask.real_if is not RealIf.WITHIN_LENGTH:
            return mask
    return None


def _logits(source: Source, ids: ir.Value | None) -> str | None:
    """The output with a score for each token of the vocabulary."""
    rows, cached = (ids and table_rows(ids)) or 0, caches.cache_outputs(source)
    found = []
    for value in source.standard.graph.outputs:
        name, shape = name_of(value), facts.shape_of(value)
        width = shape[-1] if shape and isinstance(shape[-1], int) else None
        if not facts.is_float(value) or name in cached or (shape and len(shape) not in (2, 3)):
            continue
        # A table may have a few rows more than the head, for special tokens.
        fits = None if width is None or not rows else 0.9 * rows <= width <= 1.1 * rows
        if fits or (fits is None and "logit" in name):
            found.append(name)
    return max(found, key=lambda name: "logit" in name, default=None)


def _padding(
    source: Source, data: ir.Value, mask: Mask | None, positions: tuple[str, ...]
) -> tuple[str, bool]:
    """The side to pad on, and whether a padded prompt can be continued."""
    graph = source.standard.graph
    nodes = list(topology.all_nodes(graph))
    if mask is None:
        return "right", False
    if any(node.op_type == "GroupQueryAttention" for node in nodes):
        # It is only told each sample's length, and writes new keys behind that.
        return "right", True
    masked = reached_by(graph, [mask.value])
    counted = any(node.op_type == "CumSum" and node.inputs[0] in masked for node in nodes)
    by_sample = any(facts.rank_of(source.values[name]) == 2 for name in positions)
    if by_sample or counted or not _adds_positions(source, data):
        return "left", True
    return "right", False


def _adds_positions(source: Source, data: ir.Value) -> bool:
    """Whether embeddings of absolute positions are added to those of the tokens.

    Without them, positions are relative, as rotary ones are, and a shift changes nothing.
    """
    graph = source.standard.graph
    of_inputs = reached_by(graph, graph.inputs)
    pending, seen = [data], set()
    while pending:
        for node in pending.pop().consumers():
            if node.op_type in operators.FUSED_EMBEDDINGS:
                return True
            terms = topology.inputs_of(node)[:2] if node.op_type in {"Add", *SKIP_NORMS} else []
            # A bias is a vector, and the positions depend on the number of tokens alone.
            if any(x not in of_inputs and facts.rank_of(x) not in (0, 1) for x in terms):
                return True
            if node not in seen and node.op_type in _EMBEDDING_STEPS:
                seen.add(node)
                pending.append(node.outputs[0])
    return False
