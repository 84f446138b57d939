"""Compares two decoders as they generate.

A chooses its likeliest tokens, and B is forced along them, so every step compares the same text.
Each side runs as it would be deployed: on its own cache, and in a default session. The culprits are
then sought in one run over each prompt with its new tokens, which costs one step and shows all
positions. That run reads no cache, so a later step is searched if the run misses the error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from graphtap.analysis.diff.activations.opening import OpenedSide
from graphtap.analysis.diff.comparison import Comparison
from graphtap.analysis.diff.feeding.comparison_runner import Batch
from graphtap.analysis.diff.feeding.decoder_batches import for_both
from graphtap.analysis.diff.result import ComparedGeneration, ComparedToken, Diff
from graphtap.analysis.diff.scoring.judged import JudgedTensors
from graphtap.analysis.diff.scoring.metrics import ClassScores, Metric
from graphtap.analysis.diff.scoring.scorer import OutputScorer, ScoredBatch
from graphtap.analysis.diff.verdict import format_error
from graphtap.datasets.dataset import Dataset, dataset
from graphtap.datasets.reader import BatchReader
from graphtap.errors import InputError
from graphtap.graph import facts, scores
from graphtap.graph.facts import Array
from graphtap.inputs import feeds
from graphtap.inputs.prompts import Vocabulary
from graphtap.inputs.text import token_texts
from graphtap.model import Model
from graphtap.runs import decoding, generation
from graphtap.runs.metrics import log_probabilities

# The steps are searched too if their logits are this much further off than those of one run.
_FACTOR, _LEAST_ERROR = 3, 1e-3


@dataclass
class _Sequence:
    """A prompt, its other inputs such as an encoder's output, and the tokens that A added."""

    prompt: Array
    others: dict[str, Any]
    new: Array


class GeneratedSides:
    """Both decoders' logits along A's tokens, in `scorer` and `compared`. Prompts run alone."""

    def __init__(self, a: OpenedSide, b: OpenedSide, metric: Metric, tokenizer: Any) -> None:
        if not isinstance(a, Model) or not isinstance(b, Model):
            raise InputError("a recording cannot generate. Give two decoders, or compare one run.")
        self._sides = a, b
        deployed = (Model(x.source, replace(x.runtime, fuses_quantised=True)) for x in (a, b))
        self._decoders = [generation.language_model(model.source) for model in (a, b)]
        self._taps = [model.tap([]) for model in deployed]
        self._vocabulary = Vocabulary(a.source, self._decoders[0], tokenizer)
        _check_tokenizers(self._vocabulary, Vocabulary(b.source, self._decoders[1], tokenizer))
        self._logits = self._decoders[0].logits or ""
        self.scorer = OutputScorer(JudgedTensors(a.source, [self._logits]), metric)
        self.compared, self.notes = ComparedGeneration([], []), list[str]()
        self._sequences: list[_Sequence] = []

    def follow(self, given: Any, count: Any, chat: bool, skip_bad: bool) -> None:
        """Generate up to `count` tokens from each prompt."""
        if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
            raise InputError(f"`generate` is a number of tokens from 1, not {count!r:.60}.")
        for prompt, others in self._prompts(given, chat, skip_bad):
            self._follow(prompt, others, int(count))
        if not self._sequences:
            raise InputError("the data set has no samples that can be read.")
        self.notes += self._vocabulary.notes

    def _prompts(self, given: Any, chat: bool, skip_bad: bool) -> Iterator[tuple[Array, Batch]]:
        source, decoder = self._sides[0].source, self._decoders[0]
        if isinstance(given, Dataset):
            made = {*decoder.positions, *decoder.caches, decoder.switch}
            needed = [name for name in self._sides[0].inputs if name not in made]
            reader = BatchReader(given, source, needed, skip_bad)
            for samples in reader.batches():
                self.notes += [f"Skipped as unreadable: {name}." for name, _ in samples.skipped]
                alone = (samples.take([place]).inputs for place in range(len(samples)))
                for inputs in alone:
                    yield from self._prompts({n: inputs[n] for n in needed}, False, False)
            self.notes += reader.notes
            return
        prompts, _, others = generation.read_prompts(self._vocabulary, decoder, given, None, chat)
        for index, prompt in enumerate(prompts):
            own = {name: feeds.as_array(x, name) for name, x in others.items()}
            batched = (name for name, x in own.items() if x.ndim > 1 and len(x) == len(prompts))
            yield prompt, own | {name: own[name][index : index + 1] for name in batched}

    def _follow(self, prompt: Array, others: Batch, count: int) -> None:
        ends, (tap_a, tap_b) = self._vocabulary.end_tokens, self._taps
        a = tap_a.generate(prompt, count, stop=ends, inputs=others)
        b = tap_b.generate(prompt, force=a.tokens, stop=(), inputs=self._for_b(prompt, others))
        self.notes += [*a.notes, *(f"In B: {note}" for note in b.notes if note not in a.notes)]
        # B may have room for fewer tokens.
        tokens, logits_a, logits_b = a.tokens[: len(b.tokens)], a.logits[: len(b.tokens)], b.logits
        if logits_a.shape != logits_b.shape:
            raise InputError(
                f"A scores {logits_a.shape[1]:,} tokens and B {logits_b.shape[1]:,}. Following "
                "A's tokens needs one vocabulary."
            )
        is_flat = facts.rank_of(self._sides[0].source.values[self._logits]) == 2
        reference, other = ({self._logits: x if is_flat else x[None]} for x in (logits_a, logits_b))
        self.scorer.add(ScoredBatch(reference, other))
        self.compared.tokens += self._compared(tokens, logits_a, logits_b)
        self.compared.texts.append(self._vocabulary.continuation(prompt, tokens))
        self._sequences.append(_Sequence(prompt, others, tokens))

    def _for_b(self, prompt: Array, others: Batch) -> Batch:
        """Those of A's other inputs that B takes, under its names."""
        own, source = self._decoders[1], self._sides[1].source
        if decoding.needs_prompt_graph(source, own, prompt[None]):
            return others
        made = {own.data, *own.filled} - {own.encoder_mask and own.encoder_mask.name}
        both = for_both(*self._sides, others | {self._decoders[0].data: prompt[None]})
        return {name: both[name] for name in self._sides[1].inputs if name in both.keys() - made}

    def _compared(self, tokens: Array, a: Array, b: Array) -> Iterator[ComparedToken]:
        kind = scores.score_kind(self._sides[0].source.values[self._logits])
        for step, token in enumerate(tokens.tolist()):
            other = None if np.isnan(b[step]).any() else int(b[step].argmax())
            (divergence,) = ClassScores(a[step, None], b[step, None], kind).divergences.tolist()
            with np.errstate(all="ignore"):
                both = np.stack([a[step], b[step]]).astype(np.float64)
                chances = np.nan_to_num(np.exp(log_probabilities(both, kind)[:, token])).tolist()
            yield ComparedToken(
                prompt=len(self._sequences),
                step=step,
                token_a=token,
                token_b=other,
                text_a=self._text(token),
                text_b=self._text(other),
                probability_a=chances[0],
                probability_b=chances[1],
                kl_divergence=divergence,
            )

    def _text(self, token: int | None) -> str | None:
        tokenizer = self._vocabulary.tokenizer
        return None if token is None or tokenizer is None else token_texts(tokenizer, [token])[0]

    def search(self, compare: Callable[[Any], Comparison]) -> tuple[Comparison, Diff]:
        """The culprits of one run over the whole text, or of a later step if that shows more."""
        generated, found = (self.compared, self.scorer), None
        if (whole := self._whole_texts()) is not None:
            found = (comparison := compare(whole)), comparison.result(generated)
        least = 0.0 if found is None else max(_FACTOR * _logits_error(found[1]), _LEAST_ERROR)
        if found is not None and self.scorer.scores[0].error <= least:
            return found
        if (worst := self._worst_step()) is not None:
            result = (comparison := compare(worst[1])).result(generated)
            if found is None or _logits_error(result) > least:
                step = f"step {worst[0].step} of prompt {worst[0].prompt}"
                self.notes.insert(0, f"The tensors were compared at {step}, both on A's cache.")
                return comparison, result
        if found is None:
            raise InputError(
                "a graph that only continues a cache needs a second step, and a reference with the "
                "same caches. Generate more tokens, or compare the merged decoders."
            )
        self.notes.insert(
            0,
            f"In one run over the whole text, the outputs differ by only "
            f"{format_error(_logits_error(found[1]))}. So the rest comes through a cache.",
        )
        return found

    def _whole_texts(self) -> Batch | Dataset | None:
        """Each prompt with A's tokens, for one run. None if a side takes only later steps."""
        batches = [
            x.others | {self._decoders[0].data: np.r_[x.prompt, x.new[:-1]][None]}
            for x in self._sequences
        ]
        longest = max((batch[self._decoders[0].data] for batch in batches), key=np.size)
        sides = zip(self._sides, self._decoders, strict=True)
        if any(decoding.needs_prompt_graph(x.source, decoder, longest) for x, decoder in sides):
            return None
        return batches[0] if len(batches) == 1 else dataset(iter(batches))

    def _worst_step(self) -> tuple[ComparedToken, Mapping[str, Any]] | None:
        """The step after the prompt at which B is furthest off, and its inputs with A's cache."""
        later = [token for token in self.compared.tokens if token.step]
        a, b = self._decoders
        if not later or not a.pairs or len(a.caches) != len(b.caches):
            return None
        worst = max(later, key=lambda token: token.kl_divergence)
        own = self._sequences[worst.prompt]
        pad = self._vocabulary.pad_token
        steps = decoding.Decoding(self._taps[0].runner, a, [own.prompt], own.others, a.pairs, pad)
        for token in own.new[: worst.step]:
            steps.run()
            steps.advance(token[None], np.ones(1, bool))
        return worst, own.others | steps.inputs | {n: np.asarray(x) for n, x in steps.state.items()}


def _logits_error(result: Diff) -> float:
    return max((x.total_error for x in result.outputs if x.tensor not in result.caches), default=0)


def _check_tokenizers(a: Vocabulary, b: Vocabulary) -> None:
    if a.tokenizer is None or b.tokenizer is None:
        return
    own, other = (x.tokenizer.get_vocab() for x in (a, b))
    # Either may have added tokens of its own.
    if any(other.get(word, number) != number for word, number in own.items()):
        raise InputError(
            "the tokenizers of A and B number their tokens differently, so B cannot follow A's. "
            "If one of them is right for both, give it with `--tokenizer`."
        )
