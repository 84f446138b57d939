"""The layer tree, with a type and settings for each layer, and its repeats."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphtap.analysis.structure.compute import Sizes, shape_at
from graphtap.analysis.structure.functions import CalledFunction, called_functions
from graphtap.analysis.structure.operations import Operations, Settings, dominant_family, scalar
from graphtap.formats.source import Source
from graphtap.graph import facts, operators, patterns, topology
from graphtap.graph.kinds import Kind
from graphtap.graph.layers.outline import ROOT, Layer
from graphtap.graph.names import Namer, public_name
from graphtap.inputs.dry_run import DryRun
from graphtap.inputs.synthetic import dry_run

# In a model without modules, a transformer's block is about this many layers at most.
_LONGEST_UNIT = 160
# The type of a layer whose class neither the file nor its operators tell.
UNNAMED = "Module"
# The family and type of a layer whose operators are those of a formula.
_FORMULAS = {
    patterns.LAYER_NORM: ("norm", "LayerNorm"),
    patterns.RMS_NORM: ("norm", "RMSNorm"),
    patterns.GELU: ("activation", "GELU"),
    patterns.TANH_GELU: ("activation", "GELU"),
}


@dataclass(eq=False)
class Module:
    """A layer in its place in the tree. `name` is its path within its parent.

    `work` holds its nodes that compute data, and `own` those of them that are in no child. Two
    modules have one `form` if they differ in nothing but names and the values of weights. `parts`
    are its children and, in a live model, the pools and activations that it calls as functions.
    """

    layer: Layer = field(repr=False)
    name: str
    depth: int
    type: str
    family: str
    settings: Settings
    work: list[ir.Node] = field(repr=False)
    own: list[ir.Node] = field(repr=False)
    children: list[Module] = field(repr=False)
    form: int
    parts: list[Module] = field(default_factory=list, repr=False)

    @property
    def path(self) -> str:
        return self.layer.path

    def walk(self, with_functions: bool = False) -> Iterator[Module]:
        yield self
        for child in self.parts if with_functions else self.children:
            yield from child.walk(with_functions)


class Tree:
    """A model's layers as a tree of `Module`."""

    def __init__(self, source: Source) -> None:
        self.source, self.operations = source, Operations(source)
        self._outline = outline = source.outline
        self._work = {
            topology.name_of(node): node
            for node in outline.scopes
            if any(outline.kinds[value] is Kind.DATA for value in node.outputs)
        }
        self._places = {node: place for place, node in enumerate(self._work.values())}
        self._forms: dict[Hashable, int] = {}
        self._runs: dict[Hashable, DryRun] = {}
        self._sized_values: dict[DryRun, Mapping[str, ir.Value]] = {}
        self.root = self._module(ROOT, "", 0)

    def at(self, sizes: Mapping[str, int]) -> DryRun:
        """The model with its dynamic dimensions at these sizes."""
        if (key := frozenset(sizes.items())) not in self._runs:
            self._runs[key] = dry_run(self.source, sizes)
        return self._runs[key]

    def shape(self, value: ir.Value, sizes: Mapping[str, int]) -> Sizes | None:
        """A tensor's shape at these sizes, which often tell more than its formulas."""
        if (run := self.at(sizes)) not in self._sized_values:
            self._sized_values[run] = topology.values_by_name(run.graph)
        return shape_at(self._sized_values[run].get(topology.name_of(value), value), sizes)

    def is_transposed(self, value: ir.Value) -> bool:
        """Whether only the exporter has put a tensor's channels first, for ONNX's sake."""
        return self._has_channels_last and self.source.axes.channel(value) == 1

    @functools.cached_property
    def _has_channels_last(self) -> bool:
        """Whether this is a live model whose convolutions all give their channels last."""
        declared = self._outline.declared.layers
        convolutions = (m for m in self.root.walk() if m.family == "conv" and not m.children)
        names = [name for m in convolutions if m.path in declared for name in m.layer.outputs]
        values = [self.source.values[name] for name in names if name in self.source.values]
        return bool(values) and all(self.source.axes.channel(v) not in (None, 1) for v in values)

    def _module(self, path: str, parent: str, depth: int) -> Module:
        layer = self._outline.layers[path]
        children = [
            self._module(child, path if depth else "", depth + 1) for child in layer.children
        ]
        work = [self._work[name] for name in layer.nodes if name in self._work]
        below = {node for child in children for node in child.work}
        own = [node for node in work if node not in below]
        kind, family, settings = self._describe(layer, own, children)
        if said := self._outline.declared.layers.get(path):
            settings = settings | said.settings
        weights = tuple(self._outline.parameters[p].tensor.shape.numpy() for p in layer.parameters)
        form = (
            kind,
            tuple(settings.items()),
            tuple(node.op_type for node in work),
            weights,
            tuple((stem(child.name), child.form) for child in children),
        )
        return Module(
            layer,
            path.removeprefix(f"{parent}.") if parent else path,
            depth,
            kind,
            family,
            settings,
            work,
            own,
            children,
            self._forms.setdefault(form, len(self._forms)),
            self._parts(path, depth, own, children),
        )

    def _parts(
        self, path: str, depth: int, own: list[ir.Node], children: list[Module]
    ) -> list[Module]:
        parts, unique = list(children), Namer()
        # A layer without children is itself the function, or the layer that has it as a setting.
        if path not in self._outline.declared.layers or not (children or path == ROOT):
            return parts
        for call in called_functions(own, self.operations):
            name = f"{unique(call.type.lower())}()"
            function = self._function(call, f"{path}.{name}" if depth else name, name, depth + 1)
            place = self._places[call.nodes[0]]
            later = (i for i, p in enumerate(parts) if p.work and self._places[p.work[0]] > place)
            parts.insert(next(later, len(parts)), function)
        return parts

    def _function(self, call: CalledFunction, path: str, name: str, depth: int) -> Module:
        kind, family, settings, nodes = call
        result = public_name(nodes[-1].outputs[0])
        layer = Layer(path, kind, (), (result,), tuple(map(topology.name_of, nodes)))
        form = self._forms.setdefault((kind, *settings.items()), len(self._forms))
        return Module(layer, name, depth, kind, family, settings, nodes, nodes, [], form)

    def _describe(
        self, layer: Layer, own: list[ir.Node], children: list[Module]
    ) -> tuple[str, str, Settings]:
        """The type, family and settings. Where the file names no class, the operators tell."""
        families = [self.operations.family(node) for node in own]
        settings = self.operations.settings(own)
        ops = [node.op_type for node in own]
        declared = "" if len(ops) > 1 and layer.type == "+".join(ops) else layer.type
        if "attention" in families and (children or len(own) > 1):
            kept: Settings = {k: v for k, v in settings.items() if "heads" in k or k == "dropout"}
            if layer.path != ROOT:
                return declared or "Attention", "attention", kept
        if children or layer.path == ROOT:
            family = dominant_family([*families, *(child.family for child in children)])
            return declared or UNNAMED, family, {}
        family = dominant_family(families)
        if declared.startswith("BatchNorm") and family in ("conv", "upsample", "dense"):
            # The exporter has folded the normalisation into the layer before it.
            return f"{ops[families.index(family)]}+{declared}", family, settings
        if spelled := _spelled_out(own, family):
            family, kind = spelled
            if kind == "GroupNorm":
                settings = _group_settings(own, settings)
            elif family == "norm":
                settings = _norm_settings(own)
            generic = not declared or declared in ops
            return (kind if generic else declared), family, settings
        telling = [op for op, f in zip(ops, families, strict=True) if f != "movement"] or ops
        names = list(dict.fromkeys(telling))
        settings = settings if self._are_alike(own) else {}
        return declared or ("+".join(names) if 0 < len(names) <= 3 else UNNAMED), family, settings

    def _are_alike(self, nodes: Sequence[ir.Node]) -> bool:
        """Whether the first node's settings hold for all, as in a layer that is called twice."""
        found = set()
        for node in nodes:
            family = self.operations.family(node)
            if family in ("conv", "upsample", "dense", "recurrent"):
                # Each layer of a recurrent stack reads the one below it.
                stacked = {"in": 0} if family == "recurrent" else {}
                found.add(frozenset((self.operations.settings([node]) | stacked).items()))
        return len(found) < 2


def _spelled_out(nodes: Sequence[ir.Node], family: str) -> tuple[str, str] | None:
    """The family and name of a well-known layer that an exporter has written as its formula."""
    ops = [node.op_type for node in nodes]
    kinds = set(ops) - operators.CASTS - {"Reshape", "Identity"}
    if family == "embedding" and kinds <= {"Gather", "DequantizeLinear", "GatherBlockQuantized"}:
        return family, "Embedding"
    products = [op for op in ops if op in operators.MATMULS | operators.GEMMS]
    if family == "dense" and len(products) == 1:
        rest = kinds - {*products, "Add", "Mul"} - operators.QUANTISERS
        return None if rest else (family, "Linear")
    grouped = ops[:3] == ["Reshape", "InstanceNormalization", "Reshape"]
    if grouped and kinds <= {"InstanceNormalization", "Mul", "Add"}:
        return "norm", "GroupNorm"
    steps = [op for op in ops if op in kinds and op != "Transpose"]
    for pattern, described in _FORMULAS.items():
        if patterns.resembles(pattern, steps):
            return described
    # A sigmoid and a product are also what a gate on another tensor is made of.
    if len(nodes) == 2 and any(
        set(match.nodes) == set(nodes)
        for match in patterns.matches(patterns.SILU, nodes[1].outputs[0])
    ):
        return "activation", "SiLU"
    return None


def _group_settings(nodes: Sequence[ir.Node], inner: Settings) -> Settings:
    """A GroupNorm's settings. PyTorch writes each group as a channel of an InstanceNorm."""
    found: Settings = {"groups" if k == "features" else k: v for k, v in inner.items()}
    match facts.shape_of(topology.inputs_of(nodes[0])[0]):
        case (_, int(channels), *_):
            return {"features": channels} | found
    return found


def _norm_settings(nodes: Sequence[ir.Node]) -> Settings:
    found: Settings = {}
    for node in nodes:
        before = node.inputs[0].producer() if node.inputs and node.inputs[0] else None
        if node.op_type == "ReduceMean" and facts.int_argument(node, 1, "axes") == [-1]:
            size = (facts.shape_of(topology.inputs_of(node)[0]) or [None])[-1]
            found |= {"features": size} if isinstance(size, int) else {}
        elif node.op_type == "Sqrt" and before is not None and before.op_type == "Add":
            eps = scalar(before, 1) or scalar(before, 0)
            found |= {"eps": eps} if eps else {}
    return found


def stem(name: str) -> str:
    """A name with `*` for each number, which is all that the names of repeats differ in."""
    return re.sub("[0-9]+", "*", name)


def repeats(
    keys: Sequence[Hashable], fits: Callable[[int, int, int], bool] = lambda *run: True
) -> Iterator[tuple[int, int, int]]:
    """Cut `keys` into runs: where each starts, the length of its unit, and how often that comes.

    At each place the run that covers most wins, if it `fits`. A lone key is a run of one.
    """
    start = 0
    while start < len(keys):
        best = 1, 1
        for length in range(1, min((len(keys) - start) // 2, _LONGEST_UNIT) + 1):
            if keys[start] != keys[start + length]:
                continue
            unit, count = keys[start : start + length], 1
            while keys[start + count * length : start + (count + 1) * length] == unit:
                count += 1
            while count > 1 and length * count > best[0] * best[1]:
                best = (length, count) if fits(start, length, count) else best
                count -= 1
        yield start, *best
        start += best[0] * best[1]


def folded(modules: Sequence[Module]) -> Iterator[list[Sequence[Module]]]:
    """Sibling modules as runs of equal units. Most are a single unit of one module."""
    for start, length, count in repeats([(stem(m.name), m.form) for m in modules]):
        yield [modules[at : at + length] for at in range(start, start + length * count, length)]
