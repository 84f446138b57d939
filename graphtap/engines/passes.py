"""Runs a plan in as many passes as a memory budget needs, and keeps their results on disk."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.compiler.program import Feeds, Fetched, Program
from graphtap.errors import InputError, byte_size
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.rewrites.reduce import SIZE
from graphtap.graph.shapes.footprint import bytes_of, sizes_of
from graphtap.plan import FUNCTION, MIXED, REDUCED, Plan
from graphtap.support.forks import ForkSafeLock
from graphtap.support.memory import SpillFile
from graphtap.support.notes import Note, NoteKind, without_kind

_SECTIONS = ("outputs", "values", "grads", "weight_grads", "edges")


class Passes:
    """A program that splits its plan to fit a budget.

    It holds one compiled pass at a time, since each has a copy of the weights. Calls from several
    threads take turns, so that together they keep within the budget.
    """

    def __init__(
        self, source: Source, plan: Plan, budget: int, compile: Callable[[Plan], Program]
    ) -> None:
        self._source, self._plan, self._budget, self._compile = source, plan, budget, compile
        self._running = ForkSafeLock()
        self._whole: Program | None = compile(plan)
        self.inputs, self.notes = self._whole.inputs, self._whole.notes
        # What the passes of any call have noted as they ran.
        self._run_notes: dict[str, None] = {}

    @property
    def placement(self) -> Any:
        """The placement of the whole plan, on an engine whose programs have one."""
        whole: Any = self._whole or self._compile(self._plan)
        return whole.placement

    def save(self, path: Path) -> None:
        self._compile(self._plan).save(path)

    def __call__(self, feeds: Feeds) -> Fetched:
        with self._running:
            fetched = self._run(feeds)
            self._run_notes |= dict.fromkeys(without_kind(fetched.notes, NoteKind.ONE_BATCH))
            fetched.notes = list(dict.fromkeys([*self._run_notes, *fetched.notes]))
            return fetched

    def _run(self, feeds: Feeds) -> Fetched:
        # Each pass must draw the same random numbers.
        plan = replace(self._plan, seed=secrets.randbelow(2**20))
        sizes = self._sizes(plan, feeds) if plan.reduce in (None, MIXED) or plan.per_sample else {}
        if sum(sizes.values()) <= self._budget:
            self._whole = self._whole or self._compile(self._plan)
            return self._whole(feeds)
        if feeds.keep_on_device:
            raise InputError("what max_memory splits lies on disk, so it cannot stay on a device.")
        self._whole = None
        budget = max(self._budget, *sizes.values())
        groups, spill, joined = list(_groups(sizes, budget)), SpillFile(), Fetched()
        for names in groups:
            fetched = self._compile(_part(plan, names, last=names is groups[-1]))(feeds)
            for section in _SECTIONS:
                getattr(joined, section).update(spill.put(getattr(fetched, section)))
            joined.loss = fetched.loss
            joined.notes += fetched.notes
            del fetched
        for section in _SECTIONS:
            setattr(joined, section, spill.get(getattr(joined, section)))
        whole = {n: x for n, x in joined.values.items() if plan.reduction_of(n) is None}
        joined.outputs |= {name: whole[name] for name in joined.outputs if name in whole}
        more = f" One tensor alone needs {byte_size(budget)}." if budget > self._budget else ""
        total = byte_size(sum(sizes.values()))
        text = f"To save memory, {total} of tensors took {len(groups)} passes.{more}"
        joined.notes.append(Note(text, NoteKind.ONE_BATCH))
        return joined

    def _sizes(self, plan: Plan, feeds: Feeds) -> dict[str, int]:
        """The bytes that are returned for each tensor: its value and all its gradients."""
        values = self._source.values
        forks = [e.tensor for e in plan.edges if len(values[e.tensor].uses()) > len(e.readers)]
        # Each returned array: its name, a tensor of its size, and how many of those it holds.
        arrays = [
            (name, name if how is None else REDUCED + name, 1)
            for name in (*plan.values, *plan.grads, *forks)
            if (how := plan.reduction_of(name)) in (None, FUNCTION)
        ]
        rows = self._samples(feeds) if plan.per_sample else 1
        arrays += [(name, name, rows) for name in plan.weight_grads]
        each = self._bytes(dict.fromkeys(like for _, like, _ in arrays), plan, feeds)
        sizes = dict.fromkeys((*plan.values, *plan.weight_grads), 0)
        for name, like, count in arrays:
            sizes[name] += int(each[like] or 0) * count
        return sizes

    def _samples(self, feeds: Feeds) -> int:
        for name, array in feeds.inputs.items():
            if (axis := self._source.axes.batch(self._source.values[name])) is not None:
                return int(np.shape(array)[axis])
        return 1

    def _bytes(self, names: Iterable[str], plan: Plan, feeds: Feeds) -> dict[str, int | None]:
        """The size of each tensor. A run counts the elements of those whose shapes do not tell."""
        values, graph = self._source.values, self._source.standard.graph
        known = sizes_of(graph, feeds.inputs)
        each = {name: bytes_of(values[name], graph, known) for name in names}
        unknown = tuple(
            n for n, size in each.items() if size is None and facts.is_tensor(values[n])
        )
        if unknown and self._source.native is None:
            counting = Plan(unknown, reduce=SIZE, patches=plan.patches, seed=plan.seed)
            counting = replace(
                counting, channel_axis=plan.channel_axis, trust_names=plan.trust_names
            )
            for name, counts in self._compile(counting)(feeds).values.items():
                dtype = values[name].dtype
                each[name] = _total(counts) * (dtype.numpy().itemsize if dtype else 4)
        return each


def _total(counts: Any) -> int:
    if isinstance(counts, list):
        return sum(_total(item) for item in counts if item is not None)
    return int(np.sum(counts))


def _groups(sizes: Mapping[str, int], budget: int) -> Iterator[set[str]]:
    """Groups of consecutive tensors that fit the budget.

    An early pass then stops early, and the backward graph of a late one is short.
    """
    names: set[str] = set()
    used = 0
    for name, size in sizes.items():
        if used + size > budget:
            yield names
            names, used = set(), 0
        names.add(name)
        used += size
    yield names


def _part(plan: Plan, names: set[str], last: bool) -> Plan:
    """The plan for the tensors `names`. The last pass also gives the outputs and the loss."""
    grads = tuple(name for name in plan.grads if name in names)
    weight_grads = tuple(name for name in plan.weight_grads if name in names)
    return replace(
        plan,
        values=tuple(name for name in plan.values if name in names),
        outputs=plan.outputs if last else (),
        objective=plan.objective if grads or weight_grads or last else None,
        grads=grads,
        weight_grads=weight_grads,
        edges=tuple(edge for edge in plan.edges if edge.tensor in names),
    )
