"""Decides which marks are the same tensor, and names each tensor, for recordings and exports.

`trace.py` defines marks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from graphtap.errors import listing
from graphtap.formats.frameworks.trace import Call, Trace
from graphtap.graph.layers.metadata import DeclaredLayer
from graphtap.graph.layers.outline import ROOT
from graphtap.graph.names import Namer


class TensorNames:
    """The tensor of each mark, the name of each tensor, and the tensors of each layer.

    `origins` maps a mark to an earlier mark of the same framework tensor, if there is one.
    `differs` tells whether a mark's gradient may differ from that tensor's, given the marks that
    are merged so far. Such a mark gets a tensor of its own.
    """

    def __init__(
        self,
        trace: Trace,
        origins: Mapping[int, int],
        differs: Callable[[int, TensorNames], bool],
        inputs: Sequence[str],
        outputs: Sequence[str],
        taken: Iterable[str] = (),
    ) -> None:
        self._trace, self._root = trace, trace.calls[0]
        paths = {call.layer.path for call in trace.calls}
        self._paths = {"": ROOT, ROOT: Namer(paths)(f"{ROOT}.{ROOT}")}
        # The first mark of each mark's tensor.
        self.first_mark: list[int] = []
        # The marks that get a tensor of their own, as a copy of an earlier one.
        self.copies: set[int] = set()
        self._layer_tensors: dict[str, tuple[list[int], list[int]]] = {
            self.path(call): ([], []) for call in trace.calls
        }
        self._output_names = dict(zip(self._root.outputs, outputs, strict=True))
        for mark, call in enumerate(trace.marks):
            origin = self.first_mark[origins[mark]] if mark in origins else None
            if self._needs_copy(mark, call, origin) or differs(mark, self):
                self.copies.add(mark)
            self.first_mark.append(mark if origin is None or mark in self.copies else origin)
            self._layer_tensors[self.path(call)][mark in call.outputs].append(self.first_mark[mark])
        self.names = self._names(inputs, Namer(taken))

    def path(self, call: Call) -> str:
        return self._paths.get(call.layer.path, call.layer.path)

    def name(self, mark: int) -> str:
        return self.names[self.first_mark[mark]]

    def _needs_copy(self, mark: int, call: Call, origin: int | None) -> bool:
        """Whether a mark needs a tensor of its own, though it repeats that of `origin`."""
        if origin is None:
            return False
        # Each argument and each result has a gradient of its own, as with PyTorch's hooks.
        if origin in self._layer_tensors[self.path(call)][mark in call.outputs]:
            return True
        if mark not in call.outputs:
            return False
        if call is self._root and origin in self._trace.marks[origin].outputs:
            # An output keeps its name, and so does the last layer's tensor.
            maker = self.path(self._trace.marks[origin])
            return self._output_names[mark] != maker or self._layer_tensors[maker][1] != [origin]
        return origin < call.start

    def _names(self, inputs: Sequence[str], unique: Namer) -> dict[int, str]:
        names = {m: unique(name) for m, name in zip(self._root.inputs, inputs, strict=True)}
        for mark, name in self._output_names.items():
            first = self.first_mark[mark]
            clash = name == "output" and self._layer_tensors.get(name, ([], [first]))[1] != [first]
            names[first] = unique("model_output" if clash else name)
        for mark, call in enumerate(self._trace.marks):
            if self.first_mark[mark] not in names and mark in call.outputs:
                path = self.path(call)
                results = self._layer_tensors[path][1]
                # A tensor's name wins over a layer's, so only a layer's one result may take it.
                plain = len(results) == 1 and path not in names.values()
                place = results.index(self.first_mark[mark])
                names[self.first_mark[mark]] = unique(path if plain else f"{path}/{place}")
        for mark, call in enumerate(self._trace.marks):
            if self.first_mark[mark] not in names:
                names[mark] = unique(f"/{self.path(call)}/input")
        return names

    def layers(self) -> dict[str, DeclaredLayer]:
        """Each layer with the tensors of all its calls, in the order of first calls."""
        infos = {self.path(call): call.layer for call in self._trace.calls}
        return {
            path: DeclaredLayer(
                infos[path].type,
                [self.names[first] for first in inputs],
                [self.names[first] for first in outputs],
                dict(infos[path].settings),
            )
            for path, (inputs, outputs) in self._layer_tensors.items()
        }

    def notes(self) -> list[str]:
        hidden = [path for path in self._trace.hidden if path not in self._layer_tensors]
        note = "These layers ran inside a loop or a transformation, so they are not listed"
        return [f"{note}: {listing(hidden)}."] if hidden else []
