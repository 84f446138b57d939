"""The layer tree with the groups of `grouping` as modules, which a diagram can open and fold."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from graphtap.analysis.structure import grouping
from graphtap.analysis.structure.boxes import Box, boxes_of
from graphtap.analysis.structure.tree import Module, Tree
from graphtap.graph.layers.outline import Layer


@dataclass(eq=False)
class InferredModule(Module):
    """A group of layers. `first` is the path of the first layer in it, or of that around it."""

    first: str = ""
    contents: str = ""
    noun: str = ""


def regrouped(tree: Tree, sizes: Mapping[str, int], most: int) -> Module:
    """The root of a tree in which no layer has more than `most` parts."""
    root = boxes_of(tree, sizes)
    grouping.group(root, most)
    forms: dict[Hashable, int] = {}

    def module_of(box: Box, around: str, depth: int) -> Module:
        is_grouped = any(isinstance(inner, grouping.Group) for inner in box.walk())
        if box.module is not None and not is_grouped:
            return box.module
        around = box.module.path if box.module else around
        parts = [part for part in box.inside if not part.is_end]
        children = [module_of(part, around, depth + 1) for part in parts if part.kind != "node"]
        own = [part.node for part in parts if part.node and part.kind == "node"]
        if box.module is not None:
            return replace(box.module, own=own, children=children, parts=children)
        assert isinstance(box, grouping.Group)
        leaves = sorted(box.leaves(), key=lambda leaf: leaf.place)
        work = [leaf.node for leaf in leaves if leaf.node]
        key = tuple(
            (leaf.node.op_type, str(leaf.settings), leaf.shape) for leaf in leaves if leaf.node
        )
        own, children = (work, []) if box.is_unit else (own, children)
        return InferredModule(
            Layer(box.path, box.title, (), ()),
            "",
            depth,
            box.title,
            box.family,
            box.settings,
            work,
            own,
            children,
            -1 - forms.setdefault(key, len(forms)),
            children,
            next((inner.path for inner in box.walk() if inner.kind == "layer"), around),
            box.contents,
            box.noun,
        )

    return module_of(root, "", 0)
