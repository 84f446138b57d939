"""Compares two models, or recordings of them, and names the nodes at which they diverge.

A and B are the two *sides*. An error spreads to every later tensor, so comparing two runs shows
only where the first fault is. Instead, the tensors of the sides are paired, and one side (the
*candidate*) is run again with each paired tensor replaced by its value on the other side (the
*reference*). The nodes from one pair to the next are a *step*, and the error that remains at the
end of a step is its *local error*. A step whose local error exceeds rounding noise is a *culprit*.

The candidate is B, unless only A can be run again. Between two recordings nothing can, and the
culprit is the first layer at which the error jumps.

The data passes through these folders in order:

1. `activations/` holds the tensors of one side (`base.py`). A side is opened (`opening.py`) as a
   recording (`recording.py`) or as a model. A model has its `If` nodes resolved (`branches.py`),
   is compiled (`tapped_model.py`) and is run (`model_run.py`).
2. `feeding/` gives both sides the same inputs (`input_assignment.py`, `comparison_runner.py`), and
   picks the batch with the worst score (`output_errors.py`). `scoring/` gives the scores, and
   `judge.py` hands it each side's tensors.
3. `pairing/` measures the distance between tensors (`distances.py`) under every layout change
   (`layouts.py`). It pairs the tensors that the user names (`name_map.py`), the inputs and outputs
   (`io_pairs.py`), and then the rest (`alignment.py`, `matching.py`, `layout_choice.py`). No step
   compares all tensors with all (`sample_search.py`, `neighbourhood.py`).
4. `local_errors/` runs the candidate on the reference's values (`replay.py`), cuts both sides into
   steps (`steps.py`), corrects wrong pairs (`repair.py`, `relocation.py`), and estimates each
   step's rounding noise (`noise.py`).
5. `culprits/` picks the wrong steps (`from_replay.py`, `from_recordings.py`), and ranks them by
   their effect on the scores (`effects.py`). It moves the blame for a float16 fault to where it
   starts (`half_precision.py`), and says what to leave in float32 (`advice.py`).
6. `causes/` says what differs in each wrong step, starting from `explain.py`.
7. `repro/` writes the smallest piece of both sides that still fails, if that is asked for.

Decoders that generate go through `generated.py` first, which gives the scores and the batches.
`comparison.py` drives these, `verdict.py` decides on a match, and `result.py` holds the outcome.
`measure.py` defines the error between two arrays. Throughout, `ref` and `cand` name something of
the reference and its counterpart in the candidate.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from graphtap.analysis.diff.activations.opening import (
    fused_model,
    in_true_precision,
    mode_notes,
    open_side,
)
from graphtap.analysis.diff.activations.randomness import seeded_alike
from graphtap.analysis.diff.activations.recording import Recording
from graphtap.analysis.diff.comparison import Comparison, DiffOptions
from graphtap.analysis.diff.feeding.batches import ComparedBatches
from graphtap.analysis.diff.feeding.comparison_runner import (
    Batch,
    ComparisonRunner,
    first_model,
    named_inputs,
)
from graphtap.analysis.diff.feeding.decoder_batches import is_prompt
from graphtap.analysis.diff.generated import GeneratedSides
from graphtap.analysis.diff.pairing import name_map
from graphtap.analysis.diff.repro import folder as repro_folder
from graphtap.analysis.diff.result import Advice, Culprit, Diff, Pair, Score
from graphtap.analysis.diff.scoring import metrics
from graphtap.analysis.diff.scoring.metrics import Metric
from graphtap.analysis.diff.verdict import SIMULATED_HALVES
from graphtap.datasets.dataset import Dataset, dataset
from graphtap.errors import InputError
from graphtap.inputs import examples
from graphtap.inputs.chat import is_conversation

__all__ = ["Advice", "Culprit", "Diff", "DiffOptions", "Pair", "Score", "compare", "diff"]


def diff(
    a: Any,
    b: Any,
    inputs: Any = None,
    *,
    map: Any = None,
    fused: bool = False,
    tolerance: float | None = None,
    on: Any = None,
    metric: Metric = metrics.ERROR,
    repro: str | os.PathLike[str] | None = None,
    generate: int | None = None,
    chat: bool = False,
) -> Diff:
    """Compare `b` with the reference `a`.

    Each is a model or anything that `load` takes, or a recording: a `Result`, a dict of arrays, or
    an `.npz` or `.safetensors` file. `inputs` is one batch or a data set; by default it is what a
    recording holds, or made up. `map` prescribes pairs, as B's name for each name of A. `fused`
    takes B as ONNX Runtime rewrites it. With a `tolerance`, the scores alone decide on a match.

    Each output is scored, and each part of it that has a scale of its own. `on` is what to score
    instead: an output, an expression or its text, or a list of them. `metric` is "error", "cosine",
    "kl", "top1", or a function of A's array and B's. Lower is better.

    `repro` is a new or empty folder, for the smallest piece of both models that still fails.

    `inputs` may be a text or texts, which `chat` puts in A's chat template. With `generate`,
    decoder A adds up to that many tokens to each, B follows them, and those logits are scored.
    """
    options = DiffOptions(map, fused, tolerance, on, metric, repro=repro)
    return compare(a, b, inputs, replace(options, generate=generate, chat=chat))


def compare(a: Any, b: Any, inputs: Any, options: DiffOptions) -> Diff:
    names = name_map.read(options.names)
    folder = None if options.repro is None else repro_folder.checked(options.repro)
    example = None if _is_dataset(inputs) or is_conversation(inputs) else inputs
    a, b = open_side(a, "A", example), open_side(b, "B", example)
    is_data = _is_dataset(inputs) and not is_prompt(inputs, a, b)
    data = dataset(inputs, chat=options.chat) if is_data else None
    if folder is not None and isinstance(a, Recording) and isinstance(b, Recording):
        raise InputError("a repro is cut from a model, and both sides are recordings.")
    modes = {"A": mode_notes(a), "B": mode_notes(b)}
    a, b = seeded_alike(a, b)
    unfused = b if options.fused else None
    b = fused_model(b) if options.fused else b
    (a, b), notes = in_true_precision(a, b)
    is_simulated = bool(notes)
    runner = ComparisonRunner(a, b, names)
    with contextlib.ExitStack() as stack:

        def compared(given: Any) -> Comparison:
            batches = stack.enter_context(ComparedBatches(runner, given, options.skip_bad))
            return Comparison(runner, batches, options)

        if options.generate is None:
            comparison = compared(data or _one_batch(runner, inputs, options))
            result = comparison.result()
        else:
            generated = GeneratedSides(a, b, options.metric, options.tokenizer)
            generated.follow(data or inputs, options.generate, options.chat, options.skip_bad)
            comparison, result = generated.search(compared)
            notes += generated.notes
        if result.match and is_simulated:
            result.verdict += f" {SIMULATED_HALVES}"
        if folder is not None:
            comparison.write_repro(folder, result, unfused)
    result.notes = list(dict.fromkeys([*notes, *result.notes, *name_map.notes_on(names)]))
    for note in dict.fromkeys([*modes["A"], *modes["B"]]):
        result.verdict += f" In {' and '.join(x for x in modes if note in modes[x])}: {note}"
        result.notes += [] if note in result.notes else [note]
    return result


def _one_batch(runner: ComparisonRunner, inputs: Any, options: DiffOptions) -> Batch | None:
    """The inputs by name: given, made up, or None where a recording has them."""
    recorded = [isinstance(side, Recording) for side in (runner.a, runner.b)]
    if inputs is not None and (model := first_model(runner.a, runner.b)) is not None:
        if options.chat or examples.needs_preparing(model.source, inputs):
            prepared = examples.example(model.source, inputs, options.tokenizer, options.chat)
            inputs, runner.notes = prepared.inputs, runner.notes + prepared.notes
        return named_inputs(runner.a, runner.b, inputs)
    return None if any(recorded) else runner.synthetic_inputs(options.dims)


def _is_dataset(inputs: Any) -> bool:
    """Whether `inputs` is a data set: files, texts or an iterable of batches, but not arrays."""
    if isinstance(inputs, list | tuple):
        return bool(inputs) and all(isinstance(item, str | os.PathLike) for item in inputs)
    single = hasattr(inputs, "shape") or hasattr(inputs, "keys")
    return isinstance(inputs, Dataset | os.PathLike | Iterable) and not single
