"""A model as a few dozen blocks and the arrows between them."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import networkx as nx
import onnx_ir as ir

from graphtap.analysis.structure.backbone import SIGNS, own_shape
from graphtap.analysis.structure.boxes import boxes_of, calls, numbered_together
from graphtap.analysis.structure.compute import Sizes
from graphtap.analysis.structure.grouping import purpose
from graphtap.analysis.structure.inferred_modules import InferredModule, regrouped
from graphtap.analysis.structure.operations import Settings
from graphtap.analysis.structure.tree import UNNAMED, Module, Tree, folded, stem
from graphtap.graph import operators, topology
from graphtap.graph.kinds import Kind
from graphtap.graph.layers.outline import ROOT

# Layers are opened up to this many blocks.
WANTED_BLOCKS = 26
# At a chosen depth, layers are grouped only past this many blocks.
_MOST_BLOCKS = 120
_MOST_TRIES, _MOST_UNGROUPED = 120, 3
_MINOR = ("movement", "arithmetic", "other")


@dataclass(eq=False)
class Repeat:
    """A group of blocks that is drawn once, and stands for all its `units`."""

    units: list[Sequence[Module]]
    parent: Repeat | None


@dataclass(eq=False)
class Block:
    """One box of the diagram. `sources` are the blocks that have an arrow to it."""

    type: str
    family: str
    name: str = ""
    layer: str = ROOT
    settings: Settings = field(default_factory=dict)
    shape: Sizes = ()
    repeat: Repeat | None = None
    # What a layer does, if its type is unknown.
    purpose: str = ""
    sources: dict[Block, None] = field(default_factory=dict, repr=False)


def diagram(
    tree: Tree, sizes: Mapping[str, int], depth: int | None = None, most: int = WANTED_BLOCKS
) -> list[Block]:
    """The blocks of a model, in forward order.

    Without a `depth`, outer layers are opened first, while there is room for `most` blocks.
    """
    blocks = _blocks(tree, sizes, depth, most)
    if unnamed := [block for block in blocks if block.type == UNNAMED]:
        layers = {box.path: box for box in boxes_of(tree, sizes).walk() if box.kind == "layer"}
        for block in unnamed:
            block.purpose = purpose(layers[block.layer])
    return blocks


def _blocks(tree: Tree, sizes: Mapping[str, int], depth: int | None, most: int) -> list[Block]:
    root = tree.root
    if depth is not None:
        opened = {module for module in root.walk() if module.depth < depth}
        blocks = _BlockGraph(tree, root, sizes, opened | {root}).blocks
        if len(blocks) <= _MOST_BLOCKS:
            return blocks
    if sum(not child.children for child in root.children) + len(root.own) > most:
        root = regrouped(tree, sizes, most)
    blocks = _opened_to_fit(tree, root, sizes, most)
    if len(blocks) > most and root is tree.root:
        blocks = _opened_to_fit(tree, regrouped(tree, sizes, most), sizes, most)
    return blocks


def _opened_to_fit(tree: Tree, root: Module, sizes: Mapping[str, int], most: int) -> list[Block]:
    opened = {root}
    best = _BlockGraph(tree, root, sizes, opened)
    queue = deque(_numbered_groups(best.closed))
    for _ in range(_MOST_TRIES):
        if not queue:
            break
        group = queue.popleft()
        # Papers show attention as one block, unless the model is nothing else.
        if group[0].family == "attention" and group[0].settings and len(best.blocks) > 6:
            continue
        trial = _BlockGraph(tree, root, sizes, opened.union(group))
        if trial.complexity <= max(most, best.complexity):
            queue += _numbered_groups([inner for inner in trial.closed if inner not in best.closed])
            opened, best = opened.union(group), trial
    return best.blocks


def _numbered_groups(modules: Sequence[Module]) -> list[list[Module]]:
    """Groups of layers whose paths differ only in numbers, or of inferred blocks of one kind.

    A group is opened as a whole.
    """
    groups: dict[Hashable, list[Module]] = {}
    for module in modules:
        key = (
            (module.noun, module.family)
            if isinstance(module, InferredModule)
            else stem(module.path)
        )
        groups.setdefault(key, []).append(module)
    return list(groups.values())


class _BlockGraph:
    """The blocks that show when the layers in `opened` show their insides."""

    def __init__(
        self, tree: Tree, root: Module, sizes: Mapping[str, int], opened: Collection[Module]
    ) -> None:
        self._tree, self._sizes, self._opened = tree, sizes, opened
        weights = reversed(tree.source.outline.parameters.values())
        self._weighted = {name: weight.path for weight in weights for name in weight.readers}
        self.closed: list[Module] = []
        self._block: dict[ir.Node, Block] = {}
        # Single nodes that are drawn only if they join two paths.
        self._minor: set[ir.Node] = set()
        # The node of the first unit, for each in a later one.
        self._twin: dict[ir.Node, ir.Node] = {}
        # Blocks of one node that has no weights.
        self._loose: set[Block] = set()
        self._place(root, None)
        self.blocks = _with_operations_grouped(self._connect(), self._loose)
        arrows = sum(len(block.sources) for block in self.blocks)
        self.complexity = max(len(self.blocks), 0.8 * arrows)

    def _place(self, module: Module, repeat: Repeat | None) -> None:
        if module not in self._opened or (module.depth and not module.children):
            self._close(module, repeat)
            return
        for node in module.own:
            family = self._tree.operations.family(node)
            settings = self._tree.operations.settings([node])
            weight = self._weighted.get(topology.name_of(node), "") if family in _MINOR else ""
            name = weight.rpartition(".")[2]
            block = Block(node.op_type, family, name, layer_of(module), settings, repeat=repeat)
            self._single(node, block)
        for function in (part for part in module.parts if part not in module.children):
            block = Block(function.type, function.family, "", module.path, function.settings)
            block.repeat = repeat
            self._block.update(dict.fromkeys(function.work, block))
            self._minor.difference_update(function.work)
            self._loose.update([block] if function.family == "activation" else [])
        for run in folded(module.children):
            if len(run) == 1 or not _is_chain(run):
                for child in itertools.chain(*run):
                    self._place(child, repeat)
                continue
            inner = Repeat(run, repeat)
            for first, *later in zip(*run, strict=True):
                self._place(first, inner)
                for twin in later:
                    self._twin.update(zip(twin.work, first.work, strict=True))

    def _close(self, module: Module, repeat: Repeat | None) -> None:
        self.closed += [module] if module.children else []
        name = module.path
        if repeat is not None:
            (first, *others) = repeat.units[0]
            start = first.path.removesuffix(first.name) if others else f"{first.path}."
            name = "" if name == first.path and not others else name.removeprefix(start)
        is_inferred = isinstance(module, InferredModule)
        name = module.contents if isinstance(module, InferredModule) else name
        for nodes in [module.work] if is_inferred else calls(module):
            block = Block(
                module.type, module.family, name, layer_of(module), module.settings, (), repeat
            )
            self._block.update(dict.fromkeys(nodes, block))
            if len(nodes) == 1:
                self._single(nodes[0], block)

    def _single(self, node: ir.Node, block: Block) -> None:
        self._block[node] = block
        if node.name in self._weighted or topology.subgraphs(node):
            return
        large = len(self._tree.root.work) > WANTED_BLOCKS
        if block.family == "movement" or (large and block.family in _MINOR):
            self._minor.add(node)
        if large and block.family in (*_MINOR, "activation"):
            self._loose.add(block)
        parts = self._tree.operations.parts(node)
        kinds = self._tree.source.outline.kinds
        joins = parts and sum(kinds[value] is Kind.DATA for value in topology.inputs_of(node)) > 1
        if block.family in _MINOR and joins and parts[-1].op_type in SIGNS:
            block.type, block.family = SIGNS[parts[-1].op_type], "sign"

    def _connect(self) -> list[Block]:
        graph = self._tree.source.model.graph
        behind: dict[ir.Value, list[Block]] = {}
        blocks: dict[Block, None] = {}
        for block, values in self._ends(graph.inputs, "input"):
            blocks[block] = None
            behind.update({value: [block] for value in values})
        for node in self._tree.root.work:
            results = [value for body in topology.subgraphs(node) for value in body.outputs]
            read = [*topology.inputs_of(node), *results]
            sources = list(dict.fromkeys(b for v in read for b in self._behind(v, behind)))
            first = node
            while first in self._twin:
                first = self._twin[first]
            block = self._block[first]
            if first is not node:
                # One unit feeding the next is what the repeat says.
                sources = [b for b in sources if _outermost(b) is not _outermost(block)]
                if block in blocks:
                    block.sources.update(dict.fromkeys(sources))
                for value, twin in zip(node.outputs, first.outputs, strict=False):
                    behind[value] = behind.get(twin, [])
                continue
            if node not in self._minor or len(sources) > 1:
                blocks[block] = None
                block.sources.update(dict.fromkeys(b for b in sources if b is not block))
                block.shape, sources = self._shape(node.outputs[0]), [block]
            behind.update(dict.fromkeys(node.outputs, sources))
        for block in blocks:
            self._show_layer_output(block)
        for block, values in self._ends(graph.outputs, "output"):
            block.sources = dict.fromkeys(b for value in values for b in behind.get(value, ()))
            blocks[block] = None
        return list(blocks)

    def _behind(self, value: ir.Value, behind: Mapping[ir.Value, list[Block]]) -> list[Block]:
        """The blocks that a value comes from. What enters a loop's body comes from before it."""
        if value in behind or not value.is_graph_input():
            return behind.get(value, [])
        owner = topology.owners(self._tree.source.model.graph).get(topology.graph_of(value))
        place = list(topology.graph_of(value).inputs).index(value)
        given = owner.inputs[place] if owner is not None and place < len(owner.inputs) else None
        return [] if given is None else self._behind(given, behind)

    def _show_layer_output(self, block: Block) -> None:
        """Give a closed layer's block the shape of its largest output."""
        layer = self._tree.source.outline.layers[block.layer]
        if any(module.layer is layer for module in self.closed) and layer.outputs:
            shapes = [self._shape(self._tree.source.outline.values[n][0]) for n in layer.outputs]
            block.shape = max(shapes, key=lambda shape: math.prod(size or 1 for size in shape))

    def _shape(self, value: ir.Value) -> Sizes:
        return own_shape(self._tree, value, self._sizes) if value.name else ()

    def _ends(
        self, values: Sequence[ir.Value], family: str
    ) -> Iterator[tuple[Block, list[ir.Value]]]:
        """Blocks for inputs or outputs. Numbered ones, like a cache for each layer, share one."""
        groups = numbered_together({topology.name_of(value): value for value in values})
        for name, group in groups.items():
            title = f"{name} ({len(group)})" if len(group) > 1 else topology.name_of(group[0])
            shapes = {self._shape(value) for value in group}
            yield Block(title, family, shape=shapes.pop() if len(shapes) == 1 else ()), group


def _with_operations_grouped(blocks: list[Block], loose: Collection[Block]) -> list[Block]:
    """The blocks, with each cluster of single operations between layers as one."""
    # Blocks with as many layers before them have no layer between them, so joining makes no cycle.
    stage: dict[Block, int] = {}
    clusters: nx.Graph[Block] = nx.Graph()
    for block in blocks:
        stage[block] = max((stage.get(b, 0) for b in block.sources), default=0) + (
            block not in loose
        )
        for other in block.sources if block in loose else ():
            if other in loose and (stage.get(other), other.repeat) == (stage[block], block.repeat):
                clusters.add_edge(other, block)
    whole = {block: block for block in blocks}
    for cluster in nx.connected_components(clusters):
        parts = [block for block in blocks if block in cluster]
        if len(parts) > _MOST_UNGROUPED:
            ops = {sign: op for op, sign in reversed(SIGNS.items())}
            names = list(dict.fromkeys(ops.get(block.type, block.type) for block in parts))
            joint = replace(parts[-1], type="Operations", family="other", settings={}, sources={})
            joint.name = ", ".join([*names[:3], "…"] if len(names) > 3 else names)
            whole.update(dict.fromkeys(parts, joint))
    return _merged(whole)


def _merged(whole: Mapping[Block, Block]) -> list[Block]:
    """The blocks that `whole` maps others to, each with the arrows of those others."""
    sources = {block: list(block.sources) for block in whole}
    for joint in whole.values():
        joint.sources = {}
    for block, joint in whole.items():
        joint.sources.update({whole[b]: None for b in sources[block] if whole[b] is not joint})
    return list(dict.fromkeys(whole.values()))


def _outermost(block: Block) -> Repeat | None:
    repeat = block.repeat
    while repeat is not None and repeat.parent is not None:
        repeat = repeat.parent
    return repeat


def _is_chain(run: Sequence[Sequence[Module]]) -> bool:
    """Whether each unit feeds the next directly. Parallel heads are alike too, but no chain."""
    units = [{node for module in unit for node in module.work} for unit in run]
    members = set().union(*units)
    leaving = {after for node in members for after in node.successors()} - members
    detour = any(
        back in members and node.op_type not in operators.SHAPE_READERS
        for node in leaving
        for back in node.successors()
    )
    return not detour and all(
        any(not before.isdisjoint(node.predecessors()) for node in unit)
        for before, unit in itertools.pairwise(units)
    )


def layer_of(module: Module) -> str:
    """The path of the layer that a click on a module's block leads to."""
    return module.first if isinstance(module, InferredModule) else module.path
