"""Cuts a symbol, gives it a new head or new weights, and writes it as a checkpoint."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graphtap.errors import InputError
from graphtap.formats.description import KEY
from graphtap.formats.files import atomic
from graphtap.formats.mxnet.attributes import DTYPES, Attributes
from graphtap.formats.mxnet.checkpoint import description_path
from graphtap.formats.mxnet.oracle import ask_mxnet
from graphtap.formats.mxnet.reading import SymbolReader
from graphtap.formats.mxnet.symbol import Node, Symbol
from graphtap.formats.mxnet.writing import params_chunks, symbol_json
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array, DataType
from graphtap.graph.names import Namer
from graphtap.graph.shapes import dims
from graphtap.graph.topology import name_of

# The attribute that repeats the first size of an operator's weight.
_WIDTHS = {"FullyConnected": "num_hidden", "Convolution": "num_filter"}


@dataclass
class SymbolEditor:
    """Edits a copy of an MXNet model, and leaves its source as it is."""

    source: Source

    def __post_init__(self) -> None:
        self.symbol: Symbol = self.source.native.symbol
        self.arrays = {name: w.numpy() for name, w in self.source.native.weights.items()}
        self.description = self.source.standard.metadata_props.get(KEY)
        self._inputs = {name_of(value): value for value in self.source.model.graph.inputs}

    def cut(self, ends: Sequence[str], starts: Sequence[str] = ()) -> None:
        symbol = self.symbol
        nodes = [node for node in symbol.nodes if not set(node.outputs) <= set(starts)]
        needed = symbol.only(nodes, ends).upstream(ends)
        symbol = symbol.only((n for n in nodes if not needed.isdisjoint(n.outputs)), ends)
        # MXNet's own loaders look for an input called `data`.
        free = Namer(needed - set(starts))
        new = {name: free("data") for name in starts if name in needed - set(symbol.variables)}
        variables = {}
        for old, name in new.items():
            self._inputs[name] = value = self.source.values[old]
            variables[name] = Attributes({"__dtype__": str(DTYPES.index(value.dtype))})
        nodes = [replace(n, inputs=tuple(new.get(i, i) for i in n.inputs)) for n in symbol.nodes]
        self.symbol = replace(symbol, nodes=tuple(nodes), variables=variables | symbol.variables)

    def add_head(self, tensor: str, layer: str, weight: Array, bias: Array) -> None:
        """Make the one output a linear layer on the mean of `tensor`."""
        value, axes, nodes = self.source.values[tensor], self.source.axes, list(self.symbol.nodes)
        # Gluon starts every name with the network's, and layers are read without that.
        gluon = any(node.name.endswith("_fwd") for node in nodes)
        firsts = {node.name.partition("_")[0] for node in nodes}
        name = f"{firsts.pop()}_{layer}" if gluon and len(firsts) == 1 else layer

        def add(op: str, suffix: str, *inputs: str, **attrs: object) -> str:
            texts = {key: str(text) for key, text in attrs.items()}
            nodes.append(Node(op, name + suffix, texts, inputs, (f"{name}{suffix}_output",)))
            return nodes[-1].outputs[0]

        if value.dtype != DataType.FLOAT:
            tensor = add("Cast", "_cast", tensor, dtype="float32")
        if (rank := facts.rank_of(value) or 0) > 2:
            batch = axes.batch(value)
            if batch is None and axes.merged_batch(value) not in (None, 0):
                raise InputError(
                    f"{tensor!r} has its samples merged with another axis, so a head cannot be "
                    "fitted to it. Cut at a layer before or after it."
                )
            # As in the mean reduction, a tensor that shows no samples keeps its first axis.
            kept = 0 if batch is None else batch, axes.channel_or_usual(value, rank)
            tensor = add("mean", "_pool", tensor, axis=tuple(sorted({*range(rank)} - {*kept})))
            if kept[0] > kept[1]:
                tensor = add("transpose", "_turn", tensor)
        arrays = {f"{name}_weight": weight, f"{name}_bias": bias}
        scores = add(
            "FullyConnected", "_fwd" if gluon else "", tensor, *arrays, num_hidden=len(weight)
        )
        self.arrays |= arrays
        variables = self.symbol.variables | {n: Attributes({}) for n in arrays}
        self.symbol = replace(self.symbol, nodes=tuple(nodes), variables=variables, heads=(scores,))

    def replace_weights(self, arrays: Mapping[str, Array]) -> None:
        resized = {name: a for name, a in arrays.items() if a.shape != self.arrays[name].shape}
        self.arrays |= arrays
        nodes = tuple(
            replace(node, texts=node.texts | {_WIDTHS[node.op]: str(len(resized[node.inputs[1]]))})
            if node.op in _WIDTHS and node.inputs[1] in resized
            else node
            for node in self.symbol.nodes
        )
        variables = self.symbol.variables | {
            name: Attributes(self.symbol.variables[name].texts | {"__shape__": str(array.shape)})
            for name, array in resized.items()
        }
        self.symbol = replace(self.symbol, nodes=nodes, variables=variables)

    def read(self) -> Source:
        shapes = {
            name: tuple(dims.evaluate(dim, self.source.sizes) for dim in shape)
            for name, value in self._inputs.items()
            if name in self.symbol.variables and (shape := facts.shape_of(value))
        }
        oracle = ask_mxnet if "mxnet" in sys.modules else None
        files = self.source.files
        reader = SymbolReader(self.symbol, self.arrays, files, False, oracle, self.description)
        return reader.read(shapes)


def write(source: Source, symbol_path: Path, params_path: Path) -> None:
    """Write a checkpoint. No file is replaced until the symbol and the weights are whole."""
    editor = SymbolEditor(source)
    with atomic(symbol_path) as symbol, atomic(params_path) as params, params.open("wb") as file:
        symbol.write_text(symbol_json(editor.symbol), "utf-8")
        file.writelines(params_chunks(editor.symbol, editor.arrays))
        if editor.description is None:
            # It would describe the checkpoint that this one replaces.
            description_path(symbol_path).unlink(missing_ok=True)
        else:
            with atomic(description_path(symbol_path)) as partial:
                partial.write_text(editor.description, "utf-8")
