"""Rewrites a symbol into a group of heads, with a zero variable added at each tap.

The gradient of such a variable is that of its tensor. The first heads take the objective's
gradient. The others show a tensor each, through BlockGrad, so that they send nothing back.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from graphtap.engines.mxnet.inference import needed_inputs, sends_back, write_node
from graphtap.formats.mxnet.symbol import Node, Symbol
from graphtap.formats.mxnet.writing import Entry, SymbolWriter
from graphtap.graph.names import Namer
from graphtap.graph.rewrites.patch import UNPATCHED
from graphtap.plan import Edge, Plan

# A tensor, and the node that reads it there, or "" for the tensor as all its readers see it.
Place = tuple[str, str]


class SymbolRewrite:
    """A symbol rewritten for a plan.

    `shown` are the tensors to return, and `seeds` the places where the backward pass starts.
    `floats` has the type of each tensor that has a gradient; MXNet would send rounded gradients
    through integers.
    """

    def __init__(
        self,
        symbol: Symbol,
        plan: Plan,
        shown: Iterable[str],
        seeds: Sequence[Place],
        floats: Mapping[str, str],
    ) -> None:
        self._floats = floats
        self.shown, self._plan, self._seeds = list(dict.fromkeys(shown)), plan, seeds
        self._modes = {patch.tensor: patch.mode for patch in plan.patches}
        self._free = Namer(symbol.variables)
        # The variables that were added: taps, and each patch's values and mask.
        self.tap_names: dict[Place, str] = {}
        self.patch_names: dict[str, str] = {}
        self.mask_names: dict[str, str] = {}
        symbol = self._pruned(symbol)
        self._readers = symbol.readers()
        self._live = self._reaching(symbol)
        self._split = {
            (edge.tensor, reader)
            for edge in plan.edges
            if not self.is_whole(edge)
            for reader in edge.readers
        }
        self._wanted = {*plan.grads, *plan.weight_grads}
        self._w, self._entries = SymbolWriter(), dict[Place, Entry]()
        self._write(symbol)
        heads = [
            self._w.add("_copy", f"seed:{p[0].removesuffix('_output')}", self._read(*p))
            for p in seeds
        ]
        heads += [
            # MXNet puts the suffix back.
            self._w.add("BlockGrad", f"value:{name.removesuffix('_output')}", self._read(name))
            for name in self.shown
        ]
        self.json, self.has_heads = self._w.json(heads), bool(heads)

    def is_whole(self, edge: Edge) -> bool:
        """Whether the edge's readers send back all of its tensor's gradient."""
        readers = {node.name for node, _ in self._readers.get(edge.tensor, ())}
        return readers <= edge.readers and (edge.tensor, "") not in self._seeds

    def taps(self, tensor: str, readers: Iterable[str] = ("",)) -> list[str]:
        """The variables whose gradients add up to a tensor's, or to what `readers` send of it."""
        places = ((tensor, reader) for reader in sorted(readers))
        return [self.tap_names[place] for place in places if place in self.tap_names]

    def _made(self, name: str) -> str:
        """The name of a tensor as its node makes it, before any patch function."""
        return UNPATCHED + name if self._modes.get(name) == "expression" else name

    def _pruned(self, symbol: Symbol) -> Symbol:
        needed, nodes = {*self.shown, *(tensor for tensor, _ in self._seeds)}, []
        needed.update(name for name in self._modes if self._made(name) in needed)
        for node in reversed(symbol.nodes):
            if any(name in needed and self._modes.get(name) != "whole" for name in node.outputs):
                nodes.append(replace(node, inputs=needed_inputs(node)))
                needed.update(nodes[-1].inputs)
        return symbol.only(nodes[::-1], needed)

    def _reaching(self, symbol: Symbol) -> set[str]:
        """The tensors that the objective's gradient can come back to."""
        live = {tensor for tensor, _ in self._seeds}
        for node in reversed(symbol.nodes):
            if not live.isdisjoint(map(self._made, node.outputs)):
                live.update(x for index, x in enumerate(node.inputs) if self._passes(node, index))
        return live

    def _passes(self, node: Node, index: int) -> bool:
        return sends_back(node, index) and node.inputs[index] in self._floats

    def _input(self, node: Node, index: int) -> Entry:
        """A node's input, behind a BlockGrad where the objective's gradient does not come back.

        A head sends zeros back, which an infinite derivative would turn into NaN.
        """
        name = node.inputs[index]
        entry = self._read(name, node.name)
        if self._live.isdisjoint(map(self._made, node.outputs)):
            blocked = name in self._live
        else:
            blocked = not self._passes(node, index)
        if blocked and not self._w.is_variable(entry):
            return self._w.add("BlockGrad", f"{node.name}/aside{index}", entry)
        return entry

    def _write(self, symbol: Symbol) -> None:
        for name, mode in self._modes.items():
            if mode == "whole":
                self._entries[name, ""] = self._tapped((name, ""), self._patch_variable(name))
        for name in symbol.variables:
            self._define(name, self._w.variable(name))
        for node in symbol.nodes:
            inputs = [self._input(node, index) for index in range(len(node.inputs))]
            made = write_node(self._w, node, inputs, self._floats.get(node.outputs[0], "float32"))
            for name, entry in zip(node.outputs, made, strict=True):
                self._define(name, entry)

    def _define(self, name: str, entry: Entry) -> None:
        if name not in self._modes:
            self._entries[name, ""] = self._tapped((name, ""), entry)
        elif self._modes[name] == "expression":
            self._entries[self._made(name), ""] = entry
            zeros = self._w.add("zeros_like", f"{name}/zeros", entry)
            patched = self._w.add(
                "elemwise_add", f"{name}/patch", zeros, self._patch_variable(name)
            )
            self._entries[name, ""] = self._tapped((name, ""), patched)
        elif self._modes[name] != "whole":
            self.mask_names[name] = self._free(f"keep:{name}")
            # Adding a variable to a tensor lets MXNet infer its shape and type.
            zeros = self._w.add("zeros_like", f"{name}/zeros", entry)
            keep, other = (
                self._w.add("elemwise_add", f"{name}/{word}", zeros, variable)
                for word, variable in (
                    ("keep", self._w.variable(self.mask_names[name])),
                    ("patch", self._patch_variable(name)),
                )
            )
            patched = self._w.add("where", f"{name}/patched", keep, entry, other)
            self._entries[name, ""] = self._tapped((name, ""), patched)

    def _patch_variable(self, name: str) -> Entry:
        self.patch_names[name] = self._free(f"patch:{name}")
        return self._w.variable(self.patch_names[name])

    def _tapped(self, place: Place, entry: Entry) -> Entry:
        tensor, reader = place
        if tensor not in self._live or not (place in self._split or tensor in self._wanted):
            return entry
        tap = self.tap_names[place] = self._free(f"tap:{tensor}" + (reader and f":{reader}"))
        return self._w.add("elemwise_add", f"{tap}/sum", entry, self._w.variable(tap))

    def _read(self, tensor: str, reader: str = "") -> Entry:
        place = (tensor, reader) if (tensor, reader) in self._split else (tensor, "")
        if place not in self._entries:
            self._entries[place] = self._tapped(place, self._entries[tensor, ""])
        return self._entries[place]
