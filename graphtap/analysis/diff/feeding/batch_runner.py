"""Opens both sides, and has each compute its tensors from the same inputs."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.analysis.diff.activations import branches
from graphtap.analysis.diff.activations.base import Recording, Side
from graphtap.analysis.diff.activations.model_run import Run, Subject
from graphtap.analysis.diff.pairing import io_pairs
from graphtap.analysis.diff.pairing.distances import Likeness, Link
from graphtap.analysis.diff.pairing.name_map import Names, resolve
from graphtap.errors import GraphtapError, InputError, ModelError, listing
from graphtap.formats import array_file, frameworks
from graphtap.inputs import feeds, synthetic
from graphtap.inputs.sizes import chosen_sizes
from graphtap.model import Model, load
from graphtap.results import Result, brief, open_file

Opened = Model | Recording
Batch = dict[str, Any]


def is_recording(given: Any) -> bool:
    if isinstance(given, str | os.PathLike):
        return Path(given).suffix.lower() in (".npy", *array_file.SUFFIXES)
    # An MLX module is a dict of its weights.
    return isinstance(given, Result | Mapping) and not frameworks.recognises(given)


def open_side(given: Any, letter: str, example: Any = None) -> Opened:
    if isinstance(given, Model | Recording):
        return given
    if not is_recording(given):
        try:
            return load(given, example)
        except InputError:
            # The example may be under the other side's names.
            if example is None:
                raise
            return load(given)
    name, ordered = f"recording {letter}", True
    if isinstance(given, Mapping):
        given = Result({str(k): feeds.as_array(x, f"{k!r} of {name}") for k, x in given.items()})
    elif not isinstance(given, Result):
        name, path, given = str(given), Path(given), open_file(Path(given))
        # The format sorts its tensors, and only graphtap's header keeps their order.
        ordered = path.suffix.lower() != ".safetensors" or bool(given.context.layers)
    side = Recording(given, name, ordered)
    if not side.values:
        raise InputError(f"{name} holds no floating-point tensors to compare.")
    return side


def lead(a: Opened, b: Opened) -> Model | None:
    """The model whose inputs the data is prepared for."""
    return next((side for side in (a, b) if isinstance(side, Model)), None)


def named(a: Opened, b: Opened, given: Any) -> Batch:
    """The inputs by name. They may have the names of either side."""
    models = [side.source for side in (a, b) if isinstance(side, Model)]
    if not isinstance(given, Mapping):
        given = feeds.by_name(models[0], given, io_pairs.input_names(models[0]))
    known = {
        name for source in models for name in (*io_pairs.input_names(source), *source.defaults)
    }
    if len(models) == 2:
        feeds.by_name(models[0], {n: x for n, x in given.items() if n not in known}, ())

    def array(name: str, value: Any) -> Any:
        kinds = [type(source.values[name].type) for source in models if name in source.values]
        plain = value is not None and all(kind.__name__ == "TensorType" for kind in kinds)
        return feeds.as_array(value, f"input {name!r}") if plain else value

    return {name: array(name, value) for name, value in given.items()}


@dataclass
class Rehearsal:
    """`way` counts in what `Stage.ways` gives for B."""

    way: int
    ends: list[Link]


class Stage:
    """Turns a batch into two sides. A model is compiled once for all batches."""

    def __init__(self, a: Opened, b: Opened, names: Names) -> None:
        self.a, self.b, self._names, self._chosen = a, b, names, 0
        pairs = {key: value for key, value in names.items() if value is not None}
        # For each side, the other's name for some of its inputs.
        self._aliases = pairs, {value: key for key, value in pairs.items()}
        self._subjects: dict[tuple[int, int, branches.Route], Subject] = {}
        self.notes: list[str] = []

    def subject(self, model: Model, inputs: Batch) -> Subject:
        """An MXNet model is lowered anew for inputs of another shape."""
        source = model.source.fitted_to(inputs)
        fitted = model if source is model.source else Model(source, model.runtime)
        route = branches.route(fitted, inputs)
        key = id(model), id(source), route
        if key not in self._subjects:
            straight = branches.along(fitted, route) if route else fitted
            self._subjects[key] = Subject(straight, source.outline)
        return self._subjects[key]

    def ways(self, index: int, given: Batch) -> list[tuple[Batch, dict[str, str]]]:
        model = (self.a, self.b)[index]
        assert isinstance(model, Model)
        return io_pairs.ways_to_feed(model.source, given, self._aliases[index])

    def sides(self, given: Batch | None) -> tuple[Side, Side]:
        a, b = self.a, self.b
        if isinstance(a, Recording) and isinstance(b, Recording):
            if a.reduce != b.reduce:
                raise InputError(
                    f"{a.name} was reduced by {a.reduce}, and {b.name} by {b.reduce}. Record both "
                    "in the same way."
                )
            return a, b
        if isinstance(a, Recording):
            return a, self._against(1, a, given)
        if isinstance(b, Recording):
            return self._against(0, b, given), b
        assert given is not None
        first = self._run(a, self.ways(0, given)[0][0])
        return first, self._best(1, given, first)

    def rehearse(self, given: Batch) -> Rehearsal:
        """How B is fed, and which outputs belong together."""
        a, b = self.sides(given)
        assert isinstance(b, Run)
        likeness = Likeness(a, b, b.values)
        mapped = {n: likeness.between(n, other) for other, n in resolve(self._names, a, b)}
        self.notes.clear()
        return Rehearsal(self._chosen, io_pairs.output_links(likeness, mapped))

    def made_up(self, dims: Mapping[str, int]) -> Batch:
        model = lead(self.a, self.b)
        assert model is not None
        source, taps = model.source, functools.cache(lambda: model.tap([]))
        sizes = _sizes_of(self.b, model) if isinstance(self.b, Model) else {}
        sizes |= chosen_sizes(source, dims)
        names = io_pairs.input_names(source)
        inputs, _ = synthetic.run_on_made_up(source, lambda x: taps()(x), names, sizes)
        if inputs:
            shown = listing(f"{name} {brief(value)}" for name, value in inputs.items())
            self.notes.append(f"No inputs were given, so these are made up (seeded): {shown}.")
        return inputs

    def _run(self, model: Model, inputs: Batch) -> Run:
        return Run(self.subject(model, inputs), inputs)

    def _against(self, index: int, recording: Recording, given: Batch | None) -> Side:
        """Without inputs, the model gets those that the recording holds."""
        held = {name: recording.given[name] for name in recording.declared_inputs}
        try:
            run = self._best(index, given or held or recording.given, recording)
            guessed = not (given or held) and any(n != o for n, o in run.origins.items())
            # An activation can have the shape of an input.
            if guessed and io_pairs.agreement(recording, run) < 0.9:
                raise InputError(feeds.expected(run.subject.source))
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
        tap = run.subject.model.tap(run.subject.watched, reduce=recording.reduce)
        return Recording(tap(run.feeds), run.name)

    def _best(self, index: int, given: Batch, other: Side) -> Run:
        """The run on whichever way to name and lay out the inputs agrees most with `other`."""
        model = (self.a, self.b)[index]
        assert isinstance(model, Model)
        ways = self.ways(index, given)
        # Inputs of one name and shape are the same inputs, and a port that disagrees is wrong.
        if all(
            n == o and np.shape(ways[0][0][n]) == np.shape(given[o]) for n, o in ways[0][1].items()
        ):
            ways = ways[:1]
        best: tuple[float, Run, dict[str, str]] | None = None
        failure: GraphtapError | None = None
        for way, (inputs, origins) in enumerate(ways):
            try:
                run = self._run(model, inputs)
            except (ModelError, InputError) as error:
                failure = failure or error
                continue
            score = io_pairs.agreement(other, run) if len(ways) > 1 else 0.0
            if best is None or score > 1.2 * best[0] + 0.1:
                best, self._chosen = (score, run, origins), way
            if score > 0.9 * min(len(run.computed), len(other.computed)):
                break
        if best is None:
            assert failure is not None
            raise failure
        _, run, origins = best
        run.origins = origins
        self.notes += _feeding_notes(run, given)
        return run


def _feeding_notes(run: Run, given: Batch) -> Iterator[str]:
    for name, origin in run.origins.items():
        old, new = given[origin], run.feeds.get(name)
        if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
            if old.squeeze().shape != new.squeeze().shape:
                yield f"{run.name} got {origin!r} as its input {name!r}, laid out as {brief(new)}."
            elif name != origin and len(run.origins) > 1:
                yield f"{run.name} got {origin!r} as its input {name!r}."


def _sizes_of(b: Model, a: Model) -> dict[str, int]:
    """Sizes that A leaves open, and B has fixed."""
    found: dict[str, int] = {}
    for own, theirs in zip(a.inputs.values(), b.inputs.values(), strict=False):
        theirs = b.inputs.get(own.name, theirs)
        if own.shape and theirs.shape and len(own.shape) == len(theirs.shape):
            dims = list(zip(own.shape, theirs.shape, strict=True))
            if all(x == y for x, y in dims if isinstance(x, int) and isinstance(y, int)):
                found |= {x: y for x, y in dims if isinstance(x, str) and isinstance(y, int)}
    return found


def fused(model: Opened) -> Model:
    from graphtap.engines.onnxruntime import fusion

    if not isinstance(model, Model) or not model.runtime.abilities.runs_onnx:
        raise InputError("only a model that runs on ONNX Runtime has a fused form, and B is none.")
    return Model(fusion.fused(model.source, model.runtime), model.runtime)
