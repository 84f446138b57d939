"""Turns patterns into tensor names."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from graphtap.errors import InputError, NotFoundError, nearest
from graphtap.graph import topology
from graphtap.graph.layers.outline import Outline
from graphtap.graph.names import public_name
from graphtap.graph.rewrites.inline import calls_of

Patterns: TypeAlias = str | Sequence[str]
Aliases: TypeAlias = Mapping[str, Sequence[str]]


def wildcard(pattern: str) -> Callable[[str], object]:
    """A test for `*` and `?`. Brackets are ordinary characters, since names hold them."""
    first, *rest = (re.escape(part).replace(r"\?", ".") for part in pattern.split("*"))
    # An atomic group takes each middle part at its first chance, so matching never backtracks.
    middle = "".join(f"(?>.*?{part})" for part in rest[:-1])
    return re.compile(first + middle + (f".*{rest[-1]}" if rest else ""), re.DOTALL).fullmatch


def as_patterns(patterns: Patterns) -> list[str]:
    items = (
        list(patterns)
        if isinstance(patterns, Iterable) and not isinstance(patterns, str)
        else [patterns]
    )
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"a pattern is text, or a list of texts, not {patterns!r:.80}.")
    return [str(item) for item in items]


@dataclass
class Index:
    """Finds keys by name, alias or wildcard. The first exact match wins."""

    keys: Sequence[str]
    tables: Sequence[Aliases] = ()
    operators: Aliases = field(default_factory=dict)
    # What the keys are, and where, for errors.
    what: str = "layer or tensor"
    where: str = ""
    hint: str = ""

    @functools.cached_property
    def _known(self) -> set[str]:
        return set(self.keys)

    def find(self, patterns: Patterns) -> list[str]:
        """The keys that match, in order. Each pattern must match some."""
        found: set[str] = set()
        for pattern in as_patterns(patterns):
            matched = self._known.intersection(self._match(pattern))
            if not matched:
                raise self._nothing(pattern)
            found |= matched
        return [key for key in self.keys if key in found]

    def _match(self, pattern: str) -> Iterable[str]:
        if pattern in self._known:
            return [pattern]
        for table in self.tables:
            if table.get(pattern):
                return table[pattern]
        if pattern.startswith("op:") and self.operators:
            return _lookup(self.operators, wildcard(pattern[3:]))
        test = wildcard(pattern)
        return [*filter(test, self.keys), *(key for t in self.tables for key in _lookup(t, test))]

    def _nothing(self, pattern: str) -> NotFoundError:
        tables: list[Aliases] = [{f"op:{op}": keys for op, keys in self.operators.items()}]
        if not pattern.startswith("op:") or not self.operators:
            tables = [*self.tables, {key: [key] for key in self.keys}]
        names = [
            n for table in tables for n, keys in table.items() if not self._known.isdisjoint(keys)
        ]
        return NotFoundError(
            f"no {self.what} matches {pattern!r}{self.where}.\n{nearest(pattern, names)}{self.hint}"
        )


def _lookup(table: Aliases, test: Callable[[str], object]) -> list[str]:
    return [key for name, keys in table.items() if test(name) for key in keys]


def tensor_index(outline: Outline, model: str) -> Index:
    """An index of tensors, by their own names and by layer, node and operator."""
    nodes: dict[str, list[str]] = {}
    operators: dict[str, list[str]] = {}
    for node in outline.scopes:
        names = [public_name(value) for value in topology.outputs_of(node)]
        nodes[topology.name_of(node)] = names
        operators.setdefault(node.op_type, []).extend(names)
    for call in dict.fromkeys(call for node in outline.scopes for call in calls_of(node)):
        nodes[call.name] = list(call.outputs)
        operators.setdefault(call.op_type, []).extend(call.outputs)
    layers = {path: layer.outputs for path, layer in outline.layers.items()}
    layers |= {path: layers[kept] for path, (kept,) in outline.fused.items()}
    hint = f" `graphtap extract {model} --all` lists them all."
    return Index(list(outline.tensors), [layers, nodes], operators, where=f" in {model}", hint=hint)


def parameter_index(outline: Outline, model: str) -> Index:
    """An index of weights, by path and by tensor name, layer, node and operator."""
    weights = outline.parameters.values()
    op_of = {topology.name_of(node): node.op_type for node in outline.scopes}
    nodes: dict[str, list[str]] = {}
    operators: dict[str, list[str]] = {}
    for weight in weights:
        for reader in weight.readers:
            nodes.setdefault(reader, []).append(weight.path)
            operators.setdefault(op_of[reader], []).append(weight.path)
    names = {weight.name: [weight.path] for weight in weights}
    layers = {path: layer.parameters for path, layer in outline.layers.items()}
    layers |= {path: layers[kept] for path, (kept,) in outline.fused.items()}
    return Index(
        list(outline.parameters), [names, layers, nodes], operators, "weight", f" in {model}"
    )
