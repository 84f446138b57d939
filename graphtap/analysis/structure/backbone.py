"""A convolutional network as papers draw it: one main line, with side branches and repeats."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from graphtap.analysis.structure.compute import Sizes
from graphtap.analysis.structure.tree import Tree, repeats
from graphtap.graph import operators, topology
from graphtap.graph.kinds import Kind
from graphtap.graph.layers.outline import ROOT

_DRAWN = ("conv", "upsample", "dense", "pool", "recurrent", "attention", "embedding")
SIGNS = {
    op: sign
    for plain, sign in {"Add": "+", "Sum": "+", "Mul": "×", "Sub": "\u2212"}.items()
    for op in sorted(operators.with_forms(plain))
}
# With more steps than this, all those at one resolution become one.
_MOST_STEPS = 56
# A repeated unit is drawn in one row.
_LONGEST_UNIT = 12


@dataclass(eq=False)
class DrawnLayer:
    """A layer that is drawn, with the activations and normalisations that follow it.

    `shape` is one sample's, with the channels first. `own_shape` is in the model's layout.
    """

    family: str
    label: str
    shape: Sizes
    detail: str = ""
    layers: tuple[str, ...] = ()
    own_shape: Sizes = ()
    sources: list[DrawnLayer] = field(default_factory=list, repr=False)
    # For a step of the main line: what else reaches it, and what leaves it for an output.
    skips: list[SideBranch] = field(default_factory=list, repr=False)
    inputs: list[SideBranch] = field(default_factory=list, repr=False)
    outputs: list[SideBranch] = field(default_factory=list, repr=False)


@dataclass
class SideBranch:
    """A path beside the main line, with its far `end` and the layers that it goes `via`."""

    end: DrawnLayer
    via: str


@dataclass
class Stage:
    """A unit of layers that comes `count` times. `first` says how the first time differs."""

    steps: list[DrawnLayer]
    count: int = 1
    layer: str = ""
    first: str = ""


def sample_shape(tree: Tree, name: str, sizes: Mapping[str, int]) -> dict[int, int | None]:
    """The size of each axis of a tensor, but for the batch's."""
    source = tree.source
    value = source.values.get(name) or source.outline.values[name][0]
    batch = source.axes.batch(value)
    return {a: size for a, size in enumerate(tree.shape(value, sizes) or ()) if a != batch}


def own_shape(tree: Tree, value: ir.Value, sizes: Mapping[str, int]) -> Sizes:
    """One sample's shape as the model's author sees it."""
    shape = tuple(sample_shape(tree, topology.name_of(value), sizes).values())
    return (*shape[1:], *shape[:1]) if tree.is_transposed(value) else shape


def is_convolutional(tree: Tree) -> bool:
    families = [tree.operations.family(node) for node in tree.root.work]
    nested = any(topology.subgraphs(node) for node in tree.root.work)
    return "conv" in families and not nested and not {"attention", "recurrent"} & set(families)


def backbone(tree: Tree, sizes: Mapping[str, int], is_brief: bool = False) -> list[Stage]:
    """The stages of the main line. A long or a brief one has one layer for each resolution."""
    steps, ends = _steps(tree, sizes)
    line = _main_line(steps, [end.sources[0] for end in ends])
    _attach_branches(line, ends)
    stages = _folded(line)
    is_brief = is_brief or sum(len(stage.steps) for stage in stages) > _MOST_STEPS
    return _by_resolution(line) if is_brief else stages


def _steps(tree: Tree, sizes: Mapping[str, int]) -> tuple[list[DrawnLayer], list[DrawnLayer]]:
    """Every step in forward order, and the outputs."""
    source, graph = tree.source, tree.source.model.graph

    def shape(value: ir.Value) -> Sizes:
        name = topology.name_of(value)
        axes = sample_shape(tree, name, sizes)
        channel = source.axes.channel(source.values.get(name, value))
        return tuple(axes[axis] for axis in sorted(axes, key=lambda axis: axis != channel))

    def end(family: str, value: ir.Value, **fields: Any) -> DrawnLayer:
        own = own_shape(tree, value, sizes)
        return DrawnLayer(family, topology.name_of(value), shape(value), own_shape=own, **fields)

    made = {value: end("input", value, layers=(ROOT,)) for value in graph.inputs}
    for node in graph:
        if not any(source.outline.kinds[value] is Kind.DATA for value in node.outputs):
            continue
        sources = list(dict.fromkeys(made[v] for v in topology.reads(node) if v in made))
        family = tree.operations.family(node)
        if family in _DRAWN or len(sources) > 1 or topology.subgraphs(node):
            step = _step(tree, node, shape(node.outputs[0]))
            step.layers = (ROOT, *(frame.path for frame in source.outline.scopes[node]))
            step.sources, step.own_shape = sources, own_shape(tree, node.outputs[0], sizes)
            if step.label == "×" and (gated := _gated(sources)) is not None:
                step.family, step.label, step.sources = "attention", "SE", [gated]
            sources = [step]
        made.update(zip(node.outputs, itertools.cycle(sources), strict=False))
    ends = [
        end("output", value, sources=[made[value]])
        for value in dict.fromkeys(graph.outputs)
        if value in made
    ]
    return list(dict.fromkeys(made.values())), ends


def _step(tree: Tree, node: ir.Node, shape: Sizes) -> DrawnLayer:
    operations = tree.operations
    family, settings = operations.family(node), operations.settings([node])
    ops = [part.op_type for part in operations.parts(node)] or [node.op_type]
    kernel = settings.get("kernel")
    if family == "conv":
        depthwise = settings.get("groups", 0) == settings.get("in")
        label = f"{'dw ' if depthwise else ''}conv {kernel or ''}"
    elif family == "pool":
        way = "max" if any("Max" in op for op in ops) else "Lp" if "Lp" in ops[-1] else "avg"
        label = f"{way} {kernel}" if kernel else f"{way} pool"
    elif family == "upsample":
        label = f"deconv {kernel}" if kernel else "resize"
    elif family in ("dense", "embedding"):
        label = family
    elif ops[-1] in SIGNS:
        family, label = "sign", SIGNS[ops[-1]]
    elif operators.float_equivalent(ops[-1]) == "Concat":
        family, label = "concat", "concat"
    else:
        family, label = family if family in _DRAWN else "other", node.op_type
    shown = [f"{name} {settings[name]}" for name in ("stride", "dilation") if name in settings]
    return DrawnLayer(family, label.strip(), shape, ", ".join(shown))


def _gated(factors: Sequence[DrawnLayer]) -> DrawnLayer | None:
    """The feature map that a squeeze-and-excitation scales, if `factors` are one's."""
    for whole, step in itertools.permutations(factors, 2):
        while len(step.sources) == 1 and not set(step.shape[1:]) - {1}:
            if step.sources[0] is whole and step.family == "pool":
                return whole
            step = step.sources[0]
    return None


def _main_line(steps: Sequence[DrawnLayer], ends: Sequence[DrawnLayer]) -> list[DrawnLayer]:
    """The longest path to an output. Of equal paths, that through the widest kernels."""
    length: dict[DrawnLayer, tuple[int, int]] = {}
    for step in steps:
        count, wide = max((length[source] for source in step.sources), default=(0, 0))
        length[step] = count + 1, wide + (not step.label.endswith("1×1"))
    line: list[DrawnLayer] = []
    choices = list(ends or steps)
    while choices:
        line.append(max(choices, key=length.__getitem__))
        choices = line[-1].sources
    return line[::-1]


def _attach_branches(line: list[DrawnLayer], ends: Sequence[DrawnLayer]) -> None:
    index_of = {step: index for index, step in enumerate(line)}

    def trace(starts: Iterable[DrawnLayer]) -> tuple[list[DrawnLayer], list[DrawnLayer]]:
        """The main-line layers and inputs that `starts` come from, and the layers between."""
        seen, pending = dict[DrawnLayer, None](), list(starts)
        while pending:
            if (step := pending.pop()) not in seen:
                seen[step] = None
                pending += [] if step in index_of else step.sources
        roots = [step for step in seen if step in index_of or step.family == "input"]
        return roots, [step for step in reversed(seen) if step not in roots]

    for before, step in itertools.pairwise(line):
        others = list(step.sources)
        others.remove(before)
        ways: dict[DrawnLayer, list[list[DrawnLayer]]] = {}
        for other in others:
            roots, between = trace([other])
            for root in roots:
                ways.setdefault(root, []).append(between)
        for root, all_ways in ways.items():
            via = _via(all_ways[0]) if len(all_ways) == 1 else f"{len(all_ways)} branches"
            (step.skips if root in index_of else step.inputs).append(SideBranch(root, via))
    for end in ends:
        roots, between = trace(end.sources)
        fork = max(
            (root for root in roots if root in index_of), key=index_of.__getitem__, default=None
        )
        if fork is not None:
            fork.outputs.append(SideBranch(end, _via(between)))


def _via(steps: Sequence[DrawnLayer]) -> str:
    layers = [step for step in steps if step.family not in ("sign", "concat")]
    if len(layers) == 1:
        return layers[0].label
    kinds = Counter(re.sub(r" [\d×?]+$", "", step.label) for step in layers)
    names = [f"{count} {kind}" if count > 1 else kind for kind, count in kinds.items()][:3]
    return ", ".join(names + ["…"] * (len(kinds) > 3))


def _folded(line: list[DrawnLayer]) -> list[Stage]:
    """The main line as stages. A stage's first unit may stride or project, unlike the rest."""
    index_of = {step: index for index, step in enumerate(line)}

    def key(step: DrawnLayer) -> Hashable:
        skips = tuple(index_of[step] - index_of[branch.end] for branch in step.skips)
        return step.family, step.label, step.shape[:1], skips

    def exact(unit: Sequence[DrawnLayer]) -> Hashable:
        return tuple((s.shape, s.detail, tuple(branch.via for branch in s.skips)) for s in unit)

    def units(start: int, length: int, count: int) -> list[list[DrawnLayer]]:
        return [line[at : at + length] for at in range(start, start + length * count, length)]

    def fits(start: int, length: int, count: int) -> bool:
        parts, end = units(start, length, count), start + length * count
        hidden = line[start : end - 1]
        return (
            length <= _LONGEST_UNIT
            and len({exact(unit) for unit in parts[1:]}) == 1
            and parts[0][-1].shape == parts[1][-1].shape
            and not any(step.inputs or step.outputs for step in hidden)
            and all(
                index_of[a.end] >= index_of[u[0]] - 1 for u in parts for s in u for a in s.skips
            )
            and not any(branch.end in hidden for step in line[end:] for branch in step.skips)
        )

    stages = []
    for start, length, count in repeats([key(step) for step in line], fits):
        parts = units(start, length, count)
        every = [step for unit in parts for step in unit]
        layer = _common_layer(every)
        # A layer that holds much else does not name the run.
        layer = layer if 2 * len(every) > sum(layer in step.layers for step in line) else ROOT
        stages.append(Stage(parts[-1], count, layer, _changes(parts[0], parts[-1])))
        for branch in (branch for step in parts[-1] for branch in step.skips if count > 1):
            branch.end = line[start - 1] if branch.end is parts[-2][-1] else branch.end
    return stages


def _changes(first: Sequence[DrawnLayer], later: Sequence[DrawnLayer]) -> str:
    found = []
    for a, b in zip(first, later, strict=True):
        found += [a.detail or f"no {b.detail}"] if a.detail != b.detail else []
        for x, y in zip(a.skips, b.skips, strict=True):
            found += [f"{x.via or 'nothing'} on the skip"] if x.via != y.via else []
    return ", ".join(dict.fromkeys(found))


def _common_layer(steps: Sequence[DrawnLayer]) -> str:
    levels = zip(*(step.layers for step in steps), strict=False)
    return [ROOT, *(level[0] for level in levels if len(set(level)) == 1)][-1]


def _by_resolution(line: list[DrawnLayer]) -> list[Stage]:
    """The main line with all neighbouring layers of one resolution merged."""
    merged: dict[DrawnLayer, DrawnLayer] = {}
    # The pooling in a squeeze-and-excitation block does not end a stage.
    last_map = max((i for i, step in enumerate(line) if set(step.shape[1:]) - {1}), default=0)
    level: list[Hashable] = []
    for index, step in enumerate(line):
        inside = 0 < index < last_map and not set(step.shape[1:]) - {1}
        level.append(level[-1] if inside else (step.shape[1:], step.family == "input"))
    for _, pairs in itertools.groupby(zip(level, line, strict=True), key=lambda pair: pair[0]):
        steps = [step for _, step in pairs]
        whole = replace(steps[-1], skips=[], inputs=[], outputs=[])
        if len(steps) > 1:
            family = "conv" if any(step.family == "conv" for step in steps) else whole.family
            whole = replace(whole, family=family, label=_via(steps) or whole.label, detail="")
            whole.layers = (_common_layer(steps),)
        merged.update(dict.fromkeys(steps, whole))
    order = {whole: index for index, whole in enumerate(dict.fromkeys(merged.values()))}
    for step, whole in merged.items():
        whole.inputs += step.inputs
        whole.outputs += step.outputs
        for branch in step.skips:
            end = merged[branch.end]
            if order[whole] - order[end] > 1 and all(a.end is not end for a in whole.skips):
                whole.skips.append(SideBranch(end, branch.via))
    return [Stage([whole]) for whole in order]
