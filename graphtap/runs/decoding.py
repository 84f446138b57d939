"""The inputs of each step of a decoder, in whichever layout it was exported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphtap.errors import InputError, ModelError
from graphtap.formats.onnx import reading
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.facts import Array
from graphtap.graph.operators import BATCH_WIDE, is_quantised
from graphtap.inputs import caches, decoder_inputs, feeds
from graphtap.inputs.decoders import Decoder, decoder_of
from graphtap.plan import IGNORED_LABEL, CrossEntropy
from graphtap.results import Result
from graphtap.runs.runner import Runner
from graphtap.runs.stepping import Stepper, zero_state
from graphtap.support.notes import Note, NoteKind

# Optimum's name for the graph that takes a past. That for the prompt lacks this.
_WITH_PAST = "_with_past"

_GAPLESS_CACHE = (
    "Warning: this model's caches hold each prompt's tokens without a gap, so after the prompt "
    "the mask does not fit them, nor do reductions and statistics of them."
)
_ROUNDED_ACTIVATIONS = (
    "This model rounds its activations to 8 bits as it runs. So a prompt's numbers in a batch are "
    "a little off those that it gives alone, and its tokens may part from those."
)


class Decoding:
    """A batch of prompts on their way through a decoder. `run` and `advance` make one step.

    With a cache or a state, a step reads only the new tokens. Without, it reads all of them again.
    """

    def __init__(
        self,
        runner: Runner,
        decoder: Decoder,
        prompts: Sequence[Array],
        others: Mapping[str, Any],
        pairs: Mapping[str, str],
        pad_token: int,
    ) -> None:
        self._runner, self._decoder, self._pad_token = runner, decoder, pad_token
        source, self._rows = runner.loaded, list(prompts)
        self.notes: list[str] = []
        # A merged graph gives placeholders for the encoder's keys and values after the prompt.
        self._pairs = {y: x for y, x in pairs.items() if not caches.is_cross_attention(x)}
        is_ragged = len(set(map(len, prompts))) > 1
        if pairs and is_ragged and not (decoder.continues_padded and pairs == decoder.pairs):
            raise InputError(
                f"{source.name} cannot skip padding, since it lacks an attention mask or position "
                "ids. Give prompts with the same number of tokens, or one at a time."
            )
        self._side = decoder.padding_side if pairs else "right"
        self._ids, self._real = decoder_inputs.padded(prompts, self._side, pad_token)
        first = self._prompt_runner() if needs_prompt_graph(source, decoder, self._ids) else runner
        if first is not runner:
            given = caches.cache_outputs(first.loaded)
            pairs = {y: x for y in given if (x := caches.input_for(y, source)) is not None}
        feeds.by_name(first.source, others, ())
        self._stepper = Stepper(first, pairs, caches.cache_outputs(source))
        self._own = {name: x for name, x in others.items() if name not in pairs.values()}
        self._stepper.state = {name: x for name, x in others.items() if name in pairs.values()}
        missing = (name for name in self._pairs.values() if name not in others)
        self._stepper.state |= zero_state(source, missing, len(prompts))
        self._result: Result | None = None
        # The logits of each prompt's first token, while the model is not known to be causal.
        self._first_logits: Array | None = None
        self._is_causal = decoder_of(source) is not None or bool(pairs)
        self.inputs = self._inputs(is_first=True)
        is_gapless = is_ragged and self._side == "right" and decoder.continues_padded
        if is_gapless and pairs and caches.cache_tensors(source) & set(runner.plan.values):
            self.notes.append(Note(_GAPLESS_CACHE, NoteKind.WARNING))
        if len(prompts) > 1 and _rounds_activations(source):
            self.notes.append(_ROUNDED_ACTIVATIONS)
        if not pairs:
            self.notes.append(f"{source.name} takes no cache, so each step reads all tokens again.")

    @property
    def state(self) -> dict[str, Any]:
        """The caches that the step reads, beside its `inputs`."""
        return self._stepper.state

    def _prompt_runner(self) -> Runner:
        """The same tap on the graph beside the model that starts a cache."""
        source = self._runner.loaded
        path = source.files[0] if source.files else None
        other = path and path.with_name(path.name.replace(_WITH_PAST, ""))
        if other is None or other == path or not other.is_file():
            raise InputError(
                f"{source.name} only continues a cache that another graph has started. Open the "
                "merged decoder, or put Optimum's decoder_model.onnx beside its "
                f"decoder{_WITH_PAST}_model.onnx."
            )
        if _WITH_PAST not in source.memo:
            source.memo[_WITH_PAST] = reading.read_file(other, source.oracle)
        self.notes.append(f"The prompt ran on {other.name}, which starts the cache.")
        return self._runner.on(source.memo[_WITH_PAST])

    def _inputs(self, is_first: bool) -> dict[str, Any]:
        source = self._stepper.runner.loaded
        decoder = decoder_of(source) or self._decoder
        # The graph for later steps does not take the encoder's output.
        known = self._stepper.runner.source.values
        given = {name: x for name, x in self._own.items() if name in known}
        given[decoder.data] = self._ids
        given |= decoder_inputs.of_real_tokens(source, decoder, self._real, self._ids.shape[1])
        if is_first:
            given = feeds.filled_in(source, given)
            masks = [decoder.encoder_mask.name] if decoder.encoder_mask else []
            self._own |= {name: given[name] for name in masks if name in given}
        elif decoder.switch is not None:
            given[decoder.switch] = np.ones_like(self.inputs[decoder.switch])
        return given

    def run(self, tokens: Array | None = None) -> Array:
        """Run the step, and return the logits of each sample's next token.

        `tokens` are the labels of those, for a tap with a cross-entropy.
        """
        new = self._ids.shape[1]
        samples, last = np.arange(len(self._ids)), decoder_inputs.last_real(self._real[:, -new:])
        labels = None
        if isinstance(self._runner.plan.objective, CrossEntropy):
            labels = np.full(self._ids.shape, IGNORED_LABEL)
            labels[samples, last] = IGNORED_LABEL if tokens is None else tokens
        self._result = self._stepper.run(self.inputs, labels)
        logits: Array = self._result.outputs[self._decoder.logits or ""]
        if logits.ndim == 3 and logits.shape[:2] == self._ids.shape:
            if not self._is_causal and tokens is None:
                self._check_causal(logits[:, 0].astype(np.float64))
            logits = logits[samples, last]
        elif logits.size != len(samples) * logits.shape[-1] or (last != new - 1).any():
            raise InputError(
                f"the logits have shape {list(logits.shape)} for {list(self._ids.shape)} tokens, "
                "so they do not show each prompt's next token. Give one prompt at a time."
            )
        logits = logits.reshape(len(samples), -1)
        return logits if logits.itemsize >= 4 else logits.astype(np.float32)

    def _check_causal(self, first: Array) -> None:
        """Refuse a model, such as BERT, in which a later token changes an earlier one's logits."""
        earlier, self._first_logits = self._first_logits, first
        self._is_causal = earlier is not None
        # Dynamic quantisation lets every token move the others a little.
        allowed = 0.2 if is_quantised(self._runner.loaded.standard.graph) else 1e-3
        if earlier is not None and np.linalg.norm(first - earlier) > allowed * np.linalg.norm(
            first
        ):
            raise ModelError(
                f"{self._runner.loaded.name} is not causal: a new token changed the logits of "
                "the first. Only a decoder can generate."
            )

    def advance(self, tokens: Array, going: Array) -> Result:
        """Append a token to each sample that is `going` on, and return this step's result."""
        assert self._result is not None
        stepper = self._stepper
        result, fed = stepper.advance(self._result), np.where(going, tokens, self._pad_token)
        stepper.runner, stepper.pairs = self._runner, self._pairs
        if self._pairs:
            # What a sample is fed after its end is padding.
            self._ids, self._real = fed[:, None], np.c_[self._real, going]
        else:
            self._rows = [
                np.r_[row, fed[i]] if going[i] else row for i, row in enumerate(self._rows)
            ]
            self._ids, self._real = decoder_inputs.padded(self._rows, self._side, self._pad_token)
        self.inputs = self._inputs(is_first=False)
        return result


def _rounds_activations(source: Source) -> bool:
    return any(
        node.op_type in BATCH_WIDE
        or (node.op_type == "MatMulNBits" and facts.attribute(node, "accuracy_level", 0) == 4)
        for node in topology.all_nodes(source.standard.graph)
    )


def needs_prompt_graph(source: Source, decoder: Decoder, ids: Array) -> bool:
    """Whether the model takes only one token, or an encoder's cache that it cannot compute."""
    if decoder.switch is not None or not decoder.pairs:
        return False
    length = (facts.shape_of(source.values[decoder.data]) or (None,))[-1]
    return (length == 1 and ids.shape[1] > 1) or any(map(caches.is_cross_attention, decoder.caches))
