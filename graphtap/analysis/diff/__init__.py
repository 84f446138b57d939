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
   picks the batch on which their outputs differ most (`output_errors.py`).
3. `pairing/` measures the distance between tensors (`distances.py`) under every layout change
   (`layouts.py`). It pairs the tensors that the user names (`name_map.py`), the inputs and outputs
   (`io_pairs.py`), and then the rest (`alignment.py`, `matching.py`, `layout_choice.py`). No step
   compares all tensors with all (`sample_search.py`, `neighbourhood.py`).
4. `local_errors/` runs the candidate on the reference's values (`replay.py`), cuts both sides into
   steps (`steps.py`), corrects wrong pairs (`repair.py`, `relocation.py`), and estimates each
   step's rounding noise (`noise.py`).
5. `culprits/` picks the wrong steps (`from_replay.py`, `from_recordings.py`), and ranks them by
   their effect on the outputs (`effects.py`).
6. `causes/` says what differs in each wrong step, starting from `explain.py`.

`verdict.py` then decides on a match, and `result.py` holds the outcome. `measure.py` defines the
error between two arrays. Throughout, `ref` and `cand` name something of the reference and its
counterpart in the candidate.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from graphtap.analysis.diff import verdict
from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.activations.batch_padding import BatchPadding
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.activations.opening import fused_model, open_side
from graphtap.analysis.diff.activations.randomness import seeded_alike
from graphtap.analysis.diff.activations.recording import Recording
from graphtap.analysis.diff.culprits import from_recordings
from graphtap.analysis.diff.culprits.from_replay import ReplayCulprits
from graphtap.analysis.diff.feeding import output_errors
from graphtap.analysis.diff.feeding.comparison_runner import ComparisonRunner, named_inputs
from graphtap.analysis.diff.local_errors.repair import align_and_repair
from graphtap.analysis.diff.local_errors.replay import Replay
from graphtap.analysis.diff.pairing import io_pairs, name_map
from graphtap.analysis.diff.pairing.alignment import Aligner
from graphtap.analysis.diff.pairing.distances import Distances
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair
from graphtap.analysis.diff.result import Culprit, Diff, Pair
from graphtap.datasets.dataset import Dataset, dataset
from graphtap.errors import InputError, ModelError

__all__ = ["Culprit", "Diff", "Pair", "diff"]


def diff(
    a: Any,
    b: Any,
    inputs: Any = None,
    *,
    map: Any = None,
    fused: bool = False,
    tolerance: float | None = None,
) -> Diff:
    """Compare `b` with the reference `a`.

    Each is a model or anything that `load` takes, or a recording: a `Result`, a dict of arrays, or
    an `.npz` or `.safetensors` file. `inputs` is one batch or a data set; by default it is what a
    recording holds, or made up. `map` prescribes pairs, as B's name for each name of A. `fused`
    takes B as ONNX Runtime rewrites it. With a `tolerance`, the outputs alone decide on a match.
    """
    return compare(a, b, inputs, map, fused, tolerance)


def compare(
    a: Any,
    b: Any,
    inputs: Any,
    names: Any,
    fused: bool,
    tolerance: float | None,
    dims: Mapping[str, int] | None = None,
    skip_bad: bool = False,
) -> Diff:
    """`diff` with the command's two extra options: sizes for synthetic inputs, and `skip_bad`."""
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise InputError(f"the tolerance is a relative error, such as 0.01, not {tolerance!r:.40}.")
    names = name_map.read(names)
    data = dataset(inputs) if _is_dataset(inputs) else None
    example = inputs if data is None else None
    a, b = open_side(a, "A", example), open_side(b, "B", example)
    a, b = seeded_alike(a, b)
    runner = ComparisonRunner(a, fused_model(b) if fused else b, names)
    recorded = [isinstance(side, Recording) for side in (a, b)]
    outputs = output_errors.OutputErrors()
    if data is not None:
        outputs = output_errors.over_dataset(runner, data, skip_bad)
    elif not all(recorded) and inputs is not None:
        outputs = output_errors.over_batch(runner, named_inputs(a, b, inputs))
    elif not any(recorded):
        outputs = output_errors.over_batch(runner, runner.synthetic_inputs(dims or {}))
    sides = runner.sides(outputs.worst)
    result = Diff(sides[0].name, sides[1].name)
    _find_culprits(result, *sides, name_map.resolve(names, *sides), outputs.padding)
    for index, pair in enumerate(result.outputs):
        error = outputs.errors.get((pair.tensor, pair.reference), pair.total_error)
        result.outputs[index] = replace(pair, total_error=error)
    verdict.decide(result, *sides, tolerance)
    notes = [*result.notes, *outputs.notes, *outputs.padding.notes, *runner.notes]
    notes += name_map.notes_on(names)
    result.notes = list(dict.fromkeys([*notes, *sides[0].notes, *sides[1].notes]))
    return result


def _is_dataset(inputs: Any) -> bool:
    """Whether `inputs` is a data set: files, texts or an iterable of batches, but not arrays."""
    if isinstance(inputs, list | tuple):
        return bool(inputs) and all(isinstance(item, str | os.PathLike) for item in inputs)
    single = hasattr(inputs, "shape") or hasattr(inputs, "keys")
    return isinstance(inputs, Dataset | os.PathLike | Iterable) and not single


def _find_culprits(
    result: Diff,
    a: Activations,
    b: Activations,
    prescribed: list[tuple[str, str]],
    padding: BatchPadding,
) -> None:
    """Fill in the pairs and the culprits, by a replay if either side can be run again."""
    runs = [side for side in (b, a) if isinstance(side, ModelRun)]
    # If both sides ran on another engine, the replay uses the ONNX form of B.
    for candidate in [run for run in runs if run.replayable][:1] or runs[:1]:
        reference = a if candidate is b else b
        names_paired = prescribed if candidate is b else [pair[::-1] for pair in prescribed]
        distances = Distances(reference, candidate, candidate.values)
        fixed, ends = _fixed_pairs(distances, names_paired)
        replay = Replay(reference, candidate, fixed, distances)
        try:
            align_and_repair(replay)
        except ModelError as error:
            result.notes.append(
                f"The steps cannot be run alone, so there are no local errors: {error}"
            )
            break
        ReplayCulprits(replay, a, b, padding).fill(result, ends)
        return
    distances = Distances(a, b, b.values)
    fixed, ends = _fixed_pairs(distances, prescribed)
    from_recordings.fill(result, distances, Aligner(a, b).align(distances, fixed, b.ignored), ends)


def _fixed_pairs(
    distances: Distances, names_paired: list[tuple[str, str]]
) -> tuple[list[TensorPair], list[TensorPair]]:
    """The pairs that alignment may not change, and the pairs of outputs among them."""
    mapped = {tensor: distances.between(tensor, partner) for partner, tensor in names_paired}
    ends = io_pairs.output_pairs(distances, mapped)
    return [*io_pairs.input_pairs(distances), *ends, *mapped.values()], ends
