"""Runs both sides on the same batch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations import branches
from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.activations.opening import OpenedSide
from graphtap.analysis.diff.activations.randomness import random_nodes
from graphtap.analysis.diff.activations.recording import Recording
from graphtap.analysis.diff.activations.tapped_model import TappedModel
from graphtap.analysis.diff.feeding.input_assignment import input_assignments, input_names
from graphtap.analysis.diff.pairing import io_pairs
from graphtap.analysis.diff.pairing.name_map import NameMap
from graphtap.errors import GraphtapError, InputError, ModelError, listing
from graphtap.inputs import caches, feeds, synthetic
from graphtap.inputs.sizes import chosen_sizes
from graphtap.model import Model, load
from graphtap.plan import MIXED
from graphtap.results import Result, brief

Batch = dict[str, Any]


def first_model(a: OpenedSide, b: OpenedSide) -> Model | None:
    """The first side that is a model. Synthetic inputs are made for it."""
    return next((side for side in (a, b) if isinstance(side, Model)), None)


def named_inputs(a: OpenedSide, b: OpenedSide, given: Any) -> Batch:
    """The inputs as a dict of arrays. They may have the names of either side."""
    models = [side.source for side in (a, b) if isinstance(side, Model)]
    if not isinstance(given, Mapping):
        given = feeds.by_name(models[0], given, input_names(models[0]))
    known = {name for source in models for name in (*input_names(source), *source.defaults)}
    if len(models) == 2:
        feeds.by_name(models[0], {n: x for n, x in given.items() if n not in known}, ())

    def array(name: str, value: Any) -> Any:
        kinds = [type(source.values[name].type) for source in models if name in source.values]
        plain = value is not None and all(kind.__name__ == "TensorType" for kind in kinds)
        return feeds.as_array(value, f"input {name!r}") if plain else value

    return {name: array(name, value) for name, value in given.items()}


class ComparisonRunner:
    """Gives the activations of both sides for a batch. Each model is compiled once."""

    def __init__(self, a: OpenedSide, b: OpenedSide, names: NameMap) -> None:
        self.a, self.b, self.names = a, b, names
        # For each side, the index of the assignment of inputs that suited the last batch.
        self.chosen = [0, 0]
        pairs = {key: value for key, value in names.items() if value is not None}
        # For each side, the other's name for some of its inputs.
        self._aliases = pairs, {value: key for key, value in pairs.items()}
        self._tapped_models: dict[tuple[int, int, branches.TakenBranches], TappedModel] = {}
        self.notes: list[str] = []
        self._has_run = False

    def tapped(self, model: Model, inputs: Batch) -> TappedModel:
        """The model as it runs on these inputs: for their shapes, and with its branches inlined."""
        fitted = load(model, inputs)
        taken = branches.taken_branches(fitted, inputs)
        key = id(model), id(fitted.source), taken
        # A session draws new random numbers in each run, and a replay repeats only the first.
        if key not in self._tapped_models or random_nodes(fitted.source.standard.graph):
            inlined = branches.with_branches_inlined(fitted, taken) if taken else fitted
            self._tapped_models[key] = TappedModel(inlined, fitted.source.outline)
        return self._tapped_models[key]

    def assignments(self, index: int, given: Batch) -> list[tuple[Batch, dict[str, str]]]:
        """The possible feeds for side A (`index` 0) or side B (1)."""
        model = (self.a, self.b)[index]
        assert isinstance(model, Model)
        return input_assignments(model.source, given, self._aliases[index])

    def sides(self, given: Batch | None) -> tuple[Activations, Activations]:
        """The activations of A and B. Without a batch, a recording supplies the inputs."""
        a, b = self.a, self.b
        if isinstance(a, Recording) and isinstance(b, Recording):
            if a.reduce != b.reduce:
                raise InputError(
                    f"{a.name} was {_reduced(a)}, and {b.name} was {_reduced(b)}. Record both in "
                    "the same way."
                )
            if a.reduce == MIXED:
                self.notes.append(
                    f"Both sides were {_reduced(a)}, and a result does not say which. Unless "
                    "both had the same `reduce`, a difference may come from that alone."
                )
            return a, b
        if isinstance(a, Recording):
            return a, self._run_against(1, a, given)
        if isinstance(b, Recording):
            return self._run_against(0, b, given), b
        assert given is not None
        run_a = functools.partial(self._run, a, self.assignments(0, given)[0][0])
        if not all(
            x.runtime.place == "cpu" and x.runtime.abilities.runs_concurrently for x in (a, b)
        ):
            first = run_a()
            return first, self._best_run(1, given, lambda: first)
        # One side compiles while the other runs.
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(run_a)
            try:
                second = self._best_run(1, given, running.result)
            finally:
                # An error of A's comes before one of B's.
                first = running.result()
        return first, second

    def synthetic_inputs(self, dims: Mapping[str, int]) -> Batch:
        """Seeded random inputs that suit both models."""
        model = first_model(self.a, self.b)
        assert model is not None
        source, taps = model.source, functools.cache(lambda: model.tap([]))
        sizes = _sizes_fixed_by(self.b, model) if isinstance(self.b, Model) else {}
        sizes |= chosen_sizes(source, dims)
        names = input_names(source)
        inputs, result = synthetic.run_on_synthetic(source, lambda x: taps()(x), names, sizes)
        best = _share_of_evidence(result)
        for other in synthetic.other_ranges(source, inputs) if best < 1 else ():
            with contextlib.suppress(ModelError):
                if (share := _share_of_evidence(taps()(other))) > best:
                    inputs, best = other, share
            if best == 1:
                break
        if inputs:
            cached = caches.cache_inputs(source)
            shown = listing(
                f"{name} {brief(x)}" for name, x in inputs.items() if name not in cached
            )
            self.notes.append(f"No inputs were given, so these are made up (seeded): {shown}.")
        return inputs

    def _run(self, model: Model, inputs: Batch) -> ModelRun:
        return ModelRun(self.tapped(model, inputs), inputs)

    def _run_against(self, index: int, recording: Recording, given: Batch | None) -> Activations:
        """Run a model for comparison with a recording, by default on the recorded inputs."""
        if recording.reduce == MIXED:
            raise InputError(
                f"{recording.name} was {_reduced(recording)}, which cannot be repeated on a model. "
                "Extract the model's tensors in the same way, and compare the two results."
            )
        held = {name: recording.given[name] for name in recording.declared_inputs}
        try:
            run = self._best_run(index, given or held or recording.given, lambda: recording)
            guessed = not (given or held) and any(n != o for n, o in run.origins.items())
            # An activation can have the shape of an input.
            if guessed and io_pairs.agreement(recording, run) < 0.9:
                raise InputError(feeds.expected(run.tapped.source))
        except InputError as error:
            if given:
                raise
            raise InputError(
                f"{recording.name} does not hold the inputs that it was made from, so give them "
                f"too. {error}"
            ) from error
        recording.inputs += [o for o in run.origins.values() if o in recording.values and not given]
        if recording.reduce is None:
            recording.merge_repeats()
            return run
        tap = run.tapped.model.tap(run.tapped.watched, reduce=recording.reduce)
        return Recording(tap(run.feeds), run.name)

    def _best_run(self, index: int, given: Batch, other: Callable[[], Activations]) -> ModelRun:
        """The model's run under the assignment of inputs that agrees best with the `other` side."""
        model = (self.a, self.b)[index]
        assert isinstance(model, Model)
        assignments = self.assignments(index, given)
        # If names and shapes match, the assignment is certain, and any disagreement is B's fault.
        if all(
            n == o and np.shape(assignments[0][0][n]) == np.shape(given[o])
            for n, o in assignments[0][1].items()
        ):
            assignments = assignments[:1]
        best: tuple[float, ModelRun, dict[str, str]] | None = None
        failure: GraphtapError | None = None
        for assignment, (inputs, origins) in enumerate(assignments):
            try:
                run = self._run(model, inputs)
            except (ModelError, InputError) as error:
                failure = failure or error
                continue
            score = io_pairs.agreement(other(), run) if len(assignments) > 1 else 0.0
            if best is None or score > 1.2 * best[0] + 0.1:
                best, self.chosen[index] = (score, run, origins), assignment
            if score > 0.9 * min(len(run.computed), len(other().computed)):
                break
        if best is None:
            assert failure is not None
            raise failure
        _, run, origins = best
        run.origins = origins
        if not self._has_run:
            self.notes += _feeding_notes(run, given)
        self._has_run = True
        return run


def _share_of_evidence(result: Result) -> float:
    """The mean share of each output that is neither NaN nor infinite. An empty one has none."""
    floats = [measure.wide(x) for x in result.outputs.values() if measure.is_float(x)]
    shares = [float(np.mean(x < np.inf)) if x.size else 0.0 for x in floats]
    return float(np.mean(shares)) if shares else 1.0


def _reduced(recording: Recording) -> str:
    if recording.reduce == MIXED:
        return "reduced by functions or by pattern"
    return "not reduced" if recording.reduce is None else f"reduced by {recording.reduce}"


def _feeding_notes(run: ModelRun, given: Batch) -> Iterator[str]:
    for name, origin in run.origins.items():
        old, new = given[origin], run.feeds.get(name)
        if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
            if old.squeeze().shape != new.squeeze().shape:
                yield f"{run.name} got {origin!r} as its input {name!r}, laid out as {brief(new)}."
            elif name != origin and len(run.origins) > 1:
                yield f"{run.name} got {origin!r} as its input {name!r}."


def _sizes_fixed_by(b: Model, a: Model) -> dict[str, int]:
    """The sizes that B fixes for the dynamic dimensions of A's inputs."""
    found: dict[str, int] = {}
    for in_a, in_b in zip(a.inputs.values(), b.inputs.values(), strict=False):
        in_b = b.inputs.get(in_a.name, in_b)
        if in_a.shape and in_b.shape and len(in_a.shape) == len(in_b.shape):
            dims = list(zip(in_a.shape, in_b.shape, strict=True))
            if all(x == y for x, y in dims if isinstance(x, int) and isinstance(y, int)):
                found |= {x: y for x, y in dims if isinstance(x, str) and isinstance(y, int)}
    return found
