"""Keeps the programs of a model's last taps, so that asking for one again compiles nothing."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field

from graphtap.compiler.program import Program
from graphtap.compiler.request import Request
from graphtap.engines import Runtime
from graphtap.formats.onnx.writing import stored_bytes
from graphtap.graph.operators import is_random
from graphtap.graph.topology import all_nodes
from graphtap.plan import Plan
from graphtap.support.forks import ForkSafeLock

_MOST_TAPS = 2
# A session keeps a copy of the weights, and the memory of its largest run.
_MOST_BYTES = 2**30


@dataclass
class Programs:
    """The compiled variants of one tap's plan, and the lock under which they are added."""

    compiled: list[tuple[Plan, Program]] = field(default_factory=list)
    lock: ForkSafeLock = field(default_factory=ForkSafeLock)
    weight_bytes: int = 0


class ProgramCache:
    """The programs of one model's most recent taps, as far as they are small and on the CPU."""

    def __init__(self) -> None:
        self._entries: list[tuple[tuple[Plan, Hashable], Programs]] = []
        self._lock = ForkSafeLock()

    def programs(self, request: Request, runtime: Runtime) -> Programs:
        """Those of an equal request, or else new ones with nothing compiled yet."""
        if (key := _key(request, runtime)) is None:
            return Programs()
        with self._lock:
            found = next((own for known, own in self._entries if known == key), None)
            found = found or Programs(weight_bytes=stored_bytes(request.source.standard))
            others = [entry for entry in self._entries if entry[1] is not found]
            self._entries = [*others, (key, found)][-_MOST_TAPS:]
        return found

    def note_run(self, programs: Programs, size: int) -> None:
        """Let go of programs that would hold too much after a run that makes `size` bytes."""
        if programs.weight_bytes + size > _MOST_BYTES:
            with self._lock:
                self._entries = [entry for entry in self._entries if entry[1] is not programs]


def _key(request: Request, runtime: Runtime) -> tuple[Plan, Hashable] | None:
    """All that a request's programs depend on, or None if they must be compiled anew."""
    source, expressions = request.source, request.expressions
    is_plain = runtime.abilities.runs_onnx and runtime.place == "cpu" and not runtime.custom_ops
    # A new session starts a seeded sequence of random numbers again.
    if not is_plain or any(map(is_random, all_nodes(source.standard.graph))):
        return None
    # A user's gradient rule may read anything.
    registry = sys.modules.get("graphtap.autodiff.registry")
    has_own_rules = registry and not all(rule.built_in for rule in registry.RULES.values())
    if has_own_rules or request.options.max_memory is not None:
        return None
    trees = expressions.computed, expressions.patches, expressions.reductions
    keys = tuple(tuple((name, tree.key) for name, tree in own.items()) for own in trees)
    # External weights are read from their files at each compilation.
    files = []
    for path in source.files:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            files.append((path, status.st_ino, status.st_size, status.st_ctime_ns))
    return request.plan, (runtime, source.branch, keys, tuple(files))
