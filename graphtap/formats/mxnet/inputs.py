"""Works out the shapes of a symbol's inputs, and which of their sizes may change.

The symbol is lowered once with every size symbolic. That gives its constraints on the sizes as
formulas, against which thousands of sizes can be tried in a moment.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from graphtap.formats.mxnet.attributes import Attributes, NodeError
from graphtap.formats.mxnet.lowering import Lowering, Oracle, Variables
from graphtap.formats.mxnet.symbol import Symbol
from graphtap.graph.facts import DataType
from graphtap.graph.names import Namer
from graphtap.graph.shapes import dims, solver
from graphtap.graph.shapes.axes import Axes
from graphtap.graph.shapes.dims import Dim, Shape

Sizes = tuple[int, ...]
_RANKS = {
    **dict.fromkeys(["FullyConnected", "Flatten", "Embedding", "Reshape", "take", "dot"], 2),
    **dict.fromkeys(["RNN", "batch_dot", "_contrib_box_nms"], 3),
    **dict.fromkeys(["UpSampling", "LRN", "Pad", "Crop", "_contrib_BilinearResize2D"], 4),
}
_IMAGE_AXES = ("depth", "height", "width")


@dataclass
class InputShapes:
    """Shapes that work, and how each input is declared so that others work too."""

    shapes: dict[str, Sizes]
    declared: dict[str, Shape] = field(default_factory=dict)
    # The sizes that the symbols of `declared` have in `shapes`.
    sizes: dict[str, int] = field(default_factory=dict)


@dataclass
class ShapeFinder:
    """Finds input shapes for a symbol. Weights without values are `absent`, and get shapes too."""

    symbol: Symbol
    weights: Mapping[str, ir.TensorProtocol]
    absent: Collection[str]
    dtypes: Mapping[str, DataType]
    oracle: Oracle | None = None

    def __post_init__(self) -> None:
        self._readers = self.symbol.readers()

    def fit(self, given: Mapping[str, Sizes]) -> InputShapes:
        """Shapes that agree with `given`. If none fit, it raises the error of the likeliest."""
        first = _Attempt(self, given, None, True)
        try:
            return first.fit()
        except NodeError:
            open_inputs = [n for n in self.dtypes if n not in given and n not in self.absent]
            likely = {len(first.shapes.get(name, ())) for name in open_inputs}
            hinted = any("__shape__" in self.symbol.variables[name] for name in open_inputs)
            # Without a hint to drop, the first attempt has covered the likely rank.
            ranks = [n for n in (2, 4, 3, 1, 5) if likely != {n}]
            for rank in ([None, *ranks] if hinted else ranks) if open_inputs else ():
                with contextlib.suppress(NodeError):
                    return _Attempt(self, given, rank, False).fit()
            raise

    def likely_rank(self, name: str) -> int:
        """An input's likely rank, from the first operator after it that implies one."""
        readers, removed = self._readers.get(name), 0
        while readers:
            node, _ = readers[0]
            axes = node.attrs.integers("axes") if node.op == "transpose" else []
            if kernel := node.attrs.integers("kernel"):
                return max(len(kernel) + 2 + removed, 1)
            if node.op in _RANKS or axes:
                return max((len(axes) or _RANKS[node.op]) + removed, 1)
            if node.op == "expand_dims":
                removed -= 1
            elif node.op == "SliceChannel" and node.attrs.flag("squeeze_axis"):
                removed += 1
            readers = self._readers.get(node.outputs[0])
        return 2


class _Attempt:
    """One search for input shapes.

    `rank` is assumed for each input whose rank nothing else decides. With `hinted`, a variable's
    `__shape__` attribute is believed.
    """

    def __init__(
        self, finder: ShapeFinder, given: Mapping[str, Sizes], rank: int | None, hinted: bool
    ) -> None:
        self.finder, self.given, self.rank, self.hinted = finder, given, rank, hinted
        self.shapes: dict[str, Shape] = {}
        self.known: dict[str, int] = {}
        self.usual: dict[str, int] = {}
        self.fixed = False

    def _hint(self, name: str, attrs: Attributes) -> list[int]:
        believed = self.hinted or name in self.finder.absent
        return attrs.integers("__shape__", least=-1) if believed else []

    def _declare(self, name: str, expected: Shape | None) -> tuple[DataType, Shape]:
        is_weight = name in self.finder.absent
        given, hint = self.given.get(name), self._hint(name, self.finder.symbol.variables[name])
        if given is not None:
            rank = len(given)
        else:
            rank = len(hint or expected or ()) or self.rank or self.finder.likely_rank(name)
        usual = {1: [1], 2: [1, 32], 3: [1, 32, 32]}.get(rank) or [1, 3, *[224] * (rank - 2)]
        shape: list[Dim] = []
        for axis in range(rank):
            label = f"{name}[{axis}]"
            stated = hint[axis] if len(hint) == rank and hint[axis] > 0 else None
            wanted = expected[axis] if expected and len(expected) == rank else None
            if given is not None and self.fixed:
                shape.append(given[axis])
            elif is_weight and (stated or isinstance(wanted, int)):
                shape.append(stated or wanted or 0)
            else:
                shape.append(dims.symbol(label))
                self.usual[label] = given[axis] if given else (axis and stated) or usual[axis]
                self.known |= {label: given[axis]} if given else {}
        self.shapes[name] = tuple(shape)
        return self.finder.dtypes[name], self.shapes[name]

    def _lower(self) -> Lowering:
        variables = Variables(self.finder.weights, self._declare, self.usual)
        return Lowering(self.finder.symbol, variables, self.finder.oracle)

    def fit(self) -> InputShapes:
        lowered = self._lower()
        constraints = list(dict.fromkeys(lowered.constraints))
        axes = Axes(lowered.graph)
        inputs = [name for name in self.shapes if name not in self.finder.absent]
        batch_axes = {name: axes.batch(lowered.tensors[name].value) for name in inputs}
        batches = frozenset(f"{n}[{axis}]" for n, axis in batch_axes.items() if axis is not None)
        self._prefer(lowered, batches)
        sizes = solver.Search(constraints, self.usual, batches).run(self.known)
        if (failed := solver.first_unmet(constraints, sizes)) is not None:
            raise NodeError(failed.explain(sizes))
        shapes = {
            name: tuple(dims.evaluate(dim, sizes) for dim in shape)
            for name, shape in self.shapes.items()
        }
        if min((size for shape in shapes.values() for size in shape), default=1) < 0:
            raise NodeError("no size fits its inputs")
        undecided = any(not constraint.symbols <= sizes.keys() for constraint in constraints)
        if undecided and self.finder.absent and not self.fixed:
            # The shape of a weight may hang on a size that no formula gives.
            again = _Attempt(self.finder, {n: shapes[n] for n in inputs}, None, False)
            again.fixed = True
            return again.fit()
        found = InputShapes(shapes)
        names = self._dynamic(inputs, constraints, sizes, batches)
        for name in inputs:
            labels = [f"{name}[{axis}]" for axis in range(len(shapes[name]))]
            pairs = list(zip(labels, shapes[name], strict=True))
            found.declared[name] = tuple(
                dims.symbol(names[a]) if a in names else n for a, n in pairs
            )
            found.sizes |= {names[label]: size for label, size in pairs if label in names}
        return found

    def _prefer(self, lowered: Lowering, batches: frozenset[str]) -> None:
        """Try one sample first, and three channels wherever a convolution has them."""
        self.usual |= {label: 1 for label in batches if label in self.usual}
        for node in lowered.graph:
            x = lowered.b[node.inputs[0]] if node.op_type == "Conv" and node.inputs[0] else None
            # The channels may be a part of the input's, after a split.
            labels = dims.symbols(x.dims[1]) if x is not None and x.dims else set()
            if (
                x is not None
                and x.dims
                and len(labels) == 1
                and (label := min(labels)) in self.usual
            ):
                name = label.rpartition("[")[0]
                is_own = solver.symbol_name(x.dims[1]) is not None
                is_part = len(self.shapes[name]) > 3 and label not in batches
                is_part &= all(label not in dims.symbols(dim) for dim in x.dims[2:])
                if (is_own or is_part) and not self._hint(name, self.finder.symbol.variables[name]):
                    others = {str(dim): 224 for dim in x.dims[2:] if str(dim) in self.usual}
                    self.usual |= {label: 3} | (others if len(x.dims) > 3 else {})

    def _dynamic(
        self,
        inputs: list[str],
        constraints: list[solver.Constraint],
        sizes: Mapping[str, int],
        batches: frozenset[str],
    ) -> dict[str, str]:
        """A name for each symbol that is free to change. Those that must be equal share one."""
        places = {
            str(dim): (name, axis)
            for name in inputs
            for axis, dim in enumerate(self.shapes[name])
            if isinstance(dim, dims.Sym)
        }
        groups = defaultdict(list)
        for label, first in solver.equal_symbols(constraints, places).items():
            groups[first].append(label)
        # The batches of inputs that broadcast, or never meet, are one size too.
        together = [g for g in groups.values() if batches.intersection(g)]
        if len({sizes[group[0]] for group in together}) == 1:
            groups = defaultdict(list, {k: g for k, g in groups.items() if g not in together})
            merged = [label for group in together for label in group]
            free = solver.is_free(merged, constraints, sizes)
            groups |= {merged[0]: merged} if free else {g[0]: g for g in together}
        unique = Namer()
        names: dict[str, str] = {}
        for group in groups.values():
            if solver.is_free(group, constraints, sizes):
                word = "batch" if batches.intersection(group) else self._word(*places[group[0]])
                names |= dict.fromkeys(group, unique(word))
        return names

    def _word(self, name: str, axis: int) -> str:
        rank = len(self.shapes[name])
        if rank > 3 and axis > 1 and self.usual[f"{name}[1]"] <= self.usual[f"{name}[{rank - 1}]"]:
            return _IMAGE_AXES[max(axis - rank, -3)]
        return f"size{axis}"
