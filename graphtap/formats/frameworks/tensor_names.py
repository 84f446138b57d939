"""Which marks are one tensor, and what it is called. Recordings and exports agree on both."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from graphtap.errors import listing
from graphtap.formats.frameworks.trace import Call, Trace
from graphtap.graph.layers.metadata import DeclaredLayer
from graphtap.graph.layers.outline import ROOT
from graphtap.graph.names import Namer


class Naming:
    """`origins` gives for a mark the earlier one whose tensor it met, if there is one.

    `differs` tells whether a mark's gradient may differ from that of the tensor which it met,
    given the marks that are known to be one tensor so far.
    """

    def __init__(
        self,
        trace: Trace,
        origins: Mapping[int, int],
        differs: Callable[[int, Naming], bool],
        inputs: Sequence[str],
        outputs: Sequence[str],
        taken: Iterable[str] = (),
    ) -> None:
        self._trace, self._root = trace, trace.calls[0]
        paths = {call.layer.path for call in trace.calls}
        self._paths = {"": ROOT, ROOT: Namer(paths)(f"{ROOT}.{ROOT}")}
        # The first mark of each mark's tensor.
        self.home: list[int] = []
        # The marks that make a new tensor out of one that is there already.
        self.copies: set[int] = set()
        self._ends: dict[str, tuple[list[int], list[int]]] = {
            self.path(call): ([], []) for call in trace.calls
        }
        self._wanted = dict(zip(self._root.outputs, outputs, strict=True))
        for mark, call in enumerate(trace.marks):
            met = self.home[origins[mark]] if mark in origins else None
            if self._needs_copy(mark, call, met) or differs(mark, self):
                self.copies.add(mark)
            self.home.append(mark if met is None or mark in self.copies else met)
            self._ends[self.path(call)][mark in call.outputs].append(self.home[mark])
        self.names = self._names(inputs, Namer(taken))

    def path(self, call: Call) -> str:
        return self._paths.get(call.layer.path, call.layer.path)

    def name(self, mark: int) -> str:
        return self.names[self.home[mark]]

    def _needs_copy(self, mark: int, call: Call, met: int | None) -> bool:
        if met is None:
            return False
        # Each argument and each result has a gradient of its own, as with PyTorch's hooks.
        if met in self._ends[self.path(call)][mark in call.outputs]:
            return True
        if mark not in call.outputs:
            return False
        if call is self._root and met in self._trace.marks[met].outputs:
            # An output keeps its name, and so does the last layer's tensor.
            maker = self.path(self._trace.marks[met])
            return self._wanted[mark] != maker or self._ends[maker][1] != [met]
        return met < call.start

    def _names(self, inputs: Sequence[str], unique: Namer) -> dict[int, str]:
        names = {m: unique(name) for m, name in zip(self._root.inputs, inputs, strict=True)}
        for mark, name in self._wanted.items():
            home = self.home[mark]
            clash = name == "output" and self._ends.get(name, ([], [home]))[1] != [home]
            names[home] = unique("model_output" if clash else name)
        for mark, call in enumerate(self._trace.marks):
            if self.home[mark] not in names and mark in call.outputs:
                path = self.path(call)
                results = self._ends[path][1]
                # A tensor's name wins over a layer's, so only a layer's one result may take it.
                plain = len(results) == 1 and path not in names.values()
                place = results.index(self.home[mark])
                names[self.home[mark]] = unique(path if plain else f"{path}/{place}")
        for mark, call in enumerate(self._trace.marks):
            if self.home[mark] not in names:
                names[mark] = unique(f"/{self.path(call)}/input")
        return names

    def layers(self) -> dict[str, DeclaredLayer]:
        """Each layer with the tensors of all its calls, in the order of first calls."""
        infos = {self.path(call): call.layer for call in self._trace.calls}
        return {
            path: DeclaredLayer(
                infos[path].type,
                [self.names[home] for home in inputs],
                [self.names[home] for home in outputs],
                dict(infos[path].settings),
            )
            for path, (inputs, outputs) in self._ends.items()
        }

    def notes(self) -> list[str]:
        hidden = [path for path in self._trace.hidden if path not in self._ends]
        note = "These layers ran inside a loop or a transformation, so they are not listed"
        return [f"{note}: {listing(hidden)}."] if hidden else []
