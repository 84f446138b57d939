"""Runs a tap step by step, with some outputs of each step as inputs of the next."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtap.errors import GraphtapError, InputError, listing, nearest
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.shapes.dims import Sym
from graphtap.graph.topology import name_of
from graphtap.inputs import feeds
from graphtap.inputs.caches import cache_pairs
from graphtap.inputs.decoders import decoder_of
from graphtap.inputs.sample_axis import sample_count
from graphtap.results import Result
from graphtap.runs.runner import Runner
from graphtap.runs.step_outputs import StepOptions, StepOutputs
from graphtap.runs.store.reading import Run

GRADIENT_NOTE = (
    "A step's gradients stop at the cache or state that the step was given. They do not reach "
    "earlier steps."
)


@dataclass(frozen=True, repr=False, eq=False)
class Stream:
    """What `Tap.stream` gives: a result for each step, and the inputs that would continue it.

    `run` is the store, if one was asked for. `steps` is then empty.
    """

    steps: list[Result]
    state: dict[str, Any]
    run: Run | None
    notes: list[str]

    def __repr__(self) -> str:
        return "\n".join([f"Stream({len(self.steps)} steps kept)", *self.notes])


def state_pairs(source: Source, given: Mapping[str, str] | None) -> dict[str, str]:
    """The input that each output feeds: the model's caches, and the pairs that the user gave."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"`state` is a dict from outputs to inputs, not {given!r:.60}.")
    graph, given = source.model.graph, given or {}
    for names, values, what in (
        (given, graph.outputs, "output"),
        (given.values(), graph.inputs, "input"),
    ):
        known = list(map(name_of, values))
        for name in (name for name in names if name not in known):
            raise InputError(
                f"`state` maps outputs to inputs, and {source.name} has no {what} {name!r}. "
                + nearest(str(name), known)
            )
    if len(set(given.values())) < len(given):
        raise InputError(f"`state` feeds one input from several outputs: {listing(given)}.")
    own = {y: x for y, x in cache_pairs(source).items() if x not in given.values()}
    return own | dict(given)


def zero_state(source: Source, names: Iterable[str], count: int) -> dict[str, Any]:
    """Zeros for those of these inputs that are no decoder's caches, for `count` samples."""
    decoder, found = decoder_of(source), {}
    for name in (name for name in names if decoder is None or name not in decoder.caches):
        value = source.values[name]
        shape = facts.shape_of(value)
        free = [axis for axis, dim in enumerate(shape or ()) if isinstance(dim, Sym)]
        batch = source.axes.batch(value)
        if shape is None or value.dtype is None or set(free) - {batch}:
            raise InputError(
                f"the first value of the state {name!r} is needed, since {feeds.signature(value)} "
                "does not give its size. Put it in `inputs` (`--input`)."
            )
        sizes = [
            dim if isinstance(dim, int) and (a != batch or dim != 1) else count
            for a, dim in enumerate(shape)
        ]
        found[name] = np.zeros(sizes, value.dtype.numpy())
    return found


class Stepper:
    """Runs steps, and carries the `state` from one to the next. It stays on the model's device."""

    def __init__(
        self, runner: Runner, pairs: Mapping[str, str], hidden: Iterable[str] = ()
    ) -> None:
        self.runner, self.pairs = runner, dict(pairs)
        self.state: dict[str, Any] = {}
        self._has_advanced = False
        # The outputs that a step's result goes without. Each would grow with every step.
        self._hidden = {*pairs, *hidden}

    def run(self, inputs: Mapping[str, Any], labels: Any = None) -> Result:
        """Run a step from the current state, which stays as it is. The result has every output."""
        return self.runner.run(
            {**inputs, **self.state}, labels, state=self.pairs, is_later_step=self._has_advanced
        )

    def advance(self, result: Result) -> Result:
        """Take the next state from a step's result, and return that result as users see it."""
        outputs, self._has_advanced = result.outputs, True
        self.state |= {name: outputs.get(output) for output, name in self.pairs.items()}
        shown = [name for name in self.runner.plan.outputs if name not in self._hidden]
        notes = [GRADIENT_NOTE] if self.pairs and self.runner.has_gradients else []
        return Result(
            result.values,
            result.grads,
            {name: outputs[name] for name in shown if name in outputs},
            notes=[*result.notes, *notes],
            loss=result.loss,
            context=result.context,
            sent_back=result.sent_back,
        )


@contextlib.contextmanager
def naming_step(index: int) -> Iterator[None]:
    """A context that adds the step to an error, unless it is the first."""
    try:
        yield
    except GraphtapError as error:
        if not index:
            raise
        raise type(error)(f"{error}\nThis was step {index}.") from error


def stream(
    runner: Runner,
    chunks: Any,
    state: Mapping[str, str] | None,
    inputs: Mapping[str, Any] | None,
    options: StepOptions,
) -> Stream:
    source = runner.source
    pairs = state_pairs(runner.loaded, state)
    if not pairs:
        raise InputError(
            f"{source.name} has no cache that graphtap knows. Say which output feeds which input, "
            "as in `state={'stateN': 'state'}` (`--state stateN=state`)."
        )
    shared = feeds.by_name(source, inputs or {}, ())
    stepper = Stepper(runner, pairs)
    stepper.state = {name: shared.pop(name) for name in pairs.values() if name in shared}
    decoder = decoder_of(runner.loaded)
    taken = {*shared, *pairs.values(), *(decoder.filled if decoder else ())}
    free = [name for name in runner.inputs if name not in taken]
    identity = [chunks if isinstance(chunks, np.ndarray | Mapping | list) else None, inputs, pairs]
    steps = _each_step(chunks)
    with StepOutputs(runner, options, "stream", identity) as outputs:
        for index, chunk in enumerate(steps):
            with naming_step(index):
                given = shared | feeds.by_name(source, chunk, free)
                if not index:
                    first = feeds.fit_inputs(source, given, [n for n in free if n in given])
                    count = sample_count(source, first.arrays)
                    missing = (name for name in pairs.values() if name not in stepper.state)
                    stepper.state |= zero_state(source, missing, count)
                given = feeds.filled_in(runner.loaded, given | stepper.state)
                result = stepper.advance(stepper.run(given))
            if not outputs.add(
                result, {n: x for n, x in given.items() if n not in pairs.values()}, count
            ):
                break
    last = {name: np.asarray(value) for name, value in stepper.state.items()}
    return Stream(outputs.steps, last, outputs.run, outputs.notes)


def _each_step(chunks: Any) -> Iterable[Any]:
    """The inputs of each step: the items of an iterable, or the rows of arrays by name."""
    if isinstance(chunks, Mapping):
        lengths = {operator.length_hint(x, -1) for x in chunks.values()}
        if len(lengths) != 1 or -1 in lengths:
            raise InputError(
                "each array needs one row for each step. Put what all steps share in `inputs`."
            )
        return (dict(zip(chunks, rows, strict=True)) for rows in zip(*chunks.values(), strict=True))
    if isinstance(chunks, str | bytes) or not np.iterable(chunks):
        raise InputError(f"a stream needs the inputs of each step, not {chunks!r:.60}.")
    steps: Iterable[Any] = chunks
    return steps
