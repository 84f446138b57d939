"""Runs a plan in as many passes as a memory budget needs, and keeps their results on disk."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator, Mapping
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
from graphtap.plan import Plan
from graphtap.support.forks import ForkSafeLock
from graphtap.support.memory import SpillFile
from graphtap.support.notes import Note, NoteKind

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

    def save(self, path: Path) -> None:
        self._compile(self._plan).save(path)

    def __call__(self, feeds: Feeds) -> Fetched:
        with self._running:
            return self._run(feeds)

    def _run(self, feeds: Feeds) -> Fetched:
        # Each pass must draw the same random numbers.
        plan = replace(self._plan, seed=secrets.randbelow(2**20))
        sizes = self._sizes(plan, feeds) if plan.reduce is None else {}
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
            del fetched
        for section in _SECTIONS:
            setattr(joined, section, spill.get(getattr(joined, section)))
        joined.outputs |= {n: joined.values[n] for n in joined.outputs if n in joined.values}
        more = f" One tensor alone needs {byte_size(budget)}." if budget > self._budget else ""
        total = byte_size(sum(sizes.values()))
        text = f"To save memory, {total} of tensors took {len(groups)} passes.{more}"
        joined.notes = [Note(text, NoteKind.ONE_BATCH)]
        return joined

    def _sizes(self, plan: Plan, feeds: Feeds) -> dict[str, int]:
        """The bytes that are returned for each tensor: its value and all its gradients."""
        values, graph = self._source.values, self._source.standard.graph
        known = sizes_of(graph, feeds.inputs)
        each = {
            name: bytes_of(values[name], graph, known)
            for name in (*plan.values, *plan.weight_grads)
        }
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
        copies = dict.fromkeys(each, 0)
        forks = [e.tensor for e in plan.edges if len(values[e.tensor].uses()) > len(e.readers)]
        for name in (*plan.values, *plan.grads, *plan.weight_grads, *forks):
            copies[name] += 1
        return {name: int(size or 0) * copies[name] for name, size in each.items()}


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
