"""Generates tokens with a decoder: one run for the prompt, and one for each new token."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.graph.facts import Array
from graphtap.inputs import feeds
from graphtap.inputs.decoders import Decoder, as_decoder, decoder_of
from graphtap.inputs.prompts import Vocabulary
from graphtap.inputs.sample_axis import stacked
from graphtap.inputs.text import token_texts
from graphtap.plan import IGNORED_LABEL, CrossEntropy
from graphtap.results import Result
from graphtap.runs.decoding import Decoding
from graphtap.runs.runner import Runner
from graphtap.runs.step_outputs import StepOptions, StepOutputs
from graphtap.runs.stepping import naming_step, state_pairs
from graphtap.runs.store.reading import Run
from graphtap.runs.token_choice import Sampling, TokenChooser
from graphtap.support.notes import Note, NoteKind

NEW_TOKENS = 20


@dataclass(frozen=True, repr=False, eq=False)
class Generation:
    """What `Tap.generate` gives.

    `tokens` are the new ones, with the end token if one came, and `text` is what they say, or None
    without a tokenizer. `steps[i]` is the run that chose `tokens[i]`, from `logits[i]`. For a batch
    of prompts, `tokens`, `text` and `logits` have an entry for each. `run` is the store, if any.
    """

    tokens: Any
    text: Any
    steps: list[Result]
    run: Run | None
    notes: list[str]
    # The rest is for graphtap's own modules: the new tokens of each prompt, and the logits of each
    # kept step as samples × vocabulary.
    rows: list[Array] = field(default_factory=list)
    step_logits: list[Array] = field(default_factory=list)
    is_batch: bool = False
    tokenizer: Any = None

    def decode(self, ids: Any) -> list[str]:
        """The text of each of some tokens, such as those that a logit lens gives."""
        return token_texts(self.tokenizer, np.ravel(ids).tolist())

    @property
    def logits(self) -> Any:
        """The scores that each new token was chosen from, as tokens × vocabulary."""
        if not self.step_logits:
            raise InputError("the steps were not kept. Pass `keep_steps=True` for their logits.")
        every = np.stack(self.step_logits, 1)
        own = [every[sample, : len(row)] for sample, row in enumerate(self.rows)]
        return stacked(own) if self.is_batch else own[0]

    def __repr__(self) -> str:
        texts = (
            self.text if self.is_batch and self.text is not None else [self.text] * len(self.rows)
        )
        said = [row.tolist() if t is None else t for t, row in zip(texts, self.rows, strict=True)]
        count = max(map(len, self.rows))
        return "\n".join([f"Generation({listing(map(repr, said), 4)}, {count} steps)", *self.notes])


@dataclass
class GenerationOptions:
    """The arguments of `Tap.generate`, which documents them."""

    max_new_tokens: int | None = None
    chat: bool = False
    sampling: Sampling = field(default_factory=Sampling)
    force: Any = None
    stop: Any = None
    inputs: Mapping[str, Any] | None = None
    state: Mapping[str, str] | None = None
    preprocess: Any = None


def language_model(source: Source) -> Decoder:
    """The model as a decoder that can generate."""
    decoder = decoder_of(source) or as_decoder(source)
    if decoder is None or not decoder.takes_ids:
        raise InputError(
            f"{source.name} takes no token ids, so it cannot generate. `tap.stream` (`--state` "
            f"with `--data`) steps other models.\n{feeds.expected(source)}"
        )
    if decoder.logits is None:
        raise InputError(
            f"{source.name} cannot generate: no output has logits over its vocabulary."
        )
    return decoder


class _Continuations:
    """The new tokens of each prompt so far, and which prompts are `going` on."""

    def __init__(
        self, prompts: Sequence[Array], options: GenerationOptions, vocabulary: Vocabulary
    ) -> None:
        self._forced = _forced(vocabulary, options.force, len(prompts))
        self._counts = _counts(options.max_new_tokens, self._forced)
        self._ends = (
            vocabulary.end_tokens if options.stop is None else _stops(vocabulary, options.stop)
        )
        self._choose = TokenChooser(options.sampling, prompts)
        self.notes = _limit(self._counts, prompts, vocabulary)
        self.identity = [prompts, self._forced, self._counts, self._ends, vars(options.sampling)]
        self.rows: list[list[int]] = [[] for _ in prompts]
        self.going = np.ones(len(prompts), bool)
        self._is_finite = True

    def extend(self, logits: Array) -> Array:
        """Add the next token of each prompt, and return those. One that has ended gets -100."""
        tokens = np.where(self.going, self._choose(logits), IGNORED_LABEL)
        for sample in np.flatnonzero(self.going).tolist():
            row, forced = self.rows[sample], self._forced[sample]
            if self._is_finite and not np.isfinite(logits[sample].max()):
                self._is_finite = False
                warning = (
                    f"Warning: the logits of step {len(row)} hold NaN or infinity, so the tokens "
                    "from there on mean nothing."
                )
                self.notes.append(Note(warning, NoteKind.WARNING))
            if len(row) < len(forced):
                tokens[sample] = forced[len(row)]
            row.append(int(tokens[sample]))
            has_ended = row[-1] in self._ends and len(row) >= len(forced)
            self.going[sample] = not has_ended and len(row) < self._counts[sample]
        return tokens


def generate(
    runner: Runner, prompt: Any, options: GenerationOptions, to: StepOptions
) -> Generation:
    decoder = language_model(runner.loaded)
    vocabulary = Vocabulary(runner.loaded, decoder, options.preprocess)
    prompts, is_batch, others = read_prompts(
        vocabulary, decoder, prompt, options.inputs, options.chat
    )
    new = _Continuations(prompts, options, vocabulary)
    pairs = state_pairs(runner.loaded, options.state)
    decoding = Decoding(runner, decoder, prompts, others, pairs, vocabulary.pad_token)
    kept = []
    with StepOutputs(runner, to, "generate", [new.identity, others, pairs]) as outputs:
        for index in itertools.count():
            with naming_step(index):
                inputs, logits = decoding.inputs, decoding.run()
                tokens = new.extend(logits)
                if isinstance(runner.plan.objective, CrossEntropy):
                    # The loss is that of the token, which is known only after a run.
                    decoding.run(tokens)
                result = decoding.advance(tokens, new.going)
            result.notes[:0] = [*new.notes, *vocabulary.notes, *decoding.notes]
            kept += [logits] if outputs.keeps else []
            if not outputs.add(result, inputs, len(prompts), tokens, logits) or not new.going.any():
                break
    rows = [np.array(row, np.int64) for row in new.rows]
    texts = list(map(vocabulary.continuation, prompts, rows))
    return Generation(
        stacked(rows) if is_batch else rows[0],
        texts if is_batch and texts[0] is not None else texts[0],
        outputs.steps,
        outputs.run,
        outputs.notes,
        rows,
        kept,
        is_batch,
        vocabulary.tokenizer,
    )


def read_prompts(
    vocabulary: Vocabulary, decoder: Decoder, prompt: Any, inputs: Any, chat: bool
) -> tuple[list[Array], bool, dict[str, Any]]:
    """The token ids of each prompt, whether they are a batch, and the model's other inputs."""
    others = _as_dict(inputs)
    prompts, is_batch = vocabulary.prompts(_unmasked(decoder, prompt, others), chat)
    if len(prompts) == 1 and (count := _encoded_samples(decoder, others)) > 1:
        return prompts * count, True, others
    return prompts, is_batch, others


def _as_dict(inputs: Any) -> dict[str, Any]:
    if not isinstance(inputs, Mapping | None):
        raise InputError(f"`inputs` is a dict of arrays by input name, not {inputs!r:.60}.")
    return dict(inputs or {})


def _unmasked(decoder: Decoder, prompt: Any, others: dict[str, Any]) -> Any:
    """The prompt without its padding, if it came by input name. Its inputs leave `others`."""
    if isinstance(prompt, Mapping):
        others |= prompt
        prompt = None
    if decoder.data in others and prompt is not None:
        raise InputError(f"give the prompt or the input {decoder.data!r}, not both.")
    prompt = others.pop(decoder.data, prompt)
    if decoder.mask is not None and (mask := others.pop(decoder.mask.name, None)) is not None:
        ids, entries = (np.atleast_2d(feeds.as_array(x, "the prompt")) for x in (prompt, mask))
        if ids.shape != entries.shape:
            raise InputError(f"{decoder.mask.name!r} needs the shape of the prompt's token ids.")
        prompt = [row[real] for row, real in zip(ids, decoder.mask.real(entries), strict=True)]
    if made := [name for name in (*decoder.positions, *decoder.pairs.values()) if name in others]:
        raise InputError(f"generating makes {listing(map(repr, made), 3)} itself. Leave that out.")
    return prompt


def _encoded_samples(decoder: Decoder, inputs: Mapping[str, Any]) -> int:
    """The number of samples in an encoder's output, or 1 if there is none."""
    shapes: Iterator[Any] = (
        getattr(x, "shape", ()) for name, x in inputs.items() if "encoder" in str(name)
    )
    return next((s[0] for s in shapes if len(s) == 3 and decoder.reads_encoder), 1)


def _forced(vocabulary: Vocabulary, given: Any, count: int) -> list[Array]:
    rows = [np.zeros(0, np.int64)] if given is None else vocabulary.ids(given, "forced text")[0]
    if len(rows) not in (1, count):
        raise InputError(f"there are {count} prompts, and {len(rows)} texts to force.")
    return rows * (count // len(rows))


def _counts(most: Any, forced: Sequence[Array]) -> list[int]:
    """The most new tokens of each prompt."""
    if most is not None and not (isinstance(most, Integral) and int(most) >= 1):
        raise InputError(f"max_new_tokens is a whole number from 1, not {most!r:.60}.")
    return [int(most or len(own) or NEW_TOKENS) for own in forced]


def _stops(vocabulary: Vocabulary, given: Any) -> list[int]:
    """The end tokens that the user gave, as numbers or as texts of one token."""
    found = []
    for item in given if np.iterable(given) and not isinstance(given, str) else [given]:
        (row, *_), _ = vocabulary.ids(item, "end token")
        if len(row) != 1:
            raise InputError(f"generating stops at single tokens, and {item!r} is {len(row)}.")
        found.append(int(row[0]))
    return found


def _limit(counts: list[int], prompts: Sequence[Array], vocabulary: Vocabulary) -> list[str]:
    """Lower the `counts` to what the model has positions for, and return a note if any changed."""
    if (limit := vocabulary.context_length) is None:
        return []
    longest = max(map(len, prompts))
    if longest > limit:
        raise InputError(f"a prompt has {longest:,} tokens, and the model takes {limit:,}.")
    # The last new token is never fed.
    room = limit - longest + 1
    if max(counts) <= room:
        return []
    counts[:] = [min(count, room) for count in counts]
    return [f"The model takes {limit:,} tokens, which leaves room for {room:,} new ones."]
