"""A model's figure, in the style that suits it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import PurePath

from graphtap.analysis.structure import backbone
from graphtap.analysis.structure.diagram import diagram
from graphtap.analysis.structure.tree import Tree
from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.inputs.sizes import batch_dims
from graphtap.render import blocks, perspective
from graphtap.render.canvas import FAINT, Canvas


def title(source: Source) -> str:
    """The model's name without its folder, since a figure is passed on to others."""
    path = PurePath(source.name)
    return (
        f"{path.parent.name}/{path.name}"
        if path.parent.name and path.name.startswith("model")
        else path.name
    )


def figure(
    tree: Tree, sizes: Mapping[str, int], style: str = "auto", depth: int | None = None
) -> Canvas:
    """A model's figure in the `style` `perspective` or `blocks`. `depth` is that of the blocks."""
    if style == "perspective" and depth is not None:
        raise InputError("the perspective style has no depth. Use `--style blocks` with `--depth`.")
    suits = style == "auto" and depth is None and backbone.is_convolutional(tree)
    if suits or style == "perspective":
        canvas = perspective.draw(backbone.backbone(tree, sizes))
    else:
        canvas = blocks.draw(diagram(tree, sizes, depth))
    batch = batch_dims(tree.source)
    if free := [f"{name} = {size}" for name, size in sizes.items() if name not in batch]:
        left, _, _, bottom = canvas.bounds
        caption = f"Shapes are one sample's, at {listing(free, 3)}."
        canvas.text((left, bottom + 22), caption, 10, fill=FAINT, anchor="start")
    return canvas
